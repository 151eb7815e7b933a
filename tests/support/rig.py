"""One run on one server, with everything that a test needs to drive it."""

from runfold import Producer, Reader
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import load_settings
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.layout1 import stored_tree
from runfold.core.stored.records import stored_state
from support.delivery import wait_until_sent


class Rig:
    """Each has a key prefix of its own, which `conftest.py` also puts in the environment."""

    def __init__(self, url, client, run="run"):
        self.url = url
        self.client = client
        self.run = run
        self.keys = RunKeys(self.settings().prefix, run)
        self._producers = {}  # Each with the keys of its run.
        self._aggregators = []

    def settings(self, **changes):
        return load_settings(url=self.url, **changes)

    def producer(self, worker=None, world_size=None, **arguments):
        producer = Producer(
            self.run, url=self.url, worker=worker, world_size=world_size, **arguments
        )
        self._producers[producer] = RunKeys(self.settings().prefix, self.run)
        return producer

    def ranks(self, count, **arguments):
        return [self.producer(rank, count, **arguments) for rank in range(count)]

    def reader(self, **arguments):
        return Reader(self.run, url=self.url, **arguments)

    def serve(self, **settings):
        """Starts an aggregator in this process."""
        aggregator = Aggregator(self.settings(**settings))
        aggregator.start()
        self._aggregators.append(aggregator)
        return aggregator

    def send(self):
        """Waits until Redis has all that was flushed."""
        for producer, keys in self._producers.items():
            assert producer.drain(30)
            wait_until_sent(producer, self.client, keys)

    def drain(self, **settings):
        """Publishes all that was flushed, and returns a reader."""
        self.send()
        Aggregator(self.settings(**settings)).drain()
        return self.reader()

    def hash(self, iteration=None):
        """A result, or `latest`, as redis-cli shows it."""
        current = self.keys.current
        stored = self.client.hgetall(
            current.latest if iteration is None else current.result(iteration)
        )
        return {name.decode(): text.decode() for name, text in stored.items()}

    def tree(self):
        return stored_tree(self.state(), self.client.hget(self.keys.meta, "tree"))

    def state(self):
        return stored_state(*self.client.hmget(self.keys.meta, "layout", "state"))

    def dead_letters(self):
        return [fields[b"reason"].decode() for _, fields in self.client.xrange(self.keys.dead)]

    def close(self):
        for producer in self._producers:
            producer.close(timeout=0.5)
        for aggregator in self._aggregators:
            aggregator.stop()

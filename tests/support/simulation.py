"""A run's aggregator on a real server, under a simulated clock, fed by make-believe processes.

Arrival times come from stream ids, so entries added under explicit ids arrive when a test says.
"""

import json
import math
import os
from contextlib import suppress
from unittest import mock

import numpy as np

from runfold import Reader
from runfold.aggregator.loop import Run
from runfold.aggregator.store.run_store import FencedError, Store
from runfold.config.redis.client import Server
from runfold.config.settings import load_settings
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import Spec
from runfold.core.stored.keys import GROUP, RunKeys
from runfold.core.stored.layout1 import stored_tree
from runfold.core.stored.records import Process, stored_state
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.core.wire.snapshot import Body

START = 1_000_000.0


def reduced(key, value):
    """A value is `(reducer, number)`, or a number whose key decides the reducer."""
    if isinstance(value, tuple):
        return value
    return {"steps": "lifetime_sum", "loss": "mean"}.get(key.partition("_")[0], "sum"), value


class Sender:
    """Stands for one Producer. With `held` set, its snapshots wait for `release`."""

    def __init__(self, sim, header, held=False, synced=False, config=None, clock_error_s=0):
        self.sim = sim
        self.header = header
        self.name = header["process"]
        self.held = held
        self.synced = synced
        self.beating = not synced
        self.waiting = []
        self.sent = []
        self.clock_error_s = clock_error_s
        self._seq = 0
        self._emit(Body(), config, kind="join")

    def flush(self, iteration=None, kind="flush", **values):
        body = Body()
        for key, value in values.items():
            name, number = reduced(key, value)
            spec = Spec(name)
            if math.isnan(number):
                body.add(key, spec, None, nan=1)
            else:
                body.add(
                    key, spec, REDUCERS[name].push(None, np.array([number], float), None, spec)
                )
        self._emit(body, kind=kind, iteration=iteration)

    def close(self, kind="close"):
        self._emit(Body(), kind=kind)
        self.die()

    def die(self):
        self.beating = False

    def release(self):
        marks = (
            {"sync": 1, "clock": f"{-self.clock_error_s} 1"}
            if self.synced
            else {"late": 1}
            if self.held
            else {}
        )
        for data in self.waiting:
            self.sim.append(data, **marks)
        self.sent += self.waiting
        self.held, self.waiting = False, []

    def record(self):
        """What a real Producer would read about itself."""
        packed = self.sim.client.hget(self.sim.keys.processes, self.name)
        return packed and Process.unpack(packed)

    def _emit(self, body, config=None, **header):
        self._seq += 1
        time = self.sim.now + self.clock_error_s
        header = {**self.header, "seq": self._seq, "time": time, **header}
        self.waiting.append(body.encode(header, config))
        if not self.held:
            self.release()


class Simulation:
    """Nothing is aggregated until `step`, `wait` or `drain`."""

    def __init__(self, url, **settings):
        self.settings = load_settings(url=url, **settings)
        self.keys = RunKeys(self.settings.prefix, f"sim-{os.urandom(4).hex()}")
        self.senders = []
        self._ms = int(1000 * START)
        self._server = Server(self.settings)
        self.client = self._server.client
        self._run = None
        self._readers = {}

    @property
    def now(self):
        return self._ms / 1000

    def join(
        self,
        worker,
        world_size=None,
        held=False,
        synced=False,
        config=None,
        clock_error_s=0,
        **header,
    ):
        self._ms += 1
        name = f"process-{len(self.senders):04}-abcdef"
        header = {"started": self.now + clock_error_s, **header}
        header.update(worker=str(worker), process=name, world_size=world_size)
        self.senders.append(Sender(self, header, held, synced, config, clock_error_s))
        return self.senders[-1]

    def ranks(self, count, **header):
        return [self.join(rank, count, **header) for rank in range(count)]

    def guest(self, name=None, **header):
        return self.join(f"guest/{name or len(self.senders)}", guest=True, **header)

    def lone(self, **header):
        return self.join(f"host-{len(self.senders)}", lone=True, **header)

    def append(self, data, **marks):
        self._ms += 1
        self.client.xadd(self.keys.snapshots, {"data": data, **marks}, id=f"{self._ms}-0")

    def step(self):
        if self._run is None:
            self.take_over()
        try:
            self._run.step(self._store.read_new(100_000, 0), self.now)
        except FencedError as error:
            self._go_on_from_history(error)
            self.step()

    def save(self):
        """Returns why history could not be brought up to date, or None."""
        self.step()
        try:
            return self._run.save()
        except FencedError as error:
            self._go_on_from_history(error)
            return self.save()

    def wipe(self):
        """Redis loses the run, and its aggregator with it."""
        self.client.delete(*self.client.scan_iter(f"{self.keys.base}:*", count=10_000))
        self.client.xgroup_create(self.keys.snapshots, GROUP, "0", mkstream=True)
        self._run = None

    def _go_on_from_history(self, error):
        assert "history" in str(error)
        self.take_over()

    def wait(self, seconds):
        """Takes what has been sent; then lets time pass, in which the living send heartbeats."""
        self.step()
        self.skip(seconds)
        self._run.tend(self.now)
        self.step()

    def skip(self, seconds):
        """Lets time pass with no aggregator at work."""
        self._ms += round(1000 * seconds)
        if beats := {each.name: self._ms for each in self.senders if each.beating}:
            self.client.hset(self.keys.beats, mapping=beats)

    def take_over(self):
        """Another aggregator starts from what is stored."""
        self._store = Store(self._server, self.keys, lease_s=60)
        assert self._store.claim("simulation", steal=True) == "claimed"
        pending = self._store.read_pending()
        try:
            self._run = Run(self._store, self.settings, self.now)
            self._run.step(pending, self.now)
        except FencedError as error:
            self._go_on_from_history(error)

    def crash_after(self, commits):
        """Takes a step that stops dead after so many commits, and has another take over."""
        if self._run is None:
            self.take_over()
        apply, allowed = self._store.apply, iter(range(commits))

        def apply_or_crash(*arguments):
            if next(allowed, None) is None:
                raise _CrashError
            apply(*arguments)

        self._store.apply = apply_or_crash
        with suppress(_CrashError):
            self.step()
        self.take_over()

    def drain(self):
        self.step()
        self._run.drain(self.now)

    def reader(self, attempt=None, from_files=False):
        url = self.settings.url.get_secret_value()
        url = self.settings.history_address.url if from_files else url
        if (attempt, url) not in self._readers:
            with mock.patch.dict(os.environ, RUNFOLD_PREFIX=self.keys.prefix):
                self._readers[attempt, url] = Reader(self.keys.run, url=url, attempt=attempt)
        return self._readers[attempt, url]

    def get(self, iteration):
        return self.reader().get(iteration)

    def column(self, key, attempt=None):
        """Iteration → the key's value, where there is one."""
        return {r.iteration: r[key] for r in self.reader(attempt).history() if key in r}

    def tree(self):
        return stored_tree(self.state(), self.client.hget(self.keys.meta, "tree"))

    def state(self):
        return stored_state(*self.client.hmget(self.keys.meta, "layout", "state"))

    def is_waiting(self):
        return self.client.exists(self.keys.waiting)

    def mark(self):
        return HistoryMark.unpack(self.client.hget(self.keys.meta, MARK_FIELD))

    def in_redis(self):
        return list(map(int, self.client.zrange(self.keys.current.iterations, 0, -1)))

    def dead_letters(self):
        return [fields[b"reason"].decode() for _, fields in self.client.xrange(self.keys.dead)]

    def notices(self):
        return [json.loads(fields[b"data"]) for _, fields in self.client.xrange(self.keys.notices)]

    def close(self):
        for reader in self._readers.values():
            reader.close()
        self._server.close()


class _CrashError(Exception):
    pass

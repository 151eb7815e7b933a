"""The same values as runfold's snapshots and as RLlib's pickles, and a stream to put them in."""

import os
import pickle
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from runfold import Reader
from runfold.aggregator.service.runner import StreamReader
from runfold.aggregator.store.run_store import Store
from runfold.config.redis.client import Server
from runfold.config.settings import load_settings
from runfold.core.merge import merge
from runfold.core.options import Options
from runfold.core.stored.keys import GROUP, RunKeys
from runfold.core.tally import Tally
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Body, Snapshot

Values = Mapping[str, Any]  # Key → what one worker logs in one iteration.
Reduce = str | Mapping[str, str]  # The reducer of all keys, or of each.


def _reducer(reduce: Reduce, key: str) -> str:
    return reduce if isinstance(reduce, str) else reduce[key]


def scalars(workers: int, keys: int, own_keys: int = 0) -> list[Values]:
    """Each worker has `keys` keys, of which `own_keys` are its alone."""
    rows = np.random.default_rng(0).normal(size=(workers, keys, 1))
    return [
        {
            f"{f'worker_{w}' if k < own_keys else 'train'}_metric_{k}": rows[w, k]
            for k in range(keys)
        }
        for w in range(workers)
    ]


def samples(workers: int, each: int) -> list[Values]:
    random = np.random.default_rng(0)
    return [{"return": random.lognormal(size=each)} for _ in range(workers)]


class Job:
    """Workers that send the same values for every iteration."""

    def __init__(self, values: Sequence[Values], reduce: Reduce) -> None:
        spec_of = cache(lambda name: Options(name).resolve())
        self._bodies = [Body() for _ in values]
        for body, own in zip(self._bodies, values, strict=True):
            for key, numbers in own.items():
                tally = Tally(spec := spec_of(_reducer(reduce, key)))
                tally.push_numbers(numbers)
                body.add(key, spec, tally.state())

    def snapshot(self, worker: int, iteration: int) -> bytes:
        header = {
            "worker": str(worker),
            "process": f"0a1b2c3d-{10_000 + worker}-0123456789ab",
            "started": 1.8e9,
            "world_size": len(self._bodies),
            "launch": "4815162/0/0",
            "seq": iteration + 1,
            "time": time.time(),
            "iteration": iteration,
        }
        return self._bodies[worker].encode(header)

    def snapshots(self, iteration: int = 0) -> list[bytes]:
        return [self.snapshot(worker, iteration) for worker in range(len(self._bodies))]


def runfold_result(payloads: Sequence[bytes]) -> dict[str, Any]:
    """Bytes to result, from a cold decoder, with all its validation."""
    decoded = Decoder().decode(payloads)
    snapshots = [each for each in decoded if isinstance(each, Snapshot)]
    assert len(snapshots) == len(payloads)
    return merge(snapshots).fields()


def rllib_logger(root: bool = False) -> Any:
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger  # Seconds to import.

    return MetricsLogger(root=root)


def rllib_pickles(values: Sequence[Values], reduce: Reduce) -> list[bytes]:
    pickles = []
    for own in values:
        logger = rllib_logger()
        for key, numbers in own.items():
            for number in numbers.tolist():
                logger.log_value(key, number, reduce=_reducer(reduce, key))
        pickles.append(pickle.dumps(logger.reduce()))
    return pickles


def rllib_result(pickles: Sequence[bytes]) -> dict[str, Any]:
    root = rllib_logger(root=True)
    root.aggregate([pickle.loads(each) for each in pickles])
    return dict(root.compile())


def agree(ours: Any, theirs: Any) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


class Served:
    """A run of its own, with the loop that the daemon gives each run, stepped from here."""

    def __init__(self, url: str, **changes: Any) -> None:
        self.settings = load_settings(url=url, **changes)
        self.keys = RunKeys(self.settings.prefix, f"bench-{os.urandom(4).hex()}")
        self.reader = Reader(self.keys.run, url=url)
        self._server = Server(self.settings)
        self.client = self._server.client
        self.client.xgroup_create(self.keys.snapshots, GROUP, "0", mkstream=True)
        self.store = Store(self._server, self.keys, self.settings.lease_s)
        self.store.claim("benchmark")
        self.feed = StreamReader(self.store, self.settings, lambda counts: None)

    def append(self, payloads: Iterable[bytes]) -> None:
        pipe = self.client.pipeline(transaction=False)
        for payload in payloads:
            pipe.xadd(self.keys.snapshots, {"data": payload})
        pipe.execute()

    def catch_up(self) -> None:
        while not self.feed.advance(block_s=0):
            pass

    def drain(self) -> None:
        self.catch_up()
        self.feed.run.drain(self.store.now())

    def read_and_acknowledge(self) -> None:
        """The least that any consumer of the stream must do."""
        stream = self.keys.snapshots
        while reply := self.client.xreadgroup(GROUP, "bare", {stream: ">"}, count=2000):
            self.client.xack(stream, GROUP, *[entry_id for entry_id, _ in reply[0][1]])

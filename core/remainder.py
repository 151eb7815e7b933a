"""What a sealed layer keeps of its snapshots, so that it can take a worker that it lacks.

It is about the size of one snapshot, however many workers sent one. What no reducer can do without
comes on top of that: exact samples, the items of a series, each worker's time of a timed key.
"""

import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import msgpack
import numpy as np

from runfold.core.gathering import Gathered, Totals, gather
from runfold.core.limits import MAX_WORLD_SIZE
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import Columnar, dump_floats, load_floats
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Snapshot


@dataclass
class Remainder:
    """The snapshots of a worker that may flush the iteration again stay whole."""

    gathered: Gathered = field(default_factory=Gathered)
    gathered_from: set[str] = field(default_factory=set)  # Guests too.
    whole: list[Snapshot] = field(default_factory=list)
    workers: set[str] = field(default_factory=set)  # All that attend, so no guests.
    first_flushed: float = math.inf  # By the server's clock.

    def keys(self) -> set[str]:
        return self.gathered.keys().union(*(snapshot.keys() for snapshot in self.whole))

    def condense(self, snapshots: Sequence[Snapshot], may_go_on: Callable[[str], bool]) -> None:
        """Takes the snapshots that were whole, with any new ones."""
        senders = {snapshot.header.worker for snapshot in snapshots}
        done = {each for each in senders if each in self.gathered_from or not may_go_on(each)}
        self.whole = [each for each in snapshots if each.header.worker not in done]
        with np.errstate(all="ignore"):
            leaving = (each for each in snapshots if each.header.worker in done)
            self.gathered = gather(leaving, earlier=self.gathered).condensed()
        self.gathered_from |= done

    def pack(self) -> bytes:
        gathered = self.gathered
        parts = {
            "totals": [
                [reducer.name, keys, dump_floats(columns)]
                for reducer, (keys, columns) in gathered.totals.items()
            ],
            "flushes": [
                [key, reducer.name, [[worker, reducer.dump(state)] for worker, state in own]]
                for (key, reducer), own in gathered.flushes.items()
            ],
            "percentiles": {key: sorted(own) for key, own in gathered.percentiles.items()},
            "seconds": gathered.seconds,
            "nonfinite": gathered.nonfinite,
            "conflicts": sorted(gathered.conflicts),
            "gathered_from": _pack_names(self.gathered_from),
            "whole": [snapshot.encode() for snapshot in self.whole],
            "workers": _pack_names(self.workers),
            "first_flushed": self.first_flushed,
        }
        return zlib.compress(msgpack.packb(parts), 1)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        parts = msgpack.unpackb(zlib.decompress(data))
        gathered = Gathered(
            percentiles={key: set(own) for key, own in parts["percentiles"].items()},
            seconds=parts["seconds"],
            nonfinite=parts["nonfinite"],
            conflicts=set(parts["conflicts"]),
        )
        for name, keys, columns in parts["totals"]:
            columnar = cast(Columnar, REDUCERS[name])
            gathered.totals[columnar] = Totals(keys, load_floats(columns).reshape(-1, len(keys)))
        for key, name, own in parts["flushes"]:
            reducer = REDUCERS[name]
            gathered.flushes[key, reducer] = [(worker, reducer.load(each)) for worker, each in own]
        whole = [each for each in Decoder().decode(parts["whole"]) if isinstance(each, Snapshot)]
        senders, workers = (_unpack_names(*parts[name]) for name in ("gathered_from", "workers"))
        return cls(gathered, senders, whole, workers, parts["first_flushed"])


def _pack_names(names: Collection[str]) -> list[Any]:
    """A bit for each rank, and the other names as they are."""
    numbers = {name: int(name) for name in names if name.isdecimal()}
    ranks = {name: n for name, n in numbers.items() if n < MAX_WORLD_SIZE and str(n) == name}
    bits = np.zeros(max(ranks.values(), default=0) + 1, bool)
    bits[list(ranks.values())] = True
    return [np.packbits(bits).tobytes(), sorted(name for name in names if name not in ranks)]


def _unpack_names(bits: bytes, others: list[str]) -> set[str]:
    ranks = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))
    return {*map(str, ranks.tolist()), *others}

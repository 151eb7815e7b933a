"""Sets of keys in a few bytes, enough to tell whether two scripts log the same things.

A sample is the lowest hashes of the keys. It is exact up to `SIZE` keys, and past that an even
selection, the same one in every set.
"""

import struct
import zlib
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import NamedTuple

from runfold.core.wire.snapshot import Snapshot

SIZE = 32


class Overlap(NamedTuple):
    """How many keys two samples share, and how many each has, within the hashes that both cover."""

    shared: int
    first: int
    second: int


def sample(keys: Iterable[str]) -> bytes:
    return _pack({zlib.crc32(key.encode()) for key in keys})


def sample_of(snapshot: Snapshot) -> bytes:
    own = snapshot.table.sample
    if own is None:
        own = snapshot.table.sample = sample(snapshot.table.reducer_names())
    return union(own, sample(snapshot.nonfinite)) if snapshot.nonfinite else own


@lru_cache(maxsize=4096)
def union(first: bytes, second: bytes) -> bytes:
    return _pack({*_unpack(first), *_unpack(second)})


def union_of(samples: Iterable[bytes]) -> bytes:
    return reduce(union, set(samples), b"")


def intersection(first: bytes, second: bytes) -> bytes:
    return _pack({*_unpack(first)} & {*_unpack(second)})


@lru_cache(maxsize=4096)
def overlap(first: bytes, second: bytes) -> Overlap:
    both = _unpack(first), _unpack(second)
    covered = min((hashes[-1] for hashes in both if len(hashes) == SIZE), default=2**32)
    a, b = ({each for each in hashes if each <= covered} for hashes in both)
    return Overlap(len(a & b), len(a), len(b))


def _pack(hashes: set[int]) -> bytes:
    lowest = sorted(hashes)[:SIZE]
    return struct.pack(f"<{len(lowest)}I", *lowest)


def _unpack(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 4}I", data)

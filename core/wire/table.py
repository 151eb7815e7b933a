"""A snapshot's key table: which keys it has, and where each one's state lies.

Workers of one job mostly send the same table, so it travels as one `bin` and is parsed once.
"""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import msgpack

from runfold.core.limits import MAX_KEYS, MAX_SNAPSHOT_BYTES, MAX_TABLE_VALUES
from runfold.core.names import metric_key
from runfold.core.options import percents
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import Columnar, Reducer, Spec, require
from runfold.core.wire.unpacking import Size, unpack

_LIMITS = Size(MAX_SNAPSHOT_BYTES, MAX_TABLE_VALUES, MAX_SNAPSHOT_BYTES)


class ColumnBlock(NamedTuple):
    """The keys of one columnar reducer. Their states lie from `start` to `stop`, by column."""

    reducer: Columnar
    keys: Sequence[str]
    start: int
    stop: int


class KeyTable:
    """Hashed by identity: the decoder hands out one object for equal bytes."""

    def __init__(
        self,
        keys: Mapping[str, Sequence[str]],
        percentiles: Mapping[str, tuple[float, ...]],
        timed: frozenset[str],
    ) -> None:
        self.keys = keys  # By the name of their reducer.
        self.percentiles = percentiles
        self.timed = timed
        self.sample: bytes | None = None  # Of its keys, once `key_samples.py` has needed that.
        self.blocks: list[ColumnBlock] = []
        self.others: list[tuple[str, Reducer[Any]]] = []  # In the order of a snapshot's `states`.
        self.width = 0  # How many floats a snapshot's `columns` holds.
        for name, group in keys.items():
            reducer = REDUCERS[name]
            if isinstance(reducer, Columnar):
                start, self.width = self.width, self.width + len(reducer.columns) * len(group)
                self.blocks.append(ColumnBlock(reducer, group, start, self.width))
            else:
                self.others += [(key, reducer) for key in group]

    def reducer_names(self) -> dict[str, str]:
        return {key: name for name, group in self.keys.items() for key in group}

    @cached_property
    def packed(self) -> bytes:
        """The bytes of an equal table; none if it has no key."""
        specs = {
            key: Spec(name, self.percentiles.get(key), key in self.timed)
            for key, name in self.reducer_names().items()
        }
        return pack_table(self.keys, specs) if specs else b""


def pack_table(keys: Mapping[str, Sequence[str]], specs: Mapping[str, Spec]) -> bytes:
    """`specs` needs only the keys that are timed or have percentiles."""
    table: dict[str, Any] = {"keys": keys}
    if percentiles := {key: spec.percentiles for key, spec in specs.items() if spec.percentiles}:
        table["percentiles"] = percentiles
    if timed := [key for key, spec in specs.items() if spec.timed]:
        table["timed"] = timed
    packed: bytes = msgpack.packb(table)
    return packed


def parse_table(data: bytes) -> KeyTable:
    """Raises ValueError or TypeError at the first fault. Unknown fields are ignored."""
    table = unpack(data, _LIMITS)
    require(type(table) is dict, "not a map")
    groups, asked, timed = table.get("keys"), table.get("percentiles", {}), table.get("timed", [])
    require(type(groups) is dict and all(map(_are_texts, groups.values())), "no lists of keys")
    require(type(asked) is dict and _are_texts(timed), "its options have the wrong shape")
    for name, group in groups.items():
        require(name in REDUCERS, f"unknown reducer {name[:40]!r}")
        require(group, f"no keys for {name!r}")
    keys = [key for group in groups.values() for key in group]
    require(len(keys) <= MAX_KEYS, f"{len(keys)} keys; the limit is {MAX_KEYS}")
    require(len(set(keys)) == len(keys), "a key appears twice")
    for key in keys:
        metric_key(key)
    require(all(type(each) is list for each in asked.values()), "percentiles that are not a list")
    checked = cache(percents)  # Most keys ask for the same ones.
    percentiles = {key: checked(tuple(values)) for key, values in asked.items()}
    return KeyTable(groups, percentiles, frozenset(timed))


def _are_texts(values: Any) -> bool:
    return type(values) is list and set(map(type, values)) <= {str}

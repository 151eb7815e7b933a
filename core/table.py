"""A snapshot's key table: which keys it has, and where each one's state lies.

Workers of one job mostly send the same table, so it travels as one `bin` and is parsed once.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
from pydantic import BaseModel, ConfigDict

from runfold.core.limits import MAX_KEY_CHARS, MAX_KEYS
from runfold.core.names import metric_key
from runfold.core.options import percents
from runfold.core.reducers import REDUCERS
from runfold.core.reducers.base import Columnar, Reducer, Spec, require


class Block(NamedTuple):
    """The keys of one columnar reducer. Their states lie from `start` to `stop`, by column."""

    reducer: Columnar
    keys: Sequence[str]
    start: int
    stop: int


class _WireTable(BaseModel):
    model_config = ConfigDict(strict=True)

    keys: dict[str, list[str]]
    percentiles: dict[str, list[float]] = {}
    timed: list[str] = []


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
        self.blocks: list[Block] = []
        self.others: list[tuple[str, Reducer[Any]]] = []  # In the order of a snapshot's `states`.
        self.width = 0  # How many floats a snapshot's `columns` holds.
        for name, group in keys.items():
            reducer = REDUCERS[name]
            if isinstance(reducer, Columnar):
                start, self.width = self.width, self.width + len(reducer.columns) * len(group)
                self.blocks.append(Block(reducer, group, start, self.width))
            else:
                self.others += [(key, reducer) for key in group]

    def reducer_names(self) -> dict[str, str]:
        return {key: name for name, group in self.keys.items() for key in group}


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
    unpacked = msgpack.unpackb(
        data,
        max_array_len=MAX_KEYS,
        max_map_len=MAX_KEYS,
        max_str_len=4 * MAX_KEY_CHARS,
        max_ext_len=0,
    )
    table = _WireTable.model_validate(unpacked)
    for name, group in table.keys.items():
        require(name in REDUCERS, f"unknown reducer {name[:40]!r}")
        require(group, f"no keys for {name!r}")
    keys = [key for group in table.keys.values() for key in group]
    require(len(keys) <= MAX_KEYS, f"{len(keys)} keys; the limit is {MAX_KEYS}")
    require(len(set(keys)) == len(keys), "a key appears twice")
    for key in keys:
        metric_key(key)
    percentiles = {key: percents(values) for key, values in table.percentiles.items()}
    return KeyTable(table.keys, percentiles, frozenset(table.timed))

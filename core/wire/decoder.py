"""Bytes from the stream to checked snapshots. Whatever it lets through can be merged."""

from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Any, NamedTuple, NotRequired, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from runfold.core.limits import MAX_CONFIG_BYTES, MAX_KEYS, MAX_WHOLE, MIB
from runfold.core.names import metric_key
from runfold.core.reducers.base import WIRE_FLOAT, require
from runfold.core.stored.matrix import SPARSE_START
from runfold.core.stored.run_record import Statement
from runfold.core.stored.text import parse, render
from runfold.core.wire.snapshot import FORMAT_VERSION, Header, Snapshot
from runfold.core.wire.table import KeyTable, parse_table
from runfold.core.wire.unpacking import unpack

_CACHE_BYTES = 16 * MIB
_TABLE_OVERHEAD_BYTES = 500
_NO_KEYS = KeyTable({}, {}, frozenset())
_NONE_SPOILED: dict[str, Sequence[int]] = {}


def _as_typed_dict(kind: Any) -> Any:
    """pydantic checks a dict in a quarter of the time that it takes to fill a dataclass."""
    types = {f.name: f.type if f.default is MISSING else NotRequired[f.type] for f in fields(kind)}
    return cast(Any, TypedDict)(kind.__name__, types)


_validate_header = TypeAdapter(_as_typed_dict(Header)).validator.validate_python
_validate_statement = TypeAdapter(Statement).validator.validate_python


class Invalid(NamedTuple):
    """What the decoder gives in place of a snapshot that it refuses."""

    reason: str
    header: Header | None  # If that much could be read, the sender can be told.


class Decoder:
    """Remembers the key tables that it has seen."""

    def __init__(self) -> None:
        self._tables: dict[bytes, KeyTable] = {}
        self._cached_bytes = 0
        self._last = b"", _NO_KEYS

    def decode(self, payloads: Sequence[bytes]) -> list[Snapshot | Invalid]:
        """One outcome for each payload. Columns are checked for all of a table's at once."""
        decoded = [self._decode(payload) for payload in payloads]
        by_table: dict[KeyTable, list[Snapshot]] = {}
        for each in decoded:
            if type(each) is Snapshot and each.columns:
                by_table.setdefault(each.table, []).append(each)
        impossible = {
            id(snapshot): Invalid(f"impossible counts or values for {name!r}", snapshot.header)
            for group in by_table.values()
            if _impossible_block(group)
            for snapshot in group
            if (name := _impossible_block([snapshot]))
        }
        return [impossible.get(id(each), each) for each in decoded] if impossible else decoded

    def _decode(self, payload: bytes) -> Snapshot | Invalid:
        header = None
        try:
            parts = unpack(payload)
            if type(parts) is not dict or type(version := parts.get("v")) is not int:
                raise ValueError("not a snapshot: it has no format version")
            if version != FORMAT_VERSION:
                raise ValueError(f"unknown format version {version}; upgrade the aggregator")
            header = Header(**_validate_header(parts.get("header")))
            if header.iteration is None and not header.guest and header.kind in ("flush", "rest"):
                raise ValueError("a worker's flush names no iteration")
            table = self._table(parts.get("table", b""))
            columns, states = parts.get("columns", b""), parts.get("states", ())
            if type(columns) is not bytes or len(columns) != 8 * table.width:
                raise ValueError("the columns don't match the key table")
            if states or table.others:
                states = _load_states(table, states)
            nonfinite = _nonfinite(parts["nonfinite"]) if "nonfinite" in parts else _NONE_SPOILED
            config = _config(parts["config"]) if "config" in parts else None
            said = _validate_statement(parts["record"]) if "record" in parts else None
            size = len(payload)
            return Snapshot(header, table, columns, states or (), nonfinite, config, size, said)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(["record" if header else "header", *map(str, first["loc"])])
            return Invalid(f"{where[:100]}: {first['msg']}", header)
        except (ValueError, TypeError, RecursionError) as error:
            return Invalid(str(error)[:300] or type(error).__name__, header)

    def _table(self, data: Any) -> KeyTable:
        if data == self._last[0]:  # Comparing is cheaper than hashing.
            return self._last[1]
        require(type(data) is bytes, "the key table is not binary")
        table = self._tables.get(data) if data else _NO_KEYS
        if table is None:
            if self._cached_bytes > _CACHE_BYTES:
                self._tables.clear()
                self._cached_bytes = 0
            try:
                table = self._tables[data] = parse_table(data)
            except (ValueError, TypeError) as error:
                raise ValueError(f"key table: {error}") from None
            self._cached_bytes += len(data) + _TABLE_OVERHEAD_BYTES
        self._last = data, table
        return table


def _load_states(table: KeyTable, states: Any) -> list[Any]:
    if type(states) is not list or len(states) != len(table.others):
        raise ValueError("the states don't match the key table")
    loaded: list[Any] = []
    for key, reducer in table.others:
        try:
            loaded.append(reducer.load(states[len(loaded)]))
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"key {key[:100]!r}: {error}") from None
    return loaded


def _nonfinite(data: Any) -> dict[str, Sequence[int]]:
    require(type(data) is dict, "the counts of non-finite values are not a map")
    require(len(data) <= MAX_KEYS, f"{len(data)} keys; the limit is {MAX_KEYS}")
    for key, counts in data.items():
        metric_key(key)
        whole = type(counts) is list and all(type(n) is int and 0 <= n <= MAX_WHOLE for n in counts)
        possible = whole and len(counts) == 2 and any(counts)
        require(possible, f"key {key[:100]!r}: impossible counts of non-finite values")
    return dict(data)


def _config(text: Any) -> str:
    require(type(text) is str and len(text) <= MAX_CONFIG_BYTES, "the config is not short text")
    require(not text.startswith(SPARSE_START), "the config is not a mapping")
    try:
        config = parse(text)
    except (ValueError, RecursionError):
        raise ValueError("the config is not readable as JSON") from None
    require(type(config) is dict, "the config is not a mapping")
    return render(config)


def _impossible_block(snapshots: Sequence[Snapshot]) -> str | None:
    """The name of a reducer whose states can't be, among snapshots with one table."""
    table = snapshots[0].table
    joined = b"".join([snapshot.columns for snapshot in snapshots])
    stack = np.frombuffer(joined, WIRE_FLOAT).reshape(len(snapshots), table.width)
    with np.errstate(all="ignore"):
        for reducer, keys, start, stop in table.blocks:
            states = stack[:, start:stop].reshape(len(snapshots), -1, len(keys)).swapaxes(0, 1)
            if not reducer.possible(states):
                return reducer.name
    return None

"""Parquet: a row for each result, and for each field the one type that holds all of its values."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runfold.core.limits import MIB
from runfold.core.result import ABOUT
from runfold.core.stored.text import parse, render, strict_json
from runfold.reader.export.formats.tables import open_output
from runfold.reader.export.sink import RUN, Row, Sink, as_text
from runfold.reader.sources.blocks import are_ints, values_of
from runfold.reader.sources.values import Block, Column

_GROUP_CELLS = 500_000
_GROUP_BYTES = 16 * MIB
_BLOCK_ROWS = 500  # Of those that come one by one, which may hold large items.
_NAMES = pa.list_(pa.string())
_ABOUT_KINDS = {":status": "string", ":time": "double", ":missing": "names", ":conflicts": "names"}
_TYPES = {"json": pa.string(), "names": _NAMES}


class Parquet(Sink):
    """Written on closing: a Parquet file has one schema, and can't be read before its footer.

    Until then its blocks wait in a temporary file.
    """

    def __init__(self, out: str) -> None:
        super().__init__()
        self._file = open_output(out)
        self._held = tempfile.TemporaryFile()  # noqa: SIM115  It lives until `close`.
        self._kinds: dict[str, set[str]] = defaultdict(set)
        self._rows: list[Row] = []  # That are not in a block yet.

    def write(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) >= _BLOCK_ROWS or len(self._rows) * len(row) >= _GROUP_CELLS:
            self._hold_rows()

    def write_block(self, block: Block) -> None:
        for name, column in block.columns.items():
            if name not in ABOUT:
                self._kinds[name] |= _kinds_of(column)
        pickle.dump(block, self._held, pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        self._hold_rows()
        kinds = dict.fromkeys(self._kinds.keys() & {RUN}, "string")
        kinds |= {name: _ABOUT_KINDS.get(name, "int64") for name in ABOUT}
        kinds |= {name: _common_kind(self._kinds[name]) for name in sorted(self._kinds)}
        for name, own in self._kinds.items():
            if kinds[name] == "json" and len(own) > 1:
                self.remarks["stored as JSON text, since the type changes"][name] = 0
        schema = pa.schema([(name, _TYPES.get(kind, kind)) for name, kind in kinds.items()])
        # Fractions seldom repeat, and looking for those that do would take most of the time.
        repeating = [name for name in kinds if name in ABOUT or "double" not in self._kinds[name]]
        with (
            self._file,
            self._held,
            pq.ParquetWriter(self._file, schema, use_dictionary=repeating) as writer,
        ):
            for group in self._groups(kinds, schema):
                writer.write_table(pa.concat_tables(group))

    def _hold_rows(self) -> None:
        if rows := self._rows:
            self._rows = []
            columns = {name: _column_of(name, rows) for name in set[str]().union(*rows)}
            self.write_block(Block(np.array([row[":iteration"] for row in rows]), columns))

    def _groups(self, kinds: dict[str, str], schema: Any) -> Iterator[list[Any]]:
        """Small blocks share a row group."""
        start, end, group = 0, self._held.tell(), list[Any]()
        self._held.seek(0)
        while self._held.tell() < end:
            iterations, columns = pickle.load(self._held)
            rows = len(iterations)
            lacking = Column(np.full(rows, np.nan), np.zeros(rows, bool), {})
            arrays = [_array(name, columns.get(name, lacking), kinds[name]) for name in kinds]
            group.append(pa.table(arrays, schema=schema))
            is_large = self._held.tell() - start >= _GROUP_BYTES
            if is_large or sum(map(len, group)) * len(kinds) >= _GROUP_CELLS:
                yield group
                start, group = self._held.tell(), []
        if group:
            yield group


def _column_of(name: str, rows: list[Row]) -> Column:
    column = Column(np.full(len(rows), np.nan), np.zeros(len(rows), bool), {})
    for at, row in enumerate(rows):
        if name in row:
            if _kind(value := row[name]) in ("whole", "double"):
                column.numbers[at], column.is_number[at] = value, True
            else:
                column.texts[at] = value if name == ":status" else render(value)
    return column


def _kinds_of(column: Column) -> set[str]:
    is_plain = column.is_number.copy()
    is_plain[list(column.texts)] = False
    is_int = are_ints(column.numbers)[is_plain]
    found = {"whole": is_int.any(), "double": not is_int.all()}
    values = (parse(text) for text in set(column.texts.values()) if text != "null")
    return {kind for kind, is_there in found.items() if is_there} | set(map(_kind, values))


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        # A whole float is stored without its `.0`, so a small int may have been one.
        return "whole" if abs(value) <= 10**16 and float(value) == value else _large(value)
    return "double" if isinstance(value, float) else "string" if isinstance(value, str) else "json"


def _large(value: int) -> str:
    return "int64" if -(2**63) <= value < 2**63 else "json"


def _common_kind(kinds: set[str]) -> str:
    if kinds <= {"whole", "double"}:
        return "double"
    if kinds <= {"whole", "int64"}:
        return "int64"
    return next(iter(kinds)) if len(kinds) == 1 else "json"


def _array(name: str, column: Column, kind: str) -> Any:
    if kind in ("double", "int64") and not column.texts:
        mask = None if column.is_number.all() else ~column.is_number
        return pa.array(column.numbers + 0.0, mask=mask).cast(kind)  # With no negative zero.
    values = values_of(name, column, [] if kind == "names" else None)
    if name not in ABOUT and (convert := _CONVERSIONS.get(kind)):
        values = [None if value is None else convert(value) for value in values]
    return pa.array(values, _TYPES.get(kind, kind))


_CONVERSIONS: dict[str, Any] = {"double": float, "string": as_text, "json": strict_json}

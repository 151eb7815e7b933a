"""CSV, JSON Lines and Parquet: a row for each result."""

import csv
import io
import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from runfold.config.extras import import_extra
from runfold.core.limits import MIB
from runfold.core.result import ABOUT
from runfold.core.stored.text import render, strict_json
from runfold.reader.export.sink import ExportError, Row, Sink, as_text

STANDARD_OUTPUT = "-"

_GROUP_CELLS = 500_000
_GROUP_BYTES = 16 * MIB
# Where a spreadsheet may start a cell: many locales split at `;`, whatever the quotes say. A `'`
# that was there already gains one too, so that two headers never become the same.
_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=\s*[=+\-@＝＋－＠'])|^(?=[\t\r\n])")


def _open(out: str) -> BinaryIO:
    if out == STANDARD_OUTPUT:
        return open(sys.stdout.fileno(), "wb", closefd=False)
    path = Path(out).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


class JsonLines(Sink):
    """A line of strict JSON for each row, written as it comes."""

    def __init__(self, out: str) -> None:
        super().__init__()
        self._file = _open(out)

    def write(self, row: Row) -> None:
        self._file.write(strict_json(row).encode() + b"\n")

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class _HeldRows:
    """Rows that wait in a temporary file, since the last of them may still bring a new column."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  It lives until `close`.
        self._keys: set[str] = set()
        self.size = 0

    @property
    def columns(self) -> list[str]:
        return [*ABOUT, *sorted(self._keys.difference(ABOUT))]

    def add(self, row: Row) -> None:
        self._keys.update(row)
        self.size += self._file.write(json.dumps(row).encode() + b"\n")

    def rows(self, start: int = 0) -> Iterator[tuple[Row, int]]:
        """Those added since `size` was `start`, each with its size in bytes."""
        self._file.seek(start)
        while start < self.size:
            line = self._file.readline()
            yield json.loads(line), len(line)
            start += len(line)

    def close(self) -> None:
        self._file.close()


class Csv(Sink):
    """Rewritten from the top whenever a new key widens its header."""

    def __init__(self, out: str, *, follow: bool) -> None:
        super().__init__()
        self._file = io.TextIOWrapper(_open(out), encoding="utf-8", newline="")
        if follow and (out == STANDARD_OUTPUT or not self._file.seekable()):
            self._file.close()
            raise ExportError("CSV needs a file to follow a run, as a new key changes its header")
        self._held = _HeldRows()
        self._header: list[str] = []
        self._written = 0  # Bytes of `_held`.

    def write(self, row: Row) -> None:
        self._held.add(row)

    def flush(self) -> None:
        writer, columns = csv.writer(self._file), self._held.columns
        if columns != self._header:
            if self._header:
                self._file.seek(0)
                self._file.truncate()
            self._header, self._written = columns, 0
            writer.writerow(map(_cell, columns))
        rows = self._held.rows(self._written)
        writer.writerows([_cell(row.get(name)) for name in columns] for row, _ in rows)
        self._written = self._held.size
        self._file.flush()

    def close(self) -> None:
        with self._file:
            self.flush()
        self._held.close()


def _cell(value: object) -> str:
    if value is None:
        return ""
    return render(value) if isinstance(value, int | float) else _FORMULA.sub("'", as_text(value))


class Parquet(Sink):
    """Written on closing: a Parquet file has one schema, and can't be read before its footer."""

    def __init__(self, out: str) -> None:
        super().__init__()
        self._arrow = import_extra("pyarrow", extra="parquet")
        self._parquet = import_extra("pyarrow.parquet", extra="parquet")
        self._file = _open(out)
        self._held = _HeldRows()
        self._kinds: dict[str, set[str]] = defaultdict(set)

    def write(self, row: Row) -> None:
        self._held.add(row)
        for name, value in row.items():
            if value is not None:
                self._kinds[name].add(_kind(value))

    def close(self) -> None:
        arrow = self._arrow
        names = arrow.list_(arrow.string())
        about = {":status": "string", ":time": "double", ":missing": names, ":conflicts": names}
        types = {name: about.get(name, "int64") for name in ABOUT}
        types |= {name: _type(self._kinds[name]) for name in self._held.columns[len(ABOUT) :]}
        schema = arrow.schema([(n, "string" if t == "json" else t) for n, t in types.items()])
        for name, kinds in self._kinds.items():
            if types[name] == "json" and len(kinds) > 1:
                self.remarks["stored as JSON text, since the type changes"][name] = 0
        with self._file, self._parquet.ParquetWriter(self._file, schema) as writer:
            for rows in self._groups(len(types)):
                columns = {name: _column(rows, name, kind) for name, kind in types.items()}
                writer.write_table(arrow.table(columns, schema=schema))
        self._held.close()

    def _groups(self, width: int) -> Iterator[list[Row]]:
        rows, held_bytes = [], 0
        for row, size in self._held.rows():
            rows.append(row)
            held_bytes += size
            if len(rows) * width >= _GROUP_CELLS or held_bytes >= _GROUP_BYTES:
                yield rows
                rows, held_bytes = [], 0
        if rows:
            yield rows


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        # A whole float is stored without its `.0`, so a small int may have been one.
        return "whole" if abs(value) <= 10**16 and float(value) == value else _large(value)
    return "double" if isinstance(value, float) else "string" if isinstance(value, str) else "json"


def _large(value: int) -> str:
    return "int64" if -(2**63) <= value < 2**63 else "json"


def _type(kinds: set[str]) -> str:
    """The one type that holds all of a column's values exactly."""
    if kinds <= {"whole", "double"}:
        return "double"
    if kinds <= {"whole", "int64"}:
        return "int64"
    return next(iter(kinds)) if len(kinds) == 1 else "json"


def _column(rows: list[Row], name: str, kind: object) -> list[Any]:
    values = [row.get(name) for row in rows]
    convert = _CONVERSIONS.get(kind)
    return [None if value is None else convert(value) for value in values] if convert else values


_CONVERSIONS: dict[object, Any] = {"double": float, "string": as_text, "json": strict_json}

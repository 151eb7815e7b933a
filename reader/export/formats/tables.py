"""CSV and JSON Lines: a row for each result."""

import csv
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from runfold.core.result import ABOUT
from runfold.core.stored.text import render, strict_json
from runfold.reader.export.sink import RUN, ExportError, Row, Sink, as_text

STANDARD_OUTPUT = "-"

# Where a spreadsheet may start a cell: many locales split at `;`, whatever the quotes say. A `'`
# that was there already gains one too, so that two headers never become the same.
_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=\s*[=+\-@＝＋－＠'])|^(?=[\t\r\n])")


def open_output(out: str) -> BinaryIO:
    if out == STANDARD_OUTPUT:
        return open(sys.stdout.fileno(), "wb", closefd=False)
    path = Path(out).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


class JsonLines(Sink):
    """A line of strict JSON for each row, written as it comes."""

    def __init__(self, out: str) -> None:
        super().__init__()
        self._file = open_output(out)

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
        return [*self._keys & {RUN}, *ABOUT, *sorted(self._keys - {RUN, *ABOUT})]

    def add(self, row: Row) -> None:
        self._keys.update(row)
        self.size += self._file.write(json.dumps(row).encode() + b"\n")

    def rows(self, start: int = 0) -> Iterator[Row]:
        """Those added since `size` was `start`."""
        self._file.seek(start)
        while start < self.size:
            line = self._file.readline()
            yield json.loads(line)
            start += len(line)

    def close(self) -> None:
        self._file.close()


class Csv(Sink):
    """Rewritten from the top whenever a new key widens its header."""

    def __init__(self, out: str, *, follow: bool) -> None:
        super().__init__()
        self._file = io.TextIOWrapper(open_output(out), encoding="utf-8", newline="")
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
        writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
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

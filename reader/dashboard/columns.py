"""Some fields of all of a run's iterations, read once and then kept up to date.

Files give a whole column at once. A long run in Redis alone takes seconds, so it is read in even
samples, each of which makes the charts finer. A cell is read again only when it has changed.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import Column, Flags, Floats, Iterations, Span

NONFINITE = ":nonfinite_workers"

_ITERATION = ":iteration"
_SAMPLE_ROWS = 512
_FLAGS = {"true": 1.0, "false": 0.0, "partial": 1.0, "complete": 0.0}


@dataclass
class _CachedColumn:
    """One field as it is charted, and which of its rows are yet to be read."""

    values: Floats  # NaN where there is no number, and inf for a stored nan, inf or -inf.
    unread: Flags


class ColumnCache:
    """The fields that a run's charts need, each with a row for every iteration. Not thread-safe."""

    def __init__(self, run: StoredRun) -> None:
        self.iterations: Iterations = np.empty(0, np.int64)
        self.resumed_from: list[int | None] = []  # Of each attempt.
        self._run = run
        self._columns: dict[str, _CachedColumn] = {}  # The least recently used first.
        self._version: str | None = None

    def __getitem__(self, field: str) -> Floats:
        """A field that `read` was given, with a place for each of `iterations`."""
        return self._columns[field].values

    @property
    def size_bytes(self) -> int:
        cells = sum(each.values.nbytes + each.unread.nbytes for each in self._columns.values())
        return self.iterations.nbytes + cells

    def catch_up(self) -> bool:
        """Forgets what has changed since the last call. True if anything has."""
        version, spans = self._run.changes(self._version)
        if not spans:
            return False
        outline = self._run.outline()
        self._replace(spans, self._run.iterations(spans), outline.removed_through)
        self._version, self.resumed_from = version, outline.resumed_from
        return True

    def read(self, fields: Iterable[str], budget_s: float) -> float:
        """Reads more of `fields`, and returns the share of iterations that is now complete.

        A field that is new gets one sample, so that its chart shows at once. Otherwise reading
        goes on for `budget_s`.
        """
        give_up_at, count = time.monotonic() + budget_s, len(self.iterations)
        wanted = {}
        for field in dict.fromkeys(fields):
            if (column := self._columns.pop(field, None)) is None:
                column, give_up_at = (
                    _CachedColumn(np.full(count, np.nan), np.ones(count, bool)),
                    0.0,
                )
            wanted[field] = self._columns[field] = column
        while lacking := {field: each for field, each in wanted.items() if each.unread.any()}:
            rows = np.flatnonzero(np.logical_or.reduce([each.unread for each in lacking.values()]))
            sample = _sample(rows, self._run.in_columns(self.iterations[rows]))
            self._fetch(lacking, sample)
            if time.monotonic() >= give_up_at:
                return 1 - (len(rows) - len(sample)) / count
        return 1.0

    def shrink(self, limit_bytes: int, spared: Iterable[str]) -> None:
        """Drops the fields that were used longest ago."""
        kept = set(spared)
        for field in [field for field in self._columns if field not in kept]:
            if self.size_bytes <= limit_bytes:
                return
            del self._columns[field]

    def _replace(self, spans: Sequence[Span], listed: Iterations, removed_through: int) -> None:
        """Within `spans`, the iterations are now those `listed`, and are unread."""
        stays = self.iterations > removed_through
        for start, stop in spans:
            end = None if stop is None else self.iterations.searchsorted(stop - 1, "right")
            stays[self.iterations.searchsorted(start) : end] = False
        places = self.iterations[stays].searchsorted(listed)
        self.iterations = np.insert(self.iterations[stays], places, listed)
        for column in self._columns.values():
            column.values = np.insert(column.values[stays], places, np.nan)
            column.unread = np.insert(column.unread[stays], places, True)

    def _fetch(self, columns: dict[str, _CachedColumn], rows: NDArray[np.intp]) -> None:
        iterations = self.iterations[rows]
        read = self._run.columns(iterations, [field for field in columns if field != _ITERATION])
        for field, column in columns.items():
            is_known = field == _ITERATION
            column.values[rows] = iterations if is_known else _charted(field, read[field])
            column.unread[rows] = False


def _charted(field: str, column: Column) -> Floats:
    """A bool or a `:status` is 0 or 1, and a list of those who sent NaNs is 1."""
    values = np.where(column.is_number & ~np.isfinite(column.numbers), np.inf, column.numbers)
    is_all_text = len(column.texts) == len(values) and not column.is_number.any()
    if is_all_text and len(texts := set(column.texts.values())) == 1:
        return np.full(len(values), _flag(field, texts.pop()))  # As `:status` mostly is.
    for row, text in column.texts.items():
        if not math.isfinite(values[row]):  # A large whole number has its digits there too.
            values[row] = _flag(field, text)
    return values


def _flag(field: str, text: str) -> float:
    return 1.0 if field.endswith(NONFINITE) else _FLAGS.get(text, math.nan)


def even_sample(values: NDArray[Any], most: int) -> NDArray[Any]:
    """It has both ends, so that a chart spans its axis."""
    return values[np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(np.intp)]


def _sample(rows: NDArray[np.intp], is_quick: Flags) -> NDArray[np.intp]:
    """The quick ones, and an even sample of the rest."""
    is_chosen = is_quick.copy()
    is_chosen[even_sample(np.flatnonzero(~is_quick), _SAMPLE_ROWS)] = True
    return rows[is_chosen]

"""A run's files, read for an aggregator that must not wait long for them."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.aggregator.tiers import job
from runfold.config.history import HistoryAddress
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.tiers import HistoryMark
from runfold.history.errors import Cause, HistoryError
from runfold.history.manifest import Manifest, Part

if TYPE_CHECKING:
    from runfold.history.rows import Rows

_PARTS_KEPT = 2  # Of each table: an iteration's own, and the one before it.
_KEPT_S = 10.0
_RETRY_S = 1.0


class _Fetched(NamedTuple):
    """The newest save and, unless that has replaced it, the file that was asked for."""

    manifest: Manifest
    table: str
    part: Part | None
    rows: "Rows | None"


class Files:
    """Reads one file at a time in the background, and keeps the last few.

    A read raises `HistoryError` after `patience_s`. The work goes on, so a later try may succeed.
    """

    def __init__(
        self,
        address: HistoryAddress,
        keys: RunKeys,
        mark: HistoryMark,
        while_waiting: Callable[[], None],
    ) -> None:
        self.patience_s = job.LONGEST_WAIT_S
        self.fault: HistoryError | None = None  # Of the last read.
        self._address, self._keys, self._mark = address, keys, mark
        self._while_waiting = while_waiting
        self._manifest: Manifest | None = None
        self._rows: dict[str, dict[Part, Rows]] = {}  # By table, the last used last.
        self._iterations: dict[Part, NDArray[np.int64]] = {}  # Small, so they are all kept.
        self._job: Future[_Fetched] | None = None
        self._began = self._used = 0.0

    def take(self, manifest: Manifest) -> None:
        """Reads go to this save from now on, unless a later one is known."""
        known = self._manifest
        if known is None or manifest.serial >= known.serial or manifest.origin != known.origin:
            self._manifest = manifest
            parts = {part for table in manifest.tables.values() for part in table}
            self._iterations = {p: own for p, own in self._iterations.items() if p in parts}

    def forget_unused(self) -> None:
        """Also the fault of a read that nobody has asked for again."""
        if time.monotonic() > self._used + _KEPT_S:
            self._rows.clear()
            self.fault = None
            self._job = None if self._job and self._job.done() else self._job

    def rows(self, table: str, first: int, last: int) -> "Rows | None":
        """Those from `first` to `last` that the file with `first` has."""
        while (part := self._part(table, first, False)) and part.first <= last:
            if (rows := self._read(table, part)) is not None:
                start, stop = np.searchsorted(rows.iterations, [first, last + 1]).tolist()
                return rows.slice(start, stop)
        return None

    def iterations(
        self, table: str, first: int, last: int, count: int, descends: bool = False
    ) -> Iterator[list[int]]:
        """Pages of those that a table has. Each page lies in one file, in the order asked for."""
        while first <= last and (part := self._part(table, last if descends else first, descends)):
            if part.last < first or part.first > last:
                return
            listed: range | NDArray[np.int64] | None = self._iterations.get(part)
            if part.iterations == part.last - part.first + 1:
                listed = range(part.first, part.last + 1)
            if listed is None:
                self._read(table, part)
                continue
            start, stop = bisect_left(listed, first), bisect_right(listed, last)
            if start == stop:
                return
            if descends:
                page = list(map(int, listed[max(start, stop - count) : stop][::-1]))
                last = page[-1] - 1
            else:
                page = list(map(int, listed[start : min(stop, start + count)]))
                first = page[-1] + 1
            yield page

    def _part(self, table: str, iteration: int, descends: bool) -> Part | None:
        """The file with an iteration, or else the next one in that direction."""
        while self._manifest is None:
            self._fetch(table, None)
        parts = self._manifest.tables.get(table, [])
        if descends:
            at = bisect_right(parts, iteration, key=attrgetter("first")) - 1
        else:
            at = bisect_left(parts, iteration, key=attrgetter("last"))
        return parts[at] if 0 <= at < len(parts) else None

    def _read(self, table: str, part: Part) -> "Rows | None":
        """None if it was not in memory. Look for the file again then, as it may be replaced."""
        kept, self._used = self._rows.setdefault(table, {}), time.monotonic()
        if part not in kept:
            self._fetch(table, part)
            return None
        kept[part] = kept.pop(part)
        return kept[part]

    def _fetch(self, table: str, part: Part | None) -> None:
        now = self._used = time.monotonic()
        if self._job is None:
            if self.fault and now < self._began + _RETRY_S:
                raise self.fault.with_traceback(None)
            work = partial(_fetch, self._address, self._keys, self._mark, table, part)
            self._job, self._began = job.start(work), now
        if not job.ends_within(self._job, self._began + self.patience_s - now, self._while_waiting):
            slow = HistoryError(str(self._address), Cause.UNREACHABLE, "it does not answer")
            self.fault = slow if time.monotonic() > self._began + _KEPT_S else self.fault
            raise slow
        ended, self._job, self._used = self._job, None, time.monotonic()
        try:
            self._keep(ended.result())
        except HistoryError as error:
            self.fault, self._began = error, time.monotonic()
            raise
        self.fault = None

    def _keep(self, fetched: _Fetched) -> None:
        manifest, table, part, rows = fetched
        self.take(manifest)
        if part is None or rows is None:
            return
        kept = self._rows.setdefault(table, {})
        kept[part] = rows
        if len(kept) > _PARTS_KEPT:
            del kept[next(iter(kept))]
        if part.iterations <= part.last - part.first:
            self._iterations[part] = np.unique(rows.iterations)


def _fetch(
    address: HistoryAddress, keys: RunKeys, mark: HistoryMark, table: str, part: Part | None
) -> _Fetched:
    from runfold.history.folder import History
    from runfold.history.rows import Rows

    saved = History(address, keys.prefix).run(keys.run)
    saved.require(mark)
    while part and part in saved.manifest.tables.get(table, ()):
        try:
            rows = Rows.joined(saved.read_part(table, part)).by_iteration()
        except HistoryError:
            if part in saved.refresh().tables.get(table, ()):
                raise
        else:
            return _Fetched(saved.manifest, table, part, rows)
    return _Fetched(saved.manifest, table, None, None)

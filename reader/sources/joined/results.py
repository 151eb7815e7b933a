"""A run's results as they stand: from its history where that has them, and else from Redis."""

import heapq
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from runfold.core.result import Result
from runfold.history.errors import HistoryError
from runfold.history.rows import Curve
from runfold.reader.sources.blocks import column_at, merged, only
from runfold.reader.sources.files.saved_results import SavedResults
from runfold.reader.sources.hashes import Hash, as_block, as_result
from runfold.reader.sources.joined.tiers import Tiers
from runfold.reader.sources.redis.stored_results import StoredResults, page_size
from runfold.reader.sources.redis.tiers import Split
from runfold.reader.sources.values import Block, Column, Flags, Iterations, Selects, Span

_FEW = 200  # Results. Redis gives this many sooner than a file does.
_NONE: Iterations = np.empty(0, np.int64)


def _union(some: Iterations, others: Iterations) -> Iterations:
    """As `np.union1d`, which takes many times as long since it can't know that both are sorted."""
    both = np.sort(np.concatenate([some, others]), kind="stable")
    is_first: Flags = np.diff(both, prepend=-1) != 0
    return both[is_first]


class _Plan(NamedTuple):
    """Where each of a span's results is to be read."""

    in_redis: Iterations
    in_files: Iterations
    saved: SavedResults | None

    @property
    def files_span(self) -> Span:
        return Span(int(self.in_files[0]), int(self.in_files[-1]) + 1)


class JoinedResults:
    """`Results`. Files are far quicker to read in bulk, so they also serve what Redis still has."""

    def __init__(self, stored: StoredResults, tiers: Tiers) -> None:
        self._stored = stored
        self._tiers = tiers

    def iterations(self, spans: Sequence[Span]) -> Iterations:
        listed = self._stored.iterations(spans)
        if not spans:
            return listed
        split = self._tiers.split(Span(spans[0].start, spans[-1].stop))
        return _union(listed, self._left(split, spans, listed))

    def newest(self, count: int) -> list[int]:
        listed = np.array(self._stored.newest(count), np.int64)
        span = Span(int(listed[0]) if len(listed) == count else 0)
        left = self._left(self._tiers.split(span), [span], listed)
        return list(np.union1d(listed, left)[-count:].tolist())

    def count(self) -> int:
        count, split = self._stored.count(), self._tiers.split(Span(0, 0))
        return len(self.iterations([Span()])) if split.left.length else count

    def result(self, iteration: int) -> Result | None:
        if (found := self._stored.result(iteration)) is not None or not 0 <= iteration < 2**63:
            return found
        return as_result(self._saved_hashes(np.array([iteration])).get(iteration, {}))

    def results(self, span: Span, selects: Selects | None) -> Iterator[Result]:
        plan = self._plan(span)
        found = (as_result(each, selects) for page in self._pages(plan.in_redis) for each in page)
        live = (result for result in found if result is not None)
        return heapq.merge(live, self._saved_results(plan, selects), key=attrgetter("iteration"))

    def blocks(self, span: Span, selects: Selects | None) -> Iterator[Block]:
        plan = self._plan(span)
        rest = plan.in_redis
        for block in self._saved_blocks(plan, selects):
            first, last = rest.searchsorted(block.iterations[[0, -1]])
            yield from self._live_blocks(rest[:first], selects)
            yield merged([block, *self._live_blocks(rest[first:last], selects)])
            rest = rest[last:]
        yield from self._live_blocks(rest, selects)

    def columns(self, iterations: Iterations, fields: Sequence[str]) -> dict[str, Column]:
        pieces: list[tuple[Iterations, dict[str, Column]]] = []
        rest = iterations
        if len(rest) > _FEW:
            split = self._tiers.split(Span(0, 0), with_unsaved=True)
            is_saved = split.is_saved(rest) | (not split.has_state)
            try:
                pieces += self._saved_columns(split, rest[is_saved], fields)
            except HistoryError as error:
                self._detour(error, split, rest)
            rest = rest[~is_saved] if pieces else rest
        live = self._stored.columns(rest, [":iteration", *fields])
        pieces.append((rest, live))
        if len(lacking := rest[~live[":iteration"].is_number]):
            split = self._tiers.split(Span(int(lacking[0]), int(lacking[-1]) + 1))
            pieces += self._saved_columns(split, lacking[split.has_left(lacking)], fields)
        return {
            field: column_at(
                iterations, [Curve(own, *read[field]) for own, read in pieces if len(own)]
            )
            for field in fields
        }

    def in_columns(self, iterations: Iterations) -> Flags:
        split = self._tiers.split(Span(0, 0), with_unsaved=True)
        is_there = split.is_saved(iterations) | split.has_left(iterations)
        try:
            return is_there & (is_there.any() and self._tiers.files(split) is not None)
        except HistoryError:  # Reading them says so.
            return np.zeros(len(iterations), bool)

    def latest(self, suffix: str) -> Result | None:
        if (found := self._stored.latest(suffix)) is not None:
            return found
        whole = None if self._tiers.split(Span(0, 0)).has_state else self._tiers.whole()
        return SavedResults(whole.files).latest(suffix) if whole else None

    def _left(self, split: Split, spans: Sequence[Span], listed: Iterations) -> Iterations:
        """Those that history has, where Redis may lack some. Otherwise history is not touched."""
        spans = [span.within(split.left) for span in spans]
        spans = [span for span in spans if span.length > span.holds_each(listed).sum()]
        if not spans or (files := self._tiers.files(split)) is None:
            return _NONE
        found = SavedResults(files).iterations(spans)
        return found[split.has_left(found)]

    def _plan(self, span: Span) -> _Plan:
        listed = self._stored.iterations([span])
        split = self._tiers.split(span, with_unsaved=len(listed) > _FEW)
        left = np.setdiff1d(self._left(split, [span], listed), listed, assume_unique=True)
        is_saved, files = split.is_saved(listed), None
        try:
            files = self._tiers.files(split) if len(left) or is_saved.any() else None
        except HistoryError as error:
            if len(left):
                raise
            self._tiers.note_detour(error)
        if files is None:
            return _Plan(listed, _NONE, None)
        return _Plan(listed[~is_saved], np.union1d(left, listed[is_saved]), SavedResults(files))

    def _saved_results(self, plan: _Plan, selects: Selects | None) -> Iterator[Result]:
        if plan.saved is None:
            return
        wanted, done = set(plan.in_files.tolist()), -1
        try:
            for result in plan.saved.results(plan.files_span, selects):
                if (done := result.iteration) in wanted:
                    yield result
        except HistoryError as error:
            rest = plan.in_files[plan.in_files > done]
            self._detour(error, self._tiers.split(Span(0, 0)), rest)
            found = (as_result(each, selects) for page in self._pages(rest) for each in page)
            yield from (result for result in found if result is not None)

    def _saved_blocks(self, plan: _Plan, selects: Selects | None) -> Iterator[Block]:
        if plan.saved is None:
            return
        rest = plan.in_files
        try:
            for whole in plan.saved.blocks(plan.files_span, selects):
                block = only(whole, np.isin(whole.iterations, rest))
                if len(block.iterations):
                    rest = rest[rest > block.iterations[-1]]
                    yield block
        except HistoryError as error:
            self._detour(error, self._tiers.split(Span(0, 0)), rest)
            yield from self._live_blocks(rest, selects)

    def _detour(self, error: HistoryError, split: Split, iterations: Iterations) -> None:
        """Raises, unless Redis can stand in for the file that failed."""
        if split.has_left(iterations).any():
            raise error
        self._tiers.note_detour(error)

    def _saved_columns(
        self, split: Split, iterations: Iterations, fields: Sequence[str]
    ) -> list[tuple[Iterations, dict[str, Column]]]:
        files = self._tiers.files(split) if len(iterations) else None
        return [(iterations, SavedResults(files).columns(iterations, fields))] if files else []

    def _live_blocks(self, iterations: Iterations, selects: Selects | None) -> Iterator[Block]:
        blocks = (as_block(page, selects) for page in self._pages(iterations))
        return (block for block in blocks if len(block.iterations))

    def _pages(self, iterations: Iterations) -> Iterator[list[Hash]]:
        """Of iterations that Redis has listed. Any may have left it since."""
        page: list[Hash] = []
        while len(iterations):
            own, iterations = np.split(iterations, [page_size(page)])
            page = self._stored.hashes(own.tolist())
            if not all(page):
                saved = self._saved_hashes(own[[not each for each in page]])
                page = [
                    each or saved.get(n, {}) for n, each in zip(own.tolist(), page, strict=True)
                ]
            yield page

    def _saved_hashes(self, lacking: Iterations) -> dict[int, Hash]:
        """For those that Redis has just been found to lack."""
        span = Span(int(lacking[0]), int(lacking[-1]) + 1)
        split = self._tiers.split(span)
        wanted = set(lacking[split.has_left(lacking)].tolist())
        if not wanted or (files := self._tiers.files(split)) is None:
            return {}
        return {
            iteration: {name.encode(): text.encode() for name, text in stored.items()}
            for iteration, stored in files.hashes(*span)
            if iteration in wanted
        }

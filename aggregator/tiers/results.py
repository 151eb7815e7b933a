"""A run's results in both tiers, for the parts of an aggregator that know of only one.

Looking reads through to history. Whatever is to change is first brought back into Redis, whole.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from heapq import merge
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import TypeVar

from runfold.aggregator import changes as change
from runfold.aggregator.publish.latest import Latest
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.results import PAGE, ResultStore
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import PAGE_FIELDS, TierStore
from runfold.aggregator.tiers import job
from runfold.aggregator.tiers.files import Files
from runfold.core.stored.records import Layer, Stack, Totals
from runfold.core.stored.tiers import HistoryMark, SavedRecords
from runfold.history.errors import HistoryError
from runfold.history.names import RECORDS, RESULTS

T = TypeVar("T")

_BRIEF_S = 0.05
_COMMIT_WORDS = 50_000
_iteration_of = attrgetter("iteration")


class TieredResults(ResultStore):
    """It asks history only about iterations up to the mark, so most runs never ask at all.

    A call that returns None or False where history is slow or away waits only briefly. The others
    wait long, and raise `HistoryError`.
    """

    def __init__(self, store: Store, mark: HistoryMark, files: Files | None) -> None:
        super().__init__(store.server, store.keys)
        self.wanted: set[int] = set()  # Of the last preparation. They must stay until it is done.
        self.fields_back = 0  # How much has come back.
        self._store, self._tiers, self._mark = store, TierStore(store), mark
        self._opened = files
        self._brief_s = _BRIEF_S

    @contextmanager
    def patiently(self) -> Iterator[None]:
        self._brief_s = job.LONGEST_WAIT_S
        try:
            yield
        finally:
            self._brief_s = _BRIEF_S

    # Bringing back

    def prepare(self, iterations: Sequence[int]) -> bool:
        """Makes sure that these, in rising order, can be changed without a wait for history."""
        if self._mark.left_through < 0:
            return True
        with self._briefly():
            self.bring_back(iterations)
            self.totals_down_from(iterations[0] - 1, 1)
            self.totals_down_from(iterations[0], 2)
            return True
        return False

    def prepare_new(self, iterations: Sequence[int]) -> set[int]:
        """The same for those past the highest result, in pages. Returns the ones that are ready."""
        ready = {each for each in iterations if not self._mark.has_left(each)}
        for _, near in groupby(filter(self._mark.has_left, iterations), lambda n: n // PAGE):
            with self._briefly():
                self.bring_back(page := list(near))
                ready.update(page)
        return ready

    def prepare_page(self, first: int, most: int) -> list[int] | None:
        """The same for the next results, which it returns."""
        if self._mark.left_through < 0:
            return self.iterations_from(first, most)
        page = None
        with self._briefly():
            page = self.iterations_from(first, self._fitting(most))
        return page if not page or self.prepare(page) else None

    def reach(self, first: int) -> None:
        """Reads what a rewrite from an iteration begins with, if that has left. Changes nothing."""
        if self._mark.left_through >= 0:
            Latest(self).rewind(first - 1)  # A seldom logged key may take it far back.
            self.totals_down_from(first - 1, 1)
            self.stacks_from(first)

    def bring_back(self, iterations: Sequence[int]) -> None:
        """It commits as it goes, so what it has done lasts if history stops answering."""
        self.wanted = wanted = set(iterations)
        if not self._mark.has_left(iterations[0]):
            return
        if not (away := wanted - self._here(iterations[0], iterations[-1])):
            return
        commit = Commit(self._keys)
        try:
            for records in self._left(min(away), max(away)):
                if records.iteration in away:
                    commit.add(change.BringBack(records, self._saved_result(records.iteration)))
                if commit.size > _COMMIT_WORDS:
                    self._apply(commit)
                    commit = Commit(self._keys)
        except HistoryError:
            self._apply(commit)
            raise
        self._apply(commit)

    def _apply(self, commit: Commit) -> None:
        if not commit.is_empty:
            self.fields_back += commit.size // 2
            self._store.apply(commit, {})

    # Reading through

    def layers_at_hand(self, iteration: int) -> list[Layer] | None:
        layers = super().layers_at_hand(iteration)
        if layers or not self._mark.has_left(iteration):
            return layers
        with self._briefly():
            return next((each.stack.layers for each in self._left(iteration, iteration)), [])
        return None

    def has_left(self, iteration: int) -> bool:
        """Whether Redis may lack it."""
        return self._mark.has_left(iteration)

    def stacks_at_hand_from(self, first: int, through: float) -> list[Stack] | None:
        with self._briefly():
            return self.stacks_from(first, through)
        return None

    def stacks_from(self, first: int, through: float = math.inf) -> list[Stack]:
        here = [each for each in super().stacks_from(first) if each.iteration <= through]
        if not self._mark.has_left(first):
            return here
        last = (
            here[-1].iteration if len(here) == PAGE else int(min(self._mark.left_through, through))
        )
        left = (each.stack for each in self._left(first, last))
        return list(islice(merge(here, left, key=_iteration_of), self._fitting(PAGE)))

    def stacks_at_hand_down_from(self, last: int) -> Iterator[list[Stack]]:
        def left(first: int, last: int) -> Iterator[Stack]:
            return (each.stack for each in self._left(first, last, descends=True))

        pages = self._down_from(last, super().stacks_at_hand_down_from, left, _iteration_of)
        while True:
            page = None
            with self._briefly():
                page = next(pages, None)
            if not page:
                return
            yield page

    def iterations_from(self, first: int, count: int) -> list[int]:
        here = super().iterations_from(first, count)
        last = here[-1] if len(here) == count else self._mark.left_through
        return list(islice(_distinct(merge(here, self._left_results(first, last))), count))

    def iterations_down_from(self, last: int) -> Iterator[list[int]]:
        def left(first: int, last: int) -> Iterator[int]:
            return self._left_results(first, last, descends=True)

        pages = self._down_from(last, super().iterations_down_from, left, int)
        return (list(_distinct(iter(page))) for page in pages)

    def result(self, iteration: int) -> dict[str, str]:
        found = super().result(iteration)
        if found or not any(True for _ in self._left_results(iteration, iteration)):
            return found
        return self._saved_result(iteration)

    def newest_at_hand(self, first: int, last: int, most: int) -> dict[int, dict[str, str]] | None:
        """Some of the highest results from `first` to `last`; none only if there are none."""
        with self._briefly():
            page = [n for n in next(self.iterations_down_from(last), [])[:most] if n >= first]
            found = self.results(page)
            return {n: fields or self.result(n) for n, fields in found.items()}
        return None

    def fields_present(self, iterations: Sequence[int], names: Sequence[str]) -> list[set[str]]:
        first, last = min(iterations), max(iterations)
        found = dict(zip(iterations, super().fields_present(iterations, names), strict=True))
        if self._mark.has_left(first):
            away, selects = found.keys() - self._here(first, last), set(names).__contains__
            for page in self._files.iterations(RESULTS, first, last, PAGE) if away else ():
                rows = self._files.rows(RESULTS, page[0], page[-1])
                for iteration, fields in rows.with_fields(selects).hashes() if rows else ():
                    if iteration in away:
                        found[iteration] = set(fields)
        return list(found.values())

    def totals_down_from(self, last: int, count: int) -> list[Totals]:
        here, first = super().totals_down_from(last, count), self._mark.first_total
        if first is None:
            return here
        first = here[-1].iteration + 1 if len(here) == count else first
        left = filter(None, (each.totals for each in self._left(first, last, descends=True)))
        return list(islice(merge(here, left, key=_iteration_of, reverse=True), count))

    def _down_from(
        self,
        last: int,
        pages_here: Callable[[int], Iterator[list[T]]],
        left: Callable[[int, int], Iterator[T]],
        iteration_of: Callable[[T], int],
    ) -> Iterator[list[T]]:
        """What lies above the mark comes first and alone, as the caller may need no more."""
        while True:
            here = next(pages_here(last), [])
            page = [each for each in here if not self._mark.has_left(iteration_of(each))]
            if not page:
                first = iteration_of(here[-1]) if len(here) == PAGE else 0
                both = merge(here, left(first, last), key=iteration_of, reverse=True)
                page = list(islice(both, PAGE))
            if not page:
                return
            yield page
            last = iteration_of(page[-1]) - 1

    def _left(self, first: int, last: int, descends: bool = False) -> Iterator[SavedRecords]:
        """The records of the iterations that only history has."""
        if first > (last := min(last, self._mark.left_through)):
            return
        for page in self._files.iterations(RECORDS, first, last, PAGE, descends):
            low, high = sorted((page[0], page[-1]))
            here = self._here(low, high)
            for iteration in page:
                if iteration not in here and (
                    rows := self._files.rows(RECORDS, iteration, iteration)
                ):
                    yield from rows.records()

    def _left_results(self, first: int, last: int, descends: bool = False) -> Iterator[int]:
        """Redis may have some of them too."""
        if first > (last := min(last, self._mark.left_through)):
            return
        for page in self._files.iterations(RESULTS, first, last, PAGE, descends):
            withdrawn = self._tiers.withdrawn(*sorted((page[0], page[-1])))
            yield from (iteration for iteration in page if iteration not in withdrawn)

    def _saved_result(self, iteration: int) -> dict[str, str]:
        rows = self._files.rows(RESULTS, iteration, iteration)
        return next(rows.hashes())[1] if rows else {}

    def _here(self, first: int, last: int) -> set[int]:
        """The iterations of which Redis has the truth, be it that nothing is left of them."""
        stacks = map(_iteration_of, self.stacks_between(first, last))
        return set(chain(stacks, self._tiers.withdrawn(first, last)))

    def _fitting(self, most: int) -> int:
        return max(1, min(most, PAGE_FIELDS // self._tiers.width()))

    @property
    def _files(self) -> Files:
        assert self._opened is not None, "nothing leaves Redis without a history"
        return self._opened

    @contextmanager
    def _briefly(self) -> Iterator[None]:
        """The block ends early if history does not answer at once."""
        if self._opened is None:
            yield
            return
        self._opened.patience_s = self._brief_s
        try:
            with suppress(HistoryError):
                yield
        finally:
            self._opened.patience_s = job.LONGEST_WAIT_S


def _distinct(ordered: Iterator[int]) -> Iterator[int]:
    return (iteration for iteration, _ in groupby(ordered))

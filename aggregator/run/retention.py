"""Letting go: sealing iterations, and removing results past `keep_iterations`."""

import math
from collections.abc import Callable, Sequence

from runfold.aggregator.run.books import Books
from runfold.aggregator.store.run_store import Unsealed
from runfold.config.settings import Settings

_SLACK = 0.95  # Sealing goes a little under the limit, so that it is not needed at every step.
_PAGE = 200


class Retention:
    """Its methods read the store, so all earlier changes must be committed."""

    def __init__(self, books: Books, settings: Settings, commit: Callable[[], None]) -> None:
        self._books = books
        self._settings = settings
        self._commit = commit
        self._oldest = books.store.first_published()

    @property
    def next_seal(self) -> float:
        return math.inf if self._oldest is None else self._oldest + self._settings.seal_after_s

    def note_published(self, time: float) -> None:
        if self._oldest is None:
            self._oldest = time

    def is_over_size(self) -> bool:
        return self._oldest is not None and self._books.state.held_bytes > self._settings.seal_bytes

    def seal(self, now: float, may_seal: Callable[[Unsealed], bool], urgent: bool = False) -> None:
        """Seals what is old, then the oldest while the run is too large, or if `urgent`, half."""
        books, state = self._books, self._books.state
        target = _SLACK * self._settings.seal_bytes if self.is_over_size() else math.inf
        if urgent:
            target = min(target, state.held_bytes / 2)
        aged = now - self._settings.seal_after_s
        spared: list[float] = []
        done = False
        while not done and (page := books.store.unsealed(skip=len(spared))):
            for each in page:
                done = each.published > aged and state.held_bytes <= target
                if done or not may_seal(each):
                    spared.append(each.published)
                    if done:
                        break
                else:
                    self._release(each)
            self._oldest = spared[0] if spared else self._oldest
            self._commit()
        if not spared:
            self._oldest = None

    def seal_these(self, iterations: Sequence[int]) -> None:
        for start in range(0, len(iterations), _PAGE):
            for each in self._books.store.unsealed_among(iterations[start : start + _PAGE]):
                self._release(each)
            self._commit()

    def trim(self, before: float) -> None:
        """Removes the oldest results past `keep_iterations`, but none from `before` on."""
        books, state = self._books, self._books.state
        while (excess := state.published - (self._settings.keep_iterations or state.published)) > 0:
            oldest = [n for n in books.store.iterations_from(0, min(excess, _PAGE)) if n < before]
            if not oldest:
                return
            for each in books.store.unsealed_among(oldest):
                self._release(each)
                books.commit.remove_result(each.iteration)
            state.published -= len(oldest)
            state.floor = max(state.floor, oldest[-1])
            self._commit()

    def _release(self, each: Unsealed) -> None:
        books = self._books
        books.commit.discard(each.ids)
        books.commit.forget_window(each.iteration)
        books.commit.counts["sealed"] += bool(each.ids)
        books.state.held_bytes -= each.record.size
        books.state.held_entries -= len(each.ids)

"""When a change has been left alone for long enough to be exported. Pure."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

_LONGEST_WAIT = 12  # Times `settle_s`. A guest may go on revising an iteration for ever.


class _Change(NamedTuple):
    """Iterations that changed at one time."""

    start: int
    stop: int  # Excluded.
    time: float


class Settling:
    """The changes that wait to be exported, each until it is `settle_s` old."""

    def __init__(self, settle_s: float) -> None:
        self._settle_s = settle_s
        self._changes: list[_Change] = []

    def note(self, spans: Iterable[tuple[int, int]], now: float) -> None:
        self._changes += [_Change(start, stop, now) for start, stop in spans if start < stop]

    def take(self, now: float, next_iteration: int) -> list[tuple[int, int]]:
        """The spans to export now, in order, given the first iteration that is still to come.

        One waits while it changes, and while a new iteration before it does.
        """
        fresh = [each for each in self._changes if now < each.time + self._settle_s]
        overdue_from = now - _LONGEST_WAIT * self._settle_s
        ready, waiting = [], list(fresh)
        for change in sorted(set(self._changes).difference(fresh)):
            first = min(change.start, next_iteration)
            is_held = any(other.start < change.stop and first < other.stop for other in waiting)
            if is_held and change.time > overdue_from:
                waiting.append(change)
            else:
                ready.append((change.start, change.stop))
        self._changes = waiting
        return ready


class Digests:
    """What each iteration was exported as, in 16 bytes an iteration."""

    def __init__(self) -> None:
        self._iterations = array("q")
        self._digests = array("q")

    def update(self, iteration: int, digest: int) -> bool:
        """Returns whether the digest is new."""
        at = bisect_left(self._iterations, iteration)
        if at < len(self._iterations) and self._iterations[at] == iteration:
            is_new, self._digests[at] = self._digests[at] != digest, digest
            return is_new
        self._iterations.insert(at, iteration)
        self._digests.insert(at, digest)
        return True

    def forget_from(self, iteration: int) -> bool:
        """Returns whether there were any."""
        at, count = bisect_left(self._iterations, iteration), len(self._iterations)
        del self._iterations[at:], self._digests[at:]
        return at < count

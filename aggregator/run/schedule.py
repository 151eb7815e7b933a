"""When each window is due to be published. Pure."""

import math
from collections.abc import Iterable, Iterator, Mapping
from heapq import heappop, heappush, heapreplace
from typing import NamedTuple

from runfold.aggregator.run.attendance import Liveness
from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Window
from runfold.core.stored.records import UNNUMBERED

REVISE_EVERY_S = 1.0


class _Wait(NamedTuple):
    """What a window waits for: a start's workers until a deadline, or with none, just a time."""

    start: int | None
    until: float


class Schedule:
    """Finds the windows that are due without looking at the rest, which may be thousands.

    It holds for one verdict. Nothing in it is stored.
    """

    def __init__(self, windows: Mapping[int, Window], roster: Roster, liveness: Liveness) -> None:
        self._windows = windows
        self._roster = roster
        self._liveness = liveness
        self._deadline_s = liveness.settings.deadline_s
        self._unseen = set(windows) - {UNNUMBERED}
        self._waits: dict[int, _Wait] = {}
        # Heaps. An entry that no longer matches its window's wait is dropped at the top.
        self._awaiting: dict[int, list[int]] = {}  # By start.
        self._timers: list[tuple[float, int]] = []

    def note(self, iterations: Iterable[int]) -> None:
        """These have had snapshots."""
        self._unseen.update(iterations)

    def take_due(self, now: float) -> list[int]:
        """The iterations that the caller must now publish, in order."""
        unseen, self._unseen = self._unseen, set()
        due = {n for n in unseen if n in self._windows and self._enter(n, now)}
        due.update(self._timed_out(now))
        for start, heap in list(self._awaiting.items()):
            due.update(self._no_longer_awaited(start, heap, due, now))
        # A guest may be hours ahead of the workers, so its data starts no deadline while one lives.
        if self._awaiting and not self._roster.has_live_worker(now):
            due.update(n for n in self._waits if self._is_old(self._windows[n], now))
        for iteration in due:
            self._waits.pop(iteration, None)
        return sorted(due)

    def take_all(self) -> list[int]:
        self._waits.clear()
        return sorted(self._windows.keys() - {UNNUMBERED})

    def is_stranded(self, now: float) -> bool:
        """Whether guests' snapshots have waited long enough for a worker to name an iteration."""
        roster, window = self._roster, self._windows.get(UNNUMBERED)
        if window is None or roster.has_live_worker(now) or roster.is_being_synced(now):
            return False
        has_ended = not (roster.may_more_join(now) or roster.has_anyone_live(now))
        return has_ended or self._is_old(window, now)

    def _enter(self, iteration: int, now: float) -> bool:
        """Sets what a window waits for. True if there is nothing."""
        wait, before = self._wait_of(iteration, now), self._waits.get(iteration)
        if wait is None:
            return True
        self._waits[iteration] = wait
        if wait.start is not None and (before is None or before.start != wait.start):
            heappush(self._awaiting.setdefault(wait.start, []), iteration)
        if wait.until < math.inf and wait != before:
            heappush(self._timers, (wait.until, iteration))
        return False

    def _wait_of(self, iteration: int, now: float) -> _Wait | None:
        window, lineage, teams = self._windows[iteration], self._roster.lineage, self._roster.teams
        record = window.record
        if unpublished := window.workers.keys() - window.starts_with_layers(lineage):
            lacking = [n for n in unpublished if len(window.workers[n]) < teams[n].expected(now)]
            if not lacking:
                return None
            return _Wait(start := max(lacking), (record.opened or 0) + teams[start].deadline_s)
        host = max(map(lineage.start_of, window.hosts.values()), default=0)
        attempt = lineage.tree.attempt_of(host)
        if window.workers or not window.fresh or lineage.shown(window.layers, iteration, attempt):
            return _Wait(None, record.written + REVISE_EVERY_S)
        return _Wait(host, math.inf)

    def _timed_out(self, now: float) -> Iterator[int]:
        while self._timers:
            until, iteration = self._timers[0]
            wait = self._waits.get(iteration)
            if wait is None or wait.until != until:
                heappop(self._timers)
            elif now < until:
                return
            elif wait.start is None or not self._liveness.is_patient(now):
                yield heappop(self._timers)[1]
            else:
                self._waits[iteration] = wait._replace(until=self._liveness.patient_until)
                heapreplace(self._timers, (self._liveness.patient_until, iteration))

    def _no_longer_awaited(
        self, start: int, heap: list[int], due: set[int], now: float
    ) -> list[int]:
        passed: list[int] = []
        while heap:
            wait = self._waits.get(iteration := heap[0])
            if wait and wait.start == start and iteration not in due:
                if self._is_awaited(start, iteration, now):
                    return passed
                passed.append(iteration)
            heappop(heap)
        del self._awaiting[start]
        return passed

    def _is_awaited(self, start: int, iteration: int, now: float) -> bool:
        teams = self._roster.teams
        return teams[start].is_awaited(iteration, now) if teams else self._roster.may_more_join(now)

    def _is_old(self, window: Window, now: float) -> bool:
        first = window.record.first
        overdue = first is not None and now >= first + self._deadline_s
        return overdue and not self._liveness.is_patient(now)

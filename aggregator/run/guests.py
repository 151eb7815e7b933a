"""Which start a guest's values belong to and, if they name none, which iteration. Pure.

Unnumbered ones ordinarily go with the next flush at the front of the work, which needs no clocks to
agree. After an outage or a replay the order of arrival says nothing, and all of them would land in
one iteration. They are then placed by when they were flushed.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from runfold.aggregator.run.attempts.starts import flushed_at
from runfold.aggregator.run.roster import Roster
from runfold.core.wire.snapshot import Header, Snapshot

# A start's unsealed iterations from one down, each with the time of its last flush.
Timeline = Callable[[int, int], Iterable[tuple[int, float]]]


class Placement(NamedTuple):
    """Where a guest's snapshot goes."""

    iteration: int
    host: str | None


Placements = dict[bytes, Placement]  # By entry id.


class Front:
    """How far each start has come, as a batch of flushes is gone through in order."""

    def __init__(
        self, roster: Roster, reached_before: Mapping[str, int], now: float, deadline_s: float
    ) -> None:
        self._roster = roster
        self._deadline_s = deadline_s
        self._teams = teams = roster.teams
        self._now = now
        self._begun = [team.began for team in teams]
        self._heads: dict[int, int] = {}
        self._reached_before = reached_before
        self._worked_until = cache(lambda start: teams[start].worked_until())
        self._flushed_until = cache(lambda start: max(map(flushed_at, teams[start].everyone)))
        self._rivals = cache(self._at_work_beside)

    def head(self, start: int) -> int:
        """The highest iteration that a start has flushed so far."""
        if start not in self._heads:
            before = self._reached_before
            everyone = self._teams[start].everyone if self._teams else []
            self._heads[start] = max(
                (before.get(p.name, p.iteration) for p in everyone), default=-1
            )
        return self._heads[start]

    def advance(self, start: int, iteration: int) -> bool:
        """Takes a worker's flush, and says whether it is at the front of its start's work."""
        is_at_front = iteration >= self.head(start)
        if is_at_front:
            self._heads[start] = iteration
        return is_at_front

    def host(self, start: int) -> str | None:
        return self._teams[start].founder.name if self._teams else None

    def leader(self, time: float) -> int:
        """The start that guests follow at a time: of those at work, the one that is furthest."""
        newest = max(bisect_right(self._begun, time) - 1, 0)
        return max(self._rivals(newest), key=lambda start: (self.head(start), start))

    def start_of(self, header: Header) -> int:
        """A copy belongs to its Producer's start. Other guests outlive starts, and follow them."""
        processes = self._roster.processes
        if (parent := processes.get(header.parent or "")) and not parent.guest:
            return parent.start
        time = self.time_of(header)
        start, following = self.leader(time), bisect_right(self._begun, time)
        if header.iteration is not None or following == len(self._teams):
            return start
        # One that was launched with the next start may be quicker than its workers.
        is_early = header.started + time - header.time > self._worked_until(start)
        return following if is_early and not self._is_stranded(header, start) else start

    def _is_stranded(self, header: Header, start: int) -> bool:
        """Whether its wait for a worker's flush was over before the next start began.

        A live aggregator has placed it by then. One that reads it later must do the same.
        """
        time, teams = self.time_of(header), self._teams
        following = max(bisect_right(self._begun, time), start + 1)
        if following >= len(teams) or not 0 < self._flushed_until(start) <= time:
            return False
        began, sender = self._begun[following], self._roster.processes.get(header.process)
        everyone = [*teams[start].workers.values(), *filter(None, [sender])]
        have_left = all(each.left is not None and each.left < began for each in everyone)
        return have_left or began > time + self._deadline_s

    def time_of(self, header: Header) -> float:
        process = self._roster.processes.get(header.process)
        return header.time + (process.clock_offset_s if process else 0.0)

    def with_flush(self, waiting: Mapping[bytes, Snapshot], header: Header) -> Placements:
        """Those that go with a worker's flush that is at the front of its start's work."""
        assert header.iteration is not None
        start = self._roster.processes[header.process].start
        leads = start == self.leader(self.time_of(header))
        return {
            entry_id: Placement(header.iteration, self.host(start))
            for entry_id, snapshot in waiting.items()
            if (own := self.start_of(snapshot.header)) == start
            or (leads and self._is_free(snapshot.header, own))
        }

    def _is_free(self, header: Header, start: int) -> bool:
        """Whether it may go with another start's flush."""
        return not header.parent and self._last_place(header, start) is None

    def left_behind(self, waiting: Mapping[bytes, Snapshot]) -> Placements:
        """Those that no flush of their start will follow."""
        placements = {}
        for entry_id, snapshot in waiting.items() if self._teams else ():
            start = self.start_of(snapshot.header)
            if (iteration := self._last_place(snapshot.header, start)) is not None:
                placements[entry_id] = Placement(iteration, self.host(start))
        return placements

    def _last_place(self, header: Header, start: int) -> int | None:
        """A start's last iteration or, if a later start cut it short, what it was working on."""
        if self._is_stranded(header, start):
            return self.head(start)
        if self._teams[start].is_superseded:
            return max(self.head(start), self.kept(start)) + 1
        return None

    def kept(self, start: int) -> int:
        tree = self._roster.lineage.tree
        kept = tree.attempts[tree.attempt_of(start)].kept
        return -1 if kept is None else kept

    def backdated(self, waiting: Mapping[bytes, Snapshot], timeline: Timeline) -> Placements:
        """Those that some unsealed iteration's last flush came after."""
        times: dict[int, list[tuple[float, bytes]]] = {}
        for entry_id, snapshot in waiting.items():
            own = times.setdefault(self.start_of(snapshot.header), [])
            own.append((self.time_of(snapshot.header), entry_id))
        return {
            entry_id: Placement(iteration, self.host(start))
            for start, own in times.items()
            for entry_id, iteration in _iterations_at(own, timeline(start, self.head(start)))
        }

    def _at_work_beside(self, newest: int) -> list[int]:
        lineage, teams = self._roster.lineage, self._teams
        view = lineage.view(lineage.tree.attempt_of(newest))
        return [newest] + [
            start
            for start in range(newest)
            if view.get(start) == math.inf
            and (
                self._worked_until(start) > teams[newest].began
                or teams[start].lives_on_from(teams[newest].began, self._now)
            )
        ]


def _iterations_at(
    times: list[tuple[float, bytes]], timeline: Iterable[tuple[int, float]]
) -> Iterator[tuple[bytes, int]]:
    """Walks back along the timeline only as far as the earliest of `times`."""
    waiting, later = sorted(times), None
    for iteration, flushed in timeline:
        while waiting and waiting[-1][0] > flushed:
            _, entry_id = waiting.pop()
            if later is not None:
                yield entry_id, later
        if not waiting:
            return
        later = iteration
    if later is not None:
        yield from ((entry_id, later) for _, entry_id in waiting)

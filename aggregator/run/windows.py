"""Iterations with unpublished snapshots, and when each is due. Pure."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush, heapreplace

from runfold.aggregator.run.roster import Roster
from runfold.core.stored.records import FLOATING, WindowRecord
from runfold.core.wire.snapshot import Snapshot

REVISE_EVERY_S = 1.0


@dataclass(slots=True)
class Window:
    """For a revision, `snapshots` holds only the late ones until the earlier are read again."""

    record: WindowRecord = field(default_factory=WindowRecord)
    snapshots: dict[bytes, Snapshot] = field(default_factory=dict)  # By stream entry id.
    workers: set[str] = field(default_factory=set)  # Those present, without guests.
    unstored: list[bytes] = field(default_factory=list)  # Ids that the store has yet to index.
    gone: int = 0  # Of its entries, how many someone has trimmed from the stream.
    due_at: float | None = None  # None until the schedule has seen it.

    @property
    def is_published(self) -> bool:
        return self.record.revision >= 0

    def add(self, entry_id: bytes, snapshot: Snapshot, time: float) -> None:
        """Takes a snapshot that has just arrived."""
        record = self.record
        record.size += snapshot.size
        record.last = max(record.last, time)
        if record.first is None:
            record.first = time
        if record.opened is None and not snapshot.header.guest:
            record.opened = time
        self.unstored.append(entry_id)
        self.recall(entry_id, snapshot)

    def recall(self, entry_id: bytes, snapshot: Snapshot) -> None:
        """Takes one that the record already accounts for."""
        self.snapshots[entry_id] = snapshot
        if not snapshot.header.guest:
            self.workers.add(snapshot.header.worker)

    def world_size(self) -> int | None:
        return max(each.header.world_size or 0 for each in self.snapshots.values()) or None

    def time(self) -> float:
        """When the last worker flushed, or with none, the last guest."""
        headers = [snapshot.header for snapshot in self.snapshots.values()]
        return max([h.time for h in headers if not h.guest] or [h.time for h in headers])

    def successors(self) -> Iterator[str]:
        """The processes that replace what an earlier process of their worker sent."""
        if len(self.snapshots) == len(self.workers):
            return
        sent: dict[str, dict[tuple[float, str], list[Snapshot]]] = {}
        for snapshot in self.snapshots.values():
            header = snapshot.header
            own = sent.setdefault(header.worker, {})
            own.setdefault((header.started, header.process), []).append(snapshot)
        for processes in sent.values():
            earlier: set[str] = set()
            for (_, process), snapshots in sorted(processes.items()) if len(processes) > 1 else ():
                keys = set[str]().union(*(snapshot.keys() for snapshot in snapshots))
                if keys & earlier:
                    yield process
                earlier |= keys


class Schedule:
    """Finds the windows that are due without looking at the rest, which may be thousands."""

    def __init__(self, windows: dict[int, Window], roster: Roster, deadline_s: float) -> None:
        self._windows = windows
        self._roster = roster
        self._deadline_s = deadline_s
        self._loaded = set(windows)
        # Heaps. An entry whose window has gone or changed is dropped when it comes to the top.
        self._unpublished: list[int] = []
        self._timers: list[tuple[float, int]] = []

    def due(self, touched: Iterable[int], now: float) -> list[int]:
        """The iterations to publish now, in order, given those that have just had snapshots."""
        due = set(self._enter(self._loaded.union(touched) - {FLOATING}, now))
        self._loaded = set()
        due.update(self._timed_out(now))
        due.update(self._no_longer_awaited(due, now))
        # A guest may be hours ahead of the workers, so its data starts no deadline while one lives.
        if self._unpublished and not self._roster.has_live_worker(now):
            due.update(
                iteration
                for iteration, window in self._windows.items()
                if iteration != FLOATING and not window.is_published and self._is_old(window, now)
            )
        return sorted(due)

    def is_stranded(self, now: float) -> bool:
        """Whether guests' snapshots have waited long enough for a worker to name an iteration."""
        floating = self._windows.get(FLOATING)
        if floating is None or self._roster.has_live_worker(now):
            return False
        more_may_join = self._roster.expected(now) == math.inf
        has_ended = not (more_may_join or self._roster.has_anyone_live(now))
        return has_ended or self._is_old(floating, now)

    def _enter(self, iterations: Iterable[int], now: float) -> Iterator[int]:
        """Yields those that are complete, and sets the others' timers."""
        expected = self._roster.expected(now)
        for iteration in iterations:
            if (window := self._windows.get(iteration)) is None:
                continue
            record = window.record
            if window.is_published:
                due_at = record.written + REVISE_EVERY_S
            elif window.workers and len(window.workers) >= expected:
                yield iteration
                continue
            else:
                due_at = math.inf if record.opened is None else record.opened + self._deadline_s
                if window.due_at is None:
                    heappush(self._unpublished, iteration)
            if due_at != window.due_at and due_at < math.inf:
                heappush(self._timers, (due_at, iteration))
            window.due_at = due_at

    def _timed_out(self, now: float) -> Iterator[int]:
        while self._timers:
            due_at, iteration = self._timers[0]
            window = self._windows.get(iteration)
            if window is None or window.due_at != due_at:
                heappop(self._timers)
            elif now < due_at:
                return
            elif window.is_published or not self._roster.is_patient(now):
                yield heappop(self._timers)[1]
            else:
                window.due_at = self._roster.patient_until
                heapreplace(self._timers, (window.due_at, iteration))

    def _no_longer_awaited(self, due: set[int], now: float) -> list[int]:
        passed = []
        while self._unpublished:
            iteration = self._unpublished[0]
            window = self._windows.get(iteration)
            if window and not window.is_published and iteration not in due:
                if self._roster.is_awaited(iteration, now):
                    break
                passed.append(iteration)
            heappop(self._unpublished)
        return passed

    def _is_old(self, window: Window, now: float) -> bool:
        first = window.record.first
        overdue = first is not None and now >= first + self._deadline_s
        return overdue and not self._roster.is_patient(now)

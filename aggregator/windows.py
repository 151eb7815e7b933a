"""Iterations with unpublished snapshots, and when each is due. Pure."""

from dataclasses import dataclass, field

from runfold.aggregator.roster import Roster
from runfold.core.records import FLOATING, WindowRecord
from runfold.core.snapshot import Snapshot

REVISE_EVERY_S = 1.0


@dataclass(slots=True)
class Window:
    """For a revision, `snapshots` holds only the late ones until the earlier are read again."""

    record: WindowRecord = field(default_factory=WindowRecord)
    snapshots: dict[bytes, Snapshot] = field(default_factory=dict)  # By stream entry id.
    workers: set[str] = field(default_factory=set)  # Those present, without guests.
    unstored: list[bytes] = field(default_factory=list)  # Ids that the store has yet to index.
    gone: int = 0  # Of its entries, how many someone has trimmed from the stream.

    @property
    def is_published(self) -> bool:
        return self.record.revision >= 0

    def add(self, entry_id: bytes, snapshot: Snapshot, time: float) -> None:
        """Takes a snapshot that has just arrived."""
        record = self.record
        record.size += snapshot.size
        record.last = time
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


def due_iterations(
    windows: dict[int, Window], roster: Roster, now: float, deadline_s: float
) -> list[int]:
    """Those to publish now, in order."""
    expected = roster.expected(now)
    due, undecided = [], []
    for iteration, window in windows.items():
        if window.is_published:
            if now >= window.record.written + REVISE_EVERY_S:
                due.append(iteration)
        elif window.workers and len(window.workers) >= expected:
            due.append(iteration)
        elif iteration != FLOATING:
            undecided.append(iteration)
    if undecided:
        frontier = roster.frontier(now)
        # A guest may be hours ahead of the workers, so its data starts no deadline while one lives.
        guests_count = not roster.has_live_worker(now)
        for iteration in undecided:
            record = windows[iteration].record
            start = record.first if guests_count else record.opened
            if iteration <= frontier or _is_overdue(start, roster, now, deadline_s):
                due.append(iteration)
    return sorted(due)


def is_stranded(floating: Window, roster: Roster, now: float, deadline_s: float) -> bool:
    """Whether guests' snapshots have waited long enough for a worker to give them an iteration."""
    if roster.has_live_worker(now):
        return False
    overdue = _is_overdue(floating.record.first, roster, now, deadline_s)
    return overdue or not roster.has_anyone_live(now)


def _is_overdue(start: float | None, roster: Roster, now: float, deadline_s: float) -> bool:
    return start is not None and now >= max(start + deadline_s, roster.patient_until)

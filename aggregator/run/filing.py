"""Each flush put in its iteration's window, or refused. Pure."""

from collections.abc import Callable, Iterable, Iterator
from heapq import merge

from runfold.aggregator.changes import Change, Discard, Refusal
from runfold.aggregator.run.arrivals import Arrival
from runfold.aggregator.run.guests import Front, Placement, Placements
from runfold.aggregator.run.roster import Intake, Roster
from runfold.aggregator.run.windows import Windows
from runfold.core.stored.records import UNNUMBERED, Layer
from runfold.core.wire.snapshot import Snapshot

# From an iteration down: each one's number, its layers, and how many of those are sealed.
OpenLayers = Callable[[int], Iterable[tuple[int, list[Layer], int]]]


def file_workers(intake: Intake, roster: Roster, windows: Windows) -> list[Change]:
    changes: list[Change] = []
    processes = roster.processes
    for arrival in intake.flushes:
        snapshot = arrival.decoded
        assert isinstance(snapshot, Snapshot)
        header = snapshot.header
        if not header.guest and (iteration := header.iteration) is not None:
            start = processes[header.process].start
            if iteration > roster.removed_through(start):
                windows.add(iteration, arrival.id, snapshot, None, start)
            else:
                changes += _refuse_removed(arrival, iteration)
    return changes


class GuestFiler:
    """Files one batch's guests' snapshots, once its workers' are filed and judged."""

    def __init__(
        self, roster: Roster, windows: Windows, read_layers: OpenLayers, front: Front
    ) -> None:
        self._roster = roster
        self._windows = windows
        self._read_layers = read_layers
        self._front = front
        self._changes: list[Change] = []

    def file(self, flushes: Iterable[Arrival]) -> list[Change]:
        front, is_out_of_order = self._front, False
        for arrival in flushes:
            snapshot = arrival.decoded
            assert isinstance(snapshot, Snapshot)
            header = snapshot.header
            is_out_of_order |= arrival.was_held_up
            if header.guest:
                self._file(arrival, snapshot)
                continue
            assert header.iteration is not None
            start = self._roster.processes[header.process].start
            is_at_front = front.advance(start, header.iteration)
            if is_at_front and self._waiting and not arrival.was_held_up:
                if is_out_of_order:
                    self._place(front.backdated(self._waiting, self._timeline))
                    is_out_of_order = False
                if self._takes_snapshots(header.iteration, start):
                    self._place(front.with_flush(self._waiting, header))
        if is_out_of_order:
            self._place(front.backdated(self._waiting, self._timeline))
        else:  # Otherwise more of an old start's flushes may yet come, and be a better place.
            self._place(front.left_behind(self._waiting))
        return self._changes

    def place_all(self, highest: int, now: float) -> list[Change]:
        """Gives the unnumbered ones an iteration without waiting for a worker to flush one."""
        front, roster = self._front, self._roster
        self._place(front.left_behind(self._waiting))
        start = front.leader(now)
        iteration = front.head(start)  # The workers' last, unless they are at work on the next.
        if roster.teams:
            team = roster.teams[start]
            iteration = highest if iteration < 0 else iteration
            if team.has_live_worker(now) and not team.is_awaited(iteration, now):
                iteration = max(iteration, front.kept(start)) + 1
        if not self._takes_snapshots(iteration, start):
            iteration = max(highest, iteration, roster.removed_through(start)) + 1
        self._place(dict.fromkeys(self._waiting, Placement(iteration, front.host(start))))
        if UNNUMBERED in self._windows.open:  # Someone has trimmed all of them from the stream.
            self._changes += self._windows.take_unnumbered([])[1]
        return self._changes

    @property
    def _waiting(self) -> dict[bytes, Snapshot]:
        window = self._windows.open.get(UNNUMBERED)
        return window.fresh if window else {}

    def _file(self, arrival: Arrival, snapshot: Snapshot) -> None:
        iteration = snapshot.header.iteration
        if iteration is not None:
            start = self._front.start_of(snapshot.header)
            if iteration > self._roster.removed_through(start):
                self._add(arrival.id, snapshot, Placement(iteration, self._front.host(start)))
            else:
                self._changes += _refuse_removed(arrival, iteration)
        elif snapshot.keys():
            self._windows.add(UNNUMBERED, arrival.id, snapshot, None, 0)
        else:
            self._changes.append(Discard([arrival.id]))

    def _place(self, placements: Placements) -> None:
        if placements:
            snapshots, changes = self._windows.take_unnumbered(placements)
            self._changes += changes
            for snapshot, (entry_id, placement) in zip(snapshots, placements.items(), strict=True):
                self._add(entry_id, snapshot, placement)

    def _add(self, entry_id: bytes, snapshot: Snapshot, placement: Placement) -> None:
        self._roster.note_guest(placement.host, placement.iteration)
        self._windows.add(placement.iteration, entry_id, snapshot, placement.host, 0)

    def _takes_snapshots(self, iteration: int, start: int) -> bool:
        if iteration <= self._roster.removed_through(start):
            return False
        lineage, window = self._roster.lineage, self._windows.peek(iteration)
        sealed = window.layers[: window.record.sealed]
        if start in window.workers or start in window.starts_with_layers(lineage):
            return all(lineage.start_of(layer.author) != start for layer in sealed)
        return not lineage.shown(sealed, iteration, lineage.tree.attempt_of(start))

    def _timeline(self, start: int, head: int) -> Iterator[tuple[int, float]]:
        lineage = self._roster.lineage
        unpublished = [
            (iteration, max(self._front.time_of(each.header) for each in own))
            for iteration, window in self._windows.open.items()
            if iteration <= head
            and start in window.workers.keys() - window.starts_with_layers(lineage)
            and (own := lineage.own_snapshots(window.fresh.values(), start))
        ]
        return merge(sorted(unpublished, reverse=True), self._published(start, head), reverse=True)

    def _published(self, start: int, head: int) -> Iterator[tuple[int, float]]:
        for iteration, layers, sealed in self._read_layers(head):
            for at, layer in enumerate(layers):
                if self._roster.lineage.start_of(layer.author) == start:
                    if at < sealed:
                        return
                    yield iteration, layer.time


def _refuse_removed(arrival: Arrival, iteration: int) -> list[Change]:
    reason = f"removed: keep_iterations has removed iteration {iteration}"
    refusal = Refusal(arrival.id, arrival.decoded.header, reason, arrival.data)
    return [refusal, Discard([arrival.id])]

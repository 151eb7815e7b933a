"""The snapshots that are held in the stream, by iteration. Pure."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.run.journal import Journal
from runfold.core.layers import Lineage
from runfold.core.stored.held import Hosts, arrival
from runfold.core.stored.records import UNNUMBERED, Layer, RunState, WindowRecord
from runfold.core.wire.snapshot import Snapshot


@dataclass(slots=True)
class Window:
    """One iteration's snapshots. Those that are merged stay out of memory until they are needed."""

    record: WindowRecord = field(default_factory=WindowRecord)
    layers: list[Layer] = field(default_factory=list)  # As last published.
    fresh: dict[bytes, Snapshot] = field(default_factory=dict)  # Not merged yet, by entry id.
    hosts: Hosts = field(default_factory=dict)  # Of the fresh ones.
    unstored: Hosts = field(default_factory=dict)  # Those that the stored list lacks.
    workers: dict[int, set[str]] = field(default_factory=dict)  # Of the fresh ones, by start.
    gone: int = 0  # How many fresh ones someone has trimmed from the stream.
    is_unread: bool = False  # Its layers have left Redis, and history has yet to answer.

    def restack(self, layers: list[Layer]) -> None:
        self.layers, self.is_unread = layers, False
        self.record.sealed = self.record.count_sealed(len(layers))

    def index(self, snapshots: Iterable[Snapshot], lineage: Lineage) -> None:
        for snapshot in snapshots:
            header = snapshot.header
            if not header.guest:
                start = lineage.start_of(header.process)
                self.workers.setdefault(start, set()).add(header.worker)

    def starts_with_layers(self, lineage: Lineage) -> set[int]:
        return {lineage.start_of(layer.author) for layer in self.layers}

    def stands_alone(self, lineage: Lineage) -> bool:
        """Whether the fresh snapshots can be merged without the earlier ones."""
        if not self.record.merged:
            return True
        is_apart = self.starts_with_layers(lineage).isdisjoint(self.workers)
        return is_apart and not (self.record.has_guests or self.gone)


class Held(NamedTuple):
    """Snapshots that have been read back from the stream."""

    hosts: Hosts
    snapshots: dict[bytes, Snapshot]  # It lacks those that someone has trimmed.


class Unsealed(NamedTuple):
    """An iteration that is published, with snapshots that sealing would free."""

    iteration: int
    published: float
    size: int
    ids: Sequence[bytes]


class Windows:
    """Owns the windows that have fresh snapshots, and the count of all that the stream holds."""

    def __init__(
        self, state: RunState, waiting: dict[int, Window], load: Callable[[int], Window]
    ) -> None:
        """`load` reads the stored window of an iteration that has no fresh snapshots."""
        self.held_bytes = state.held_bytes
        self.held_entries = state.held_entries
        self.reached = state.reached
        self.unread = {iteration for iteration, window in waiting.items() if window.is_unread}
        self._open = Journal(waiting)
        self._stored_as_waiting = set(waiting)
        self._load = load

    @property
    def open(self) -> Mapping[int, Window]:
        return self._open

    def edited(self) -> set[int]:
        """The iterations that have had snapshots since the last commit."""
        return self._open.edited - {UNNUMBERED}

    def changes(self) -> list[Change]:
        """All that has changed since the last call."""
        found: list[Change] = []
        for iteration, window in self._open.take_edits().items():
            if window:
                found.append(change.SaveWindow(iteration, window.record, window.unstored))
                window.unstored = {}
            if (is_open := window is not None) != (iteration in self._stored_as_waiting):
                found.append(change.SetWaiting(iteration, is_open))
                self._stored_as_waiting ^= {iteration}
        return found

    def peek(self, iteration: int) -> Window:
        if window := self._open.get(iteration):
            return window
        return self._load(iteration) if 0 <= iteration <= self.reached else Window()

    def add(
        self, iteration: int, entry_id: bytes, snapshot: Snapshot, host: str | None, start: int
    ) -> None:
        """`start` is that of the snapshot's process, unless it is a guest."""
        if iteration in self._open:
            window = self._open.edit(iteration)
        else:
            window = self._open.put(iteration, self.peek(iteration))
            self.reached = max(self.reached, iteration)
            if window.is_unread:
                self.unread.add(iteration)
        record, header = window.record, snapshot.header
        if record.first is None:
            record.first = arrival(entry_id)
        if header.guest:
            record.has_guests = True
        elif start in window.workers:
            window.workers[start].add(header.worker)
        else:
            window.workers[start], record.opened = {header.worker}, arrival(entry_id)
        window.fresh[entry_id] = snapshot
        window.hosts[entry_id] = window.unstored[entry_id] = host
        record.size += snapshot.size
        self.held_bytes += snapshot.size
        self.held_entries += 1

    def take_unnumbered(self, entry_ids: Collection[bytes]) -> tuple[list[Snapshot], list[Change]]:
        """Takes these out, to be added to an iteration."""
        window = self._open[UNNUMBERED]
        taken = [window.fresh.pop(entry_id) for entry_id in entry_ids]
        changes = self._relist(UNNUMBERED, window.fresh, len(taken))
        if window.fresh:
            window.unstored, window.hosts = dict.fromkeys(window.fresh), dict.fromkeys(window.fresh)
            window.record.first = arrival(min(window.fresh, key=arrival))
        else:
            self._open.take(UNNUMBERED)
        return taken, changes

    def close(
        self, iteration: int, sealed: int, held: Held, dropped: Sequence[bytes], now: float
    ) -> list[Change]:
        """Lets a window that has just been published go from memory.

        Args:
            sealed: How many of its layers no longer have snapshots.
            held: What it was published from: all its snapshots, if any are dropped or gone.
            dropped: The entries that leave the stream.
        """
        window = self._open.edit(iteration)
        record, changes = window.record, list[Change]()
        if dropped or window.gone:
            leaving = set(dropped)
            kept = {key: each for key, each in held.snapshots.items() if key not in leaving}
            changes += [change.Discard(dropped), *self._relist(iteration, kept, len(dropped))]
            window.unstored = {entry_id: held.hosts[entry_id] for entry_id in kept}
            record.merged = len(kept)
        else:
            record.merged += len(window.fresh)
        self._open.take(iteration)
        if record.merged:
            record.first = record.opened = None
            record.sealed, record.written = sealed, now
            changes.append(change.SaveWindow(iteration, record, window.unstored))
        return changes

    def drop_merged(
        self, iteration: int, held: Held, dropped: Sequence[bytes], now: float
    ) -> list[Change]:
        """For a window that is not open, some of whose snapshots a sealed layer has taken."""
        window = self._open.put(iteration, self._load(iteration))
        return self.close(iteration, window.record.sealed, held, dropped, now)

    def _relist(self, iteration: int, kept: Mapping[bytes, Snapshot], dropped: int) -> list[Change]:
        window = self._open.edit(iteration)
        size, gone = sum(snapshot.size for snapshot in kept.values()), window.gone
        self.held_bytes -= window.record.size - size
        self.held_entries -= dropped + gone
        window.record.size, window.gone = size, 0
        forget = change.ForgetHeld if kept else change.ForgetWindow
        return [forget(iteration), change.Count("lost", gone)]

    def seal(self, batch: Iterable[Unsealed]) -> list[Change]:
        changes: list[Change] = []
        for each in batch:
            self.held_bytes -= each.size
            self.held_entries -= len(each.ids)
            changes += change.Discard(each.ids), change.ForgetWindow(each.iteration)
            changes.append(change.Count("sealed", bool(each.ids)))
        return changes

    def restack(self, iteration: int, layers: list[Layer]) -> None:
        """An iteration's layers have been read at last, or a rewrite has changed them."""
        if window := self._open.get(iteration):
            window.restack(layers)
            self.unread.discard(iteration)

    def regroup(self, lineage: Lineage) -> None:
        for window in self._open.values():
            window.workers = {}
            window.index(window.fresh.values(), lineage)

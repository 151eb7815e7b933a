"""What the parts of a run's aggregator share: its state in memory, and the open commit."""

import logging
from collections.abc import Mapping

from runfold.aggregator.run.roster import Roster
from runfold.aggregator.run.windows import Window
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Entry, Store, arrival
from runfold.config.settings import Settings
from runfold.core.stored.records import FLOATING
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Header, Snapshot

log = logging.getLogger("runfold.aggregator")


class Books:
    """Memory runs ahead of Redis by exactly the open commit. If that fails, all is loaded again."""

    def __init__(self, store: Store, settings: Settings, now: float) -> None:
        self.store = store
        self.state = store.load_state()
        self.roster = Roster(self.state, store.load_processes(), settings, now)
        self.roster.hear(store.beats())
        self.decoder = Decoder()
        self.commit = Commit(store.keys)
        self.windows: dict[int, Window] = {}  # Those with unpublished snapshots.
        self.touched: set[int] = set()  # Iterations whose windows the next commit must store.
        self._marked_waiting = set(store.load_waiting())
        self._logged_reasons: set[str] = set()
        for iteration in sorted(self._marked_waiting):
            if record := store.window(iteration):
                window = self.windows[iteration] = Window(record)
                if not window.is_published:
                    self.recall(iteration, window)

    def window(self, iteration: int) -> Window | None:
        """The window that takes an iteration's snapshots, or None if it is sealed."""
        window = self.windows.get(iteration)
        if window is None:
            record = None
            if 0 <= iteration <= self.state.highest:
                record = self.store.window(iteration)
                if record is None and self.store.is_published(iteration):
                    return None
            window = self.windows[iteration] = Window(record) if record else Window()
        self.touched.add(iteration)
        return window

    def recall(self, iteration: int, window: Window) -> None:
        """Reads from the stream those of an iteration's snapshots that are not in memory."""
        ids = [each for each in self.store.held_ids(iteration) if each not in window.snapshots]
        decoded = self.decoder.decode([data or b"" for data in self.store.payloads(ids)])
        gone = 0
        for entry_id, snapshot in zip(ids, decoded, strict=True):
            if isinstance(snapshot, Snapshot):
                window.recall(entry_id, snapshot)
            else:
                gone += 1
        window.gone = gone

    def give_iteration(self, iteration: int) -> None:
        """Moves all the guests' floating snapshots to an unsealed iteration."""
        self.place(dict.fromkeys(self.windows[FLOATING].snapshots, iteration))

    def place(self, iterations: Mapping[bytes, int]) -> None:
        """Moves floating snapshots, by entry id, to unsealed iterations. The others stay."""
        floating = self.windows.pop(FLOATING)
        self.commit.forget_window(FLOATING)
        self.touched.add(FLOATING)
        kept_bytes = sum(snapshot.size for snapshot in floating.snapshots.values())
        self.state.held_bytes -= floating.record.size - kept_bytes
        self.state.held_entries -= floating.gone
        self.count_lost(floating.gone)
        for entry_id, snapshot in floating.snapshots.items():
            window = self.window(iterations.get(entry_id, FLOATING))
            assert window is not None
            window.add(entry_id, snapshot, arrival(entry_id))

    def close_window(self, iteration: int) -> None:
        """Lets a published window go from memory."""
        window = self.windows.pop(iteration)
        self.commit.save_window(iteration, window.record, window.unstored)
        self.touched.add(iteration)

    def count_lost(self, count: int) -> None:
        """A negative count is of snapshots that have turned up after all."""
        self.state.lost = min(self.state.lost + count, 2**63)  # It must fit msgpack.
        if count > 0:
            self.commit.counts["lost"] += count

    def warn(self, process: str, warning: str) -> None:
        """Leaves word for a process."""
        if record := self.roster.processes.get(process):
            record.warning = warning
            self.roster.changed.add(process)

    def refuse(self, entry: Entry, header: Header | None, reason: str) -> None:
        """Dead-letters an entry, counts it, and leaves word for its sender."""
        entry_id, fields = entry
        about: dict[str, object] = {"reason": reason, "entry": entry_id}
        if header:
            about["worker"] = header.worker
            if header.iteration is not None:
                about["iteration"] = header.iteration
            if process := self.roster.processes.get(header.process):
                process.refused += 1
                process.reason, process.last_refused = reason, max(process.last_refused, header.seq)
                self.roster.changed.add(header.process)
        self.commit.dead_letter(about, (fields or {}).get(b"data", b""))
        self.commit.counts["refused"] += 1
        self.state.refused += 1
        kind = reason.partition(":")[0]
        if kind not in self._logged_reasons:
            self._logged_reasons.add(kind)
            keys = self.store.keys
            log.warning("run %r: a snapshot was refused (%s); see %s", keys.run, reason, keys.dead)

    def stage(self) -> None:
        """Adds the windows and processes that have changed to the open commit."""
        commit, roster = self.commit, self.roster
        for iteration in self.touched:
            window = self.windows.get(iteration)
            if window:
                commit.save_window(iteration, window.record, window.unstored)
                window.unstored = []
            if bool(window) != (iteration in self._marked_waiting):
                commit.set_waiting(iteration, bool(window))
                self._marked_waiting ^= {iteration}
        changed = {name: roster.processes[name].pack() for name in roster.changed}
        commit.set_fields(self.store.keys.processes, changed)
        self.touched, roster.changed = set(), set()

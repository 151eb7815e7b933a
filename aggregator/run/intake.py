"""Each stream entry, in order: counted once, and filed under its iteration or refused."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from runfold.aggregator.run.backdating import backdate
from runfold.aggregator.run.books import Books
from runfold.aggregator.run.roster import note_arrival
from runfold.aggregator.store.run_store import Entry, arrival
from runfold.core.names import worker_order
from runfold.core.stored.records import FLOATING, Process
from runfold.core.wire.decoder import Invalid
from runfold.core.wire.snapshot import Header, Snapshot

REPLACING = (
    "an earlier process of this worker already flushed these iterations, and its values are being "
    "replaced key by key. When restarting from a checkpoint, pass resume_from"
)
_RERUN = (
    "the run already had data and no live worker, so this script starts a new attempt, as if with "
    "resume_from={kept}. Later iterations are archived"
)
_ADDING = (
    "the run already has data, and these values are added to it, because the flush that close "
    "makes starts no attempt. To start again instead, call flush()"
)
_SURPLUS = (
    "the run has now had more workers than world_size, and values for one iteration merge. When "
    "restarting, pass resume_from, or give each worker the id that it had"
)

StartAttempt = Callable[[Header, int, float], None]


class Intake:
    def __init__(self, books: Books, start_attempt: StartAttempt) -> None:
        # For sealed iterations. These are never stored, so must be settled before the next commit.
        self.late: dict[int, list[tuple[Entry, Snapshot]]] = defaultdict(list)
        self._books = books
        self._on_attempt = start_attempt
        self._is_out_of_order = False  # Snapshots that were held up have come since `_backdate`.

    def take(self, entries: Sequence[Entry]) -> None:
        books = self._books
        payloads = [fields.get(b"data", b"") if fields else b"" for _, fields in entries]
        for entry, decoded in zip(entries, books.decoder.decode(payloads), strict=True):
            if self._take(entry, decoded):
                books.state.held_entries += 1
            else:
                books.commit.discard([entry[0]])
            books.commit.acknowledged.append(entry[0])
        self._backdate()
        books.commit.counts.update(snapshots=len(entries), bytes=sum(map(len, payloads)))

    def _backdate(self) -> None:
        if self._is_out_of_order:
            self._is_out_of_order = False
            backdate(self._books)

    def _start_attempt(self, header: Header, kept: int, time: float) -> None:
        self._backdate()  # While the iterations that it would choose are still there.
        self._on_attempt(header, kept, time)

    def _take(self, entry: Entry, decoded: Snapshot | Invalid) -> bool:
        """Whether the entry is now part of a window, and so must stay in the stream."""
        books, header, (entry_id, fields) = self._books, decoded.header, entry
        if header is None or not fields:
            assert isinstance(decoded, Invalid)
            why = decoded.reason if fields and b"data" in fields else "the entry has no data"
            books.refuse(entry, None, f"invalid: {why}")
            return False
        time, synced = arrival(entry_id), b"sync" in fields
        ended = _ended(fields[b"sync"], header) if synced else None
        process = books.roster.processes.get(header.process) or self._join(header, time, ended)
        if process.may_rerun and header.kind in ("flush", "rest"):
            self._decide_rerun(process, header, time, synced)
        if not self._is_new(process, header):
            return False
        if not synced and time > process.seen:
            process.seen = time
        if ended or header.kind in ("flush", "close"):
            process.worked_until = ended or header.time
        if isinstance(decoded, Invalid):
            books.refuse(entry, header, f"invalid: {decoded.reason}")
            return False
        if decoded.config is not None:
            self._keep_config(process, decoded.config)
        if header.kind in ("flush", "rest"):
            return self._file(entry, decoded, process, time, synced)
        if header.kind != "join":
            # A Producer that was merely let go of has not been at work since its last flush.
            left = process.flushed if header.kind == "drop" else header.time if synced else time
            process.left = left
            books.commit.remove_fields(books.store.keys.beats, [header.process])
        return False

    def _join(self, header: Header, time: float, ended: float | None) -> Process:
        roster = self._books.roster
        if roster.resumes(header, synced=ended is not None):
            assert header.resume_from is not None
            self._start_attempt(header, header.resume_from, time)
        is_surplus = roster.is_surplus(header)
        process = roster.join(header, time, ended)
        if is_surplus and process.attempt == roster.attempt:
            process.warning = _SURPLUS
        return process

    def _decide_rerun(self, process: Process, header: Header, time: float, synced: bool) -> None:
        books = self._books
        first = header.iteration or 0
        kept = first - 1 if process.resume_from is None else process.resume_from
        books.roster.hear(books.store.beats())
        is_rerun = books.roster.is_rerun(process)
        if header.kind == "rest":
            if is_rerun:
                process.warning = _ADDING
            return
        if is_rerun:
            if synced:
                process.resume_from, process.barred = kept, books.state.head > kept
            else:
                if process.resume_from is None:
                    process.warning = _RERUN.format(kept=kept)
                self._start_attempt(header, kept, time)
        process.may_rerun = False

    def _is_new(self, process: Process, header: Header) -> bool:
        books = self._books
        books.roster.changed.add(header.process)
        missing = note_arrival(process, header.seq)
        if missing is None:
            books.state.duplicates += 1
            books.commit.counts["duplicates"] += 1
        elif missing:
            books.count_lost(missing)
        return missing is not None

    def _keep_config(self, process: Process, config: str) -> None:
        """The lowest worker's stands, or a later process's of the same worker."""
        if process.may_rerun or process.attempt < 0:
            return
        books, attempt = self._books, self._books.state.attempts[process.attempt]
        holder = attempt.config_from
        if holder is None or worker_order(process.worker) <= worker_order(holder):
            attempt.config_from = process.worker
            books.commit.set_fields(books.store.keys.meta, {f"config:{process.attempt}": config})

    def _file(
        self, entry: Entry, snapshot: Snapshot, process: Process, time: float, synced: bool
    ) -> bool:
        books, state, header = self._books, self._books.state, snapshot.header
        iteration = FLOATING if header.iteration is None else header.iteration
        kept = None
        if process.barred or state.attempts[-1].last_inherited is not None:
            kept = books.roster.last_allowed(process, header, synced)
        if kept is not None and not 0 <= iteration <= kept:
            books.refuse(entry, header, _why_too_late(process, kept))
            return False
        if iteration == FLOATING and not snapshot.keys():
            return False
        if 0 <= iteration <= state.floor:
            books.refuse(
                entry, header, f"removed: keep_iterations has removed iteration {iteration}"
            )
            return False
        window = books.window(iteration)
        was_held_up = synced or b"late" in (entry[1] or ())
        self._is_out_of_order |= was_held_up
        if not process.guest:
            if header.kind == "flush":
                process.flushed = time
                if process.lone and state.head < 0 and len(state.attempts) == 1:
                    state.attempts[0].opened_after = iteration - 1
            is_at_front = self._note_progress(process, iteration, current=kept is None)
            if is_at_front and window and not was_held_up and FLOATING in books.windows:
                self._place_guests(iteration)
        if window is None:
            self.late[iteration].append((entry, snapshot))
            return False
        window.add(entry[0], snapshot, time)
        state.held_bytes += snapshot.size
        return True

    def _place_guests(self, iteration: int) -> None:
        """Their values go with the next flush at the front, unless a fault has held them up."""
        self._backdate()
        if FLOATING in self._books.windows:
            self._books.give_iteration(iteration)

    def _note_progress(self, process: Process, iteration: int, current: bool) -> bool:
        """Returns whether the iteration is at the front of the current attempt's work."""
        state = self._books.state
        if iteration <= process.replaces_through:
            process.warning = REPLACING
            if process.iteration < 0:
                state.head = iteration  # The work has gone back to here.
        if iteration > process.iteration:
            process.iteration = iteration
        if is_at_front := current and iteration >= state.head:
            state.head = iteration
        return is_at_front


def _ended(field: bytes, header: Header) -> float:
    """When a synced process last flushed or closed."""
    try:
        return float(field)
    except ValueError:
        return header.time


def _why_too_late(process: Process, kept: int) -> str:
    if process.barred:
        return f"restart: it replaces the iterations past {kept}, but sync never starts an attempt"
    return f"superseded: the run has since been resumed from iteration {kept}"

"""One run's aggregation, step by step: entries and a time in, commits out."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence

from runfold.aggregator.publish.lifetime import LARGEST_BATCH
from runfold.aggregator.publish.results import Results
from runfold.aggregator.run.books import Books
from runfold.aggregator.run.intake import REPLACING, Intake
from runfold.aggregator.run.retention import Retention
from runfold.aggregator.run.windows import Schedule, Window
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Entry, Store, Unsealed
from runfold.config.settings import Settings
from runfold.core.merge import merge
from runfold.core.stored.records import FLOATING
from runfold.core.wire.snapshot import Header

_FORGET_EVERY_S = 60.0
_COMMIT_WORDS = 50_000  # Redis does nothing else during a commit, so a long backlog gets several.

log = logging.getLogger("runfold.aggregator")


class Run:
    """Made afresh from the store whenever the lease is taken. Any error makes it unusable."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        now: float,
        on_commit: Callable[[Counter[str]], None] = lambda counts: None,
    ) -> None:
        self._settings = settings
        self._on_commit = on_commit
        self._books = books = Books(store, settings, now)
        self._schedule = Schedule(books.windows, books.roster, settings.deadline_s)
        self._intake = Intake(books, self._start_attempt)
        self._results = Results(store, books.state, books.roster)
        self._retention = Retention(books, settings, self._commit)
        self._stored_due: float | None = None
        self._now = now
        self._forget_at = now

    @property
    def is_waiting(self) -> bool:
        """Whether time alone will give it something to do soon."""
        return bool(self._books.windows) or self._results.lifetime.first_stale is not None

    def is_idle(self, now: float) -> bool:
        return not self.is_waiting and not self._books.roster.has_anyone_live(now)

    def step(self, entries: Sequence[Entry], now: float) -> None:
        """Takes entries and publishes what is due. No entry before `now` may still be unread."""
        self._now = now
        self._intake.take(entries)
        if self._schedule.is_stranded(now):
            self._place_floating()
        self._publish(self._schedule.due(self._books.touched, now))
        if allowed := self._results.lifetime.allowance(len(entries), now):
            self._correct_totals(allowed)
        if self._retention.is_over_size():
            self._retention.seal(now, self._is_settled)
        self._trim()

    def tend(self, now: float) -> None:
        """What is needed about once a second: heartbeats, and sealing by age or for room."""
        books = self._books
        books.roster.hear(books.store.beats())
        if books.state.held_bytes and books.store.is_full():
            # Workers are spooling just now, so spare the iterations that they may yet add to.
            def is_passed(each: Unsealed) -> bool:
                is_behind = not books.roster.is_awaited(each.iteration + 1, now)
                return is_behind and self._is_settled(each)

            self._retention.seal(now, is_passed, urgent=True)
        elif now >= self._retention.next_seal:
            self._retention.seal(now, self._is_settled)
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_EVERY_S
            forgotten = books.roster.forget_guests(now - self._settings.seal_after_s)
            books.commit.remove_fields(books.store.keys.processes, forgotten)
        self._commit()

    def drain(self, now: float) -> None:
        """Publishes all that is waiting, deadlines aside."""
        self._now = now
        if FLOATING in self._books.windows:
            self._place_floating()
        self._publish_everything()
        self._trim()

    def _publish_everything(self) -> None:
        self._publish(sorted(self._books.windows.keys() - {FLOATING}))
        while self._results.lifetime.first_stale is not None:
            self._correct_totals(LARGEST_BATCH)

    def _publish(self, iterations: Sequence[int]) -> None:
        books = self._books
        if self._intake.late:
            self._settle_late()
            self._commit()
        for iteration in iterations:
            window = books.windows[iteration]
            if window.is_published:
                books.recall(iteration, window)
            if not window.snapshots or (window.gone and window.is_published):
                self._abandon(iteration, window)
                continue
            books.count_lost(window.gone)
            for process in window.successors():
                books.warn(process, REPLACING)
            self._results.publish(iteration, window, self._now, books.commit)
            self._retention.note_published(self._now)
            books.close_window(iteration)
            if books.commit.size > _COMMIT_WORDS:
                self._commit()
        self._commit()

    def _settle_late(self) -> None:
        """Gives sealed iterations the keys that they lack, and refuses the rest."""
        books, late = self._books, self._intake.late
        for iteration in sorted(late):
            snapshots = [snapshot for _, snapshot in late[iteration]]
            refused = self._results.supplement(iteration, snapshots, self._now, books.commit)
            for entry, snapshot in late[iteration] if refused else ():
                if keys := sorted(refused & merge([snapshot]).metrics.keys()):
                    names = ", ".join(map(repr, keys[:5])) + ("…" if len(keys) > 5 else "")
                    reason = f"sealed: iteration {iteration} is sealed and already has {names}"
                    books.refuse(entry, snapshot.header, reason)
        late.clear()

    def _abandon(self, iteration: int, window: Window) -> None:
        """Someone has trimmed the stream. A result from what is left would be wrong, so seal."""
        books = self._books
        books.close_window(iteration)
        self._commit()
        unmerged = books.store.held_ids(iteration)[window.record.merged :]
        late = [each for each in unmerged if each in window.snapshots]
        for entry_id, data in zip(late, books.store.payloads(late), strict=True):
            entry = entry_id, {b"data": data or b""}
            self._intake.late[iteration].append((entry, window.snapshots[entry_id]))
        books.count_lost(len(unmerged) - len(late))
        self._settle_late()
        self._retention.seal_these([iteration])

    def _correct_totals(self, count: int) -> None:
        self._results.correct_totals(count, self._books.commit)
        self._commit(even_if_empty=True)

    def _place_floating(self) -> None:
        """Gives guests' values an iteration without waiting for a worker to flush one."""
        books, state, roster = self._books, self._books.state, self._books.roster
        iteration = state.head  # The workers' last, unless they are at work on the next.
        now = max(self._now, roster.patient_until)  # A drain waits for nobody to come back.
        if roster.has_live_worker(now) and not roster.is_awaited(iteration, now):
            iteration = max(iteration, roster.kept) + 1
        if iteration <= state.floor or not books.window(iteration):
            iteration = max(state.highest, iteration, state.floor) + 1
        books.give_iteration(iteration)

    def _start_attempt(self, header: Header, kept: int, time: float) -> None:
        """Completes the present attempt, then archives it in one commit.

        The entry that asked for this is acknowledged only later. If it is read again, it finds the
        new attempt and joins it.
        """
        books, roster = self._books, self._books.roster
        if floating := books.windows.get(FLOATING):
            # Guests that came after the last worker was heard from belong to the new start.
            ended = max((p.seen for p in roster.workers.values() if not p.may_rerun), default=0.0)
            stale = [
                entry_id
                for entry_id, snapshot in floating.snapshots.items()
                if (guest := roster.processes.get(snapshot.header.process)) is None
                or guest.joined <= ended
            ]
            books.place(dict.fromkeys(stale, max(books.state.highest, books.state.head, kept) + 1))
        self._publish_everything()
        later = books.store.iterations_from(kept + 1)
        self._retention.seal_these(later)
        roster.start_attempt(header, kept, time)
        self._results.archive(kept, later, books.commit)
        self._commit()
        run = books.store.keys.run
        message = "run %r: attempt %d resumes from iteration %d; %d later ones are archived"
        log.info(message, run, roster.attempt, kept, len(later))

    def _is_settled(self, each: Unsealed) -> bool:
        return each.iteration not in self._books.windows

    def _trim(self) -> None:
        if self._books.state.published > (self._settings.keep_iterations or math.inf):
            busy = [*self._books.windows.keys() - {FLOATING}, self._results.lifetime.first_stale]
            self._retention.trim(min((n for n in busy if n is not None), default=math.inf))

    def _commit(self, even_if_empty: bool = False) -> None:
        books = self._books
        commit = books.commit
        books.stage()
        self._results.finish(commit)
        due = 0.0 if self.is_waiting else self._retention.next_seal
        if not (commit.words or commit.acknowledged or even_if_empty or due != self._stored_due):
            return
        meta = {"state": books.state.pack(), "due": due}
        if commit.acknowledged:
            meta["cursor"] = commit.acknowledged[-1]
        books.store.apply(commit, meta)
        books.commit, self._stored_due = Commit(books.store.keys), due
        commit.counts["commits"] += 1
        self._on_commit(commit.counts)
        if self._results.latest.mend():
            self._commit()

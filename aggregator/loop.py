"""One run's aggregation. This hands values to the parts, and commits the changes that come back.

Memory runs ahead of Redis by exactly the open commit. If that fails, all is loaded again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.commentary import Commentary
from runfold.aggregator.publish.lifetime import LARGEST_BATCH
from runfold.aggregator.publish.results import Results
from runfold.aggregator.publishing import Publisher
from runfold.aggregator.removal import Removal
from runfold.aggregator.run.arrivals import Entry, decode
from runfold.aggregator.run.attendance import Liveness
from runfold.aggregator.run.filing import GuestFiler, file_workers
from runfold.aggregator.run.guests import Front
from runfold.aggregator.run.laggards import Laggards
from runfold.aggregator.run.repeats import overwriters_in
from runfold.aggregator.run.retention import Retention
from runfold.aggregator.run.roster import Intake, Revision, Roster
from runfold.aggregator.run.schedule import Schedule
from runfold.aggregator.run.statements import STATEMENTS_FIELD, Statements
from runfold.aggregator.run.windows import Windows
from runfold.aggregator.sealing import Remainders
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.migration import migrate
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.snapshots import HeldSnapshots
from runfold.aggregator.tiers.keeper import Keeper
from runfold.config.settings import Settings
from runfold.core.stored.extremes import EXTREMES_FIELD
from runfold.core.stored.records import UNNUMBERED, Layer, RunState
from runfold.core.stored.run_record import RECORD_FIELD
from runfold.core.stored.troubles import TROUBLES_FIELD
from runfold.core.wire.decoder import Decoder
from runfold.core.wire.snapshot import Header

_COMMIT_WORDS = 20_000  # Redis does nothing else during a commit, so a long backlog gets several.
_IDLE_MEND_PAGES = 20
# While workers live and no snapshot comes: at first, and once that has lasted so long.
_SAVE_REPORTS_EVERY_S, _SAVE_LATER_REPORTS_EVERY_S, _LONG_QUIET_S = 20.0, 300.0, 50.0
_MOST_LOST = 2**63  # It must fit msgpack.


class Run:
    """Made afresh from the store whenever the lease is taken. Any error makes it unusable."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        now: float,
        on_commit: Callable[[Counter[str]], None] = lambda counts: None,
    ) -> None:
        self._store, self._settings, self._on_commit, self._now = store, settings, on_commit, now
        state, tree, forgotten = store.load_meta()
        if state.layout1_attempts:
            for changes, meta in migrate(store, state, tree):
                store.apply(Commit(store.keys, changes), meta)
            state, tree, forgotten = store.load_meta()
        self._keeper = keeper = Keeper(store, settings, self._highest, self._unmerged)
        processes = store.load_processes()
        self._decoder = Decoder()
        self._held = HeldSnapshots(store, keeper.results, self._decoder)
        self._liveness = Liveness(settings, now, bool(processes))
        self._roster = Roster(processes, tree, forgotten, state.floor, self._liveness)
        self._windows = Windows(state, self._held.waiting_windows(), self._held.window)
        troubles, extremes = store.meta_fields(TROUBLES_FIELD, EXTREMES_FIELD)
        self._results = Results(keeper.results, state, troubles, extremes)
        self._retention = Retention(settings, store.first_published())
        self._statements = Statements(*store.meta_fields(STATEMENTS_FIELD, RECORD_FIELD))
        self._remainders = Remainders(store, keeper.results, self._held, state)
        self._removal = Removal(store, keeper.results, settings.keep_iterations)
        self._commentary = Commentary(store.keys)
        parts = self._roster, self._windows, self._results, self._retention, self._commentary
        self._publisher = Publisher(store, self._held, *parts, keeper.ledger.has_history)
        self._losses = Counter(refused=state.refused, lost=state.lost, duplicates=state.duplicates)
        self._rewrite = Revision(*state.rewrite) if state.rewrite else None
        self._open = Commit(store.keys)
        self._stored: tuple[RunState, float | None] = state, None
        self.heard = 0  # How many processes had a heartbeat at the last `tend`.
        self._forget_at, self._taken_at = math.inf, now
        self._is_mending = False
        self._hear()
        self._judge()
        self._windows.regroup(self._roster.lineage)

    @property
    def is_waiting(self) -> bool:
        """Whether time alone will give it something to do soon."""
        is_stale = self._results.lifetime.first_stale is not None
        return bool(self._windows.open or self._rewrite or is_stale)

    @property
    def is_saving(self) -> bool:
        """Whether history or the extremes lack something, and are in a state to take it."""
        return self._keeper.is_busy or self._is_mending

    @property
    def is_writing(self) -> bool:
        return self._keeper.is_writing

    @property
    def processes(self) -> int:
        return len(self._roster.processes)

    def may_rest_s(self, now: float) -> float:
        """For how long it needs no `step` or `tend`, unless entries come or workers fall silent."""
        if self.is_waiting or not self._keeper.is_settled:
            return 0.0
        saves_in_s = self._keeper.ledger.next_liveness_s(self._reports_every_s(now))
        return min(self._retention.next_seal - now, self._forget_at - now, saves_in_s)

    def is_idle(self, now: float) -> bool:
        return not self.is_waiting and not self._roster.has_anyone_live(now)

    def step(self, entries: Sequence[Entry], now: float) -> None:
        """Takes entries and publishes what is due. No entry before `now` may still be unread."""
        self._now = now
        if now > self._heard_at + self._settings.silence_s / 2:  # After a rest or a long step.
            self._hear()
        if entries:
            self._taken_at = now
            self._take(entries)
        if self._schedule.is_stranded(now):
            self._place_unnumbered()
        self._read_unread()
        self._finish_rewriting()
        self._publish(self._schedule.take_due(now))
        allowed = self._results.lifetime.allowance(len(entries), now)
        if allowed and not self._keeper.is_crowded:
            self._correct_totals(allowed)
        self._keep_within_limits()
        if is_idle := not entries and self.is_idle(now):
            self._complete_extremes(_IDLE_MEND_PAGES)
        self._keeper.tend(hurries=is_idle)

    def tend(self, now: float) -> None:
        """What is needed about once a second: heartbeats, and sealing by age or for room."""
        self._now, roster, patience_s = now, self._roster, self._settings.seal_after_s
        heard_since = now - self._settings.silence_s
        self.heard = sum(beat > heard_since for beat in self._hear().values())
        self._keeper.ledger.note_beating(self.heard)
        if self._windows.held_bytes and self._store.is_full():
            # Workers are spooling just now, so spare the iterations that they may yet add to.
            self._seal(lambda n: self._is_merged(n) and not roster.is_awaited(n + 1, now), True)
        elif now >= self._retention.next_seal:
            self._seal(self._is_merged)
        self._drop_remainders()
        if now >= roster.first_guest_heard() + 1.1 * patience_s:  # So, many at a time.
            self._add(roster.forget_guests(now - patience_s))
        self._forget_at = roster.first_guest_heard() + 1.1 * patience_s
        self._keeper.ledger.note_liveness(0.0 if self.is_idle(now) else self._reports_every_s(now))
        self._complete_extremes(pages=1)

    def drain(self, now: float) -> None:
        """Publishes all that is waiting, deadlines aside."""
        self._now = now
        if UNNUMBERED in self._windows.open:
            self._place_unnumbered()
        self._keeper.ledger.note_liveness(0.0)
        with self._keeper.results.patiently():
            self._read_unread()
            self._finish_rewriting()
            self._publish(self._schedule.take_all())
            while self._correct_totals(LARGEST_BATCH):
                self._make_room()
            self._keep_within_limits()
            self._complete_extremes(math.inf)

    def save(self, within_s: float = math.inf) -> Exception | None:
        """Waits until history has all that is published. Returns why it has not, if so."""
        self._commit()
        return self._keeper.settle(within_s)

    # Taking snapshots

    def _hear(self) -> Mapping[str, float]:
        self._roster.hear(beats := self._store.beats())
        self._heard_at = self._now
        return beats

    def _take(self, entries: Sequence[Entry]) -> None:
        roster, windows = self._roster, self._windows
        arrivals = decode(entries, self._decoder)
        if roster.doubts_a_sender(arrivals, self._now):
            self._hear()
        intake = roster.take(arrivals)
        self._add(intake.changes)
        self._statements.take(arrivals, roster.lineage)
        self._judge()
        self._add(file_workers(intake, roster, windows))
        edited = sorted(windows.edited()) if len(roster.teams) > 1 else []
        for iteration in edited:
            self._look_for_repeats(iteration, windows.open[iteration].layers)
        self._judge()
        self._look_for_overwrites(edited)
        if intake.has_guests or UNNUMBERED in windows.open:
            self._add(self._guest_filer(intake).file(intake.flushes))
        self._schedule.note(windows.edited())

    def _read_unread(self) -> None:
        windows = self._windows
        for iteration in sorted(windows.unread):
            if (layers := self._keeper.results.layers_at_hand(iteration)) is None:
                break
            windows.restack(iteration, layers)
            self._look_for_repeats(iteration, layers)
            self._schedule.note([iteration])
        self._judge()

    def _place_unnumbered(self) -> None:
        now = max(self._now, self._liveness.patient_until)  # A drain waits for nobody to come back.
        self._add(self._guest_filer(Intake()).place_all(self._results.highest, now))
        self._schedule.note(self._windows.edited())

    def _guest_filer(self, intake: Intake) -> GuestFiler:
        front = Front(self._roster, intake.reached_before, self._now, self._settings.deadline_s)
        return GuestFiler(self._roster, self._windows, self._held.open_layers, front)

    # Following the verdict

    def _look_for_repeats(self, iteration: int, layers: Sequence[Layer]) -> None:
        window = self._windows.open.get(iteration)
        if not (window and window.is_unread):
            self._plan_rewrite(self._publisher.note_repeats(iteration, layers))

    def _look_for_overwrites(self, iterations: Iterable[int]) -> None:
        for each in iterations:
            self._roster.note_overwrites(overwriters_in(each, self._windows, self._roster), each)
        self._judge()

    def _judge(self) -> None:
        roster, windows = self._roster, self._windows
        if roster.needs_judging:
            revision, changes = roster.judge()
            self._add(changes)
            self._plan_rewrite(revision)
            self._schedule = Schedule(windows.open, roster, self._liveness)
            if revision and revision.regroups:
                windows.regroup(roster.lineage)
                for iteration in sorted(windows.open.keys() - {UNNUMBERED}):
                    self._look_for_repeats(iteration, windows.open[iteration].layers)
                self._judge()

    def _plan_rewrite(self, revision: Revision | None) -> None:
        if revision:
            self._rewrite = revision.joined(self._rewrite)

    def _finish_rewriting(self) -> None:
        """Brings the results into line with the verdict. After a crash, this begins again."""
        while revision := self._rewrite:
            # If history is away, the verdict stays uncommitted: more evidence may yet undo it.
            self._keeper.results.reach(revision.first)
            self._commit()
            self._roster.forget_overwrites(revision)
            self._removal.rewind()
            while page := self._store.results.last_page_of_totals(revision.first):
                self._add([change.DropTotals(page)])  # All at once would block Redis for long.
                self._commit()
            self._add(self._results.rewind(revision.first - 1))
            found: list[Revision | None] = []
            first = revision.first
            while stacks := self._keeper.results.stacks_from(first):
                self._keeper.reopen([stack.iteration for stack in stacks])
                self._add([change.DropTotals(first)])  # Those that have just come back.
                changes, further = self._publisher.rewrite(stacks, revision.regroups, self._now)
                self._add(changes)
                found += further
                first = stacks[-1].iteration + 1
                self._commit()
                self._make_room()
            kind = "attempt" if revision.opens_attempt else "rewritten"
            self._add([self._results.notice(kind, self._roster.attempt, revision.first - 1)])
            self._commentary.rewritten(revision, self._roster.attempt)
            self._rewrite = None
            for each in found:
                self._plan_rewrite(each)
            self._look_for_overwrites(self._windows.open.keys() - {UNNUMBERED})
            self._commit()

    # Publishing

    def _publish(self, iterations: Sequence[int]) -> None:
        stored, unread, highest = self._keeper.results, self._windows.unread, self._results.highest
        ready = stored.prepare_new([n for n in iterations if n > highest and n not in unread])
        for iteration in iterations:
            is_old = iteration <= highest and iteration not in unread
            if iteration in ready or (is_old and stored.prepare([iteration])):
                self._add(self._publisher.publish(iteration, self._now))
                self._commit_if_large()
            else:  # It needs history, which is slow or away. The others need not wait for that.
                self._schedule.note([iteration])
        self._judge()
        self._commit()

    def _correct_totals(self, most: int) -> bool:
        """False if none are stale, or if history does not answer."""
        first, stored = self._results.lifetime.next_to_correct, self._keeper.results
        if first is None or (page := stored.prepare_page(first, most)) is None:
            return False
        self._add(self._results.correct_totals(max(len(page), 1), self._roster.attempt))
        self._commit()
        return True

    def _complete_extremes(self, pages: float) -> None:
        """Takes in the newest results, and reads again some that a change has left uncovered."""
        bests, stored = self._results.bests, self._keeper.results
        bests.settle()
        self._commit()
        while (gap := bests.next_gap()) and pages > 0:
            if (page := stored.newest_at_hand(*gap)) is None:
                break
            bests.mend(min(page, default=gap[0]), gap[1], page)
            self._commit()
            pages -= 1
        self._is_mending = gap is not None and pages <= 0

    # Letting go

    def _reports_every_s(self, now: float) -> float:
        is_recent = now < self._taken_at + _LONG_QUIET_S
        return _SAVE_REPORTS_EVERY_S if is_recent else _SAVE_LATER_REPORTS_EVERY_S

    def _highest(self) -> int:
        return self._results.highest

    def _unmerged(self) -> Iterator[Header]:
        windows = self._windows.open.values()
        return (snapshot.header for window in windows for snapshot in window.fresh.values())

    def _make_room(self) -> None:
        """So that work on a whole long run does not bring all of it back into Redis at once."""
        if self._keeper.is_crowded:
            self.save()

    def _keep_within_limits(self) -> None:
        if self._retention.is_over_size(self._windows.held_bytes):
            self._seal(self._is_merged)
        for changes in self._removal.pages(self._results, self._roster, self._windows):
            self._add(changes)
            self._commit()

    def _is_merged(self, iteration: int) -> bool:
        return iteration not in self._windows.open

    def _seal(self, is_free: Callable[[int], bool], is_urgent: bool = False) -> None:
        self._finish_rewriting()  # A remainder is made of what its layer was.
        if self._awaits_verdict() and not is_urgent:
            return
        held_bytes, read_page = self._windows.held_bytes, self._store.unsealed
        remainders, laggards = self._remainders, self._laggards()

        def may_seal(iteration: int) -> bool:
            return is_free(iteration) and remainders.can_seal(iteration, laggards)

        for batch in self._retention.batches(read_page, held_bytes, self._now, may_seal, is_urgent):
            for each in batch:
                self._add(remainders.leave(each.iteration, self._roster, laggards))
                self._add(self._windows.seal([each]))
                self._commit_if_large()
            self._commit()

    def _awaits_verdict(self) -> bool:
        """Two starts that are both sealed could not be made one."""
        has_room = self._retention.can_wait(self._windows.held_bytes)
        return has_room and self._roster.may_have_come_back(self._now)

    def _laggards(self) -> list[Laggards]:
        return [self._roster.laggards(n, self._now) for n in range(len(self._roster.teams) or 1)]

    def _drop_remainders(self) -> None:
        if self._remainders.awaited_from is not None:
            for changes in self._remainders.drop_passed(self._laggards(), self._windows):
                self._add(changes)
                self._commit()
                if self._keeper.is_crowded:  # The rest can wait until that has been saved.
                    return

    # Committing

    def _add(self, changes: Iterable[Change]) -> None:
        for each in changes:
            self._open.add(self._keeper.ledger.note(each))
            self._remainders.note(each)
            if type(each) is change.Refusal:
                self._losses["refused"] += 1
                self._roster.note_refusal(each)
                self._commentary.refused(each.reason)
            elif type(each) is change.Count and each.what in self._losses:
                self._losses[each.what] = min(self._losses[each.what] + each.times, _MOST_LOST)

    def _commit_if_large(self) -> None:
        if self._open.size > _COMMIT_WORDS or self._store.is_lease_waning():
            self._commit()

    def _commit(self) -> None:
        while True:
            self._add(self._statements.changes(self._roster.lineage))
            for part in (self._roster, self._windows, self._results, self._keeper.ledger):
                self._add(part.changes())
            commit, state = self._open, self._state()
            due = 0.0 if self.is_waiting else min(self._retention.next_seal, self._forget_at)
            if commit.is_empty and (state, due) == self._stored:
                return
            self._store.apply(commit, {"state": state.pack(), "due": due})
            self._open, self._stored = Commit(self._store.keys), (state, due)
            commit.counts["commits"] += 1
            self._on_commit(commit.counts)
            if not self._results.mend():
                return

    def _state(self) -> RunState:
        windows, results, roster = self._windows, self._results, self._roster
        return RunState(
            reached=windows.reached,
            held_bytes=windows.held_bytes,
            held_entries=windows.held_entries,
            highest=results.highest,
            published=results.published,
            notices=results.notices,
            stale_from=results.lifetime.stale_from,
            correcting_from=results.lifetime.correcting_from,
            floor=roster.removed_through(len(roster.teams) - 1),
            refused=self._losses["refused"],
            lost=self._losses["lost"],
            duplicates=self._losses["duplicates"],
            rewrite=list(self._rewrite) if self._rewrite else None,
            awaited_from=self._remainders.awaited_from,
        )

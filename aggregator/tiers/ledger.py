"""What a run's commits record for its history: the mark, and the iterations that are unsaved."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import TierStore
from runfold.config.history import HistoryAddress
from runfold.core.limits import MIB
from runfold.core.stored.tiers import HistoryMark, Lines
from runfold.history.errors import HistoryError

_MOST_SPARED = 10_000
_REMEMBERED_BYTES, _OVERHEAD_BYTES = 48 * MIB, 250

_OF_THE_RUN = {
    change.SaveProcesses,
    change.SetMeta,
    change.UpdateLatest,
    change.Notice,
    change.Refusal,
}


def record_fault(store: Store, error: HistoryError) -> None:
    """For `status`, when a run can't go on without its history."""
    if (mark := TierStore(store).mark()) and not mark.fault:
        store.read_pending()  # A commit must know of them.
        store.apply(Commit(store.keys, [change.SaveMark(replace(mark, fault=str(error)))]), {})


class Ledger:
    """Sees every change on its way into a commit.

    Until history has answered, it may turn out to have more than Redis. The stream is then read
    again, so meanwhile the entries that would leave it are spared.
    """

    def __init__(self, store: Store, address: HistoryAddress | None) -> None:
        self._store, self._tiers = store, TierStore(store)
        self._stored = self._tiers.mark()
        self.has_history = bool(address or self._stored)
        self.mark = replace(self._stored) if self._stored else self._first_mark(address)
        self.mark.is_apart |= address is None
        self.stamps_since_cut = 0
        self._stamp = self._tiers.last_stamp() if self.has_history else 0
        self._spares = address is not None
        self._spared = len(self._tiers.spared()) if address else 0
        # Those published since the last cut, as far as they fit. Reading them back costs more.
        self.results: dict[int, Lines] = {}
        self._room = _REMEMBERED_BYTES if address else 0
        self._touched: set[int] = set()
        self._withdrawn: set[int] = set()
        self._has_news = False  # Since the last cut.
        self._cut_at = 0.0

    def _first_mark(self, address: HistoryAddress | None) -> HistoryMark:
        mark = HistoryMark(address.url if address else "")
        if address and self._tiers.has_state():  # It has been served without a history so far.
            mark.unlisted_from, mark.is_apart = 0, True
            mark.first_total, mark.has_had_totals = self._tiers.first_total(), True
        return mark

    def note(self, each: Change) -> Change:
        """Returns the change to commit."""
        if not self.has_history:
            return each
        mark = self.mark
        match each:
            case change.SaveResult(iteration, fields):
                self._touched.add(iteration)
                self._remember(iteration, fields)
            case change.PatchResult() | change.AddOwnValues():
                self._touched.add(each.iteration)
                self.results.pop(each.iteration, None)
            case change.SaveStack(stack):
                self._touched.add(stack.iteration)
            case change.SaveTotals(totals):
                self._touched.add(totals.iteration)
                if mark.first_total is None or totals.iteration < mark.first_total:
                    mark.first_total, mark.has_had_totals = totals.iteration, True
            case change.DropTotals(first, last) if last > first <= (mark.first_total or 0):
                mark.first_total = None
            case change.RemoveResult(iteration):
                self._touched.add(iteration)
                self._withdrawn.add(iteration)
                self.results.pop(iteration, None)
            case change.Discard(entry_ids) if self._spares:
                self._spared += len(entry_ids)
                return change.Spare(entry_ids)
            case _ if type(each) in _OF_THE_RUN:
                self._has_news = mark.is_behind = True
        return each

    def note_liveness(self, within_s: float) -> None:
        """Workers' reports and readings pass through no commit, and a hung job makes none.

        So history is behind if workers were heard from after a cut that is `within_s` old.
        """
        is_due = self.has_history and self.mark.cuts > 0 and time.time() >= self._cut_at + within_s
        if is_due and not self._has_news and self._tiers.liveness() != self.mark.liveness:
            self._has_news = self.mark.is_behind = True

    def next_liveness_s(self, within_s: float) -> float:
        """How long until `note_liveness` may find that."""
        is_saved = self.has_history and self.mark.cuts > 0 and not self._has_news
        return self._cut_at + within_s - time.time() if is_saved else math.inf

    def note_beating(self, count: int) -> None:
        if self.has_history and count != self.mark.beating:
            self.mark.beating = count
            self._has_news = self.mark.is_behind = True

    def _remember(self, iteration: int, fields: Mapping[str, str]) -> None:
        self.results.pop(iteration, None)
        if self._room > 0:
            lines = self.results[iteration] = Lines.of(fields)
            self._room -= len(lines.names) + len(lines.values) + _OVERHEAD_BYTES

    def touch(self, iterations: Iterable[int]) -> None:
        if self.has_history:
            self._touched.update(iterations)

    def changes(self) -> list[Change]:
        """All that has changed since the last call."""
        found: list[Change] = []
        if touched := sorted(self._touched):
            stamps = {n: stamp for stamp, n in enumerate(touched, self._stamp + 1)}
            found.append(change.MarkUnsaved(stamps, self._withdrawn))
            self._touched, self._withdrawn = set(), set()
            self._stamp += len(touched)
            self.stamps_since_cut += len(touched)
            self._has_news = self.mark.is_behind = True
        if self.has_history:
            self.mark.behind_since = (self.mark.behind_since or time.time()) * self.mark.is_behind
        if self.has_history and self.mark != self._stored:
            self._stored = replace(self.mark)
            found.append(change.SaveMark(self._stored))
        return found

    def commit(self, *changes: Change) -> None:
        """A commit of its own, between those of the run."""
        commit = Commit(self._store.keys, [*changes, *self.changes()])
        if not commit.is_empty:
            self._store.apply(commit, {})

    # Saving

    def list_more(self) -> None:
        """Lists as unsaved a page of the iterations that Redis had before it had this history."""
        if self.mark.unlisted_from is not None:
            stacks = self._tiers.stacks_from(self.mark.unlisted_from)
            self.mark.unlisted_from = stacks[-1].iteration + 1 if stacks else None
            self.touch(stack.iteration for stack in stacks)
            self.commit()

    def cut(self) -> None:
        """A save begins, with all that has changed so far."""
        self.mark.liveness = self._tiers.liveness()
        self.commit()
        self.results, self._room = {}, _REMEMBERED_BYTES
        self._has_news, self.stamps_since_cut, self._cut_at = False, 0, time.time()

    def note_saved(self, stamp: int) -> None:
        while iterations := self._tiers.unsaved_through(stamp):
            self.commit(change.MarkSaved(iterations))
        self.mark.is_behind, self.mark.behind_since = self._has_news, self._cut_at
        self.commit()

    # Sparing

    def limit_sparing(self, is_near_full: bool) -> None:
        if self._spared > _MOST_SPARED or (self._spared and is_near_full and self._store.is_full()):
            self.stop_sparing(is_apart=True)

    def stop_sparing(self, is_apart: bool) -> None:
        if self._spares:
            self._spares, self._spared = False, 0
            self.mark.is_apart = is_apart
            self.commit(change.DiscardSpared(self._tiers.spared()))

"""Keeps a run's history up to date, and Redis small.

Every commit lists the iterations that it changes as unsaved, so nothing waits in memory and a
successor knows what to do. The keeper reads them between commits, and a thread writes them.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from runfold.aggregator.store.run_store import FencedError, Store
from runfold.aggregator.store.tiers import SAVE_FIELDS, TierStore
from runfold.aggregator.tiers import job
from runfold.aggregator.tiers.files import Files
from runfold.aggregator.tiers.ledger import Ledger
from runfold.aggregator.tiers.results import TieredResults
from runfold.aggregator.tiers.room import Room, restore
from runfold.aggregator.tiers.standing import Standing, hashes_to_save, saved_mark, standing
from runfold.config.history import HistoryAddress
from runfold.config.settings import Settings
from runfold.core.stored.run_record import later_edits
from runfold.core.wire.snapshot import Header
from runfold.history.errors import Cause, HistoryError
from runfold.history.manifest import Manifest

if TYPE_CHECKING:
    from runfold.aggregator.tiers.saver import Saver

_SAVE_EVERY_S = 15.0  # Or three leases, if that is less.
_FIRST_ANSWER_S = 2.0  # How long a run that is new to Redis waits to hear if history has it.
_RETRY_S = 2.0

log = logging.getLogger("runfold.aggregator")


class Keeper:
    """One run's. Call `tend` and `settle` only when all of the run's changes are committed.

    Without the setting `history` it writes nothing. If the run has a history all the same, it
    reads that and lists what changes, for an aggregator that has the setting.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        highest: Callable[[], int],
        unmerged: Callable[[], Iterable[Header]],
    ) -> None:
        self._store, self._tiers = store, TierStore(store)
        self._address = settings.history_address
        self._highest, self._unmerged = highest, unmerged
        self._every_s = min(_SAVE_EVERY_S, 3 * settings.lease_s)
        self.ledger = Ledger(store, self._address)
        self._mark = mark = self.ledger.mark
        self._files = None
        if self.ledger.has_history:
            address = self._address or HistoryAddress.parse(mark.url)
            self._files = Files(address, store.keys, mark, store.renew)
        self.results = TieredResults(store, mark, self._files)
        self._room = Room(store, settings, self.ledger)
        self._saver: Saver | None = None
        self._job: tuple[Future[Any], Callable[[Any], None]] | None = None  # And what follows it.
        self._fault: Exception | None = None  # Of the last try to save.
        self._began = self._saved_at = self._retry_at = -math.inf
        self._staged: int | None = None  # The stamp that a save of several pages has come to.
        self._fields_each = self._tiers.width() if self._address else 0
        if self._address and not self._tiers.has_state():
            self._open()
            self._wait(_FIRST_ANSWER_S)

    @property
    def is_busy(self) -> bool:
        """Whether it has work that it can do."""
        if self._address is None or self._fault:
            return False
        return bool(self._job or self._mark.is_behind or self._room.has_excess)

    @property
    def is_settled(self) -> bool:
        """Whether it has neither work nor a fault to try again after."""
        return not (self.is_busy or self._fault or self._mark.fault)

    @property
    def is_writing(self) -> bool:
        """Whether `tend` will soon have something to do."""
        return self.is_busy and bool(self._job or self._staged is not None or self._room.has_excess)

    @property
    def is_crowded(self) -> bool:
        """Whether so much has come back that it should be saved, and leave, before more does."""
        return self.results.fields_back > SAVE_FIELDS and self.is_busy

    def reopen(self, iterations: Sequence[int]) -> None:
        """These are about to be written anew."""
        self.results.bring_back(iterations)
        self.ledger.touch(iterations)

    def tend(self, hurries: bool = False) -> None:
        if self._files is None:
            return
        self._files.forget_unused()
        if self._job and self._job[0].done():
            self._finish()
        if self._address:
            is_pressed = self._room.is_pressed()
            self.ledger.limit_sparing(is_pressed)
            if self._job is None and time.monotonic() >= self._retry_at:
                self._begin(0.0 if hurries else self._every_s / (10 if is_pressed else 1))
            elif self._job and time.monotonic() > self._began + job.LONGEST_WAIT_S:
                self._note_fault(self._silence())
            if self._saver:
                self._room.make(self._highest(), self.results.wanted)
        self._record_fault()

    def settle(self, within_s: float) -> Exception | None:
        """Saves all, and lets leave what may. Returns what stopped it, if anything did."""
        give_up_at, self._retry_at = time.monotonic() + within_s, 0.0
        self.results.wanted, self._room.has_excess = set(), True
        while self._address:
            self.tend(hurries=True)
            if self._job:
                until = min(give_up_at, self._began + job.LONGEST_WAIT_S)
                if not self._wait(until - time.monotonic()):
                    return self._silence()
            elif not self.is_busy or time.monotonic() > give_up_at:
                break
        return self._fault or (self._files.fault if self._files else None)

    def _record_fault(self) -> None:
        """For `status`, and in the log when it changes."""
        fault = self._fault or (self._files.fault if self._files else None)
        text, run = str(fault or ""), self._store.keys.run
        if text != self._mark.fault:
            if not fault:
                log.info("run %r: its history is in order again", run)
            elif not self._mark.fault:  # Later tries name other files.
                bug = None if isinstance(fault, HistoryError) else fault
                log.error("run %r: %s; results stay in Redis", run, text, exc_info=bug)
            self._mark.fault = text
            self.ledger.commit()

    # One job at a time

    def _begin(self, every_s: float) -> None:
        if self._saver is None:
            self._store.renew()  # An aggregator that has lost the run must leave no claim.
            self._open()
        elif self._mark.is_behind:
            unsaved = self.ledger.stamps_since_cut * self._fields_each
            is_due = time.monotonic() >= self._saved_at + every_s or unsaved > SAVE_FIELDS
            if is_due or self._staged is not None:
                self._write(self._saver)

    def _open(self) -> None:
        address, keys, mark = self._address, self._store.keys, replace(self._mark)
        assert address is not None

        def work() -> "Saver":
            from runfold.aggregator.tiers.saver import Saver

            return Saver(address, keys, mark)

        self._start(work, self._opened)

    def _opened(self, saver: "Saver") -> None:
        assert self._address is not None
        assert self._files is not None
        mark, manifest = self._mark, saver.manifest
        verdict = standing(mark, manifest, saver.where)
        if verdict is Standing.AHEAD:
            restore(self._store, self.ledger, manifest, self._address.url)
            log.info("run %r: it goes on from %s", self._store.keys.run, saver.where)
            raise FencedError("its history has more than Redis had")
        if not saver.can_write:
            return
        # A user may have edited the folder alone.
        self._tiers.add_edits(later_edits(manifest.hashes.get("edits", {}), self._tiers.edits()))
        if verdict is Standing.LACKS:
            mark.unlisted_from, mark.is_behind, mark.saved_cut = 0, True, 0
            mark.origin, mark.serial = manifest.origin, manifest.serial
            mark.cuts = max(mark.cuts, saved_mark(manifest).cuts)
        self._saver, mark.url, mark.is_apart = saver, self._address.url, False
        self._fault = self._fault if mark.is_behind else None
        self._files.take(manifest)
        self.ledger.stop_sparing(is_apart=False)
        self.ledger.commit()

    def _write(self, saver: "Saver") -> None:
        mark = self._mark
        self.ledger.list_more()
        page = self._tiers.page_after(self._staged or 0, self.ledger.results)
        page.is_last &= mark.unlisted_from is None
        if page.stacks:
            self._fields_each = page.weight // len(page.stacks)
        if page.is_last:
            mark.line, mark.cuts = mark.line or os.urandom(8).hex(), mark.cuts + 1
            self.ledger.cut()
            self._saved_at = time.monotonic()
        self._staged = None if page.is_last else page.stamp
        hashes = hashes_to_save(self._tiers.small_hashes(), self._unmerged())
        self._start(partial(saver.write, page, hashes), partial(self._written, page.stamp))

    def _written(self, stamp: int, manifest: Manifest | None) -> None:
        if manifest is None:
            return
        assert self._files is not None
        mark, self._fault, self.results.fields_back = self._mark, None, 0
        mark.origin, mark.serial, mark.saved_cut = manifest.origin, manifest.serial, mark.cuts
        self._files.take(manifest)
        self.ledger.note_saved(stamp)
        self._room.has_excess = True

    def _start(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        self._job, self._began = (job.start(work), then), time.monotonic()

    def _wait(self, seconds: float) -> bool:
        assert self._job is not None
        if has_ended := job.ends_within(self._job[0], seconds, self._store.renew):
            self._finish()
        return has_ended

    def _finish(self) -> None:
        assert self._job is not None
        (ended, then), self._job = self._job, None
        error = ended.exception()
        if error is None:
            try:
                then(ended.result())
                return
            except HistoryError as refusal:
                error = refusal
        assert isinstance(error, Exception)
        self._saver, self._staged, self._saved_at = None, None, -math.inf
        # A former owner may have left a claim. If it is we who are that, Redis will say so.
        if not (isinstance(error, HistoryError) and error.cause is Cause.SUPERSEDED):
            self._note_fault(error)

    def _note_fault(self, error: Exception) -> None:
        self._fault, self._retry_at = error, time.monotonic() + min(_RETRY_S, self._every_s)

    def _silence(self) -> HistoryError:
        return HistoryError(str(self._address), Cause.UNREACHABLE, "it does not answer")

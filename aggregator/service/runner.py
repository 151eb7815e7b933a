"""Holding a run's lease and feeding it the stream: for good in a thread, or until it is drained."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from runfold.aggregator.loop import Run
from runfold.aggregator.run.arrivals import Entry
from runfold.aggregator.run.full_server import Pass, grant_passes
from runfold.aggregator.store.run_store import FencedError, Store
from runfold.aggregator.tiers.ledger import record_fault
from runfold.config.redis.backoff import Backoff
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, Fault, fault_of
from runfold.config.settings import Settings
from runfold.core.limits import MIB
from runfold.core.stored.held import arrival
from runfold.core.stored.keys import RunKeys
from runfold.history.errors import HistoryError

_BATCH_BYTES = 32 * MIB
_FIRST_BATCH, _LARGEST_BATCH = 16, 2_000
_WAITING_BLOCK_S, _IDLE_BLOCK_S = 0.05, 0.5
_DOZE_AFTER_S, _LONGEST_DOZE_S = 2.0, 60.0
_DOZING_BLOCK_S = 1.7  # How long a stop can take.
# A step has costs that grow with the run and not with the batch, so a large run's entries gather.
_GATHER_S_EACH, _SHORTEST_GATHER_S, _LONGEST_GATHER_S = 20e-6, 0.001, 0.15
_LARGE_RUN = 1_000  # Processes. Its heartbeats are read no more often than `silence_s` needs.
_RETIRE_AFTER_S = 5.0
_DRAIN_TRIES = 50

log = logging.getLogger("runfold.aggregator")

OnCommit = Callable[[Counter[str]], None]


class StreamReader:
    """A run that has just been claimed, loaded and caught up on what was left pending."""

    def __init__(self, store: Store, settings: Settings, on_commit: OnCommit) -> None:
        pending = store.read_pending()  # First: a migration commits, and must know of them.
        self.run = Run(store, settings, store.now(), on_commit)
        self._store = store
        self._silence_s = settings.silence_s
        self._count = _FIRST_BATCH
        self._lease_s = settings.lease_s
        self._time = self._tend_at = 0.0
        self._taken_at = time.monotonic()
        self._has_just_taken = False
        self._is_full = False
        if pending:
            # They may have failed for a verdict that needs history, and that later ones undo.
            if (room := min(len(pending), _fitting(pending) - len(pending))) > 0:
                pending += store.read_new(room, 0.0)
            self._step(pending, arrival(pending[-1][0]))

    def advance(self, block_s: float) -> bool:
        """Takes one batch, and says whether that was all there was."""
        # Taken before the read, which a pause of this process could follow.
        asked_at = self._store.now()
        entries = self._store.read_new(self._count, block_s)
        caught_up = len(entries) < self._count
        # Behind the stream, it is only as late as the last entry: the next ones may be in time.
        last = arrival(entries[-1][0]) if entries else 0.0
        self._step(entries, max(asked_at, last) if caught_up else last)
        return caught_up

    @property
    def gather_s(self) -> float:
        """How long to let entries gather, once it has caught up."""
        seconds = min(_GATHER_S_EACH * self.run.processes, _LONGEST_GATHER_S)
        return seconds if self._has_just_taken and seconds >= _SHORTEST_GATHER_S else 0.0

    def doze(self, stopping: threading.Event) -> bool:
        """If the run is quiet, only keeps its lease until there is more to do. False if not."""
        now, store = time.monotonic(), self._store
        if self._is_full or now < self._taken_at + _DOZE_AFTER_S:
            return False
        block_s = min(_DOZING_BLOCK_S, self._lease_s / 3)
        if (rest_s := min(self.run.may_rest_s(store.now()), _LONGEST_DOZE_S)) < block_s:
            return False

        def goes_on(heard: int) -> bool:
            is_as_before = 0 < heard == self.run.heard
            return is_as_before and time.monotonic() < now + rest_s and not stopping.is_set()

        entries = store.doze(self._count, block_s, self._silence_s, goes_on)
        self._tend_at = 0.0
        if entries:
            self._step(entries, arrival(entries[-1][0]))
        return True

    def _step(self, entries: list[Entry], now: float) -> None:
        self._time = max(self._time, now)
        self.run.step(entries, self._time)
        self._has_just_taken = bool(entries)
        if entries:
            self._taken_at = time.monotonic()
            self._count = max(2, min(_fitting(entries), 8 * self._count))

    def tend(self) -> None:
        is_pressing = self._is_full or (self.run.is_waiting and self.run.processes < _LARGE_RUN)
        if not is_pressing and self._time < self._tend_at:
            self._store.renew()  # Between iterations, the rest is most of what a run would cost.
            return
        self._tend_at, self._is_full = self._time + self._silence_s / 4, self._store.is_full()
        self._store.renew(self._passes() if self._is_full else None)
        self.run.tend(self._time)

    def _passes(self) -> dict[str, Pass]:
        since = self._store.now() - self._silence_s
        heard = {name for name, beat in self._store.beats().items() if beat > since}
        return grant_passes(self._store.load_processes(), heard)


def _fitting(entries: list[Entry]) -> int:
    """How many entries like these a batch has room for."""
    size = sum(len(fields.get(b"data", b"")) for _, fields in entries if fields)
    return min(_BATCH_BYTES * len(entries) // (size + 1), _LARGEST_BATCH)


class Runner(threading.Thread):
    """Serves one run until it is idle, gone or told to stop. Its faults stall no other run."""

    def __init__(self, settings: Settings, run: str, owner: str, on_commit: OnCommit) -> None:
        super().__init__(name=f"runfold-run-{run}", daemon=True)
        self.stopping = threading.Event()
        self.holds_lease = False
        self._settings = settings
        self._run = run
        self._owner = owner
        self._on_commit = on_commit
        self._server = Server(settings, extra_timeout_s=_DOZING_BLOCK_S)
        self._store = Store(self._server, RunKeys(settings.prefix, run), settings.lease_s)
        self._backoff = Backoff(longest_s=1.0)
        self._last_problem: Fault | type[Exception] | None = None

    def run(self) -> None:
        with self._server:
            while not self.stopping.is_set():
                try:
                    outcome = self._store.claim(self._owner)
                    if outcome == "claimed":
                        self._serve()
                        self._store.release()
                    # A worker that wrote just before the release saw no need to ask for anyone.
                    if outcome == "absent" or (outcome == "claimed" and not self._store.has_work()):
                        return
                    self.stopping.wait(0.1)
                except Exception as error:
                    self._note_problem(error)
                    self.stopping.wait(self._backoff.next_s())
                finally:
                    self.holds_lease = False
            with suppress(*FAULTS):
                self._store.release()

    def _serve(self) -> None:
        settings = self._settings
        stream = StreamReader(self._store, settings, self._on_commit)
        self.holds_lease = True
        log.log(logging.DEBUG if self._last_problem else logging.INFO, "run %r: serving", self._run)
        tend_every_s = min(1.0, settings.lease_s / 4, settings.silence_s / 4)
        tended_at = busy_at = time.monotonic()
        has_dozed = False
        while not self.stopping.is_set():
            is_soon = stream.run.is_waiting or stream.run.is_writing
            block_s = _WAITING_BLOCK_S if is_soon else _IDLE_BLOCK_S
            caught_up = stream.advance(0.0 if has_dozed else min(block_s, tend_every_s))
            now, has_woken, has_dozed = time.monotonic(), has_dozed, False
            if has_woken or now >= tended_at + tend_every_s:
                stream.tend()
                tended_at = now
                self._note_recovery()
                if not (caught_up and stream.run.is_idle(self._store.now())):
                    busy_at = now
                    has_dozed = caught_up and stream.doze(self.stopping)
                elif now >= busy_at + _RETIRE_AFTER_S and not stream.run.is_saving:
                    log.info("run %r: idle", self._run)
                    return
            if caught_up and (gather_s := stream.gather_s):
                self.stopping.wait(gather_s)
        stream.run.save(within_s=settings.timeout_s)

    def _note_problem(self, error: Exception) -> None:
        self._on_commit(Counter(reloads=1))
        if isinstance(error, FencedError):
            log.info("run %r: loading again, because %s", self._run, error)
            return
        if isinstance(error, HistoryError):
            with suppress(FencedError, *FAULTS):
                record_fault(self._store, error)
            if self._last_problem is not HistoryError:
                log.error("run %r: %s; it needs that to go on", self._run, error)
            self._last_problem = HistoryError
            return
        self._server.close()
        is_fault = isinstance(error, FAULTS)
        problem = fault_of(error) if is_fault else type(error)
        if problem == self._last_problem:
            return
        self._last_problem = problem
        if is_fault:
            log.error("run %r: %s; trying again", self._run, self._server.explain(error))
        else:
            message = "run %r: it can't be aggregated (%s); trying again"
            log.error(message, self._run, error, exc_info=error)

    def _note_recovery(self) -> None:
        if self._last_problem:
            log.info("run %r: serving again", self._run)
        self._last_problem = None
        self._backoff.reset()


def drain_run(settings: Settings, run: str, owner: str, on_commit: OnCommit) -> None:
    """Publishes all of a run that is waiting, and saves it. Its aggregator stands aside."""
    with Server(settings) as server:
        store = Store(server, RunKeys(settings.prefix, run), settings.lease_s)
        backoff = Backoff(longest_s=0.5)
        for tries_left in reversed(range(_DRAIN_TRIES)):
            if store.claim(owner, steal=True) == "absent":
                return
            try:
                stream = StreamReader(store, settings, on_commit)
                while not stream.advance(block_s=0):
                    pass
                stream.run.drain(store.now())
                stream.tend()
                if fault := stream.run.save():
                    raise fault
                return
            except FencedError:
                if not tries_left:
                    raise
                time.sleep(backoff.next_s())
            finally:
                with suppress(*FAULTS):
                    store.release()

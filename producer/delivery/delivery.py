"""One process's way from buffers to Redis, and the two threads that drive it.

The sender may hang on the network for seconds. The keeper never touches the network: it spools what
is overdue, flushes on a timer, and sees a close through.
"""

import _thread
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys
from runfold.producer.delivery.outbox import Counts, Outbox
from runfold.producer.delivery.packer import Packer
from runfold.producer.delivery.sender import Bell, Sender
from runfold.producer.delivery.spool import Label
from runfold.producer.process.notebooks import STILL_OPEN, let_go_of_abandoned
from runfold.producer.process.identity import Identity
from runfold.producer.recording.recorder import Batch, Buffers
from runfold.producer.recording.tracks import Track
from runfold.producer.warner import Warner

CLOSE_TIMEOUT_S = 10.0

_TICK_S = 0.2
_SPOOL_AFTER_S = 0.7  # With a tick, and time to write, this is within the promised second.
_SPOOL_RESERVE_S = 0.2  # The end of a close's timeout is kept for the disk.
_MAX_BACKLOG = 2_000_000  # Values in batches, past which a training thread helps to pack.

OPEN: dict["Pipeline", None] = {}  # Every pipeline of this process that has not ended.


@dataclass(frozen=True)
class Plan:
    """All that a copy in another process needs."""

    settings: Settings
    run: str
    identity: Identity
    config: str | None
    every_s: float | None


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.buffers = Buffers()
        self._build(plan)

    def _build(self, plan: Plan) -> None:
        self.plan = plan
        settings, identity = plan.settings, plan.identity
        self.warn = Warner(plan.run, identity.worker)
        label = Label(
            prefix=settings.prefix,
            run=plan.run,
            process=identity.process,
            server=str(settings.address),
        )
        self._destination = label.server, label.prefix, label.run
        self._outbox = Outbox(settings, label, self.warn)
        self.packer = Packer(self.buffers, self._outbox, identity, plan.config, self.warn)
        keys = RunKeys(settings.prefix, plan.run)
        self._sender = Sender(settings, keys, identity, self.packer, self._outbox, self.warn)
        self._keeper_bell = Bell()
        self._progress = threading.Condition()
        self._ended = threading.Event()
        self._iteration = -1 if identity.resume_from is None else identity.resume_from
        self._started = self._all_sent = self._unused = self._has_looked_back = False
        self._last_flush: Batch | None = None
        self._close: Batch | None = None
        self.closed = False
        self._close_timeout_s = CLOSE_TIMEOUT_S
        self._dropped_at_drain = 0
        OPEN[self] = None

    def start(self) -> None:
        """Joins the run. A copy does so only once it has something to say."""
        self._started = True
        self.buffers.take((), "join")
        threading.Thread(target=self._send, name="runfold-sender", daemon=True).start()
        threading.Thread(target=self._keep, name="runfold-keeper", daemon=True).start()

    def become_copy(self) -> None:
        """In a forked child, where no thread has survived and any lock may be held for ever."""
        self._outbox.forget_spool()
        if self.closed or self._unused:
            self._ended = threading.Event()
            self._ended.set()
            self.closed = True
            del OPEN[self]
            return
        self.buffers.start()
        self._build(copy_of(self.plan))
        if self.plan.every_s:
            self.start()

    def flush(self, iteration: int | None, kind: str = "flush") -> None:
        buffers = self.buffers
        with buffers.lock:
            if self.closed:
                return self.warn_closed()
            if not self._started:
                self.start()
            if iteration is None and not self.plan.identity.guest:
                iteration = self._iteration + 1
            if iteration is not None:
                self._iteration = iteration
            self._last_flush = buffers.take(buffers.tracks, kind, iteration)
        self._sender.bell.ring()
        if kind == "flush" and self.packer.backlog > _MAX_BACKLOG:
            self.packer.pack_ready()
        return None

    def fold(self, tracks: Iterable[Track]) -> None:
        """Reduces what the tracks hold, so that memory stays flat between flushes."""
        self.buffers.take(tracks)
        if self.packer.pack_ready(wait_for_lock=self.packer.backlog > _MAX_BACKLOG):
            with self.buffers.lock:  # A device owes values, and the sender is the one to wait.
                if not self._started and not self.closed:
                    self.start()
            self._sender.bell.ring()

    def warn_closed(self) -> None:
        self.warn("closed", "the Producer is closed, so what is logged now is ignored")

    def drain(self, timeout_s: float | None) -> bool:
        last = self._last_flush

        def is_safe() -> bool:
            return last is None or (last.seq is not None and not self._outbox.holds(last.seq))

        self._sender.hurry.set()
        with self._progress:
            safe = self._progress.wait_for(lambda: self._ended.is_set() or is_safe(), timeout_s)
        dropped = self.counts().dropped if self._ended.is_set() else self._outbox.dropped
        before, self._dropped_at_drain = self._dropped_at_drain, dropped
        return safe and dropped == before

    def let_go(self) -> None:
        """The Producer was garbage-collected. A finaliser may take no lock, nor use `threading`."""
        if not self.closed:
            self._unused = True
            with suppress(RuntimeError):  # The interpreter is exiting, and closes it anyway.
                _thread.start_new_thread(self.begin_close, (CLOSE_TIMEOUT_S, "drop"))

    def begin_close(self, timeout_s: float, kind: str = "close") -> None:
        with self.buffers.lock:
            if self.closed:
                return
            for track in self.buffers.tracks:
                track.fast = None
            if self.buffers.has_values():
                self.flush(None, "rest")
            self.closed = True
            if not self._started:
                self._end()
                return
            self._close_timeout_s = timeout_s
            self._close = self.buffers.take((), kind)
        self._sender.hurry.set()
        self._sender.bell.ring()
        self._keeper_bell.ring()

    def wait_until_ended(self, timeout_s: float) -> None:
        self._ended.wait(min(max(timeout_s, _SPOOL_RESERVE_S), threading.TIMEOUT_MAX))

    def counts(self) -> Counts:
        counts = self._outbox.counts()
        unpacked = sum(batch.kind in ("flush", "rest") for batch in self.buffers.batches.copy())
        return counts._replace(dropped=counts.dropped + unpacked)

    def _send(self) -> None:
        def closed() -> bool:
            return self._close is not None and self._close.seq is not None

        try:
            self._sender.run(closed, self._wait_for_predecessors, self._notify)
            self._all_sent = True
        finally:
            self._keeper_bell.ring()

    def _wait_for_predecessors(self) -> None:
        """When a notebook cell is run again, the old Producer's work must arrive first.

        It is let go of only after the new one is made. So its flushes so far go ahead of the new
        one's join, and its close ahead of the new one's first flush.
        """
        if not self.plan.identity.lone or self._outbox.counts().sent:
            return
        older = takewhile(lambda each: each is not self, list(OPEN))
        earlier = [other for other in older if other._destination == self._destination]
        if self._last_flush and not self._has_looked_back:
            self._has_looked_back = True
            let_go_of_abandoned([other for other in earlier if self._may_succeed(other)])
            if any(other._last_flush for other in filter(self._may_succeed, earlier)):
                self.warn("still open", STILL_OPEN)
        for other in earlier:
            if not self._outbox.acknowledged:
                other._wait_until_sent(CLOSE_TIMEOUT_S)
            if other.closed or other._unused:
                other.wait_until_ended(CLOSE_TIMEOUT_S)

    def _may_succeed(self, other: "Pipeline") -> bool:
        """Whether `other` would be a peer, but has not flushed since this one was made."""
        own, theirs, last = self.plan.identity, other.plan.identity, other._last_flush
        is_peer = theirs.lone and own.resume_from in (None, theirs.resume_from)
        is_idle = last is None or last.wall_time <= own.started
        return is_peer and is_idle and not (other.closed or other._unused)

    def _wait_until_sent(self, timeout_s: float) -> None:
        last = self._last_flush

        def is_sent() -> bool:
            seq = int(self._started) if last is None else last.seq  # The join is number 1.
            return seq is not None and seq <= self._outbox.acknowledged

        with self._progress:
            self._progress.wait_for(lambda: self._ended.is_set() or is_sent(), timeout_s)

    def _keep(self) -> None:
        every_s = self.plan.every_s or math.inf
        flush_due = time.monotonic() + every_s
        while not self._all_sent and (now := time.monotonic()) < (give_up_at := self._give_up_at()):
            if now >= flush_due:
                flush_due = max(flush_due + every_s, now)
                with self.buffers.lock:
                    if not self.closed:
                        self.flush(None)
            self.packer.pack_ready(wait_for_lock=False)
            self._outbox.spool_overdue(now - _SPOOL_AFTER_S)
            self._notify()
            self._keeper_bell.wait(min(now + _TICK_S, flush_due, give_up_at) - time.monotonic())
        self._sender.stopped = True
        self._sender.hurry.set()
        self.packer.pack_all()
        self._outbox.close()
        self._report()
        self._end()

    def _give_up_at(self) -> float:
        """When a close stops waiting for Redis."""
        if self._close is None:
            return math.inf
        since, sender = self._close.monotonic_time, self._sender
        if sender.fault_at >= since:  # It has been tried again; the outage so far counts, too.
            since = min(since, sender.fault_since or since)
        return since + self._close_timeout_s - _SPOOL_RESERVE_S

    def _report(self) -> None:
        counts = self.counts()
        if counts.spooled:
            folder = self.plan.settings.spool_dir
            self.warn("left", f"{counts.spooled} snapshots are in {folder}; run `runfold sync`")
        if counts.dropped:
            self.warn("dropped", f"{counts.dropped} snapshots could not be kept")

    def _end(self) -> None:
        self._ended.set()
        OPEN.pop(self, None)
        self._notify()

    def _notify(self) -> None:
        with self._progress:
            self._progress.notify_all()


def copy_of(plan: Plan) -> Plan:
    return Plan(plan.settings, plan.run, plan.identity.for_copy(), None, plan.every_s)

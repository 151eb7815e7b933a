"""The background half of a Producer: three threads, one for each thing that can hang.

The packer waits for devices, the sender for the network, and the keeper for the disk. The keeper
spools what Redis has not taken in time, and sees a close through.
"""

import math
import time
from collections.abc import Callable

from runfold.producer.batches import BatchQueue
from runfold.producer.bulletins import Bulletins
from runfold.producer.delivery.outbox import Counts, Outbox
from runfold.producer.delivery.packer import Packer
from runfold.producer.delivery.sender import Sender
from runfold.producer.delivery.spool import Label
from runfold.producer.delivery.spooler import Spooler
from runfold.producer.plan import Plan
from runfold.producer.threads import Notifier, start_thread
from runfold.producer.warner import Warner

_TICK_S = 0.2
_SPOOL_AFTER_S = 0.7  # With a tick, and time to write, this is within the promised second.
_SPOOL_RESERVE_S = 0.2  # The end of a close's timeout is kept for the disk.


class Delivery:
    """Gets each batch of the queue to Redis, or else to the spool."""

    def __init__(self, plan: Plan, queue: BatchQueue, warn: Warner) -> None:
        server, prefix, run = plan.destination
        label = Label(prefix=prefix, run=run, process=plan.identity.process, server=server)
        self._spool_dir = plan.settings.spool_dir
        self._queue = queue
        self._warn = warn
        self._outbox = Outbox(plan.settings, label, warn)
        self._packer = Packer(queue, self._outbox, plan, warn)
        self.bulletins = Bulletins()
        self._is_offline = plan.settings.offline
        self._sender: Sender | Spooler
        if self._is_offline:
            self._sender = Spooler(plan, self._outbox)
        else:
            self._sender = Sender(plan, self._outbox, self.bulletins, warn)
        self.tallies = self._packer.tallies
        self._closing: tuple[float, float] | None = None  # When a close began, and its timeout.
        self._all_sent = False
        self._keepers_news = Notifier()  # Of a change to either of those two.
        self._ended = False
        self._progress = Notifier()  # Something was sent or spooled, or all has ended.
        self._dropped_at_drain = 0

    def start(self, before_sending: Callable[[], None], on_end: Callable[[], None]) -> None:
        if self._packer.provenance:
            self._packer.provenance.begin()
        start_thread("packer", self._packer.run, self._warn)
        start_thread("sender", lambda: self._send(before_sending), self._warn)
        start_thread("keeper", lambda: self._keep(on_end), self._warn)

    @property
    def has_sent_its_join(self) -> bool:
        return self._outbox.acknowledged > 0

    @property
    def has_sent_a_flush(self) -> bool:
        sent, spooled, _ = self._outbox.counts()
        return (spooled if self._is_offline else sent) > 0

    def counts(self) -> Counts:
        """A flush not yet packed counts as dropped, as it will be if the process ends."""
        counts = self._outbox.counts()
        unpacked = sum(
            batch.kind == "flush" or (batch.kind in ("close", "drop") and any(batch.entries))
            for batch in self._queue.waiting()
        )
        return counts._replace(dropped=counts.dropped + unpacked)

    def drain(self, timeout_s: float) -> bool:
        """Whether all flushes got sent or spooled in time, with none dropped since last time."""
        last = self._queue.last_flush

        def is_safe() -> bool:
            return last is None or (last.seq is not None and not self._outbox.holds(last.seq))

        self._sender.hurry()
        safe = self._progress.wait_for(lambda: self._ended or is_safe(), timeout_s)
        dropped = self.counts().dropped if self._ended else self._outbox.dropped
        before, self._dropped_at_drain = self._dropped_at_drain, dropped
        return safe and dropped == before

    def wait_until_sent(self, timeout_s: float) -> None:
        """Until Redis itself has the join, and all flushes so far."""
        last = self._queue.last_flush

        def is_sent() -> bool:
            seq = 1 if last is None else last.seq
            return seq is not None and seq <= self._outbox.acknowledged

        self._progress.wait_for(lambda: self._ended or is_sent(), timeout_s)

    def expect_close(self, timeout_s: float) -> None:
        """Before the close is queued."""
        if self._packer.provenance:
            self._packer.provenance.close_timeout_s = timeout_s

    def limit_close(self, timeout_s: float) -> None:
        """A close is in the queue. What Redis has not taken after this long goes to the spool."""
        self._closing = self._closing or (time.monotonic(), timeout_s)
        self._sender.hurry()
        self._keepers_news.notify()

    def wait_until_ended(self, timeout_s: float) -> None:
        self._progress.wait_for(lambda: self._ended, max(timeout_s, _SPOOL_RESERVE_S))

    def end_without_threads(self) -> None:
        """For one that was never started, or whose threads stayed behind in a fork's parent."""
        self._queue.finished = self._ended = True

    def post_after_close(self) -> None:
        """One short try from the caller's thread, for what is learnt only as the process exits."""
        if self._all_sent and isinstance(self._sender, Sender):
            self._sender.post_once_more()

    def forget_spool(self) -> None:
        self._outbox.forget_spool()

    def _send(self, before_sending: Callable[[], None]) -> None:
        self._sender.run(before_sending, self._progress.notify)
        self._all_sent = True
        self._keepers_news.notify()

    def _keep(self, on_end: Callable[[], None]) -> None:
        while not self._all_sent and (now := time.monotonic()) < (give_up_at := self._give_up_at()):
            self._outbox.spool_overdue(now - _SPOOL_AFTER_S)
            self._progress.notify()
            self._keepers_news.wait_for(
                lambda: self._all_sent or self._give_up_at() != give_up_at,
                min(now + _TICK_S, give_up_at) - time.monotonic(),
            )
        self._sender.stop()
        # If a device never answers, at least what was packed before reaches the disk.
        while not self._outbox.arrivals.wait_for(lambda: self._outbox.complete, _TICK_S / 2):
            self._outbox.spool_overdue(math.inf)
        self._outbox.close()
        self._report()
        on_end()
        self._ended = True
        self._progress.notify()

    def _give_up_at(self) -> float:
        """When a close stops waiting for Redis."""
        if self._closing is None:
            return math.inf
        (since, timeout_s), sender = self._closing, self._sender
        if sender.fault_at >= since:  # It has been tried again; the outage so far counts, too.
            since = min(since, sender.fault_since or since)
        return since + timeout_s - _SPOOL_RESERVE_S

    def _report(self) -> None:
        _, spooled, dropped = self.counts()
        if spooled and not self._is_offline:
            self._warn("left", f"{spooled} snapshots are in {self._spool_dir}; run `runfold sync`")
        if dropped:
            self._warn("dropped", f"{dropped} snapshots could not be kept")

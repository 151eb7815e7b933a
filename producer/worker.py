"""A Producer's two halves, and the queue between them."""

import _thread
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from runfold.core.fields import parent_key
from runfold.core.reducers import REDUCERS
from runfold.producer.batches import Batch, BatchQueue, Kind
from runfold.producer.delivery.delivery import Delivery
from runfold.producer.delivery.tallies import NO_VALUE
from runfold.producer.plan import Plan
from runfold.producer.recording import checkpoint
from runfold.producer.recording.recorder import Recorder
from runfold.producer.threads import Notifier, start_thread, uninterrupted
from runfold.producer.warner import Warner
from runfold.producer.watching.watch import Watch

CLOSE_TIMEOUT_S = 10.0


class Worker:
    """All that is behind a Producer. It outlives that object, until its close is through.

    Args:
        before_sending: Called by the sender's thread before each exchange with Redis.
        on_end: Called once all is sent, spooled or dropped.
    """

    def __init__(
        self,
        plan: Plan,
        before_sending: Callable[["Worker"], None],
        on_end: Callable[["Worker"], None],
    ) -> None:
        self._before_sending = partial(before_sending, self)
        self._on_end = partial(on_end, self)
        self.recorder = Recorder()
        self.begin(plan)

    def begin(self, plan: Plan) -> None:
        """Starts empty, with everything new but the keys. A forked child does so once more."""
        self.plan = plan
        self.warn = Warner(plan.run, plan.identity.worker)
        self.queue = BatchQueue()
        self.delivery = Delivery(plan, self.queue, self.warn)
        self.watch = Watch(plan, self.recorder, self.queue, self.delivery.bulletins, self.warn)
        self._has_threads = False
        self._first_start = threading.Lock()
        self._closing = Notifier()
        self.recorder.connect(self.queue, self.warn, self._start_on_first_use)

    def join(self) -> None:
        """Joins the run now. A copy that may never be used leaves that to its first flush."""
        if not self.plan.is_copy or self.plan.every_s:
            uninterrupted(*self.queue.calls_to_put(Batch("join")))
            self._start_threads()

    @property
    def has_joined(self) -> bool:
        return not self.plan.is_copy or self.has_flushed

    @property
    def has_flushed(self) -> bool:
        """The flush that a close makes counts, too."""
        return self.queue.last_flush is not None or self.delivery.counts() != (0, 0, 0)

    def own_value(self, key: str) -> Any:
        """Of a key or of an evaluation's metric, or NO_VALUE. KeyError if it was never logged."""
        tracks, tallies = self.recorder.by_spelling, self.delivery.tallies
        if track := tracks.get(key):
            return self.recorder.once_reduced([track], lambda: tallies.own_value(key))
        if (track := tracks.get(parent_key(key))) and REDUCERS[track.reduce].subkeys:
            metrics = self.own_value(track.key)
            return metrics if metrics is NO_VALUE else metrics.get(key.rpartition("/")[2], NO_VALUE)
        raise KeyError(f"key {key!r} has not been logged")

    def save(self) -> dict[str, Any]:
        tracks = [track for track in self.recorder.tracks if REDUCERS[track.reduce].carries_over]
        if not tracks:
            return checkpoint.dump(())
        tallies = self.delivery.tallies
        return self.recorder.once_reduced(tracks, lambda: checkpoint.dump(tallies.carried_over()))

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Where code and checkpoint differ on a window or a coefficient, the code's stands."""
        recorder = self.recorder
        states = {
            recorder.declare(key, spec, restored=True): state
            for key, spec, state in checkpoint.load(saved, recorder.by_spelling)
        }
        recorder.once_reduced(states, lambda: self.delivery.tallies.restore(states.items()))

    def begin_close(self, timeout_s: float, kind: Kind = "close") -> None:
        """Waits for nothing, so a finaliser may call it."""
        self.watch.note_end(None)
        self.delivery.expect_close(timeout_s)
        self.recorder.close(kind)
        self._closing.notify()
        if self._has_threads:
            self.delivery.limit_close(timeout_s)
        else:
            self.delivery.end_without_threads()
            self._on_end()

    def _start_on_first_use(self) -> None:
        """Not as late as the close: Python 3.12 starts no thread once it is exiting."""
        if not self._has_threads:
            # `Thread.start` takes locks, and a signal could interrupt it on the caller's thread.
            _thread.start_new_thread(self._start_threads, ())
            self._has_threads = True

    def _start_threads(self) -> None:
        if self._first_start.acquire(blocking=False):
            self._has_threads = True
            self.delivery.start(self._prepare_to_send, self._on_end)
            if self.plan.every_s:
                start_thread("timer", partial(self._flush_every, self.plan.every_s), self.warn)

    def _prepare_to_send(self) -> None:
        self._before_sending()
        self.watch.report_if_due()

    def _flush_every(self, interval_s: float) -> None:
        due = time.monotonic() + interval_s
        while not self._closing.wait_for(lambda: self.recorder.closed, due - time.monotonic()):
            due = max(due + interval_s, time.monotonic())
            self.recorder.flush(None)

"""One worker's watch: it keeps what the sampler sees, and makes the worker's reports."""

import math
import os
import resource
import socket
import sys
import threading
import time
from dataclasses import replace

from runfold.core.stacks import cut
from runfold.core.stored.endings import end_bytes
from runfold.core.stored.reports import GUESTS, REPORT_EVERY_S, Ending, WorkerReport
from runfold.producer.batches import BatchQueue
from runfold.producer.bulletins import Bulletins
from runfold.producer.plan import Plan
from runfold.producer.recording.recorder import Recorder
from runfold.producer.recording.tracks import Track
from runfold.producer.warner import Warner
from runfold.producer.watching import endings
from runfold.producer.watching.effort import Effort
from runfold.producer.watching.frames import CallStack, can_sample
from runfold.producer.watching.pace import Pace
from runfold.producer.watching.profiler import Profiler
from runfold.producer.watching.sampler import keep_looking_at

_TRACKS_AT_EACH_END = 16  # Those that are looked at for new values, however many keys there are.
# It reports with each heartbeat while it is young, and around the time that a pause becomes a hang.
_YOUNG_S, _STALLED_FROM_S, _STALLED_UNTIL_S, _OFTEN_S = 5.0, 3.0, 20.0, 0.9


class Watch:
    """Training's thread only ever tells it of the end, by setting attributes.

    Its lock is between the sampler's thread and the sender's.
    """

    def __init__(
        self, plan: Plan, recorder: Recorder, queue: BatchQueue, bulletins: Bulletins, warn: Warner
    ) -> None:
        self.wants_stacks = plan.settings.watch and not plan.identity.guest and can_sample()
        self._plan = plan
        self._recorder = recorder
        self._queue = queue
        self._bulletins = bulletins
        self._warn = warn
        self._host = cut(socket.gethostname())
        self._maker = threading.get_ident()
        self._effort = Effort()
        self._began = time.monotonic()
        self._lock = threading.Lock()
        self._pace = Pace(self._began)
        self._profiler = Profiler()
        self._tracks: list[Track] = []
        self._keys = 0
        self._entries = 0  # In those tracks and in rows, at the last look.
        resumed = plan.identity.resume_from
        self._iteration = resumed if resumed is not None and resumed >= 0 else None
        self._timers: tuple[str, ...] = ()
        self._end: tuple[Ending, float] | None = None  # And when.
        self._reported_at = -math.inf
        self._reported_end: object = None
        self._posted_ending = "closed"

    @property
    def is_over(self) -> bool:
        return self._recorder.closed

    @property
    def thread(self) -> int:
        """The one that trains: that of the last flush, or else the one that made the Producer."""
        last = self._queue.last_flush
        return last.thread if last and not self._plan.every_s else self._maker

    def note_end(self, error: BaseException | None, at: float | None = None) -> None:
        """The first exception stands. Any thread or signal handler may call this."""
        try:
            if self._end is None or (error is not None and self._end[0].how == "closed"):
                self._end = endings.ending_of(error), at or time.monotonic()
        except Exception as fault:
            self.note_fault(fault)

    def note_fault(self, error: Exception) -> None:
        self._warn("watch", f"watching it failed with {error!r}; training goes on", error)

    def look(self, now: float, stack: CallStack, timers: tuple[str, ...]) -> None:
        if self._end is None and (error := endings.uncaught()):
            self.note_end(error)  # Now, since another thread may keep the process from exiting.
        with self._lock:
            self._note_progress(now)
            if self._end:  # What it does from here on is not what it was doing.
                return
            # With no stack, only an open timer shows that a notebook's cell is running.
            is_at_work = stack.has_user_code if self.wants_stacks else bool(timers)
            if not is_at_work and endings.is_interactive():
                self._pace.progressed_at = now  # It waits for its user.
            self._timers = timers
            self._pace.note_sample(stack)
            if stack.place:
                self._profiler.note_sample(stack.place)

    def report_if_due(self) -> None:
        """On the sender's thread, just before it sends, so that a report's ages are right."""
        if self._plan.settings.offline:
            return
        try:
            if self._reported_at == -math.inf:
                self._reported_at = 0.0
                keep_looking_at(self)
            with self._lock:
                self._post_if_due(time.monotonic())
        except Exception as error:
            self.note_fault(error)

    def _post_if_due(self, now: float) -> None:
        if self._end:
            self._note_progress(now)
        end = self._end and (self._end, self._iteration)
        idle_s = now - self._pace.progressed_at
        is_eager = now < self._began + _YOUNG_S or _STALLED_FROM_S < idle_s < _STALLED_UNTIL_S
        due_at = self._reported_at + (_OFTEN_S if is_eager or end else REPORT_EVERY_S)
        if now < due_at and end == self._reported_end:
            return
        self._reported_at, self._reported_end = now, end
        identity = self._plan.identity
        if not identity.guest:
            self._bulletins.post("reports", identity.worker, self._report(now).pack())
            self._post_ending()
        elif idle_s < 2 * REPORT_EVERY_S:  # An idle guest would hide the word of a busy one.
            self._bulletins.post("reports", GUESTS, WorkerReport("", "", idle_s=idle_s).pack())

    def _post_ending(self) -> None:
        """Apart from the report, so that listing runs reads nothing of workers that are well."""
        how = end[0].how if (end := self._end) else "closed"
        if how != self._posted_ending:
            self._posted_ending, identity = how, self._plan.identity
            self._bulletins.post("endings", identity.worker, end_bytes(how, identity.process))

    def _note_progress(self, now: float) -> None:
        flushes, has_flushed = self._queue.packed_flushes, False
        while flushes:
            at, iteration, has_values = flushes.popleft()
            if iteration is not None:
                self._iteration = iteration
                self._profiler.note_flush(at, iteration)
            if has_values or not self._plan.every_s:  # A timer flushes through any hang.
                self._pace.note_progress(at, is_flush=True)
                has_flushed = True
                if self._end and at > self._end[1] and not self.is_over:
                    self._end = None  # A thread has died, and another trains on.
        if self._keys != (keys := len(self._recorder.by_spelling)):
            self._keys, self._tracks = keys, self._recorder.tracks
            del self._tracks[_TRACKS_AT_EACH_END:-_TRACKS_AT_EACH_END]
        entries = len(self._recorder.rows) + sum([len(track.entries) for track in self._tracks])
        before, self._entries = self._entries, entries
        if self._entries and self._entries != before and not has_flushed:
            self._pace.note_progress(now)

    def _report(self, now: float) -> WorkerReport:
        pace, end = self._pace, self._end
        stack, is_moving = pace.whereabouts()
        most_resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return WorkerReport(
            process=self._plan.identity.process,
            host=self._host,
            pid=os.getpid(),
            heartbeat_s=self._plan.settings.heartbeat_s,
            memory_bytes=most_resident * (1 if sys.platform == "darwin" else 1024),
            iteration=self._iteration,
            idle_s=max(0.0, (end[1] if end else now) - pace.progressed_at),
            rhythm_s=pace.rhythm_s(),
            pauses=pace.pauses,
            timers=list(self._timers),
            stack=stack,
            is_moving=is_moving,
            is_computing=self._effort.has_been_busy() and self.thread == self._maker,
            profile=self._profiler.recent() if self.wants_stacks else None,
            past=self._profiler.past,
            ending=replace(end[0], ago_s=now - end[1]) if end else None,
        )

"""Points that name their own steps, turned into a Producer's flushes.

A script's tags may each have a counter of their own, and it never says when a step is over. So a
call only appends a point, and a thread sorts those by step a few times a second.
"""

import atexit
import multiprocessing.util
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from time import monotonic, time
from typing import Any

from runfold.producer.batches import Batch
from runfold.producer.process import failures, lifecycle
from runfold.producer.producer import Producer
from runfold.producer.recording.configs import config_text, plain_config
from runfold.producer.standins import destination
from runfold.producer.standins.keys import Keys, Point
from runfold.producer.standins.opening import OpenedRun
from runfold.producer.standins.values import Samples, refuse, warn_once
from runfold.producer.threads import Notifier, start_thread
from runfold.producer.watching.endings import uncaught

_TICK_S = 0.2
_UNDER_WAY_S = 0.1  # A step with a point this new waits for one more tick, to go in one flush.
_OLDEST_S = 0.5  # A batch that seemed older would be spooled as overdue before it could be sent.
_MOST_WAITING = 200_000  # Values. Past it the caller waits for the thread, so memory stays flat.
_SAMPLES_FOR_A_VALUE = 16  # They take as much memory.

_OPEN: dict["Channel", object] = {}
_HAS_EXITED = False


@dataclass(slots=True)
class _Step:
    """What has come for one step."""

    points: list[Point] = field(default_factory=list)
    at: float = 0.0  # Of its last point, by the monotonic clock.
    may_wait: bool = True


class Channel:
    """The way to one run. Any thread may add to it; after a close, that opens it again."""

    def __init__(self, run: OpenedRun | None, config: Any = None) -> None:
        self.run = run  # None in a pickled copy, whose Producer is a guest.
        self.config: dict[Any, Any] = {}
        self.last_step = -1
        self.notes_steps = False  # For a later launch that will ask where to go on.
        self.before_close: Callable[[], None] | None = None
        self.holders = 0  # Once the last has let go, it closes.
        self._producer = Producer(enabled=False)
        self._keys = Keys(self._producer)
        self._begin_empty()
        if config:
            self.configure(config)

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy, (self._producer,)

    def _begin_empty(self) -> None:
        self._points: deque[tuple[int, Any, Any, float]] = deque()
        self._waiting = 0  # About how many values those hold.
        self._steps: dict[int, _Step] = {}
        self._callers_thread = get_ident()
        self._lock = threading.RLock()  # Over all that follows. Adding a point takes none.
        self._news = Notifier()
        self._is_hurried = self._has_new_config = False
        self._opening: object = None  # Unique to each time that it is open.

    def open(self, resume_from: int | None = None) -> None:
        with self._lock:
            if self._opening:
                return
            if self.run and (not (worker := self._producer._worker) or worker.recorder.closed):
                self._producer = self.run.producer(resume_from, self.config or None)
                self._keys, self._has_new_config = Keys(self._producer), False
            if resume_from is not None:
                self._note_step(resume_from)
            if worker := self._producer._worker:
                self._opening = _OPEN[self] = opening = object()
                start_thread("stand-in", partial(self._pump_until_closed, opening), worker.warn)

    def add(self, step: int, key: Any, value: Any, size: int = 1, at: float = 0.0) -> None:
        """With no key, `value` is a whole row, by key.

        `size` counts the values. `at` is when the script gave them, if that was earlier.
        """
        self._points.append((step, key, value, at or monotonic()))
        self._callers_thread = get_ident()
        self._waiting += size
        if not self._opening or self._waiting > _MOST_WAITING:
            self._make_room()

    def add_samples(self, step: int, key: Any, samples: Samples) -> None:
        self.add(step, key, samples, 1 + samples.values.size // _SAMPLES_FOR_A_VALUE)

    def add_row(
        self, step: int, row: Mapping[str, Any], is_plain: bool = False, at: float = 0.0
    ) -> None:
        arrays = () if is_plain else (each.values for each in row.values() if type(each) is Samples)
        size = len(row) + sum(each.size for each in arrays) // _SAMPLES_FOR_A_VALUE
        self.add(step, None, row, size, at)

    def configure(self, settings: Any) -> None:
        """Adds to the run's config, key by key, so that one that can't be kept spares the rest."""
        try:
            config_text(config := self.config | plain_config(settings))
        except (TypeError, ValueError) as error:
            if isinstance(settings, Mapping) and len(settings) > 1:
                for name in settings:
                    self.configure({name: settings[name]})
            else:
                refuse(next(iter(settings)), "part of a config", error)
        else:
            self.config, self._has_new_config = config, True

    def hurry(self) -> None:
        self._is_hurried = True
        self._news.notify()

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what has ended the work, if that is known."""
        if self.before_close:
            self.before_close()
        with self._lock:
            was_open, self._opening = self._opening, None
            _OPEN.pop(self, None)
            self._news.notify()
            if was_open or self._producer._is_copy:
                self._pump(may_hold=False)
                if self.run and self.run.is_local:
                    self._wait_while_server_takes()
                # Last, since a flush after an exception passes for a sign of life.
                if (error := uncaught() if error is None else error) is not None:
                    self._producer._note_end(error)
                self._producer.close()

    def _wait_while_server_takes(self) -> None:
        """A close would leave a backlog to `runfold sync`, of which such a script knows nothing."""
        sent = None
        while (worker := self._producer._worker) and sent != (
            sent := worker.delivery.counts().sent
        ):
            worker.delivery.wait_until_sent(worker.plan.settings.timeout_s)

    def highest_step(self) -> int:
        with self._lock:
            self._pump(may_hold=False)
        return max(self.last_step, 0)

    def _make_room(self) -> None:
        if not _HAS_EXITED:
            with suppress(RuntimeError):  # Python starts no thread once it is exiting.
                self.open()
        if not self._opening:
            if self.run:
                warn_once("late", "what is logged while Python exits is left out")
            self._points.clear()
        elif self._waiting > _MOST_WAITING:
            self.hurry()
            self._news.wait_for(lambda: self._waiting <= _MOST_WAITING or not self._opening)

    def _pump_until_closed(self, opening: object) -> None:
        def is_over() -> bool:
            return self._opening is not opening

        while not is_over():
            is_hurried = self._news.wait_for(lambda: self._is_hurried or is_over(), _TICK_S)
            self._is_hurried = False
            with self._lock:
                if is_over():
                    return
                self._pump(may_hold=not is_hurried)
                if not self.holders and not self._steps:
                    self.close()

    def _pump(self, may_hold: bool) -> None:
        points, steps, named = self._points, self._steps, self._keys.named
        self._waiting = 0
        self._news.notify()
        for _ in range(len(points)):
            number, key, value, at = points.popleft()
            if (step := steps.get(number)) is None:
                step = steps[number] = _Step()
            if at > step.at:
                step.at = at
            if key is None:
                step.points += [named(*each) for each in value.items() if each[1] is not None]
                step.may_wait = False
            else:
                step.points.append(named(key, value))
        if (worker := self._producer._worker) is None:
            return
        if self._has_new_config:
            self._has_new_config = False
            worker.recorder.flush_batch(Batch("fold", config=config_text(self.config)))
        if (highest := max(steps, default=-1)) > self.last_step:
            self._note_step(highest)  # First, so that it is never behind the run.
        now = monotonic()
        wall_ahead_s, newest = time() - now, next(reversed(steps), None)
        for number, step in list(steps.items()):
            is_under_way = number == newest and step.at > now - _UNDER_WAY_S
            if may_hold and step.may_wait and is_under_way:
                step.may_wait = False
                continue
            del steps[number]
            self._keys.log(step.points)
            batch = Batch("flush", iteration=number, thread=self._callers_thread)
            batch.monotonic_time = max(step.at, now - _OLDEST_S) if may_hold else step.at
            batch.wall_time = step.at + wall_ahead_s
            worker.recorder.flush_batch(batch)

    def _note_step(self, step: int) -> None:
        self.last_step = step
        if self.notes_steps and self.run:
            self.run.setup.folder.note_step(self.run.name, step)


# Pickles name this function, so it may not move.
def _copy(producer: Producer) -> Channel:
    channel = Channel(None)
    channel._producer, channel._keys, channel.holders = producer, Keys(producer), 1
    return channel


def _close_all() -> None:
    global _HAS_EXITED
    channels = list(_OPEN.copy())
    failures.note_exit(worker for each in channels if (worker := each._producer._worker))
    for channel in channels:
        channel.close()
    _HAS_EXITED = True
    destination.stop_companions()


def _become_copies() -> None:
    """In a forked child, each Producer has become a guest, and the parent sends what is waiting."""
    for channel in list(_OPEN):
        channel._begin_empty()
        channel.before_close, channel.notes_steps = None, False
    _OPEN.clear()


def _close_all_when_child_exits(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _close_all, exitpriority=lifecycle.EXIT_PRIORITY + 1)


atexit.register(_close_all)  # Later than the Producers' own handler, and so it runs before that.
os.register_at_fork(after_in_child=_become_copies)
_close_all_when_child_exits()
multiprocessing.util.register_after_fork(_close_all, _close_all_when_child_exits)

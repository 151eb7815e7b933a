"""The one thread of a process that looks at its workers, for as long as it has any."""

import os
import random
import threading
import time
from contextlib import suppress
from typing import Protocol

from runfold.core.stacks import one_field
from runfold.producer.recording.timer import open_timers
from runfold.producer.watching.frames import NO_STACK, CallStack, Stacks

_INTERVAL_S = 0.125  # Waking costs more than looking does, so this sets the cost.
_MOST_TIMERS = 8


class Watched(Protocol):
    """What the sampler needs of a worker's watch."""

    @property
    def is_over(self) -> bool: ...

    @property
    def wants_stacks(self) -> bool: ...

    @property
    def thread(self) -> int: ...

    def look(self, now: float, stack: CallStack, timers: tuple[str, ...]) -> None: ...

    def note_fault(self, error: Exception) -> None: ...


class _Sampler:
    """Only background threads take its lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: list[Watched] = []
        self._stacks = Stacks()

    def add(self, watch: Watched) -> None:
        with self._lock, suppress(RuntimeError):  # Python starts no thread once it is exiting.
            if not self._watches:
                threading.Thread(target=self._run, name="runfold-sampler", daemon=True).start()
            self._watches.append(watch)

    def _run(self) -> None:
        # At uneven times, or steps of a steady length would always be caught at the same line.
        uniform = random.Random().uniform  # The global generator is the training script's.
        while True:
            with self._lock:
                watches = [each for each in self._watches if not each.is_over]
                self._watches = watches.copy()
            if not watches:
                return
            self._look_at(watches)
            del watches
            time.sleep(_INTERVAL_S * uniform(0.5, 1.5))

    def _look_at(self, watches: list[Watched]) -> None:
        # Read once, since a flush may change a watch's thread meanwhile.
        subjects = {watch: (watch.thread, watch.wants_stacks) for watch in watches}
        calls, seen = None, dict[tuple[int, bool], tuple[CallStack, tuple[str, ...]]]()
        for watch, key in subjects.items():
            try:
                if key not in seen:
                    thread, wants_stacks = key
                    stack, timers = NO_STACK, _timers_of(thread)
                    if wants_stacks:
                        threads = (each for each, is_wanted in subjects.values() if is_wanted)
                        calls = calls or self._stacks.walk(threads)
                        stack = self._stacks.of(calls[thread], timers)
                    seen[key] = stack, timers
                watch.look(time.monotonic(), *seen[key])
            except Exception as error:
                watch.note_fault(error)


def _timers_of(thread: int) -> tuple[str, ...]:
    return tuple(map(one_field, open_timers(thread)[-_MOST_TIMERS:]))


_sampler = _Sampler()


def keep_looking_at(watch: Watched) -> None:
    """Until it is over. For a background thread to call."""
    _sampler.add(watch)


# The thread stays behind in a fork's parent, perhaps with the lock.
os.register_at_fork(after_in_child=_sampler.__init__)  # type: ignore[misc]

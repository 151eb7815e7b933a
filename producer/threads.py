"""Waiting between threads, in ways that a signal handler can't break.

A handler runs on the main thread between any two bytecodes, and may exit or call the Producer
again. So that thread must never hold a lock from one bytecode to the next, which rules out
`threading.Event` and `threading.Condition`.
"""

import math
import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from runfold.producer.warner import Warner

_PAUSE_AFTER_FAILURE_S = 0.1


def uninterrupted(*calls: Callable[[], object]) -> None:
    """Makes the calls with no bytecode between them. Each must be a built-in, or its `partial`."""
    list(map(operator.call, calls))


class Notifier:
    """Lets threads sleep until a condition holds. Whoever may have made it hold calls `notify`."""

    def __init__(self) -> None:
        self._sleepers: set[SimpleQueue[None]] = set()

    def notify(self) -> None:
        for sleeper in self._sleepers.copy():
            sleeper.put(None)

    def wait_for(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """False if the time ran out first."""
        give_up_at = monotonic() + timeout_s
        sleeper: SimpleQueue[None] = SimpleQueue()
        try:
            self._sleepers.add(sleeper)
            while not condition():
                if (left_s := give_up_at - monotonic()) <= 0:
                    return False
                with suppress(Empty):
                    sleeper.get(timeout=min(left_s, threading.TIMEOUT_MAX))
            return True
        finally:
            self._sleepers.discard(sleeper)


class Courier:
    """The work of a thread that passes snapshots on, which other threads can hurry or stop."""

    def __init__(self) -> None:
        self._hurried = self._stopped = False
        self._orders = Notifier()  # Of a change to either of those two.

    def hurry(self) -> None:
        """Someone is waiting: cuts a pause short."""
        self._hurried = True
        self._orders.notify()

    def stop(self) -> None:
        self._stopped = True
        self.hurry()


def start_thread(name: str, work: Callable[[], None], warn: Warner) -> None:
    """If `work` raises, the thread says so and calls it again."""

    def run() -> None:
        while True:
            try:
                return work()
            except Exception as error:
                warn.of_failure(name, error)
                sleep(_PAUSE_AFTER_FAILURE_S)

    threading.Thread(target=run, name=f"runfold-{name}", daemon=True).start()

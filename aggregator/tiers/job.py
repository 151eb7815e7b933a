"""Work on a history, in a thread of its own, since a store may be slow or never answer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

LONGEST_WAIT_S = 60.0  # After this, whoever waits takes the store to be away.
_TICK_S = 0.25


def start(work: Callable[[], T]) -> Future[T]:
    """Not in a pool, whose threads would keep the process from ending while a store hangs."""
    job: Future[T] = Future()

    def run() -> None:
        try:
            job.set_result(work())
        except Exception as error:
            job.set_exception(error)

    threading.Thread(target=run, name="runfold-history", daemon=True).start()
    return job


def ends_within(job: Future[Any], seconds: float, meanwhile: Callable[[], None]) -> bool:
    give_up_at = time.monotonic() + seconds
    while not wait([job], min(_TICK_S, max(0.0, give_up_at - time.monotonic()))).done:
        if time.monotonic() >= give_up_at:
            return False
        meanwhile()
    return True

"""A notebook cell that is run again makes a new Producer while the last run's is still about.

Left open, the old one would be a live worker, and the new numbers would be added to its own. So
the new one looks for those that nobody can use any more, and lets them finish first.
"""

import gc
import sys
import traceback
from collections.abc import Callable
from itertools import takewhile
from types import FrameType, FunctionType, ModuleType

from runfold.producer.worker import CLOSE_TIMEOUT_S, Worker

_DEPTH = 5  # From a local variable: a trainer, its callbacks, one of them, a Producer, its worker.
_WIDEST = 1_000  # A container with more than this holds data, not a Producer.

_STILL_OPEN = (
    "an earlier Producer of this run is still open in this process, so the two count as two "
    "workers and their values merge. To start again instead, close the earlier one first"
)


class Predecessors:
    """The older Producers of one run in this process, as a new one with no rank sees them."""

    def __init__(self, open_workers: Callable[[], list[Worker]]) -> None:
        self._open_workers = open_workers  # Oldest first.
        self._has_looked = False

    def wait(self, new: Worker) -> None:
        """Called by the new one's sender before it sends.

        Python lets go of the old Producer only after the new one is made. So its flushes so far go
        ahead of the new one's join, and its close ahead of the new one's first flush.
        """
        if not new.plan.identity.lone or new.delivery.has_sent_a_flush:
            return
        older = takewhile(lambda each: each is not new, self._open_workers())
        earlier = [old for old in older if old.plan.destination == new.plan.destination]
        if new.has_flushed and not self._has_looked:
            self._has_looked = True
            _close_abandoned([old for old in earlier if _is_idle_peer(old, new)])
            if any(old.has_flushed for old in earlier if _is_idle_peer(old, new)):
                new.warn("still open", _STILL_OPEN)
        for old in earlier:
            if old.has_joined and not new.delivery.has_sent_its_join:
                old.delivery.wait_until_sent(CLOSE_TIMEOUT_S)
            if old.recorder.closed:
                old.delivery.wait_until_ended(CLOSE_TIMEOUT_S)


def _is_idle_peer(old: Worker, new: Worker) -> bool:
    """Whether `old` would be a worker beside `new`, but has not flushed since that was made."""
    own, theirs, last = new.plan.identity, old.plan.identity, old.queue.last_flush
    is_peer = theirs.lone and own.resume_from in (None, theirs.resume_from)
    is_idle = last is None or last.wall_time <= own.started
    return is_peer and is_idle and not old.recorder.closed


def _close_abandoned(workers: list[Worker]) -> None:
    """Those that only a reference cycle holds, or that code ended by an error was using."""
    if workers:
        gc.collect()
        held = _held_by_last_error()
        for worker in workers:
            if id(worker) in held:
                worker.begin_close(CLOSE_TIMEOUT_S, "drop")


def _held_by_last_error() -> set[int]:
    """An interactive interpreter keeps the frames of the last error, for the debugger."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    # The variables of the top level are the notebook's own, and outlive the error.
    calls = [frame for frame in frames if frame.f_locals is not frame.f_globals]
    seen = {id(frame.f_globals) for frame in frames}
    level = [value for frame in calls for value in list(frame.f_locals.values())]
    for _ in range(2 * _DEPTH):  # An object may hold its attributes through a dict.
        fresh = {id(each): each for each in level if id(each) not in seen and _is_data(each)}
        seen.update(fresh)
        held = map(gc.get_referents, fresh.values())
        level = [each for group in held if len(group) <= _WIDEST for each in group]
    return seen


def _is_data(value: object) -> bool:
    """Through code, everything in the process can be reached."""
    return not issubclass(type(value), type | ModuleType | FunctionType | FrameType)

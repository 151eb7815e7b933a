"""Tells workers of the exceptions that end their threads and their process."""

import multiprocessing
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from traceback import walk_tb
from typing import NamedTuple

from runfold.producer.watching.endings import uncaught, with_causes
from runfold.producer.worker import Worker


class _Suspect(NamedTuple):
    """A worker that was closed while an exception was in flight, as by `finally`.

    Only the process's end shows whether anything caught that. It is not held meanwhile, since its
    traceback holds the script's variables.
    """

    worker: Worker
    error: object  # Its `_identity`.
    closed_at: float


_UNRESERVED_TOOLS = (4, 3)  # Of the ids of `sys.monitoring`.
_SUSPECTS: deque[_Suspect] = deque(maxlen=16)
_inherited: BaseException | None = None  # What a fork's parent was handling; it stays in flight.


def _in_flight() -> BaseException | None:
    return error if (error := sys.exception()) is not _inherited else None


def _identity(error: BaseException) -> object:
    """With where it was raised, since a later exception often gets a dead one's address."""
    frames = [(id(frame.f_code), line) for frame, line in walk_tb(error.__traceback__)]
    return id(error), type(error), frames[-1:]


def note_close(worker: Worker) -> None:
    if (error := _in_flight()) is not None and not worker.recorder.closed:
        _SUSPECTS.append(_Suspect(worker, _identity(error), time.monotonic()))


def note_exit(open_workers: Iterable[Worker]) -> None:
    # multiprocessing catches a child's exception itself, so there it is still in flight.
    if (error := _in_flight() or uncaught()) is None:
        return
    for worker in open_workers:
        if not worker.recorder.closed:
            worker.watch.note_end(error)
    errors = list(map(_identity, with_causes(error)))
    while _SUSPECTS:
        if (suspect := _SUSPECTS.popleft()).error in errors:
            suspect.worker.watch.note_end(error, suspect.closed_at)
            suspect.worker.watch.report_if_due()
            suspect.worker.delivery.post_after_close()


def watch_child(open_workers: Callable[[], Iterable[Worker]]) -> None:
    """From Python 3.12, multiprocessing is done with a child's exception before its exit handlers.

    So this has Python call us for each line of the function that catches it, and of no other.
    """
    if sys.version_info < (3, 12) or multiprocessing.parent_process() is None:
        return
    monitoring = sys.monitoring
    names = {tool: monitoring.get_tool(tool) for tool in _UNRESERVED_TOOLS}
    if "runfold" in names.values() or not (free := [n for n in names if names[n] is None]):
        return

    def on_line(*_: object) -> None:
        if _in_flight() is not None:
            note_exit(open_workers())

    catcher = multiprocessing.process.BaseProcess._bootstrap.__code__
    with suppress(ValueError):  # Another thread has just taken the id.
        monitoring.use_tool_id(free[0], "runfold")
        monitoring.register_callback(free[0], monitoring.events.LINE, on_line)
        monitoring.set_local_events(free[0], catcher, monitoring.events.LINE)


def forget_parent() -> None:
    global _inherited
    _inherited = sys.exception()
    _SUSPECTS.clear()


def watch_threads(open_workers: Callable[[], Iterable[Worker]]) -> None:
    earlier_hook = threading.excepthook

    def hook(arguments: threading.ExceptHookArgs) -> None:
        for worker in open_workers():
            if worker.watch.thread == threading.get_ident():
                worker.watch.note_end(arguments.exc_value)
        earlier_hook(arguments)

    threading.excepthook = hook

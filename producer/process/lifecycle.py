"""This process's open Producers, and what a fork, an exit or the garbage collector does to them."""

import atexit
import multiprocessing.util
import os
import time
import weakref

import redis

from runfold.producer.plan import Plan
from runfold.producer.process import failures
from runfold.producer.process.notebooks import Predecessors
from runfold.producer.recording.tensors import keep_inherited_for_ever
from runfold.producer.worker import CLOSE_TIMEOUT_S, Worker

EXIT_PRIORITY = 100  # Among the finalisers of multiprocessing, which runs the highest first.

_OPEN: dict[Worker, None] = {}


def open_workers() -> list[Worker]:
    """Those whose close is not through yet, oldest first."""
    return list(_OPEN.copy())


def open_worker(plan: Plan, producer: object) -> Worker:
    """A worker that closes by itself when `producer` is collected, or when the process exits."""
    worker = Worker(plan, Predecessors(open_workers).wait, _forget)
    _OPEN[worker] = None
    weakref.finalize(producer, _drop, worker).atexit = False
    failures.watch_child(open_workers)
    worker.join()
    return worker


def close_all() -> None:
    """Closes them side by side, so that the wait is one timeout however many there are."""
    give_up_at = time.monotonic() + CLOSE_TIMEOUT_S
    workers = open_workers()
    failures.note_exit(workers)
    for worker in workers:
        worker.begin_close(CLOSE_TIMEOUT_S)
    for worker in workers:
        worker.delivery.wait_until_ended(give_up_at - time.monotonic())


def _forget(worker: Worker) -> None:
    _OPEN.pop(worker, None)


def _drop(worker: Worker) -> None:
    if worker in _OPEN:
        worker.begin_close(CLOSE_TIMEOUT_S, "drop")


def _become_copies() -> None:
    """In a forked child, where no other thread has survived and any lock may be held for ever."""
    keep_inherited_for_ever()
    failures.forget_parent()
    for worker in open_workers():
        worker.delivery.forget_spool()
        if worker.recorder.closed:
            worker.delivery.end_without_threads()
            _forget(worker)
        else:
            worker.begin(worker.plan.for_copy())
            worker.join()


def _close_all_when_child_exits(_: object = None) -> None:
    # A multiprocessing child ends with os._exit, which skips atexit but not these finalisers.
    multiprocessing.util.Finalize(None, close_all, exitpriority=EXIT_PRIORITY)


def _import_what_connecting_needs() -> None:
    """Goes through the motions, since what they import depends on Python's version.

    If the sender's thread imported them, a fork could leave a child waiting on a module's lock.
    """
    # This looks up redis-py's version, and opens no socket.
    redis.Connection()  # type: ignore[no-untyped-call]
    "host".encode("idna")


def install() -> None:
    _import_what_connecting_needs()
    atexit.register(close_all)
    failures.watch_threads(open_workers)
    os.register_at_fork(after_in_child=_become_copies)
    _close_all_when_child_exits()
    # A child drops its parent's finalisers as it starts, and then calls this.
    multiprocessing.util.register_after_fork(close_all, _close_all_when_child_exits)

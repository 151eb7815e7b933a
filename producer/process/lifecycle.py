"""What happens to open Producers when their process forks or exits."""

import atexit
import importlib
import multiprocessing.util
import os
import time

from runfold.producer.delivery.delivery import CLOSE_TIMEOUT_S, OPEN

# A first connection imports these. A fork while the sender's thread was in the middle of that would
# leave the child waiting for ever on the module's lock, so they are imported beforehand.
_USED_TO_CONNECT = ("email.parser", "encodings.idna")


def close_all() -> None:
    """Closes them side by side, so that the wait is one timeout however many there are."""
    give_up_at = time.monotonic() + CLOSE_TIMEOUT_S
    pipelines = list(OPEN)
    for pipeline in pipelines:
        pipeline.begin_close(CLOSE_TIMEOUT_S)
    for pipeline in pipelines:
        pipeline.wait_until_ended(give_up_at - time.monotonic())


def _become_copies() -> None:
    for pipeline in list(OPEN):
        pipeline.become_copy()


def _close_all_when_child_exits(_: object = None) -> None:
    # A multiprocessing child ends with os._exit, which skips atexit but not these finalisers.
    multiprocessing.util.Finalize(None, close_all, exitpriority=100)


def install() -> None:
    for module in _USED_TO_CONNECT:
        importlib.import_module(module)
    atexit.register(close_all)
    os.register_at_fork(after_in_child=_become_copies)
    _close_all_when_child_exits()
    # A child drops its parent's finalisers as it starts, and then calls this.
    multiprocessing.util.register_after_fork(close_all, _close_all_when_child_exits)

"""The exception that ends a worker. `sys.excepthook` and signal handlers are left alone."""

import signal
import sys
from collections.abc import Iterator

from runfold.core.stacks import MAX_MESSAGE_CHARS, cut
from runfold.core.stored.reports import Ending
from runfold.producer.watching.frames import traceback_text

# What a shell reports for these signals, and so what their handlers often pass to `sys.exit`.
_STOP_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def ending_of(error: BaseException | None) -> Ending:
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return Ending("closed")
        # As torch's `spawn` and Lightning end. A signal, though, may land in any `except` block.
        if error.__context__ is not None and error.code not in _STOP_CODES:
            return ending_of(error.__context__)
    elif not isinstance(error, Exception | KeyboardInterrupt):  # Such as a generator's closing.
        return Ending("closed")
    is_stop = isinstance(error, KeyboardInterrupt) or (
        isinstance(error, SystemExit) and error.code in _STOP_CODES
    )
    try:
        message = str(error)
    except Exception:
        message = "(its message can't be read)"
    return Ending(
        "stopped" if is_stop else "failed",
        error=cut(type(error).__name__),
        message=cut(message, MAX_MESSAGE_CHARS),
        traceback=traceback_text(error.__traceback__),
    )


def is_interactive() -> bool:
    """At a prompt or in a notebook, where neither an exception nor idling ends the work."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def uncaught() -> BaseException | None:
    """The exception that has ended the main thread, which Python keeps after printing it."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = error.__traceback__ if error is not None else None
    # Test runners and shells keep exceptions there too, which they caught further in.
    if traceback is None or traceback.tb_frame.f_back is not None or is_interactive():
        return None
    return error


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(100):  # A chain that was set by hand may be a ring.
        if error is None:
            return
        yield error
        error = error.__context__

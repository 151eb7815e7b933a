"""The entry point of the `runfold` command."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from runfold.producer.standins.imports import stand_down


def main() -> None:
    stand_down()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A key may be in any script.
    exit_status = execute(sys.argv[1:], _unseen_by_collector)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Nobody is reading. Python would try again, and then exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_status)


def execute(
    arguments: list[str], loading: Callable[[], AbstractContextManager[None]] = nullcontext
) -> int:
    """Runs one command line, and returns its exit status."""
    try:
        with loading():  # Imported here, so that Ctrl-C is quiet while the libraries load, too.
            from runfold.cli.app import app_for, dispatch

            app = app_for(arguments)
        return dispatch(app, arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


@contextmanager
def _unseen_by_collector() -> Iterator[None]:
    """Modules live to the end. Searching them for garbage would take a fifth of a short command."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()

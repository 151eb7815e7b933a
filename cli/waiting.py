"""What the commands that run until they are stopped have in common."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from runfold.cli.common import CommandError, handling_signals, require_run
from runfold.cli.format import printable
from runfold.config.settings import Settings
from runfold.core.names import run_name

KeysOption = Annotated[
    list[str] | None,
    typer.Option(
        "--key",
        "-k",
        metavar="PATTERN",
        help="Only this key, field or group; * and ? are wildcards. Repeat for more.",
    ),
]

_IMPATIENT = 3
_NAP_S = 0.05


class Stop:
    """Counts Ctrl-C and SIGTERM, so that a command ends between two writes and not inside one."""

    def __init__(self) -> None:
        self.signals: list[int] = []

    def is_asked(self) -> bool:
        return bool(self.signals)

    def wait(self, seconds: float) -> bool:
        """Returns whether to stop. An Event won't do: a handler can deadlock on its lock."""
        wake_at = time.monotonic() + seconds
        while not self.signals and (left_s := wake_at - time.monotonic()) > 0:
            time.sleep(min(left_s, _NAP_S))
        return self.is_asked()

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT or not self.signals:  # Supervisors often send theirs twice.
            self.signals.append(number)
        if len(self.signals) >= _IMPATIENT:
            raise KeyboardInterrupt


@contextmanager
def stoppable() -> Iterator[Stop]:
    stop = Stop()
    with handling_signals((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), stop._handle):
        yield stop


def say(message: str) -> None:
    print("runfold:", printable(message), file=sys.stderr, flush=True)


def expect_run(settings: Settings, run: str) -> None:
    """Says so if the run has not begun, which may also mean that its name is mistyped."""
    try:
        run_name(run)
    except ValueError as error:
        raise CommandError(str(error)) from None
    try:
        require_run(settings, run)
    except CommandError as error:
        problem, _, remedy = str(error).partition("\n")
        if not remedy:  # It is there, but can't be read.
            raise
        say(f"{problem}; waiting for it ({remedy})")

"""Signals: as the order to stop, or passed on to a child."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Schedulers send the user signals to ask for a checkpoint.
_FORWARDED = (*_STOPPING, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_IMPATIENT = 3  # Signals, after which even a write is cut short.
_NAP_S = 0.05


@contextmanager
def _handling(
    numbers: Sequence[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """A signal that is being ignored, as under nohup, stays so."""
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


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
    with _handling(_STOPPING, stop._handle):
        yield stop


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Ends the block quietly on SIGTERM, SIGHUP or Ctrl-C.

    Supervisors often send one signal twice, so only another Ctrl-C cuts the clean-up short.
    """
    has_begun = False

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal has_begun
        if number == signal.SIGINT or not has_begun:
            has_begun = True
            raise KeyboardInterrupt

    with _handling(_STOPPING, stop), suppress(KeyboardInterrupt):
        yield


@contextmanager
def forwarding_signals(
    start: Callable[[], subprocess.Popen[bytes]], stop: Stop
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a child that gets this process's signals, which here are only noted in `stop`."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: FrameType | None) -> None:
        if number in _STOPPING:
            stop.signals.append(number)
        if child is None:
            early.append(number)
        # The terminal has sent its keys to the child too, and a second would break its clean-up.
        elif not (number in _FROM_KEYS and _is_in_foreground()):
            child.send_signal(number)

    with _handling(_FORWARDED, forward):
        child = start()
        for number in early:
            child.send_signal(number)
        yield child


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False

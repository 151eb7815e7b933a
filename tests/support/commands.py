"""The `runfold` command: in this process, or as a process of its own."""

import fcntl
import json
import logging
import os
import signal
import subprocess
import sys
import termios
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from runfold.cli.main import execute
from support.servers import poll

RUNFOLD = [sys.executable, "-P", "-m", "runfold.cli"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        def refuse(word):
            raise AssertionError(f"{word} is not JSON")

        return json.loads(self.out, parse_constant=refuse)

    def row(self, first_word):
        """The words of the last line that starts with this one."""
        rows = [line.split() for line in self.out.splitlines()]
        return [words for words in rows if words[:1] == [first_word]][-1]

    def error(self, status=1):
        """Its message, having checked that it is a line or two."""
        assert self.status == status, self
        assert self.err.startswith("runfold: ") and 1 <= len(self.err.splitlines()) <= 2, self
        return self.err


def in_process(capsys):
    def runfold(*arguments):
        capsys.readouterr()
        log = logging.getLogger("runfold")
        level = log.level
        try:
            return Outcome(execute(list(map(str, arguments))), *capsys.readouterr())
        finally:
            log.setLevel(level)

    return runfold


def python(source):
    """The words of a command that runs this."""
    return [sys.executable, "-c", textwrap.dedent(source)]


class Command:
    """A process in a session of its own, with its output in files."""

    def __init__(self, *arguments, terminal=None, **streams):
        stem = Path(f"command-{os.urandom(4).hex()}").absolute()
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **streams}
            if terminal is not None:
                streams = dict.fromkeys(streams, terminal)
                streams["preexec_fn"] = _take_terminal
            self.process = subprocess.Popen(
                [*RUNFOLD, *map(str, arguments)], start_new_session=True, **streams
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_for(self, text):
        """All of its output, once that has this text."""

        def output():
            has_ended = self.process.poll() is not None
            written = self._out.read_text() + self._err.read_text()
            assert text in written or not has_ended, written
            return text in written and written

        return poll(output, 90)

    def finish(self, number=None):
        if number:
            self.process.send_signal(number)
        return Outcome(self.process.wait(90), self._out.read_text(), self._err.read_text())


def _take_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def as_process(*arguments, **streams):
    with Command(*arguments, **streams) as command:
        return command.finish()


@contextmanager
def on_terminal(*arguments):
    """A command with a terminal of its own, and the other end of that terminal."""
    outer, inner = os.openpty()
    with open(outer, "r+b", buffering=0) as screen:
        try:
            command = Command(*arguments, terminal=inner)
        finally:
            os.close(inner)
        with command:
            yield command, screen


def read_until(screen, text):
    seen = b""
    while text.encode() not in seen:
        try:
            seen += screen.read(1)
        except OSError:
            raise AssertionError(f"it ended without {text!r}: {seen.decode()}") from None
    return seen.decode()

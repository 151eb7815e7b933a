"""Where a stand-in sends: to the server that is set or, with none, to the local one.

A worker loads nothing of an aggregator, and its numbers should outlast its crash. So a process of
its own, `cli/companion.py`, holds the local server and aggregates this one's runs.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from runfold.config.secret import Secret
from runfold.config.settings import Settings
from runfold.producer.standins.values import warn_once

ANSWER = "runfold "  # Before each. A Python may print other lines too, as from its sitecustomize.

_SILENT_WAIT_S = 10.0
_STILL_SAVING = "the local server is still saving the run; Ctrl-C leaves it to finish by itself"
_ADVICE = ". Install redis-server, which keeps up"


class _Companion:
    """This process's end of the two pipes: a JSON value on each line."""

    def __init__(self, settings: Settings) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "runfold.cli.companion"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Out of reach of Ctrl-C, after which there is still a drain.
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._answers = self._process.stdin, self._process.stdout
        self.greeting = self.ask({"data_dir": str(settings.data_dir), "prefix": settings.prefix})

    def ask(self, value: object) -> dict[str, Any]:
        self._tell(value)
        return next(self._read(), {})

    def _read(self) -> Iterator[dict[str, Any]]:
        for line in self._answers:
            if line.startswith(f"{ANSWER}{{".encode()):
                yield json.loads(line[len(ANSWER) :])

    def _tell(self, value: object) -> None:
        with suppress(OSError):  # It has died. Its server is gone too, and the Producer says so.
            self._orders.write(json.dumps(value).encode() + b"\n")

    def stop(self) -> None:
        """Waits until history has the runs, since a container or a batch job ends with us."""
        self._tell(None)
        with suppress(KeyboardInterrupt):
            try:
                self._process.wait(_SILENT_WAIT_S)
            except subprocess.TimeoutExpired:
                warn_once("saving", _STILL_SAVING + _ADVICE * self.greeting.get("in_memory", False))
                self._process.wait()
            for answer in self._read():
                if "error" in answer:  # Otherwise Ctrl-C has ended the wait for it.
                    warn_once("companion", answer["error"])
        self.let_go()

    def let_go(self) -> None:
        self._orders.close()
        self._answers.close()


_companions: dict[tuple[object, ...], _Companion] = {}
_lock = threading.Lock()


def with_server(settings: Settings) -> Settings:
    """The same settings, if they say where to send."""
    if settings.url or settings.offline:
        return settings
    with _lock:
        if (where := (settings.data_dir, settings.prefix)) not in _companions:
            _companions[where] = _Companion(settings)
    greeting = _companions[where].greeting
    if "url" in greeting:
        return replace(settings, url=Secret(greeting["url"]), history=Secret(greeting["history"]))
    why = greeting.get("error", "the local server did not start").partition("\n")[0]
    warn_once("local", f"{why}, so values wait in {settings.spool_dir} for `runfold sync`")
    return replace(settings, offline=True)


def have_served(settings: Settings, run: str) -> None:
    """Given the settings as they were before `with_server`."""
    if not settings.url and (companion := _companions.get((settings.data_dir, settings.prefix))):
        with _lock:
            companion.ask(run)  # Or a short script could find no aggregator, and warn of that.


def stop_companions() -> None:
    while _companions:
        _companions.popitem()[1].stop()


def _forget_companions() -> None:
    """In a forked child, whose copy of a pipe would hide its parent's death."""
    global _lock
    _lock = threading.Lock()
    while _companions:
        _companions.popitem()[1].let_go()


os.register_at_fork(after_in_child=_forget_companions)

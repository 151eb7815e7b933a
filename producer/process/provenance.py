"""What a process says of its run: the user's labels, and its command, commit, host and versions."""

import os
import platform
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib import metadata
from io import BytesIO
from typing import IO, Any

from runfold.config.settings import Settings
from runfold.core.limits import MAX_COMMAND_CHARS, MAX_NAME_CHARS
from runfold.core.stored.run_record import (
    Statement,
    checked_group,
    checked_notes,
    checked_tags,
    encodable,
)
from runfold.producer.process.identity import Identity
from runfold.producer.process.secrets import masked_command

_LIBRARIES = (
    *("numpy", "torch", "jax", "flax", "tensorflow", "keras", "lightning", "pytorch_lightning"),
    *("transformers", "accelerate", "trl", "deepspeed", "sklearn"),
    *("gymnasium", "ray", "stable_baselines3", "tianshou"),
)
# Prints the commit, and the length of the list of changes. With its optional lock, `git status`
# could make the user's own `git commit` fail.
_ASK_GIT = """cd "$1" && git rev-parse --verify HEAD && [ "$2" ] &&
    changed=$(git --no-optional-locks status --porcelain --untracked-files=no) &&
    echo ${#changed} &"""
_AWAITED_S = 1.0  # After a look-up has begun, a close waits for it no longer than this.
_SHARE_OF_CLOSE = 0.1  # Of its timeout. The rest is for the snapshots.
_SHARED_S = 10.0  # Producers made within this time share a look-up. A notebook's commit may change.


def labels_of(
    settings: Settings, group: object, tags: Iterable[object] | None, notes: object
) -> Statement:
    """From a Producer's arguments, else the settings. What is empty says nothing."""
    group = settings.group if group is None else group
    tags = checked_tags(settings.tags if tags is None else tags)
    notes = settings.notes if notes is None else notes
    return Statement(
        group=None if group in (None, "") else checked_group(group),
        tags=list(tags) or None,
        notes=None if notes is None else checked_notes(notes) or None,
    )


class Provenance:
    """One Producer's statement. All of it is gathered in the background."""

    def __init__(self, labels: Statement, identity: Identity) -> None:
        self.close_timeout_s = 0.0
        self._labels = labels
        self._is_guest = identity.guest
        # Asking whether files have changed reads them all, which thousands of ranks must not do.
        self._asks_if_dirty = not identity.worker.isdecimal() or int(identity.worker) == 0
        self._lookup: _Lookup | None = None
        self._has_told = self._has_told_all = False

    def begin(self) -> None:
        if not self._is_guest:
            period = time.monotonic() // _SHARED_S
            self._lookup = _shared_lookup(os.getpid(), period, _code_folder(), self._asks_if_dirty)

    def news(self, repeats: bool, is_last: bool) -> dict[str, Any] | None:
        """The statement for the next snapshot, if there is more to say or `repeats` asks for it."""
        lookup = self._lookup
        if lookup and is_last:
            left_s = lookup.began + _AWAITED_S - time.monotonic()
            lookup.ended.wait(max(0.0, min(left_s, _SHARE_OF_CLOSE * self.close_timeout_s)))
        is_whole = lookup is None or lookup.ended.is_set()
        if self._has_told and not repeats and (self._has_told_all or not is_whole):
            return None
        self._has_told, self._has_told_all = True, is_whole
        statement = replace(self._labels, host=encodable(socket.gethostname())[:MAX_NAME_CHARS])
        if lookup is None:
            return statement.said()
        statement = replace(statement, command=_command(), versions=_versions(lookup.own_version))
        return replace(statement, **(lookup.found if is_whole else {})).said()


class _Lookup:
    """What takes a disk to learn. It has a thread of its own, so that no snapshot waits for it."""

    def __init__(self, folder: str, asks_if_dirty: bool) -> None:
        self.found: dict[str, Any] = {}
        self.own_version: str | None = None
        self.began, self.ended = time.monotonic(), threading.Event()
        answer = _ask_git(folder, asks_if_dirty)
        threading.Thread(target=self._run, args=[answer], name="runfold-git", daemon=True).start()

    def _run(self, answer: IO[bytes] | None) -> None:
        try:
            with suppress(metadata.PackageNotFoundError):  # It is run from a checkout.
                self.own_version = metadata.version("runfold")
            with answer or BytesIO() as lines:
                words = lines.read().decode(errors="replace").split()
            # There may be no git, no repository or no commit yet, and none of that is a fault.
            if words:
                self.found["commit"] = words[0][:MAX_NAME_CHARS]
            if words[1:]:
                self.found["dirty"] = words[1] != "0"
        finally:
            self.ended.set()


@lru_cache(maxsize=2)
def _shared_lookup(_pid: int, _period: float, folder: str, asks_if_dirty: bool) -> _Lookup:
    return _Lookup(folder, asks_if_dirty)


def _ask_git(folder: str, asks_if_dirty: bool) -> IO[bytes] | None:
    """The shell ends at once and orphans git, which the script's own `os.wait()` must not meet."""
    command = ["/bin/sh", "-c", _ASK_GIT, "runfold", folder, "dirty" * asks_if_dirty]
    quiet = subprocess.DEVNULL
    try:
        shell = subprocess.Popen(command, 0, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    except OSError:
        return None
    shell.wait()
    return shell.stdout


def _code_folder() -> str:
    """The script's, unless that is an installed program, or there is none."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    installed = (os.path.join(sys.prefix, inner, "") for inner in ("bin", "lib", "lib64"))
    if isinstance(script, str) and os.path.isabs(script) and not script.startswith((*installed,)):
        return os.path.dirname(script)
    with suppress(OSError):  # It has been deleted.
        return os.getcwd()
    return os.curdir


def _command() -> str:
    # A child of multiprocessing was started with a bootstrap, and then given its parent's argv.
    is_child = "--multiprocessing-fork" in sys.orig_argv
    is_child |= getattr(sys.modules.get("__main__"), "__name__", "") == "__mp_main__"
    arguments = ["python", *map(str, sys.argv)] if is_child else sys.orig_argv
    command = encodable(masked_command(arguments, dict(os.environ)))
    return command if len(command) <= MAX_COMMAND_CHARS else command[: MAX_COMMAND_CHARS - 1] + "…"


def _versions(own: str | None) -> dict[str, str]:
    """Of the libraries that the process has imported."""
    found: dict[str, object] = {"python": platform.python_version(), "runfold": own}
    for name in _LIBRARIES:
        found[name] = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    return {name: str(each)[:MAX_NAME_CHARS] for name, each in found.items() if each}

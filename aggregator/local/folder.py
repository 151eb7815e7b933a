"""The local server's folder, through whose file locks any number of commands share one server.

The kernel drops a lock when its holder dies, however it dies, so none of this can go stale.
Run as a script, this is the watchdog that stops a server whose last user was killed. It imports
only the standard library, so that it costs little.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

_WATCH_EVERY_S = 0.25
_STOP_WAIT_S = 30.0


class Listing(NamedTuple):
    """Where the running server is."""

    machine: str
    pid: int
    port: int
    in_memory: bool


def this_machine() -> str:
    """Equal for two processes only if they see the same pids. A home folder may be shared."""
    return f"{socket.gethostname()} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"


class Folder:
    """Holds its files open, so the server can be stopped even after the folder is deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._gate = self._open("gate.lock")  # Held while anyone joins, leaves, starts or stops.
        self._users = self._open("users.lock")  # Shared by all who use the server.
        self._server = self._open("server.lock")  # Held by the server; has its Listing.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in (self._gate, self._users, self._server):
            os.close(descriptor)

    def _open(self, name: str) -> int:
        return os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o600)

    @contextmanager
    def gate(self) -> Iterator[None]:
        """Every other method is called inside this."""
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._gate, fcntl.LOCK_UN)

    def join(self) -> None:
        fcntl.flock(self._users, fcntl.LOCK_SH)

    def leave(self, before_stopping: Callable[[Listing], None] = lambda _: None) -> None:
        """Stops the server, if nobody else is using it."""
        fcntl.flock(self._users, fcntl.LOCK_UN)
        listing = None if _is_held(self._users) else self.listing()
        if listing is None or listing.machine != this_machine():
            return
        before_stopping(listing)
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.kill(listing.pid, number)
            give_up_at = time.monotonic() + _STOP_WAIT_S
            while time.monotonic() < give_up_at:
                if not self.has_server():
                    return
                time.sleep(0.01)

    def has_server(self) -> bool:
        return _is_held(self._server)

    def listing(self) -> Listing | None:
        text = os.pread(self._server, 4096, 0) if self.has_server() else b""
        return Listing(*json.loads(text)) if text else None

    @contextmanager
    def server_lock(self) -> Iterator[int]:
        """A locked descriptor for a new server to inherit, which it then holds until it ends."""
        os.ftruncate(self._server, 0)
        descriptor = self._open("server.lock")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield descriptor
        finally:
            os.close(descriptor)

    def write_listing(self, listing: Listing) -> None:
        os.pwrite(self._server, json.dumps(listing).encode(), 0)


def _is_held(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def _watch(path: Path) -> None:
    with Folder(path) as folder:
        while True:
            with folder.gate():
                folder.leave()
                if not folder.has_server():
                    return
            time.sleep(_WATCH_EVERY_S)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))

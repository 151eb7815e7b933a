"""The local server: started by the first command that needs it, and stopped by the last."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from runfold.aggregator.local import at_rest
from runfold.aggregator.local.folder import Folder, Listing, this_machine
from runfold.config.secret import Secret
from runfold.config.settings import Settings

IN_MEMORY = (
    "no redis-server (7 or later) or valkey-server is on PATH, so a slower stand-in runs in memory "
    "(fakeredis); results are kept in its history"
)

_PROGRAMS = ("redis-server", "valkey-server")
_OLDEST_MAJOR_VERSION = 7
_OPTIONS = ("--bind", "127.0.0.1", "--appendonly", "yes", "--maxmemory-policy", "noeviction")
_SHARE_OF_MEMORY = 0.25  # The rest is for training. Older results leave for the history.
_READY, _PORT_TAKEN = "Ready to accept connections", "Address already in use"
_OTHER_FOLDER = "set RUNFOLD_DATA_DIR to another folder, or name a server with RUNFOLD_URL"


class LocalServerError(RuntimeError):
    """Says why the local server can't be used, and the remedy."""


@dataclass(frozen=True)
class LocalServer:
    """A running server of the data folder, and how to reach it."""

    port: int
    in_memory: bool

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}/0"

    def put_in(self, settings: Settings) -> Settings:
        history = settings.history or Secret(settings.local_history.path)
        return replace(settings, url=Secret(self.url), history=history)


def has_local_server(path: Path) -> bool:
    """Whether one is running in this folder, or has left its data there."""
    if not (path / "server.lock").exists():
        return False
    with _opened(path) as folder, folder.gate():
        return _has_data(path) or folder.has_server()


def is_running(path: Path) -> bool:
    with _opened(path) as folder, folder.gate():
        return folder.has_server()


def begin_local_history(settings: Settings) -> None:
    """From now on, commands with no URL look in it, even if the local server has never run."""
    with _opened(settings.data_dir):
        if settings.local_history.scheme == "file":
            Path(settings.local_history.path).mkdir(parents=True, exist_ok=True)


def is_all_in_history(settings: Settings, run: str | None) -> bool:
    """Whether the local server is stopped, and history has all of a run, or of all its runs."""
    path, history = settings.data_dir, settings.local_history
    if not (path / "server.lock").exists():
        return False
    if history.scheme == "file" and not Path(history.path).exists():
        return False
    with _opened(path) as folder, folder.gate():
        if folder.has_server():
            return False
        # The stand-in leaves nothing but history.
        return not _has_data(path) or at_rest.is_noted_whole(path, settings.prefix, history, run)


@contextmanager
def local_server(
    path: Path, ports: Sequence[int] = (0,), *, needs_data: bool = False
) -> Iterator[LocalServer]:
    """The server of this folder, which runs at least until the block ends.

    Args:
        path: The folder.
        ports: Those to try, unless it is running already; 0 is any free one.
        needs_data: An empty server in memory is no substitute for the data in the folder.
    """
    with _opened(path) as folder:
        try:
            with folder.gate():
                folder.join()
                listing = folder.listing() or _start(folder, ports, needs_data)
            if listing.machine != this_machine():
                host = listing.machine.rpartition(" ")[0]
                raise LocalServerError(f"{path} is in use by a server on {host}\n{_OTHER_FOLDER}")
            yield LocalServer(listing.port, listing.in_memory)
        finally:
            with folder.gate():
                folder.leave(partial(_before_stopping, path))


def _before_stopping(path: Path, listing: Listing) -> None:
    if not listing.in_memory:
        at_rest.leave_note(path, listing.port)


@contextmanager
def _opened(path: Path) -> Iterator[Folder]:
    with ExitStack() as stack:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = stack.enter_context(Folder(path))
            with folder.gate():  # Some network file systems have no locks.
                pass
        except OSError as error:
            problem = f"the local server can't use {path}: {error.strerror}"
            raise LocalServerError(f"{problem}\n{_OTHER_FOLDER}") from None
        yield folder


def _has_data(path: Path) -> bool:
    return (path / "appendonlydir").exists()


def _start(folder: Folder, ports: Sequence[int], needs_data: bool) -> Listing:
    program = _find_program()
    if program is None and needs_data:
        raise LocalServerError(
            f"the runs in {folder.path} need redis-server (7 or later) or valkey-server\n"
            "put one on PATH, or name a server with --url"
        )
    if program:
        at_rest.remove_note(folder.path)
    # First, so that at no moment could a kill leave the server unwatched.
    _spawn(_script("folder.py", "-IS", folder.path), folder.path)
    log = folder.path / "server.log"
    for wanted in ports:
        # Another process may take a free port before the server does.
        for port in [wanted] if wanted else (_free_port() for _ in range(3)):
            if program:
                command = [program, "--port", str(port), "--save", "", *_OPTIONS]
                command += ["--maxmemory", str(int(_SHARE_OF_MEMORY * _host_memory_bytes()))]
            else:
                command = _script("memory.py", "-P", port)
            with folder.server_lock() as lock, log.open("wb") as output:
                process = _spawn(command, folder.path, output, [lock])
                listing = Listing(this_machine(), process.pid, port, in_memory=not program)
                folder.write_listing(listing)
            if _comes_up(process, log):
                return listing
            if _PORT_TAKEN not in (said := log.read_text(errors="replace")):
                last_line = said.strip().rpartition("\n")[2].rpartition(" # ")[2]
                raise LocalServerError(
                    f"the local server did not start: {last_line}\nsee {log}, or {_OTHER_FOLDER}"
                )
    raise LocalServerError(f"port {port} is in use; choose another for the local server")


def _host_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _find_program() -> str | None:
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        said = subprocess.run([program, "--version"], capture_output=True, check=False).stdout
        version = re.search(rb"v=(\d+)", said)
        if version and int(version[1]) >= _OLDEST_MAJOR_VERSION:
            return os.path.abspath(program)
    return None


def _script(name: str, python_flags: str, argument: object) -> list[str]:
    return [sys.executable, python_flags, str(Path(__file__).with_name(name)), str(argument)]


def _spawn(
    command: list[str], cwd: Path, output: Any = subprocess.DEVNULL, keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, "LC_ALL": "C"},  # Redis won't start in a locale that is not installed.
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=keep,
        start_new_session=True,  # Out of reach of Ctrl-C, after which there is still a drain.
    )
    threading.Thread(target=process.wait, name="runfold-reaper", daemon=True).start()
    return process


def _comes_up(process: subprocess.Popen[bytes], log: Path) -> bool:
    """Goes by the log, since whatever answers at the port may be another server."""
    while process.returncode is None:
        if _READY in log.read_text(errors="replace"):
            return True
        time.sleep(0.01)
    return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

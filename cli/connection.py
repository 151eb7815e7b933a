"""What all commands share: options, the server to talk to, and errors for the user."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from runfold.aggregator.local.server import has_local_server, local_server
from runfold.cli.display.format import printable, tell
from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS, Fault, fault_of
from runfold.config.settings import DEFAULT_URL, Settings, load_settings
from runfold.core.names import run_name
from runfold.core.stored.keys import RunKeys, runs_key
from runfold.core.stored.records import stored_state
from runfold.reader.sources.redis.health import run_names

UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="The Redis server.", show_default=False)
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Settings, instead of ./runfold.toml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]

_REMEDIES = {
    Fault.UNREACHABLE: "check --url or RUNFOLD_URL, or start a local server with `runfold up`",
    Fault.TIMEOUT: "check --url or RUNFOLD_URL, or raise RUNFOLD_TIMEOUT_S",
    Fault.BAD_LOGIN: "put them in the URL: redis://USER:PASSWORD@HOST:PORT",
    Fault.DENIED: "give the user the rights listed in docs/servers.md",
    Fault.OUT_OF_MEMORY: "raise maxmemory, or delete a run with `runfold rm`",
    Fault.TLS_HANDSHAKE: "name its CA at the end of the URL: ?ssl_ca_certs=FILE",
    Fault.NO_SUCH_DATABASE: "check the number at the end of the URL",
    Fault.READ_ONLY: "name the primary in --url or RUNFOLD_URL",
    Fault.DISK_FAILING: "free some space on the server's disk",
}

# The URLs of the local servers in use. Their ports mean nothing to the user, but their folders do.
_local_folders: dict[str, Path] = {}


class CommandError(Exception):
    """Ends a command with one or two lines: what is wrong, and the remedy."""

    def __init__(self, message: str, *, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def connected(url: str | None, config: Path | None, **flags: Any) -> Iterator[Settings]:
    """The settings for a command, with a URL at which its server answers.

    With no URL set, that is the local server if there has been one, else the default address.
    """
    settings = load_settings(config, url=url, **flags)
    with ExitStack() as stack:
        if settings.url is None and has_local_server(settings.data_dir):
            local = stack.enter_context(local_server(settings.data_dir, needs_data=True))
            settings = local.put_in(settings)
            _local_folders[local.url] = settings.data_dir
        with explaining_faults(settings), Server(settings) as server:
            server.client.exists(runs_key(settings.prefix))
        with explaining_faults(settings, but=OSError):  # From here on, it may be a file's.
            yield settings


@contextmanager
def explaining_faults(settings: Settings, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Turns a fault of Redis into a CommandError."""
    try:
        yield
    except but:
        raise
    except FAULTS as error:
        raise CommandError(fault_message(settings, error)) from None


def fault_message(settings: Settings, error: BaseException) -> str:
    remedy = _REMEDIES.get(fault_of(error), "check that it is Redis 7 or later, or Valkey")
    return f"{Server(settings).explain(error)}\n{remedy}"


def server_name(settings: Settings) -> str:
    folder = _local_folders.get(str(settings.address))
    return printable(f"the local server in {folder}" if folder else str(settings.address))


def require_run(settings: Settings, run: str) -> None:
    """Raises CommandError, naming the near ones, if the server has no such run."""
    try:
        keys = RunKeys(settings.prefix, run_name(run))
        with Server(settings) as server:
            if server.client.zscore(runs_key(settings.prefix), run) is None:
                raise CommandError(_no_such_run(settings, run, run_names(server, settings)))
            stored_state(*server.client.hmget(keys.meta, "layout", "state"))
    except ValueError as error:
        raise CommandError(str(error)) from None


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
        tell(f"{problem}; waiting for it ({remedy})")


def near_names(typed: str, names: list[str], most: int = 3) -> list[str]:
    """Those that contain what was typed, then those spelled like it."""
    typed = typed.strip().casefold()
    folded = [name.casefold() for name in names]
    near = [name for name in folded if typed in name]
    near += difflib.get_close_matches(typed, folded, most)
    ranked = sorted((near.index(f), n) for f, n in zip(folded, names, strict=True) if f in near)
    return [name for _, name in ranked[:most]]


def did_you_mean(typed: str, names: list[str]) -> str:
    """Empty if none is near."""
    near = near_names(typed, names)
    return f"did you mean {' or '.join(map(repr, near))}?" if near else ""


def _no_such_run(settings: Settings, run: str, names: list[str]) -> str:
    if hint := did_you_mean(run, names):
        remedy = hint
    elif str(settings.address) in _local_folders:
        remedy = f"`runfold runs` lists its runs; for another server, add --url {DEFAULT_URL}"
    else:
        remedy = "`runfold runs` lists its runs" if names else "it has no runs yet"
    return f"there is no run {run!r} on {server_name(settings)}\n{remedy}"


def log_to_stderr(level: int, pattern: str = "%(asctime)s %(levelname)-7s %(message)s") -> None:
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("runfold").setLevel(level)

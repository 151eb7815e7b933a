"""What all commands share: options, the server to talk to, and how they end."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from runfold.config.server import FAULTS, Server, describe_fault
from runfold.config.settings import Settings, load_settings
from runfold.core.keys import runs_key
from runfold.core.names import run_name
from runfold.reader.overview import run_names

UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="The Redis server.", show_default=False)
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Settings, instead of ./runfold.toml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class CommandError(Exception):
    """Ends a command with one or two lines: what is wrong, and the remedy."""


@contextmanager
def connected(url: str | None, config: Path | None, **flags: Any) -> Iterator[Settings]:
    """The settings for a command, with a URL at which its server answers."""
    settings = load_settings(config, url=url, **flags)
    try:
        with Server(settings) as server:
            server.client.exists(runs_key(settings.prefix))
        yield settings
    except BrokenPipeError:
        raise
    except FAULTS as error:
        if isinstance(error, OSError):
            raise
        raise CommandError(f"Redis at {settings.address} {describe_fault(error)}") from None


def require_run(settings: Settings, run: str) -> None:
    """Raises CommandError, naming the near ones, if the server has no such run."""
    try:
        run_name(run)
    except ValueError as error:
        raise CommandError(str(error)) from None
    with Server(settings) as server:
        names = run_names(server, settings)
    if run not in names:
        near = difflib.get_close_matches(run, names)
        raise CommandError(f"there is no run {run!r}; near ones: {near}")

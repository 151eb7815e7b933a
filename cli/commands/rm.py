"""`runfold rm`."""

import sys
from contextlib import closing
from typing import Annotated

import typer

from runfold.aggregator.service.housekeeping import remove_run
from runfold.cli.connection import changing, require_run, server_name
from runfold.cli.display.format import WARNING, cell, console, print_json, tell
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, RunArgument, UrlOption
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import counted, duration


def rm(
    run: RunArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask on a terminal.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even with live workers.")] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a run: its results, snapshots, earlier attempts and history."""
    with changing(url, config) as settings, closing(open_source(settings)) as source:
        require_run(settings, run)
        health = source.run(run).health()
        if not force and health.heard_s is not None and health.heard_s < settings.silence_s:
            raise CommandError(
                f"run {run!r} has a worker that was live {duration(health.heard_s)} ago, "
                "and would write it again\nstop its workers first, or add --force"
            )
        if not yes and sys.stdin.isatty():
            what = f"run {run!r} and its {counted(health.iterations, 'iteration')}"
            typer.confirm(f"Delete {what} from {server_name(settings)}?", abort=True, err=True)
        removed = remove_run(settings, run)
    if removed.kept:
        tell(
            f"{removed.kept} holds another run of that name, and stays; a second rm deletes it",
            WARNING,
        )
    if as_json:
        print_json({"run": run, "keys_deleted": removed.keys})
    else:
        console().print(cell(f"Deleted run {run}."))

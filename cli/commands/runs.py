"""`runfold runs` and `runfold rm`."""

import sys
from collections import Counter
from typing import Annotated, Any

import typer
from rich.text import Text

from runfold.aggregator.store.removal import remove_run
from runfold.cli.connection import (
    CommandError,
    ConfigOption,
    JsonOption,
    RunArgument,
    UrlOption,
    connected,
    require_run,
    server_name,
)
from runfold.cli.display.format import (
    ALARM,
    GOOD,
    QUIET,
    WARNING,
    cell,
    console,
    counted,
    duration,
    print_block,
    print_json,
    table,
)
from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.reader.sources.redis.health import RunHealth, run_health, run_names

WORKER_STYLES = {"live": GOOD, "silent": ALARM, "closed": ""}

_STYLES = {"running": GOOD, "waiting": WARNING, "stopped": WARNING, "finished": ""}


def read_runs(server: Server, settings: Settings) -> tuple[list[RunHealth], dict[str, str]]:
    """The runs, the most recently active first; and for any that can't be read, why not."""
    runs, unreadable = [], {}
    for name in run_names(server, settings):
        try:
            runs.append(run_health(server, settings, name))
        except ValueError as error:
            unreadable[name] = str(error)
    return sorted(runs, key=lambda run: run.active_s or 0), unreadable


def run_state(run: RunHealth) -> str:
    states = {worker.state for worker in run.workers}
    if (run.backlog or run.unpublished) and not run.aggregator:
        return "waiting"
    if "live" in states:
        return "running"
    is_cut_off = any(worker.state == "silent" and not worker.guest for worker in run.workers)
    return "stopped" if is_cut_off else "finished"


def state_cell(run: RunHealth) -> Text:
    state = run_state(run)
    return Text(state, _STYLES[state])


def workers_cell(run: RunHealth) -> Text:
    states = Counter[str](worker.state for worker in run.workers)
    return Text(", ").join(
        Text(f"{states[state]:,} {state}", style)
        for state, style in WORKER_STYLES.items()
        if states[state]
    )


def runs(url: UrlOption = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the runs, the most recently active first."""
    with connected(url, config) as settings, Server(settings) as server:
        found, unreadable = read_runs(server, settings)
    if as_json:
        errors = [{"run": n, "state": "unreadable", "error": why} for n, why in unreadable.items()]
        print_json([*map(_run_json, found), *errors])
        return
    if not found and not unreadable:
        console().print(f"There are no runs on {server_name(settings)}.", soft_wrap=True)
        return
    numbers = ("iterations", "latest", "attempt", "last heard")
    rows = table("run", "state", *numbers, "workers", right=numbers)
    for run in found:
        rows.add_row(
            cell(run.run),
            state_cell(run),
            f"{run.iterations:,}",
            "" if run.iteration is None else str(run.iteration),
            Text(str(run.attempt), "" if run.attempt else QUIET),
            "" if run.active_s is None else f"{duration(run.active_s)} ago",
            workers_cell(run),
        )
    for name, why in unreadable.items():
        rows.add_row(cell(name), Text("unreadable", ALARM), *[""] * len(numbers), cell(why))
    print_block(rows)
    console().print(cell(f"on {server_name(settings)}", QUIET), soft_wrap=True)


def _run_json(run: RunHealth) -> dict[str, Any]:
    states = Counter[str](worker.state for worker in run.workers)
    return {
        "run": run.run,
        "state": run_state(run),
        "iterations": run.iterations,
        "latest": run.iteration,
        "attempt": run.attempt,
        "last_heard": None if run.active_s is None else run.now - run.active_s,
        "workers": {state: states[state] for state in WORKER_STYLES},
    }


def rm(
    run: RunArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask on a terminal.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even with live workers.")] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a run: its results, snapshots and earlier attempts."""
    with connected(url, config) as settings, Server(settings) as server:
        require_run(settings, run)
        health = run_health(server, settings, run)
        if not force and health.heard_s is not None and health.heard_s < settings.silence_s:
            raise CommandError(
                f"run {run!r} has a worker that was live {duration(health.heard_s)} ago, "
                "and would write it again\nstop its workers first, or add --force"
            )
        if not yes and sys.stdin.isatty():
            what = f"run {run!r} and its {counted(health.iterations, 'iteration')}"
            typer.confirm(f"Delete {what} from {server_name(settings)}?", abort=True, err=True)
        removed = remove_run(server, settings, run)
    if as_json:
        print_json({"run": run, "keys_deleted": removed})
    else:
        console().print(cell(f"Deleted run {run}."))

"""`runfold runs`."""

from collections import Counter
from contextlib import closing
from typing import Any

from rich.text import Text

from runfold.cli.connection import reading, server_name
from runfold.cli.display.format import (
    ALARM,
    QUIET,
    cell,
    console,
    print_block,
    print_json,
    table,
)
from runfold.cli.display.runs import WORKER_STYLES, state_cell, workers_cell
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.reader.findings.state import run_state
from runfold.reader.listing import read_runs
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import duration


def runs(url: UrlOption = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the runs, the most recently active first."""
    with reading(url, config) as settings, closing(open_source(settings)) as source:
        found, unreadable = read_runs(source)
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

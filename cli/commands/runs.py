"""`runfold runs`."""

from collections import Counter
from contextlib import closing
from typing import Annotated, Any

import typer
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
from runfold.cli.options import ConfigOption, GroupOption, JsonOption, TagsOption, UrlOption
from runfold.reader.comparing.choosing import EVERY_RUN, choose_runs
from runfold.reader.comparing.summaries import RunSummary, health_of
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import duration, some_of


def runs(
    pattern: Annotated[
        str, typer.Argument(metavar="[PATTERN]", help="Only these names; * and ? are wildcards.")
    ] = EVERY_RUN,
    group: GroupOption = None,
    tags: TagsOption = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs, the most recently active first."""
    with reading(url, config) as settings, closing(open_source(settings)) as source:
        found, unreadable = choose_runs(source, pattern, group, tags or ())
    found.sort(key=lambda summary: health_of(summary).active_s or 0)
    if as_json:
        errors = [{"run": n, "state": "unreadable", "error": why} for n, why in unreadable.items()]
        print_json([*map(_run_json, found), *errors])
        return
    if not found and not unreadable:
        console().print(f"There are no runs on {server_name(settings)}.", soft_wrap=True)
        return
    numbers = ("iterations", "latest", "attempt", "last heard")
    labels = [name for name in ("group", "tags") if any(getattr(s.record, name) for s in found)]
    rows = table("run", "state", *numbers, "workers", *labels, right=numbers)
    for summary in found:
        run, record = health_of(summary), summary.record
        texts = {"group": record.group or "", "tags": some_of(record.tags)}
        rows.add_row(
            cell(run.run),
            state_cell(run),
            f"{run.iterations:,}",
            "" if run.iteration is None else str(run.iteration),
            Text(str(run.attempt), "" if run.attempt else QUIET),
            "" if run.active_s is None else f"{duration(run.active_s)} ago",
            workers_cell(run),
            *(cell(texts[name]) for name in labels),
        )
    for name, why in unreadable.items():
        rows.add_row(cell(name), Text("unreadable", ALARM), *[""] * len(numbers), cell(why))
    print_block(rows)
    console().print(cell(f"on {server_name(settings)}", QUIET), soft_wrap=True)


def _run_json(summary: RunSummary) -> dict[str, Any]:
    run = health_of(summary)
    states = Counter[str](worker.state for worker in run.workers)
    return {
        "run": run.run,
        "state": summary.state,
        "iterations": run.iterations,
        "latest": run.iteration,
        "attempt": run.attempt,
        "last_heard": None if run.active_s is None else run.now - run.active_s,
        "workers": {state: states[state] for state in WORKER_STYLES},
        **summary.record.as_dict(),
    }

"""`runfold show`: one result."""

from collections.abc import Mapping
from contextlib import closing
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from runfold.cli.connection import reading, require_run
from runfold.cli.display import figures
from runfold.cli.display.by_worker import by_worker_table
from runfold.cli.display.epoch import epoch_report, is_epoch_field
from runfold.cli.display.format import (
    ALARM,
    QUIET,
    WARNING,
    cell,
    console,
    print_block,
    print_json,
    table,
    value_cell,
)
from runfold.cli.display.record import labels_table, record_table
from runfold.cli.display.results import heading, nonfinite_keys, troubles
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, RunArgument, UrlOption
from runfold.core.fields import base_key
from runfold.core.result import Result
from runfold.core.stored.text import parse, render
from runfold.reader.by_worker import ONLY_EXTREMES, may_be_extremes, values_of
from runfold.reader.export.sink import as_row
from runfold.reader.fields import is_derived, is_undefined
from runfold.reader.figures import kind_of
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import some_of

# Percentiles come between these two.
_FIRST = ("nan", "inf", "nonfinite_workers", "pooled", "delta", "per_s", "std", "min", "max")
_LAST = ("slowest", "skew", "weight", "count")
_LABELS = {"nonfinite_workers": "from"}
_ALARMING = _FIRST[:3]
_SHOWN_OTHERWISE = ("kind", "counts", "edges", "error", "left_out")


def show(
    run: RunArgument,
    iteration: Annotated[
        int | None,
        typer.Argument(metavar="[N]", min=0, help="An iteration. Default: each metric's latest."),
    ] = None,
    attempt: Annotated[
        int | None,
        typer.Option(min=0, metavar="A", help="An earlier attempt, as it was left."),
    ] = None,
    by_worker: Annotated[
        bool, typer.Option("--by-worker", help="Each worker's own values. Default N: the last.")
    ] = False,
    record: Annotated[
        bool, typer.Option("--record", help="Its group, tags, command, commit and config instead.")
    ] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print one result of a run."""
    if record and (by_worker or iteration is not None):
        raise CommandError("--record is about the whole run\nleave out N and --by-worker", status=2)
    with reading(url, config, run) as settings:
        require_run(settings, run)
        with closing(open_source(settings)) as source:
            stored = source.run(run, attempt)
            try:
                if record:
                    _show_record(stored, as_json)
                    return
                if by_worker and iteration is None:
                    iteration = max(stored.newest(1), default=None)
                result = stored.latest() if iteration is None else stored.result(iteration)
            except LookupError as error:
                raise CommandError(str(error)) from None
            if result is None:
                raise CommandError(_no_result(stored, iteration))
            if by_worker:
                _show_by_worker(stored, result, as_json)
                return
            labels = labels_table(stored.record()) if iteration is None else None
    if as_json:
        print_json(as_row(result, lambda _: True))
        return
    out = console()
    out.print(heading(run, result))
    for trouble in troubles(result):
        out.print(Text(trouble, ALARM))
    if labels:
        print_block(labels)
    metrics = {
        key: derived
        for key, derived in _by_metric(result).items()
        if not (figures.has_block(key, result) or is_undefined(key, result))
    }
    if (report := epoch_report(result)) is not None:
        metrics = {key: derived for key, derived in metrics.items() if not is_epoch_field(key)}
        out.print()
        print_block(report)
    if metrics:
        out.print()
        print_block(_metrics_table(result, metrics))
    for block in figures.blocks(result):
        out.print()
        print_block(block)


def _show_record(run: StoredRun, as_json: bool) -> None:
    record, config = run.record(), run.config()
    if as_json:
        print_json({"run": run.name, **record.as_dict(), "config": config})
    else:
        print_block(record_table(record, config) or cell(f"Run {run.name} has no record."))


def _show_by_worker(run: StoredRun, result: Result, as_json: bool) -> None:
    parts = run.worker_fields(result.iteration)
    if not parts:
        raise CommandError(
            f"iteration {result.iteration} is sealed, and no history has its workers' values\n"
            "give the aggregator a `history`, and it keeps those of later iterations"
        )
    by_key = {key: own for key in _by_metric(result) if (own := values_of(key, parts))}
    cut = [key for key, own in by_key.items() if may_be_extremes(key, own, result)]
    if as_json:
        about = {"run": run.name, "iteration": result.iteration}
        # Whole numbers lose their `.0`, as they have in a result and in a history.
        print_json({**about, "by_worker": parse(render(by_key)), "only_extremes": cut})
        return
    out = console()
    out.print(heading(run.name, result))
    if cut:
        out.print(cell(f"workers are left out of {some_of(cut, 3)}: {ONLY_EXTREMES}", WARNING))
    out.print()
    print_block(by_worker_table(result, by_key, list(parts)))


def _no_result(run: StoredRun, iteration: int | None) -> str:
    if len(iterations := run.iterations()):
        span = f"its results go from {iterations[0]} to {iterations[-1]}"
        return f"run {run.name!r} has no result for iteration {iteration}\n{span}"
    health = run.health()
    if (health.backlog or health.unpublished) and not health.aggregator:
        remedy = "snapshots are waiting for an aggregator: `runfold aggregate`"
    else:
        remedy = "the first comes when its workers have flushed an iteration"
    return f"run {run.name!r} has no results yet\n{remedy}"


def _by_metric(result: Result) -> dict[str, dict[str, Any]]:
    """Each metric's derived fields, by their suffixes."""
    metrics: dict[str, dict[str, Any]] = {}
    for field, value in result.items():
        key = base_key(field) if is_derived(field, result) else field
        derived = metrics.setdefault(key, {})
        if key != field:
            derived[field.removeprefix(f"{key}:")] = value
    return metrics


def _metrics_table(result: Result, metrics: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = table("metric", "value", "details", right=("value",))
    nonfinite = set(nonfinite_keys(result))
    for key, derived in metrics.items():
        names = sorted(derived.keys() - _SHOWN_OTHERWISE, key=lambda name: (_position(name), name))
        details = [_detail(name, derived[name]) for name in names]
        if kind_of(key, result) == "histogram":
            details.insert(0, figures.bars(key, result))
        rows.add_row(
            cell(key, ALARM if key in nonfinite else ""),
            value_cell(result[key], longest=40),
            Text("  ").join(details),
        )
        for name, reason in derived.get("left_out", {}).items():
            rows.add_row(
                cell(f"{key}/{name}"), Text("–", QUIET), cell(f"left out: {reason}", QUIET)
            )
    return rows


def _position(suffix: str) -> tuple[int, float]:
    if suffix in _FIRST:
        return 0, _FIRST.index(suffix)
    if suffix in _LAST:
        return 2, _LAST.index(suffix)
    try:
        return 1, float(suffix[1:])
    except ValueError:
        return 3, 0


def _detail(suffix: str, value: Any) -> Text:
    shown = (
        Text(some_of(list(map(str, value)))) if isinstance(value, list) else value_cell(value, 4)
    )
    label = _LABELS.get(suffix, suffix)
    if suffix in _ALARMING:
        return Text.assemble(label, "=", shown, style=ALARM)
    return Text.assemble((label, QUIET), "=", shown)

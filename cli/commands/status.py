"""`runfold status`: whether all is well, and if not, what to do."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runfold.cli.connection import reading, require_run, server_name
from runfold.cli.display.format import (
    ALARM,
    GOOD,
    QUIET,
    WARNING,
    cell,
    console,
    print_block,
    print_json,
    table,
)
from runfold.cli.display.hosts import hosts_table
from runfold.cli.display.runs import WORKER_STYLES, state_cell, workers_cell
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.cli.spools import spools_left
from runfold.config.settings import Settings
from runfold.reader.findings.checkup import RECENT_S, Remark, Report, RunReport, remarks
from runfold.reader.findings.finding import as_json as finding_json
from runfold.reader.findings.gathering import findings_of
from runfold.reader.findings.state import run_state
from runfold.reader.hosts import reading_rows
from runfold.reader.listing import read_runs
from runfold.reader.sources.health import HistoryHealth, Memory, RunHealth
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import counted, duration, size, some_of

_LETTERS_OF_EACH, _LETTERS_OF_ONE = 3, 20


def status(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="Only this run, with each of its workers."),
    ] = None,
    system: Annotated[
        bool, typer.Option("--system", help="Instead, the system readings of the run's hosts.")
    ] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the server, its aggregators and its runs.

    The exit status is 1 if anything is unhealthy.
    """
    if system and run is None:
        raise CommandError("--system needs a run\n`runfold runs` lists them", status=2)
    with reading(url, config, run) as settings:
        if run is not None:
            require_run(settings, run)
            if system:
                _print_system(settings, run, as_json)
                return
        report = _gather(settings, run)
    found = remarks(report)
    is_healthy = not any(remark.is_problem for remark in found)
    if as_json:
        print_json({"healthy": is_healthy, **_report_json(settings, report, found)})
    else:
        out = console()
        for section in _sections(settings, report, in_detail=run is not None):
            print_block(section)
            out.print()
        for is_problem, text in found:
            label = ("problem: ", ALARM) if is_problem else ("warning: ", WARNING)
            out.print(Text.assemble(label, cell(text)), soft_wrap=True)
        out.print(Text("healthy", GOOD) if is_healthy else Text("unhealthy", ALARM))
    raise typer.Exit(0 if is_healthy else 1)


def _print_system(settings: Settings, run: str, as_json: bool) -> None:
    with closing(open_source(settings)) as source:
        readings = source.run(run).readings()
    if as_json:
        print_json({"run": run, "system": reading_rows(readings)})
    elif readings:
        print_block(hosts_table(readings, time.time()))
    else:
        why = "the first comes a few seconds after a worker joins, unless `watch` is false"
        console().print(cell(f"Run {run!r} has no system readings; {why}."), soft_wrap=True)


def _gather(settings: Settings, only_run: str | None) -> Report:
    most = _LETTERS_OF_ONE if only_run else _LETTERS_OF_EACH
    with closing(open_source(settings)) as source:
        runs, unreadable = ([source.run(only_run).health()], {}) if only_run else read_runs(source)
        return Report(
            runs=[
                RunReport(
                    run,
                    source.run(run.run).backlog_age_s() if run.backlog else 0.0,
                    source.run(run.run).dead_letters(most) if run.refused else [],
                    findings_of(source.run(run.run), health=run)
                    if only_run or _is_of_interest(run)
                    else [],
                )
                for run in runs
            ],
            service=source.service_health(),
            unreadable=unreadable,
            spools=[each for each in spools_left(settings) if only_run in (None, each.run)],
        )


def _report_json(settings: Settings, report: Report, found: Sequence[Remark]) -> dict[str, Any]:
    return {
        "problems": [text for is_problem, text in found if is_problem],
        "warnings": [text for is_problem, text in found if not is_problem],
        "server": settings.place,
        "memory": [asdict(node) for node in report.service.memory],
        "aggregators": list(report.service.aggregators),
        "runs": [_run_json(run) for run in report.runs],
        "spool_files": [asdict(spool) for spool in report.spools],
    }


def _run_json(run: RunReport) -> dict[str, Any]:
    health = run.health
    return {
        "run": health.run,
        "state": run_state(health),
        "aggregator": health.aggregator,
        "backlog": health.backlog,
        "backlog_age_s": run.backlog_age_s,
        "held_bytes": health.held_bytes,
        "refused": health.refused,
        "lost": health.lost,
        "duplicates": health.duplicates,
        "history": health.history and asdict(health.history),
        "findings": [finding_json(each) for each in run.findings],
        "workers": [asdict(worker) for worker in health.workers],
        "dead_letters": [asdict(letter) for letter in run.dead_letters],
    }


def _sections(settings: Settings, report: Report, in_detail: bool) -> list[RenderableType]:
    shown = [run.health for run in report.runs if in_detail or _is_of_interest(run.health)]
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style=QUIET)
    summary.add_column(overflow="fold")
    if (service := report.service).is_live:
        summary.add_row("server", cell(server_name(settings)))
        summary.add_row("memory", "; ".join(map(_memory_text, service.memory)) or "not reported")
        summary.add_row("aggregators", some_of(list(service.aggregators)) or "none")
    else:
        summary.add_row("server", "none; these are the runs as they were last saved")
    if histories := [run.health.history for run in report.runs if run.health.history]:
        summary.add_row("history", cell(_history_text(histories)))
    if not in_detail:
        at_rest = len(report.runs) - len(shown)
        rest = f", {at_rest:,} of them at rest and not listed" if at_rest else ""
        summary.add_row("runs", f"{len(report.runs) + len(report.unreadable):,}{rest}")
    sections: list[RenderableType] = [summary]
    if shown:
        sections.append(_runs_table(shown))
    if in_detail and shown[0].workers:
        sections.append(_workers_table(shown[0]))
    if any(run.dead_letters for run in report.runs):
        sections.append(_letters_table(report.runs))
    return sections


def _is_of_interest(run: RunHealth) -> bool:
    is_recent = run.active_s is not None and run.active_s < RECENT_S
    return is_recent or any((run.backlog, run.unpublished, run.refused, run.lost))


def _history_text(histories: Sequence[HistoryHealth]) -> str:
    places = some_of(sorted({each.url for each in histories}), 3)
    lag_s = max(each.lag_s for each in histories)
    return f"{places}, {duration(lag_s)} behind" if lag_s >= 1 else places


def _memory_text(node: Memory) -> str:
    limit = f" of {size(node.limit_bytes)}" if node.limit_bytes else ", no limit"
    return size(node.used_bytes) + limit


def _runs_table(runs: Sequence[RunHealth]) -> Table:
    numbers = ("backlog", "held", "refused", "lost")
    rows = table("run", "state", *numbers, "workers", right=numbers)
    for run in runs:
        rows.add_row(
            cell(run.run),
            state_cell(run),
            _count_cell(run.backlog, ""),
            size(run.held_bytes),
            _count_cell(run.refused, ALARM),
            _count_cell(run.lost, ALARM),
            workers_cell(run),
        )
    return rows


def _workers_table(run: RunHealth) -> Table:
    numbers = ("iteration", "last heard", "refused")
    rows = table("worker", "state", *numbers, right=numbers)
    for worker in run.workers:
        rows.add_row(
            cell(worker.worker),
            Text(worker.state, WORKER_STYLES[worker.state]),
            "" if worker.iteration is None else str(worker.iteration),
            f"{duration(worker.silent_s)} ago",
            _count_cell(worker.refused, ALARM),
        )
    return rows


def _letters_table(runs: Sequence[RunReport]) -> Table:
    rows = table("dead letter of", "worker", "when", "reason", right=("when",))
    for run in runs:
        for letter in run.dead_letters:
            age = f"{duration(run.health.now - letter.time)} ago"
            rows.add_row(cell(run.health.run), cell(letter.worker or "?"), age, cell(letter.reason))
        if run.dead_letters and (earlier := run.health.refused - len(run.dead_letters)) > 0:
            rows.add_row("", "", "", Text(f"and {counted(earlier, 'earlier one')}", QUIET))
    return rows


def _count_cell(count: int, style: str) -> Text:
    return Text(f"{count:,}", style if count else QUIET)

"""`runfold export`."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from itertools import chain, islice, takewhile
from typing import Annotated, Any

import typer

from runfold.cli.connection import expect_run, following, reading, require_run
from runfold.cli.display.format import console, log_to_stderr, tell, without_credentials
from runfold.cli.display.keys import tell_unmatched
from runfold.cli.errors import CommandError, needless_flag
from runfold.cli.options import ConfigOption, KeysOption, UrlOption
from runfold.cli.signals import Stop, stoppable
from runfold.history.errors import HistoryError
from runfold.reader.comparing.choosing import choose_runs, is_pattern
from runfold.reader.comparing.summaries import RunSummary, health_of
from runfold.reader.export.formats import tables
from runfold.reader.export.formats.mlflow import MLflow
from runfold.reader.export.formats.parquet import Parquet
from runfold.reader.export.formats.tensorboard import TensorBoard
from runfold.reader.export.formats.wandb import WandB
from runfold.reader.export.rows import Follower, blocks_so_far, rows_so_far
from runfold.reader.export.several import folder_name, labelled, labels_of
from runfold.reader.export.sink import ExportError, Row, Sink
from runfold.reader.patterns import Patterns
from runfold.reader.sources.interface import RunSource
from runfold.reader.sources.opening import open_source
from runfold.reader.sources.values import Block
from runfold.reader.wording import counted, some_of

_SETTLE_S = 5.0


class Format(StrEnum):
    """The choices of `--to`. Each has its sink in reader/export/formats/."""

    csv = "csv"
    jsonl = "jsonl"
    parquet = "parquet"
    tensorboard = "tensorboard"
    mlflow = "mlflow"
    wandb = "wandb"


_TABLES = Format.csv, Format.jsonl, Format.parquet


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="The run's name, or a pattern with * or ?.")
    ],
    to: Annotated[Format, typer.Option("--to", case_sensitive=False, help="The format.")],
    out: Annotated[
        str,
        typer.Option(
            "--out",
            metavar="PATH",
            help="A file, or - for standard output. For tensorboard, mlflow and wandb a folder; "
            "for mlflow also a tracking URI.",
        ),
    ],
    keys: KeysOption = None,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="An attempt, as it was left.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on exporting new results until stopped.")
    ] = False,
    settle: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            min=0,
            help=f"With --follow, how long a result must be unchanged. Default: {_SETTLE_S:g}.",
        ),
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
) -> None:
    """Write a run's results, or those of several, for another tool."""
    if settle is not None and not math.isfinite(settle):
        raise CommandError("--settle must be a number of seconds")
    if settle is not None and not follow:
        raise needless_flag("--settle", without="--follow")
    log_to_stderr(logging.WARNING, "%(message)s")
    opened = (following if follow else reading)(url, config, run)
    with opened as settings, closing(open_source(settings)) as source:
        if is_pattern(run) and not source.has_run(run):
            if follow or attempt is not None:
                raise CommandError("--follow and --attempt take one run, not a pattern", status=2)
            _export_several(source, run, to, out, Patterns(keys or ()))
            return
        (expect_run if follow else require_run)(settings, run)
        last = source.run(run).outline().last_attempt
        if attempt is not None and attempt > last:
            raise CommandError(f"run {run!r} has no attempt {attempt}; its latest is {last}")
        if attempt is None and not follow:
            attempt = last  # So that a resume in mid-export can't mix two attempts.
        stored = source.run(run, attempt)
        with stoppable() as stop:
            patterns = Patterns(keys or ())
            follower = Follower(stored, patterns, _SETTLE_S if settle is None else settle)
            so_far = blocks_so_far if to == Format.parquet else rows_so_far
            rows = follower.rows(stop.is_asked) if follow else _begun(so_far(stored, patterns))
            with _blaming(out, ()):
                sink = _open(to, out, run, follow)
            transfer = _Transfer(stop, follow, out)
            with transfer.into(sink):
                transfer.write_all(rows, None if follow else stored.count(), stored.config)
    transfer.report(follower.late, patterns)


def _export_several(source: RunSource, pattern: str, to: Format, out: str, keys: Patterns) -> None:
    runs, unreadable = choose_runs(source, pattern)
    for name, why in unreadable.items():
        raise CommandError(f"run {name!r} can't be read: {why}\nchoose a pattern without it")
    if not (filled := [run for run in runs if run.iteration is not None]):
        raise CommandError(f"no run that matches {pattern!r} has a result yet")
    so_far = blocks_so_far if to == Format.parquet else rows_so_far

    def rows_of(run: RunSummary) -> Iterator[Row | Block]:
        # It keeps to one attempt, so that a resume in mid-export can't mix two.
        return so_far(source.run(run.name, health_of(run).attempt), keys)

    with stoppable() as stop:
        transfer = _Transfer(stop, False, out)
        if to in _TABLES:
            parts = map(labelled, map(rows_of, filled), labels_of(filled))
            rows = _begun(chain.from_iterable(parts))
            with _blaming(out, ()):
                sink = _open(to, out, pattern, False)
            with transfer.into(sink):
                transfer.write_all(rows, sum(health_of(run).iterations for run in filled), dict)
        else:
            for run in takewhile(lambda _: transfer.is_whole, filled):
                rows = _begun(rows_of(run))
                with _blaming(out, ()):
                    sink = _open(to, out, run.name, False, is_one_of_many=True)
                with transfer.into(sink):
                    transfer.write_all(rows, health_of(run).iterations, run.config.copy)
    if empty := [run.name for run in runs if run.iteration is None]:
        tell(f"left out, as they have no results: {some_of(empty)}")
    transfer.report(0, keys, f" of {counted(len(filled), 'run')}")


def _begun(rows: Iterator[Row | Block]) -> Iterator[Row | Block]:
    """Reads the first now, so that a run that can't be read does not cost an earlier export."""
    return chain(iter(list(islice(rows, 1))), rows)  # `iter` lets go of it once it is written.


def _open(to: Format, out: str, run: str, follow: bool, is_one_of_many: bool = False) -> Sink:
    if not out.strip():
        raise CommandError("--out is empty")
    if "://" in out and to != Format.mlflow:
        raise CommandError(f"--to {to} writes to this machine, so --out must be a path")
    if out.endswith("/") and to in _TABLES:
        raise CommandError(f"--to {to} needs a file for --out, such as {out}results.{to}")
    match to:
        case Format.csv:
            return tables.Csv(out, follow=follow)
        case Format.jsonl:
            return tables.JsonLines(out)
        case Format.parquet:
            return Parquet(out)
    if out == tables.STANDARD_OUTPUT:
        raise CommandError(f"--to {to} needs a folder for --out")
    if is_one_of_many and to == Format.tensorboard:  # It knows a run by its folder.
        out = os.path.join(out, folder_name(run))
    return {Format.tensorboard: TensorBoard, Format.mlflow: MLflow, Format.wandb: WandB}[to](
        out, run
    )


@contextmanager
def _blaming(out: str, faults: tuple[type[Exception], ...]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, ExportError, *faults)
    try:
        yield
    except (BrokenPipeError, HistoryError):  # The second is no fault of the destination's.
        raise
    except FileExistsError as error:
        raise CommandError(f"can't write {out}: {error.filename} is not a folder") from None
    except expected as error:
        why = getattr(error, "strerror", None) or error
        raise CommandError(without_credentials(f"can't write {out}: {why}")) from None


class _Transfer:
    """Moves rows into sinks, with a progress bar, and tells how far it came."""

    def __init__(self, stop: Stop, follow: bool, out: str) -> None:
        self.is_whole = True
        self._count = 0
        self._told = Sink()  # What all the sinks so far have to tell.
        self._stop, self._follow, self._out = stop, follow, out

    @contextmanager
    def into(self, sink: Sink) -> Iterator[None]:
        self._sink = sink
        try:
            with _blaming(self._out, sink.faults), closing(sink):
                yield
        except BaseException:
            if self._count and not isinstance(sys.exception(), BrokenPipeError):
                written = counted(self._count, "result")
                tell(f"the export is incomplete: it ended after {written}")
            raise
        self._told.renamed |= sink.renamed
        for remark, counts in sink.remarks.items():
            self._told.remarks[remark].update(counts)

    def write_all(
        self,
        rows: Iterator[Row | Block | None],
        total: int | None,
        config: Callable[[], dict[str, Any]],
    ) -> None:
        from rich import progress

        screen = console(stderr=True)
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "results"
        bar = progress.Progress(
            "Following" if self._follow else "Exporting",
            *columns,
            progress.TimeElapsedColumn() if self._follow else progress.TimeRemainingColumn(),
            console=screen,
            transient=True,
            disable=not (self._out != tables.STANDARD_OUTPUT and screen.is_terminal),
        )
        task = bar.add_task("", total=total)
        before = self._count
        with bar:
            for row in rows:
                # The first signal only ends the following, and what is left is still written.
                if len(self._stop.signals) > self._follow:
                    self.is_whole = False
                    return
                if row is None:
                    self._sink.flush()
                    continue
                if isinstance(row, Block):
                    self._sink.write_block(row)
                    self._count += len(row.iterations)
                    bar.advance(task, len(row.iterations))
                    continue
                if self._count == before:
                    self._sink.describe(config(), row[":time"])
                self._sink.write(row)
                self._count += 1
                bar.advance(task)

    def report(self, late: int, patterns: Patterns, whose: str = "") -> None:
        place = "standard output" if self._out == tables.STANDARD_OUTPUT else self._out
        tell(f"exported {counted(self._count, 'result')}{whose} to {place}")
        if late:
            tell(
                f"{late:,} of them came out of order, through late data or a resume; "
                "export without --follow for the run as it now stands"
            )
        for key, name in self._told.renamed.items():
            tell(f"renamed {key!r} to {name!r}")
        for remark, counts in self._told.remarks.items():
            values = f" ({counted(counts.total(), 'value')})" if counts.total() else ""
            tell(f"{remark}{values}: {some_of(list(counts))}")
        tell_unmatched(patterns)
        if not self.is_whole:
            tell("it was stopped early, so later results are missing")
            raise typer.Exit(128 + self._stop.signals[0])

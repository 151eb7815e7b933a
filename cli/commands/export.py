"""`runfold export`."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from typing import Annotated

import typer

from runfold.cli.connection import (
    CommandError,
    ConfigOption,
    RunArgument,
    UrlOption,
    connected,
    expect_run,
    log_to_stderr,
    require_run,
)
from runfold.cli.display.format import console, counted, some_of, tell, without_credentials
from runfold.cli.options import KeysOption, tell_unmatched
from runfold.cli.signals import Stop, stoppable
from runfold.reader.export.formats import tables
from runfold.reader.export.formats.mlflow import MLflow
from runfold.reader.export.formats.tensorboard import TensorBoard
from runfold.reader.export.formats.wandb import WandB
from runfold.reader.export.rows import Follower, count_results, rows_so_far
from runfold.reader.export.sink import ExportError, Row, Sink
from runfold.reader.patterns import Patterns
from runfold.reader.reader import Reader


class Format(StrEnum):
    csv = "csv"
    jsonl = "jsonl"
    parquet = "parquet"
    tensorboard = "tensorboard"
    mlflow = "mlflow"
    wandb = "wandb"


def export(
    run: RunArgument,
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
        float,
        typer.Option(
            metavar="S", min=0, help="With --follow, how long a result must be unchanged."
        ),
    ] = 5.0,
    url: UrlOption = None,
    config: ConfigOption = None,
) -> None:
    """Write a run's results for another tool."""
    if not math.isfinite(settle):
        raise CommandError("--settle must be a number of seconds")
    log_to_stderr(logging.WARNING, "%(message)s")
    with connected(url, config) as settings:
        (expect_run if follow else require_run)(settings, run)
        with Reader._with(settings, run) as current:
            last = len(current._state().attempts) - 1
        if attempt is not None and attempt > last:
            raise CommandError(f"run {run!r} has no attempt {attempt}; its latest is {last}")
        if attempt is None and not follow:
            attempt = last  # So that a resume in mid-export can't mix two attempts.
        with Reader._with(settings, run, attempt) as reader, stoppable() as stop:
            with _blaming(out, ()):
                sink = _open(to, out, run, follow)
            patterns = Patterns(keys or ())
            follower = Follower(reader, patterns, settle)
            rows = follower.rows(stop.is_asked) if follow else rows_so_far(reader, patterns)
            copy = _Copy(reader, sink, stop, follow)
            try:
                with _blaming(out, sink.faults), closing(sink):
                    copy.run(rows, shows_progress=out != tables.STANDARD_OUTPUT)
            except BaseException:
                if copy.count and not isinstance(sys.exception(), BrokenPipeError):
                    tell(
                        f"the export is incomplete: it ended after {counted(copy.count, 'result')}"
                    )
                raise
    _report(copy, sink, out, follower.late)
    tell_unmatched(patterns)
    if not copy.is_whole:
        tell("it was stopped early, so later results are missing")
        raise typer.Exit(128 + stop.signals[0])


def _open(to: Format, out: str, run: str, follow: bool) -> Sink:
    if not out.strip():
        raise CommandError("--out is empty")
    if "://" in out and to != Format.mlflow:
        raise CommandError(f"--to {to} writes to this machine, so --out must be a path")
    if out.endswith("/") and to in (Format.csv, Format.jsonl, Format.parquet):
        raise CommandError(f"--to {to} needs a file for --out, such as {out}results.{to}")
    match to:
        case Format.csv:
            return tables.Csv(out, follow=follow)
        case Format.jsonl:
            return tables.JsonLines(out)
        case Format.parquet:
            return tables.Parquet(out)
    if out == tables.STANDARD_OUTPUT:
        raise CommandError(f"--to {to} needs a folder for --out")
    return {Format.tensorboard: TensorBoard, Format.mlflow: MLflow, Format.wandb: WandB}[to](
        out, run
    )


@contextmanager
def _blaming(out: str, faults: tuple[type[Exception], ...]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, ExportError, *faults)
    try:
        yield
    except BrokenPipeError:
        raise
    except FileExistsError as error:
        raise CommandError(f"can't write {out}: {error.filename} is not a folder") from None
    except expected as error:
        why = getattr(error, "strerror", None) or error
        raise CommandError(without_credentials(f"can't write {out}: {why}")) from None


class _Copy:
    def __init__(self, reader: Reader, sink: Sink, stop: Stop, follow: bool) -> None:
        self.count = 0
        self.is_whole = False
        self._reader, self._sink, self._stop, self._follow = reader, sink, stop, follow

    def run(self, rows: Iterator[Row | None], shows_progress: bool) -> None:
        from rich import progress

        screen = console(stderr=True)
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "results"
        bar = progress.Progress(
            "Following" if self._follow else "Exporting",
            *columns,
            progress.TimeElapsedColumn() if self._follow else progress.TimeRemainingColumn(),
            console=screen,
            transient=True,
            disable=not (shows_progress and screen.is_terminal),
        )
        task = bar.add_task("", total=None if self._follow else count_results(self._reader))
        with bar:
            for row in rows:
                # The first signal only ends the following, and what is left is still written.
                if len(self._stop.signals) > self._follow:
                    return
                if row is None:
                    self._sink.flush()
                    continue
                if not self.count:
                    self._sink.describe(self._reader.config(), row[":time"])
                self._sink.write(row)
                self.count += 1
                bar.advance(task)
        self.is_whole = True


def _report(copy: _Copy, sink: Sink, out: str, late: int) -> None:
    place = "standard output" if out == tables.STANDARD_OUTPUT else out
    tell(f"exported {counted(copy.count, 'result')} to {place}")
    if late:
        tell(
            f"{late:,} of them came out of order, through late data or a resume; "
            "export without --follow for the run as it now stands"
        )
    for key, name in sink.renamed.items():
        tell(f"renamed {key!r} to {name!r}")
    for remark, counts in sink.remarks.items():
        values = f" ({counted(counts.total(), 'value')})" if counts.total() else ""
        tell(f"{remark}{values}: {some_of(list(counts))}")

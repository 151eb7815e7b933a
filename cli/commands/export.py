"""`runfold export`."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from itertools import chain, islice
from typing import Annotated

import typer

from runfold.cli.connection import expect_run, following, reading, require_run
from runfold.cli.display.format import console, log_to_stderr, tell, without_credentials
from runfold.cli.display.keys import tell_unmatched
from runfold.cli.errors import CommandError, needless_flag
from runfold.cli.options import ConfigOption, KeysOption, RunArgument, UrlOption
from runfold.cli.signals import Stop, stoppable
from runfold.history.errors import HistoryError
from runfold.reader.export.formats import tables
from runfold.reader.export.formats.mlflow import MLflow
from runfold.reader.export.formats.parquet import Parquet
from runfold.reader.export.formats.tensorboard import TensorBoard
from runfold.reader.export.formats.wandb import WandB
from runfold.reader.export.rows import Follower, blocks_so_far, rows_so_far
from runfold.reader.export.sink import ExportError, Row, Sink
from runfold.reader.patterns import Patterns
from runfold.reader.sources.interface import StoredRun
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
    """Write a run's results for another tool."""
    if settle is not None and not math.isfinite(settle):
        raise CommandError("--settle must be a number of seconds")
    if settle is not None and not follow:
        raise needless_flag("--settle", without="--follow")
    log_to_stderr(logging.WARNING, "%(message)s")
    opened = (following if follow else reading)(url, config, run)
    with opened as settings, closing(open_source(settings)) as source:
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
            transfer = _Transfer(stored, sink, stop, follow)
            try:
                with _blaming(out, sink.faults), closing(sink):
                    transfer.write_all(rows, shows_progress=out != tables.STANDARD_OUTPUT)
            except BaseException:
                if transfer.count and not isinstance(sys.exception(), BrokenPipeError):
                    written = counted(transfer.count, "result")
                    tell(f"the export is incomplete: it ended after {written}")
                raise
    _report(transfer, sink, out, follower.late)
    tell_unmatched(patterns)
    if not transfer.is_whole:
        tell("it was stopped early, so later results are missing")
        raise typer.Exit(128 + stop.signals[0])


def _begun(rows: Iterator[Row | Block]) -> Iterator[Row | Block]:
    """Reads the first now, so that a run that can't be read does not cost an earlier export."""
    return chain(iter(list(islice(rows, 1))), rows)  # `iter` lets go of it once it is written.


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
            return Parquet(out)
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
    except (BrokenPipeError, HistoryError):  # The second is no fault of the destination's.
        raise
    except FileExistsError as error:
        raise CommandError(f"can't write {out}: {error.filename} is not a folder") from None
    except expected as error:
        why = getattr(error, "strerror", None) or error
        raise CommandError(without_credentials(f"can't write {out}: {why}")) from None


class _Transfer:
    """Moves rows into a sink, with a progress bar, and counts how far it came."""

    def __init__(self, run: StoredRun, sink: Sink, stop: Stop, follow: bool) -> None:
        self.count = 0
        self.is_whole = False
        self._run, self._sink, self._stop, self._follow = run, sink, stop, follow

    def write_all(self, rows: Iterator[Row | Block | None], shows_progress: bool) -> None:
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
        task = bar.add_task("", total=None if self._follow else self._run.count())
        with bar:
            for row in rows:
                # The first signal only ends the following, and what is left is still written.
                if len(self._stop.signals) > self._follow:
                    return
                if row is None:
                    self._sink.flush()
                    continue
                if isinstance(row, Block):
                    self._sink.write_block(row)
                    self.count += len(row.iterations)
                    bar.advance(task, len(row.iterations))
                    continue
                if not self.count:
                    self._sink.describe(self._run.config(), row[":time"])
                self._sink.write(row)
                self.count += 1
                bar.advance(task)
        self.is_whole = True


def _report(transfer: _Transfer, sink: Sink, out: str, late: int) -> None:
    place = "standard output" if out == tables.STANDARD_OUTPUT else out
    tell(f"exported {counted(transfer.count, 'result')} to {place}")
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

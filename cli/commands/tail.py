"""`runfold tail`: a live table in a terminal, and a line for each result anywhere else."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.live import Live

from runfold.cli.connection import expect_run, following
from runfold.cli.display.board import board
from runfold.cli.display.format import WARNING, console, literal, log_to_stderr, print_json, tell
from runfold.cli.display.keys import shown_fields, tell_unmatched
from runfold.cli.display.results import troubles
from runfold.cli.options import ConfigOption, JsonOption, KeysOption, RunArgument, UrlOption
from runfold.cli.signals import stopping_on_signals
from runfold.core.result import Result
from runfold.reader.export.sink import as_row
from runfold.reader.following.feed import NewestResults, ResultFeed
from runfold.reader.following.outages import Outages
from runfold.reader.patterns import Patterns
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import printable

_LINES_BACK = 10
_TREND = 40  # Iterations in a sparkline.
_REDRAW_EVERY_S = 0.5
_POLL_EVERY_S = 0.1


def tail(
    run: RunArgument,
    keys: KeysOption = None,
    lines: Annotated[
        int | None,
        typer.Option(
            "--lines",
            "-n",
            min=0,
            max=10**9,
            metavar="N",
            help=f"When piped, start N results back. Default: {_LINES_BACK}.",
        ),
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Follow a run: a live table, or a line for each result when piped."""
    out, patterns = console(), Patterns(keys or ())
    is_table = out.is_terminal and not out.is_dumb_terminal and not as_json
    log_to_stderr(logging.ERROR if is_table else logging.WARNING, "%(message)s")
    with (
        stopping_on_signals(),
        following(url, config, run) as settings,
        closing(open_source(settings)) as source,
    ):
        expect_run(settings, run)
        if is_table:
            if lines is not None:
                tell("--lines is ignored by the live table; pipe it, or add --json", WARNING)
            _draw(out, source.run(run), patterns)
        for result in _results(source.run(run), _LINES_BACK if lines is None else lines):
            if as_json:
                print_json(as_row(result, patterns.selects))
            else:
                print(line(result, patterns), flush=True)
    tell_unmatched(patterns)


def _draw(out: Console, run: StoredRun, keys: Patterns) -> NoReturn:
    recent, outages = NewestResults(run, _TREND), Outages(run.source)
    health = run.health()
    with Live(console=out, auto_refresh=False, vertical_overflow="crop") as live:
        while True:
            with outages.tolerated():
                recent.refresh()
                health = run.health()
            live.update(board(recent, health, outages.fault, keys, out.size), refresh=True)
            time.sleep(_REDRAW_EVERY_S)


def _results(run: StoredRun, back: int) -> Iterator[Result]:
    feed, outages = ResultFeed(run, back), Outages(run.source)
    while True:
        with outages.tolerated():
            yield from feed.poll()
        time.sleep(_POLL_EVERY_S)


def line(result: Result, keys: Patterns) -> str:
    """`iteration 7 complete 4/4 loss=0.25`, and after a `!` whatever is wrong."""
    words = [f"iteration {result.iteration} {result.status} {result.workers}/{result.expected}"]
    if result.attempt:
        words.append(f"attempt {result.attempt}")
    if result.revision:
        words.append(f"revision {result.revision}")
    words += [f"{_word(name)}={literal(result[name])}" for name in shown_fields(result, keys)]
    words += [f"! {trouble}" for trouble in troubles(result)]
    return printable(" ".join(words))


def _word(key: str) -> str:
    return json.dumps(key, ensure_ascii=False) if any(c in key for c in ' ="') else key

"""`runfold tail`: a live table in a terminal, and a line for each result anywhere else."""

import json
import logging
import time
from collections.abc import Iterator
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.live import Live

from runfold.cli.connection import (
    ConfigOption,
    JsonOption,
    RunArgument,
    UrlOption,
    connected,
    expect_run,
    log_to_stderr,
)
from runfold.cli.display.board import board
from runfold.cli.display.format import console, literal, print_json, printable
from runfold.cli.display.results import troubles
from runfold.cli.options import KeysOption, shown_fields, tell_unmatched
from runfold.cli.signals import stopping_on_signals
from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.result import Result
from runfold.reader.export.sink import as_row
from runfold.reader.following.feed import Feed, Outages, Recent
from runfold.reader.patterns import Patterns
from runfold.reader.sources.redis.health import run_health

_TREND = 40  # Iterations in a sparkline.
_REDRAW_EVERY_S = 0.5
_POLL_EVERY_S = 0.1


def tail(
    run: RunArgument,
    keys: KeysOption = None,
    lines: Annotated[
        int,
        typer.Option(
            "--lines", "-n", min=0, max=10**9, metavar="N", help="When piped, start N results back."
        ),
    ] = 10,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Follow a run: a live table, or a line for each result when piped."""
    out, patterns = console(), Patterns(keys or ())
    is_table = out.is_terminal and not out.is_dumb_terminal and not as_json
    log_to_stderr(logging.ERROR if is_table else logging.WARNING, "%(message)s")
    with stopping_on_signals(), connected(url, config) as settings, Server(settings) as server:
        expect_run(settings, run)
        if is_table:
            _draw(out, server, settings, run, patterns)
        for result in _results(server, settings, run, lines):
            if as_json:
                print_json(as_row(result, patterns.selects))
            else:
                print(line(result, patterns), flush=True)
    tell_unmatched(patterns)


def _draw(out: Console, server: Server, settings: Settings, run: str, keys: Patterns) -> NoReturn:
    recent, outages = Recent(server, settings, run, _TREND), Outages(server)
    health = run_health(server, settings, run)
    with Live(console=out, auto_refresh=False, vertical_overflow="crop") as live:
        while True:
            with outages.tolerated():
                recent.refresh()
                health = run_health(server, settings, run)
            live.update(board(recent, health, outages.fault, keys, out.size), refresh=True)
            time.sleep(_REDRAW_EVERY_S)


def _results(server: Server, settings: Settings, run: str, back: int) -> Iterator[Result]:
    feed, outages = Feed(server, settings, run, back), Outages(server)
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

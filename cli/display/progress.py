"""A run's results as they come, a line each, beside the output of the command that makes them."""

import logging
import math
import time

from rich.cells import cell_len
from rich.text import Text

from runfold.cli.display.format import (
    ALARM,
    QUIET,
    cell,
    console,
    print_aside,
    print_json,
    value_cell,
)
from runfold.cli.display.keys import shown_fields
from runfold.cli.display.results import nonfinite_keys, troubles
from runfold.core.result import Result
from runfold.reader.export.sink import as_row
from runfold.reader.following.feed import ResultFeed
from runfold.reader.following.outages import Outages
from runfold.reader.patterns import Patterns
from runfold.reader.sources.interface import StoredRun

_LINE_EVERY_S = 0.5
_TROUBLES_PER_LINE = 3  # So that a key that is NaN every other iteration can't flood the terminal.
_PIPED_WIDTH = 200
_DIGITS = 4
_CATCH_UP = 1_000  # Results, which others may have published before a run was found.
_QUIET_S, _LONGEST_PAUSE_S = 5.0, 2.0

log = logging.getLogger("runfold")


class JsonView:
    """Every result, for programs."""

    def __init__(self, patterns: Patterns, run: str) -> None:
        self._patterns = patterns
        self._run = run

    def add(self, result: Result) -> None:
        print_json({":run": self._run, **as_row(result, self._patterns.selects)})

    def tick(self, is_last: bool = False) -> None:
        """Nothing is held back."""


class LinesView:
    """The newest result twice a second, and at once any in which trouble starts."""

    def __init__(self, patterns: Patterns, label: str = "") -> None:
        self._patterns = patterns
        self._label = cell(f"{label}  " if label else "", "bold")
        self._out = console(stderr=True)
        self._held: Result | None = None
        self._troubles: list[str] = []
        self._allowance = _TROUBLES_PER_LINE
        self._shown_at = -math.inf
        self._widths: dict[str, int] = {}

    def add(self, result: Result) -> None:
        before, self._troubles = self._troubles, troubles(result)
        if self._troubles and self._troubles != before and self._allowance:
            self._allowance -= 1
            self._show(result)
        elif self._held is None or _place(result) >= _place(self._held):
            self._held = result

    def tick(self, is_last: bool = False) -> None:
        if is_last or time.monotonic() >= self._shown_at + _LINE_EVERY_S:
            self._allowance = _TROUBLES_PER_LINE
            if self._held is not None:
                self._show(self._held)

    def _show(self, result: Result) -> None:
        if self._held is not None and _place(self._held) <= _place(result):
            self._held = None
        self._shown_at = time.monotonic()
        print_aside(self._line(result))

    def _line(self, result: Result) -> Text:
        line = Text.assemble(self._label, ("iteration ", QUIET), f"{result.iteration:<4}")
        if result.revision:
            line.append(" (revised)", QUIET)
        room = self._out.width if self._out.is_terminal else _PIPED_WIDTH
        keys, nonfinite = shown_fields(result, self._patterns), set(nonfinite_keys(result))
        for count, key in enumerate(keys):
            value = value_cell(result[key], _DIGITS, longest=20)
            # Values keep the widest room that they have needed, so the lines come to form columns.
            width = self._widths[key] = max(self._widths.get(key, 0), value.cell_len)
            value.pad_right(width - value.cell_len)
            part = Text.assemble("  ", cell(key, ALARM if key in nonfinite else QUIET), " ", value)
            more = f"  +{len(keys) - count} more"
            spare = 0 if count == len(keys) - 1 else cell_len(more)
            if count and line.cell_len + part.cell_len + spare > room:
                line.append(more, QUIET)
                break
            line += part
        if found := troubles(result):
            line.append("  " + "; ".join(found), ALARM)
        line.rstrip()
        return line


class LiveResults:
    """Feeds a view with the run's results from now on. Nothing that goes wrong here is raised.

    Args:
        since: For a run that was found under way: the Unix time after which the results that it
            has already are shown too.
    """

    def __init__(
        self, run: StoredRun, view: LinesView | JsonView, since: float | None = None
    ) -> None:
        self._since = since
        self._news_at = self._polled_at = time.monotonic()
        self._run = run
        self._outages = Outages(run.source, warns=False)  # The aggregator beside it does.
        self._feed: ResultFeed | None = None  # Until Redis has answered.
        self._view: LinesView | JsonView | None = view

    def update(self, is_last: bool = False) -> None:
        now = time.monotonic()
        # A sweep leaves hundreds of ended runs behind, so a quiet one is asked less often.
        pause_s = min((now - self._news_at - _QUIET_S) / 10, _LONGEST_PAUSE_S)
        if self._view is None or (now < self._polled_at + pause_s and not is_last):
            return
        self._polled_at = now
        try:
            while results := self._take():
                self._news_at = now
                for result in results:
                    self._view.add(result)
                if not is_last:
                    break
            self._view.tick(is_last)
        except Exception as error:  # Such as a closed pipe, which must not end the training.
            self._view = None
            log.warning("results are no longer shown here (%s)", error)

    def _take(self) -> list[Result]:
        results: list[Result] = []
        with self._outages.tolerated():
            self._feed = self._feed or ResultFeed(self._run, _CATCH_UP if self._since else 0)
            since = self._since or -math.inf
            results.extend(result for result in self._feed.poll() if result.time >= since)
            self._since = None  # From here on all is news, whatever the workers' clocks say.
        return results


def _place(result: Result) -> tuple[int, int]:
    return result.attempt, result.iteration

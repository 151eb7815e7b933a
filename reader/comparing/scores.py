"""The one number by which a run is compared, and what a reader should know about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runfold.reader.comparing.summaries import RunSummary, extremes_in, last_of
from runfold.reader.sources.interface import RunSource, StoredRun
from runfold.reader.sources.values import Span

SHORTER, LACKING, NONFINITE = "shorter", "no value", "nonfinite"

_FIRST_PAGE, _LARGEST_PAGE = 4, 20_000


@dataclass(frozen=True)
class Measure:
    """The last value of a key, or its best; in the whole run, or up to where `x` is `at`."""

    key: str
    is_max: bool
    is_best: bool = False
    at: float | None = None
    x: str | None = None  # None is the iteration.


@dataclass(frozen=True)
class Score:
    """One run in a comparison.

    Its marks are its state unless that is "finished", and any of "shorter", "no value" and
    "nonfinite". The last also marks a finite best value of a key that ended in NaN or ±inf.
    """

    run: str
    value: float | None
    state: str
    marks: list[str]


def scores_of(source: RunSource, runs: Sequence[RunSummary], measure: Measure) -> list[Score]:
    ends = [run.iteration or 0 for run in runs if last_of(run, measure.key) is not None]
    longest = max(ends, default=0)
    return [_score(source, run, measure, longest) for run in runs]


def _score(source: RunSource, run: RunSummary, measure: Measure, longest: int) -> Score:
    value = last = last_of(run, measure.key)
    is_shorter = measure.at is None and (run.iteration or 0) < longest
    if last is not None and measure.at is not None:
        stored = source.run(run.name)
        span = _span_to(stored, run, measure.at, measure.x)
        is_shorter = span is None
        value = last = _last_in(stored, span, measure.key) if span else None
        if span and last is not None and measure.is_best:
            value = _best_in(stored, span, measure)
    elif last is not None and measure.is_best:
        known = (run.highest if measure.is_max else run.lowest).get(measure.key)
        value = _best_in(source.run(run.name), Span(), measure) if known is None else known
    marks = {
        run.state: run.state != "finished",
        SHORTER: is_shorter,
        LACKING: value is None,
        NONFINITE: any(each is not None and not math.isfinite(each) for each in (value, last)),
    }
    return Score(run.name, value, run.state, [mark for mark, holds in marks.items() if holds])


def _span_to(stored: StoredRun, run: RunSummary, at: float, x: str | None) -> Span | None:
    """Through the last iteration before x first passes `at`. None if the run never gets there."""
    if x is None:
        return Span(0, int(at) + 1) if run.iteration is not None and run.iteration >= at else None
    iterations, stop = stored.iterations(), 0
    for start in range(0, len(iterations), _LARGEST_PAGE):
        page = iterations[start : start + _LARGEST_PAGE]
        values = stored.columns(page, [x])[x].numbers
        reached = np.flatnonzero(values >= at)
        within = np.flatnonzero(values[: reached[0] + 1 if len(reached) else None] <= at)
        stop = int(page[within[-1]]) + 1 if len(within) else stop
        if len(reached):
            return Span(0, stop)
    return None


def _last_in(stored: StoredRun, span: Span, key: str) -> float | None:
    """It looks back from the end in growing pages, for a key that is logged only now and then."""
    assert span.stop is not None
    stop, length = span.stop, _FIRST_PAGE
    while stop > 0:
        start = max(0, stop - length)
        if len(page := stored.iterations([Span(start, stop)])):
            column = stored.columns(page, [key])[key]
            if column.is_number.any():
                return float(column.numbers[column.is_number][-1])
        stop, length = start, length * (1 if len(page) >= _LARGEST_PAGE else 4)
    return None


def _best_in(stored: StoredRun, span: Span, measure: Measure) -> float:
    pages = extremes_in(stored, [span], [measure.key])
    found = [math.nan, *(high if measure.is_max else low for _, low, high in pages)]
    return float((np.fmax if measure.is_max else np.fmin).reduce(found))

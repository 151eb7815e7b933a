"""Runs, or groups of seeds, from best to worst."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from runfold.config.extras import import_extra
from runfold.core.stored.text import render
from runfold.reader.comparing import statistics
from runfold.reader.comparing.choosing import require_key, setting_texts
from runfold.reader.comparing.scores import NONFINITE, SHORTER, Measure, Score, scores_of
from runfold.reader.comparing.summaries import RunSummary, settings_of
from runfold.reader.sources.interface import RunSource
from runfold.reader.wording import NoMatchError, counted

if TYPE_CHECKING:
    import pandas

_NUMBERS = "mean", "iqm", "low", "high"


@dataclass(frozen=True)
class Row:
    """A run, or a group of them. The numbers are None where too few runs have a value."""

    name: str
    runs: int  # How many stand behind the numbers.
    mean: float | None
    iqm: float | None
    low: float | None  # The ends of the mean's 95% interval.
    high: float | None
    marks: dict[str, list[str]]  # Each mark, with the runs that have it.
    values: dict[str, float]  # Of each run that stands behind the numbers.


@dataclass(frozen=True, repr=False)
class Comparison:
    """The rows, best first. Those that a NaN has spoiled, or lack the key, come last."""

    rows: list[Row]
    separated: bool  # Whether Welch's test tells the first two apart, at 5%.
    p: float | None  # Of that test. None unless both have two finite values.
    varying: list[str]  # The settings that differ within a row.

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each, indexed by name."""
        pandas = import_extra("pandas", extra="pandas")
        frame = pandas.DataFrame(map(asdict, self.rows), columns=list(Row.__dataclass_fields__))
        return frame.astype(dict.fromkeys(_NUMBERS, float)).set_index("name")

    def __repr__(self) -> str:
        lines = [f"<Comparison, the first two {'' if self.separated else 'not '}separated"]
        for row in self.rows:
            reach = "" if row.low is None else f" ({row.low:.6g} to {row.high:.6g})"
            value = "" if row.mean is None else f" {row.mean:.6g}{reach}"
            marks = "".join(f", {len(runs)} {mark}" for mark, runs in row.marks.items())
            lines.append(f"  {row.name!r}:{value} of {counted(row.runs, 'run')}{marks}")
        return "\n".join(lines) + ">"


def compare_runs(
    source: RunSource,
    runs: Sequence[RunSummary],
    measure: Measure,
    group_by: Sequence[str],
    only_finished: bool,
) -> Comparison:
    if not runs:
        raise NoMatchError("there are no runs to compare")
    for key in filter(None, (measure.key, measure.x)):
        require_key(runs, key)
    names = _row_names(runs, list(dict.fromkeys(group_by)))
    groups: dict[str, list[Score]] = {}
    for name, score in zip(names, scores_of(source, runs, measure), strict=True):
        groups.setdefault(name, []).append(score)
    rows = [_row(name, scores, only_finished) for name, scores in groups.items()]
    rows.sort(key=lambda row: _place(row, measure.is_max))
    p = _p_of_first_two(rows)
    separated = p is not None and p < 1 - statistics.CONFIDENCE
    return Comparison(rows, separated, p, _varying(names, runs) if group_by else [])


def is_ranked(row: Row) -> bool:
    """A run that diverged does not win by how low it got on the way, and nor does its group."""
    has_diverged = any(run in row.values for run in row.marks.get(NONFINITE, ()))
    return row.mean is not None and math.isfinite(row.mean) and not has_diverged


def _row_names(runs: Sequence[RunSummary], settings: Sequence[str]) -> list[str]:
    if not settings:
        return [run.name for run in runs]
    parts = ([f"{each}={text}" for text in setting_texts(runs, each)] for each in settings)
    return [", ".join(own) for own in zip(*parts, strict=True)]


def _row(name: str, scores: Sequence[Score], only_finished: bool) -> Row:
    marks: dict[str, list[str]] = {}
    values = {}
    for score in scores:
        for mark in score.marks:
            marks.setdefault(mark, []).append(score.run)
        is_whole = score.state == "finished" and SHORTER not in score.marks
        if score.value is not None and (is_whole or not only_finished):
            values[score.run] = score.value
    if not (numbers := list(values.values())):
        return Row(name, 0, None, None, None, None, marks, values)
    low, high = statistics.interval(numbers) or (None, None)
    middles = statistics.mean(numbers), statistics.iqm(numbers)
    return Row(name, len(numbers), *middles, low, high, marks, values)


def _place(row: Row, is_max: bool) -> tuple[int, float]:
    if row.mean is None or not math.isfinite(row.mean):
        return 2 + (row.mean is None), 0.0
    return int(not is_ranked(row)), -row.mean if is_max else row.mean


def _p_of_first_two(rows: Sequence[Row]) -> float | None:
    if len(rows) < 2 or not is_ranked(rows[1]):
        return None
    test = statistics.welch(*(list(row.values.values()) for row in rows[:2]))
    # Two groups of one and the same value give the test nothing to go by.
    return test and (1.0 if math.isnan(test.p) else test.p)


def _varying(names: Sequence[str], runs: Sequence[RunSummary]) -> list[str]:
    firsts: dict[str, dict[str, Any]] = {}
    found: set[str] = set()
    for name, run in zip(names, runs, strict=True):
        own = {path: render(value) for path, value in settings_of(run.config)}
        found.update(path for path, _ in own.items() ^ firsts.setdefault(name, own).items())
    return sorted(found)

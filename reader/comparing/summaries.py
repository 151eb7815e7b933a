"""Many runs at a glance, from what is kept about each and not from its results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from runfold.core.fields import base_key
from runfold.core.stored.extremes import Extremes
from runfold.core.stored.run_record import RunRecord
from runfold.history.errors import HistoryError
from runfold.reader.findings.state import run_state
from runfold.reader.sources.health import RunHealth
from runfold.reader.sources.interface import RunSource, StoredRun
from runfold.reader.sources.overview import Overview
from runfold.reader.sources.values import Span

_PAGE_VALUES = 500_000


@dataclass(frozen=True, repr=False)
class RunSummary:
    """One run as it stands. `last`, `lowest` and `highest` have each key whose value is a number.

    A last value may be NaN. The other two leave NaNs out, and are NaN if nothing else was logged.
    """

    name: str
    state: str  # "running", "waiting", "finished", "stopped" or "failed".
    iteration: int | None  # The highest that has a result.
    record: RunRecord
    config: dict[str, Any]
    last: dict[str, float]
    lowest: dict[str, float]
    highest: dict[str, float]
    _overview: Overview = field(compare=False)

    def __repr__(self) -> str:
        reached = "no results" if self.iteration is None else f"iteration {self.iteration}"
        return f"<Run {self.name!r}, {self.state}, {reached}>"


def read_summaries(
    source: RunSource, names: Sequence[str] | None = None, with_extremes: bool = True
) -> tuple[list[RunSummary], dict[str, str]]:
    """Those of `names`, or of all runs, in that order; and for any that can't be read, why not.

    Without `with_extremes`, `lowest` and `highest` are empty, and no result is ever read.
    """
    summaries, unreadable = [], {}
    for name, overview in source.overviews(source.run_names() if names is None else names):
        if isinstance(overview, ValueError):
            unreadable[name] = str(overview)
        else:
            summaries.append(_summary(name, overview))
    summaries, more = add_extremes(source, summaries) if with_extremes else (summaries, {})
    return summaries, unreadable | more


def add_extremes(
    source: RunSource, summaries: Sequence[RunSummary]
) -> tuple[list[RunSummary], dict[str, str]]:
    """Fills in `lowest` and `highest`. Returns as `read_summaries` does."""
    unreadable = {}
    for summary in summaries:
        try:
            _add_extremes(summary, summary._overview, source)
        except (ValueError, HistoryError) as error:
            unreadable[summary.name] = str(error)
    return [each for each in summaries if each.name not in unreadable], unreadable


def fields_of(summary: RunSummary) -> list[str]:
    """Its keys of any kind, and their derived fields."""
    return [name.decode() for name in summary._overview.latest if not name.startswith(b":")]


def health_of(summary: RunSummary) -> RunHealth:
    return summary._overview.health


def last_of(summary: RunSummary, name: str) -> float | None:
    """The last number of a key, or of a derived field such as `return:p99`."""
    with suppress(KeyError, ValueError):
        return float(summary._overview.latest[name.encode(errors="replace")])
    return None


def settings_of(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config's leaves, each under its path: `optimizer/lr`."""
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from settings_of(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def extremes_in(
    run: StoredRun, spans: Sequence[Span], fields: Sequence[str]
) -> Iterator[tuple[str, float, float]]:
    """Reads results. It gives each field with its lowest and highest, a page at a time."""
    iterations, rows = run.iterations(spans), _PAGE_VALUES // (len(fields) + 10) + 1
    for start in range(0, len(iterations), rows):
        for name, column in run.columns(iterations[start : start + rows], fields).items():
            yield name, float(np.fmin.reduce(column.numbers)), float(np.fmax.reduce(column.numbers))


def _summary(name: str, overview: Overview) -> RunSummary:
    health, latest, last = overview.health, overview.latest, {}
    for key, stored_name in _keys_among(frozenset(latest)):
        try:  # noqa: SIM105  `suppress` would double the time of this loop.
            last[key] = float(latest[stored_name])
        except ValueError:
            pass
    about = run_state(health), health.iteration, overview.record, overview.config
    return RunSummary(name, *about, last, {}, {}, overview)


@lru_cache(maxsize=8)
def _keys_among(fields: frozenset[bytes]) -> list[tuple[str, bytes]]:
    """In order, as text and as stored. The runs of a sweep mostly have the same fields."""
    names = {each.decode(): each for each in fields if not each.startswith(b":")}
    return sorted(
        (name, stored)
        for name, stored in names.items()
        if (key := base_key(name)) == name or key not in names
    )


def _add_extremes(summary: RunSummary, overview: Overview, source: RunSource) -> None:
    extremes, lowest, highest = Extremes.unpack(overview.extremes), summary.lowest, summary.highest
    for own, stored in zip((lowest, highest), extremes.overall(), strict=True):
        own.update({key: stored.get(key, math.nan) for key in summary.last})
    gaps = extremes.gaps(-1 if summary.iteration is None else summary.iteration)
    if gaps and summary.last:
        spans = [Span(first, last + 1) for first, last in gaps]
        for key, low, high in extremes_in(source.run(summary.name), spans, list(summary.last)):
            lowest[key] = float(np.fmin(lowest[key], low))
            highest[key] = float(np.fmax(highest[key], high))

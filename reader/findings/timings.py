"""Reads what `slow` needs of a run's results, and as little as it can."""

import math
import time
from statistics import median
from typing import Any

import numpy as np

from runfold.core.names import GUEST_PREFIX
from runfold.core.stored.text import parse
from runfold.reader.fields import finite
from runfold.reader.findings.lags import FEWEST_ITERATIONS, lags
from runfold.reader.findings.situation import Situation, Slowest, Timings, Trends
from runfold.reader.findings.slow import find_slow, profiles_of
from runfold.reader.sources.interface import StoredRun
from runfold.reader.sources.values import Column, Iterations, Span

_SLOWEST, _SKEW = ":slowest", ":skew"
_RECENT_ITERATIONS = 30
_MOST_TIMERS = 64
_LEAST_SKEW = 1.15  # Two workers, one of them 1.5 times as slow, have 1.2.
_MOST_SNAPSHOTS, _BUDGET_S = 2_000, 1.0  # For each worker's own values.
_TREND_POINTS = 400
_ZOOMS = 3


def read_timings(run: StoredRun, situation: Situation) -> Timings:
    """Of the timers in which workers differ at all."""
    fields = list(run.latest(_SLOWEST) or ()) if len(situation.members) > 1 else []
    keys = [field.removesuffix(_SLOWEST) for field in fields[:_MOST_TIMERS]]
    if not keys:
        return Timings()
    if situation.until is None:
        newest = np.array(run.newest(4 * _RECENT_ITERATIONS), np.int64)
    else:
        newest = run.iterations([Span(situation.start, situation.until + 1)])
    newest = newest[newest >= situation.start][-4 * _RECENT_ITERATIONS :]
    # A partial result lacks the very worker that is slowest.
    statuses = run.columns(newest, [":status"])[":status"].texts
    complete = newest[[row for row in sorted(statuses) if statuses[row] == "complete"]]
    recent = (complete if len(complete) >= FEWEST_ITERATIONS else newest)[-_RECENT_ITERATIONS:]
    columns = run.columns(recent, [key + end for key in keys for end in ("", _SLOWEST, _SKEW)])
    timings = Timings()
    for key in keys:
        names = _names(columns[key + _SLOWEST])
        rows = zip(names, _numbers(columns[key + _SKEW]), _numbers(columns[key]), strict=True)
        timings.slowest[key] = [
            Slowest(worker, skew, mean_s)
            for worker, skew, mean_s in rows
            if worker and skew and mean_s and not worker.startswith(GUEST_PREFIX)
        ]
    skews = (median(row.skew for row in rows) for rows in timings.slowest.values() if rows)
    count = _MOST_SNAPSHOTS // len(situation.members)
    if count >= FEWEST_ITERATIONS and max(skews, default=0) >= _LEAST_SKEW:
        _add_own_values(run, timings, keys, recent[-count:].tolist())
    return timings


def _add_own_values(run: StoredRun, timings: Timings, keys: list[str], recent: list[int]) -> None:
    give_up_at = time.monotonic() + _BUDGET_S
    parts: dict[int, dict[str, dict[str, Any]]] = {}
    for iteration in reversed(recent):
        if len(parts) >= FEWEST_ITERATIONS and time.monotonic() > give_up_at:
            break
        if fields := run.worker_fields(iteration):
            parts[iteration] = fields
    timings.iterations = sorted(parts)
    for at, iteration in enumerate(timings.iterations):
        for worker, own in parts[iteration].items():
            for key in () if worker.startswith(GUEST_PREFIX) else keys:
                if finite(value := own.get(key)):
                    of_key = timings.seconds.setdefault(key, {})
                    of_key.setdefault(worker, [None] * len(parts))[at] = value


def add_trends(run: StoredRun, situation: Situation) -> None:
    """If anybody is slow: a sample of the whole run, made finer where the slowness began."""
    if not (found := lags(situation, profiles_of(situation))):
        return
    keys = sorted({lag.key for lag in found if lag.key})
    stop = None if situation.until is None else situation.until + 1
    every = run.iterations([Span(0, stop)])
    chosen = np.union1d(_spread(every), every[-_TREND_POINTS:])
    for _ in range(_ZOOMS):
        situation.trends = _read_trends(run, chosen, keys)
        if len(chosen) == len(every):
            return
        for since in {each.since for each in find_slow(situation)} - {None}:
            at = int(np.searchsorted(chosen, since or 0))
            low, high = chosen[max(0, at - 2)], chosen[min(at + 1, len(chosen) - 1)]
            chosen = np.union1d(chosen, _spread(every[(every >= low) & (every <= high)]))
        if len(chosen) == len(situation.trends.iterations):
            return


def _spread(iterations: Iterations) -> Iterations:
    return iterations[:: max(1, math.ceil(len(iterations) / _TREND_POINTS))]


def _read_trends(run: StoredRun, iterations: Iterations, keys: list[str]) -> Trends:
    numbers = [":time", *(key + _SKEW for key in keys)]
    columns = run.columns(iterations, [*numbers, *(key + _SLOWEST for key in keys)])
    return Trends(
        iterations.tolist(),
        {field: _numbers(columns[field]) for field in numbers},
        {key: _names(columns[key + _SLOWEST]) for key in keys},
    )


def _numbers(column: Column) -> list[float | None]:
    return [number if math.isfinite(number) else None for number in column.numbers.tolist()]


def _names(column: Column) -> list[str | None]:
    texts = map(column.texts.get, range(len(column.numbers)))
    return [None if text is None else str(parse(text)) for text in texts]

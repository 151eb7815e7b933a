"""The mean curve of a group of runs, with its interval. Pure.

The runs may differ in length and in the x at which they log. Each counts from its first point to
its last, along straight lines between them, and nowhere else.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.reader.comparing.statistics import t_critical
from runfold.reader.sources.values import Flags, Floats


class Series(NamedTuple):
    """One run's points."""

    x: Floats  # Rising.
    y: Floats  # NaN where the run logged NaN or ±inf.


class MeanCurve(NamedTuple):
    """Each array has a place for every x."""

    x: Floats
    mean: Floats  # NaN where no run has a finite value.
    low: Floats  # Of the 95% Student's t interval. NaN with fewer than two runs.
    high: Floats
    runs: NDArray[np.intp]  # How many the mean is of.
    spoiled: NDArray[np.intp]  # How many have NaN or ±inf there.
    is_exact: bool  # Otherwise each x stands for the points that are nearest to it.


def series_of(x: Floats, values: Floats) -> Series:
    """From a row for each iteration, with NaN for no value and inf for one that is not finite.

    Any key may be x, so it can go back or stand still. Values that share an x are averaged.
    """
    is_there = np.isfinite(x) & ~np.isnan(values)
    x, y = x[is_there], np.where(np.isinf(values), np.nan, values)[is_there]
    if (np.diff(x) > 0).all():
        return Series(x, y)
    distinct, place, counts = np.unique(x, return_inverse=True, return_counts=True)
    return Series(distinct, np.bincount(place, y / counts[place]).astype(float))


def mean_curve(runs: Sequence[Series], low: float, high: float, points: int) -> MeanCurve:
    """From `low` to `high`, at every x at which a run has logged, or at `points` of those."""
    shown = [_within(run, low, high) for run in runs if len(run.x)]
    grid, is_exact = _grid(shown, low, high, points)
    counts, spoiled = np.zeros((2, len(grid)), np.intp)
    mean, squares = np.zeros((2, len(grid)))
    with np.errstate(all="ignore"):  # With too few runs, NaN is the answer.
        for run in shown:
            values, is_spoiled = _values_at(grid, run, is_exact)
            spoiled += is_spoiled
            # Welford's update, so that one run at a time is in memory.
            at = np.flatnonzero(np.isfinite(values))
            counts[at] += 1
            step = values[at] - mean[at]
            mean[at] += step / counts[at]
            squares[at] += step * (values[at] - mean[at])
        mean[counts == 0] = np.nan
        sizes, size_at = np.unique(counts, return_inverse=True)
        critical = np.array([t_critical(n - 1) if n > 1 else np.nan for n in sizes.tolist()])
        reach = critical[size_at] * np.sqrt(squares / (counts - 1) / counts)
        return MeanCurve(grid, mean, mean - reach, mean + reach, counts, spoiled, is_exact)


def _values_at(grid: Floats, run: Series, is_exact: bool) -> tuple[Floats, Flags]:
    """A run's value at each x, or NaN; and where that is because it logged NaN or ±inf."""
    values = np.interp(grid, run.x, run.y)
    is_spoiled = np.isnan(values)
    if not is_exact:
        _average_cells(run, grid, values, is_spoiled)
    is_reached = (run.x[0] <= grid) & (grid <= run.x[-1])
    return np.where(is_reached, values, np.nan), is_spoiled & is_reached


def _within(run: Series, low: float, high: float) -> Series:
    """With a point past each edge, from which the line to the edge starts."""
    start, stop = run.x.searchsorted(low, "right") - 1, run.x.searchsorted(high) + 1
    kept = slice(max(0, start), stop)
    return Series(run.x[kept], run.y[kept])


def _grid(runs: Sequence[Series], low: float, high: float, points: int) -> tuple[Floats, bool]:
    """Where the means are taken, and whether that is every x there is."""
    # A sample of each long run is enough to choose from, and far quicker to sort.
    samples = [run.x[:: len(run.x) // (4 * points) + 1] for run in runs]
    logged = np.concatenate([np.empty(0), *samples, *(run.x[-1:] for run in runs)])
    grid = np.unique(logged.clip(low, high))
    if len(grid) and (logged.max() < low or logged.min() > high):
        return grid[:0], True
    if len(grid) <= points:
        return grid, True
    evenly = np.linspace(grid[0], grid[-1], points)
    return grid[np.unique(grid.searchsorted(evenly).clip(max=len(grid) - 1))], False


def _average_cells(run: Series, grid: Floats, values: Floats, spoiled: Flags) -> None:
    """Where a run has points nearest to an x, their mean stands, so that none is passed over."""
    is_shown = (grid[0] <= run.x) & (run.x <= grid[-1])
    cells, y = (grid[:-1] / 2 + grid[1:] / 2).searchsorted(run.x[is_shown]), run.y[is_shown]
    is_finite = np.isfinite(y)
    counts = np.bincount(cells[is_finite], minlength=len(grid))
    means = np.bincount(cells[is_finite], y[is_finite] / counts[cells[is_finite]], len(grid))
    values[counts > 0] = means[counts > 0]
    spoiled[cells[~is_finite]] = True

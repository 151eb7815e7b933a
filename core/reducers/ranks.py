"""Exact order statistics of several sorted runs, without merging them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from runfold.core.reducers.base import Fields, Floats, Indexes
from runfold.core.text import render

# Below this stride the brackets hold so many of the values that one sort is faster.
_MIN_STRIDE = 8
_MIN_VALUES = 10_000
# Copying many short runs into one array costs less than slicing each for each rank.
_MANY_RUNS, _SHORT_RUN = 50, 4_000


def percentile_suffix(percent: float) -> str:
    return f":p{render(percent)}"


def percentile_fields(runs: Sequence[Floats], percents: Sequence[float]) -> Fields:
    """`:pN` for each of `percents`, interpolated as `numpy.percentile` does."""
    last = sum(map(len, runs)) - 1
    positions = [last * (percent / 100) for percent in percents]
    pairs = neighbours(runs, [math.floor(position) for position in positions])
    return {
        percentile_suffix(percent): _between(*pair, position % 1)
        for percent, position, pair in zip(percents, positions, pairs, strict=True)
    }


def _between(low: float, high: float, share: float) -> float:
    if not share:
        return low
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


def neighbours(runs: Sequence[Floats], ranks: Sequence[int]) -> list[tuple[float, float]]:
    """The value at each rank of all the runs together, and the one after it (or itself again)."""
    total = sum(map(len, runs))
    # Balances sorting the sample (total ÷ stride) against sorting the brackets (runs × stride).
    stride = math.isqrt(total // (len(runs) * len(ranks)))
    if len(runs) > 1 and stride >= _MIN_STRIDE and total >= _MIN_VALUES:
        return _by_brackets(runs, ranks, total, stride)
    values = runs[0] if len(runs) == 1 else np.sort(np.concatenate(runs))
    return [(values.item(rank), values.item(min(rank + 1, total - 1))) for rank in ranks]


def _by_brackets(
    runs: Sequence[Floats], ranks: Sequence[int], total: int, stride: int
) -> list[tuple[float, float]]:
    """Brackets each rank between two sampled values, and sorts only what lies between them.

    The sample is every `stride`th value of each run. At least `(j + 1) × stride` values are at
    most `sample[j]`, and at most `j × stride + len(runs) × (stride − 1)` are below it.
    """
    sample = np.sort(np.concatenate([run[stride - 1 :: stride] for run in runs]))
    slack = len(runs) * (stride - 1)
    bounds = []
    for rank in ranks:
        below, above = (rank - slack) // stride, (rank + 1) // stride
        low = sample.item(below) if below >= 0 else -math.inf
        high = sample.item(above) if above < len(sample) else math.inf
        bounds.append((low, high))
    # Values equal to a bound stay outside, so that many ties cost nothing.
    edges = np.array([(math.nextafter(low, math.inf), high) for low, high in bounds]).ravel()
    cuts = np.array([run.searchsorted(edges) for run in runs]).T
    gather = _gatherer(runs)

    pairs = []
    for rank, (low, high), starts, stops in zip(ranks, bounds, cuts[::2], cuts[1::2], strict=True):
        inside, before = np.sort(gather(starts, stops)), int(starts.sum())
        first, second = (
            low if index < 0 else inside.item(index) if index < len(inside) else high
            for index in (rank - before, min(rank + 1, total - 1) - before)
        )
        pairs.append((first, second))
    return pairs


def _gatherer(runs: Sequence[Floats]) -> Callable[[Indexes, Indexes], Floats]:
    """A function that joins a slice of each run, from where each starts and stops."""
    sizes = np.array(list(map(len, runs)))
    if len(runs) < _MANY_RUNS or sizes.sum() > _SHORT_RUN * len(runs):
        return lambda starts, stops: np.concatenate(
            [run[a:b] for run, a, b in zip(runs, starts.tolist(), stops.tolist(), strict=True)]
        )
    joined, offsets = np.concatenate(runs), sizes.cumsum() - sizes

    def gather(starts: Indexes, stops: Indexes) -> Floats:
        counts = np.maximum(stops - starts, 0)
        shifts = (offsets + starts - (counts.cumsum() - counts)).repeat(counts)
        pieces: Floats = joined.take(shifts + np.arange(len(shifts)))
        return pieces

    return gather

"""Exact percentiles of several sorted arrays ("runs"), without merging them.

A rank here is a position among all the values in sorted order, from 0.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from runfold.core.reducers.base import Fields, Floats, Indexes
from runfold.core.stored.text import render

# Below this stride the brackets hold so many of the values that one sort is faster.
_MIN_STRIDE = 8
_MIN_VALUES = 10_000
# Copying many short runs into one array costs less than slicing each for each rank.
_MANY_RUNS, _SHORT_RUN = 50, 4_000

ANY_PERCENTILE = r":p\d[\d.e-]*"  # Matches whatever `percentile_suffix` gives.

Pair = tuple[float, float]


@lru_cache(maxsize=1024)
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


def median_of(run: Floats) -> float:
    middle, is_odd = divmod(len(run), 2)
    return run.item(middle) if is_odd else _between(run.item(middle - 1), run.item(middle), 0.5)


def _between(low: float, high: float, share: float) -> float:
    if not share:
        return low
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


def neighbours(runs: Sequence[Floats], ranks: Sequence[int]) -> list[Pair]:
    """The value at each rank of all the runs together, and the one after it (or itself again)."""
    total = sum(map(len, runs))
    if len(runs) > 1 and total >= _MIN_VALUES:
        margin = min(len(runs), math.ceil(2 * math.sqrt(len(runs))))
        # Balances sorting the sample against sorting the brackets.
        stride = math.isqrt(total // (2 * margin * len(ranks)))
        if stride >= _MIN_STRIDE and (pairs := _by_brackets(runs, ranks, stride, margin)):
            return pairs
    values = runs[0] if len(runs) == 1 else np.sort(np.concatenate(runs))
    return [(values.item(rank), values.item(min(rank + 1, total - 1))) for rank in ranks]


def _by_brackets(
    runs: Sequence[Floats], ranks: Sequence[int], stride: int, margin: int
) -> list[Pair] | None:
    """Brackets each rank between two sampled values, and sorts only what lies between them.

    The sample is every `stride`th value of each run, from a scrambled start. So each run
    shifts a rank's place in the sample by less than one, and by none on average, and all together
    pass a `margin` of 2√runs less than once in a thousand times (Hoeffding). Exact counts show
    when a bracket has missed, and then this returns None.
    """
    sample = np.concatenate([run[hash((n,)) % stride :: stride] for n, run in enumerate(runs)])
    sample.sort()
    bounds = []
    for rank in ranks:
        below, above = min(rank // stride - margin, len(sample) - 1), rank // stride + margin
        low = sample.item(below) if below >= 0 else -math.inf
        high = sample.item(above) if above < len(sample) else math.inf
        bounds.append((low, high))
    # Values equal to a bound are counted but not sorted, so that many ties cost nothing.
    edges = np.array([(x, math.nextafter(x, math.inf)) for pair in bounds for x in pair]).ravel()
    cuts = np.array([run.searchsorted(edges) for run in runs]).T.reshape(len(ranks), 4, -1)
    gather, last = _gatherer(runs), sum(map(len, runs)) - 1

    pairs = []
    for rank, (low, high), cut in zip(ranks, bounds, cuts, strict=True):
        below_low, up_to_low, _, up_to_high = cut.sum(axis=1).tolist()
        after = min(rank + 1, last)
        if rank < below_low or after >= up_to_high:
            return None
        inside = np.sort(gather(cut[1], cut[2]))
        first, second = (
            low if index < 0 else inside.item(index) if index < len(inside) else high
            for index in (rank - up_to_low, after - up_to_low)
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

"""`sketch`: percentiles within 1%, from counts in log-spaced buckets (the idea of DDSketch).

Buckets are kept sparsely and never collapsed, so the bound holds over the whole range of normal
floats. That range bounds the size: about 116 buckets for each power of ten that the values span.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from runfold.core.reducers.base import (
    Fields,
    Floats,
    Reducer,
    Spec,
    are_counts,
    dump_floats,
    load_floats,
    require,
)
from runfold.core.reducers.order_statistics import ANY_PERCENTILE, percentile_suffix
from runfold.core.reducers.percentiles import DEFAULT_PERCENTILES, median_first, with_median

_ERROR = 0.0099  # A little under 1%, to leave room for rounding.
_LOG_WIDTH = math.log((1 + _ERROR) / (1 - _ERROR))
_OFFSET = 40_000  # Makes the bucket of any magnitude positive, so that its sign is the value's.


class Buckets(NamedTuple):
    """The exact extremes, and how many values fell into each bucket that has any."""

    low: float
    high: float
    numbers: Floats  # Ascending. Bucket 0 holds the zeros.
    counts: Floats


class Sketch(Reducer[Buckets]):
    """Answers with a point of the bucket that holds a rank, within 1% of all that it holds."""

    name = "sketch"
    options: ClassVar = {"percentiles": DEFAULT_PERCENTILES}
    suffixes = (ANY_PERCENTILE, ":count")
    adds_up = True

    def push(
        self, state: Buckets | None, values: Any, weights: Floats | None, spec: Spec
    ) -> Buckets:
        logs = np.log(np.abs(values), out=np.zeros(len(values)), where=values != 0)
        each = np.sign(values) * (np.floor(logs / _LOG_WIDTH) + _OFFSET)
        numbers, counts = np.unique(each, return_counts=True)
        pushed = Buckets(float(values.min()), float(values.max()), numbers, counts.astype(float))
        return pushed if state is None else self.combine([state, pushed])

    def combine(self, flushes: Sequence[Buckets]) -> Buckets:
        lows, highs, all_numbers, all_counts = zip(*flushes, strict=True)
        numbers, places = np.unique(np.concatenate(all_numbers), return_inverse=True)
        counts = np.bincount(places, np.concatenate(all_counts)).astype(float)
        return Buckets(min(lows), max(highs), numbers, counts)

    def compute(self, parts: Sequence[Buckets], spec: Spec) -> Fields:
        low, high, numbers, counts = self.combine(parts)
        ends = counts.cumsum()
        percents = with_median(spec)
        ranks = np.floor((ends[-1] - 1) * (np.array(percents) / 100))
        found = numbers[ends[:-1].searchsorted(ranks, side="right")]
        logs = (np.abs(found) - _OFFSET) * _LOG_WIDTH + math.log1p(_ERROR)
        values = (np.sign(found) * np.exp(logs)).clip(low, high)
        values[ranks == 0], values[ranks == ends[-1] - 1] = low, high
        fields = dict(zip(map(percentile_suffix, percents), values.tolist(), strict=True))
        return median_first(fields, spec, ends.item(-1))

    def dump(self, state: Buckets) -> bytes:
        return dump_floats(np.concatenate([state[:2], state.numbers, state.counts]))

    def load(self, data: Any) -> Buckets:
        block = load_floats(data)
        require(len(block) >= 4 and len(block) % 2 == 0, "a sketch of impossible length")
        require(np.isfinite(block).all() and block[0] <= block[1], "impossible extremes")
        numbers, counts = block[2:].reshape(2, -1)
        require((numbers[1:] > numbers[:-1]).all(), "unsorted buckets")
        require(are_counts(counts), "impossible counts")
        return Buckets(block.item(0), block.item(1), numbers, counts)

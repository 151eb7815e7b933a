"""`percentiles`: exact, from each flush's values as one sorted run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from runfold.core.reducers.base import (
    Fields,
    Floats,
    Reducer,
    Spec,
    dump_floats,
    load_floats,
)
from runfold.core.reducers.order_statistics import ANY_PERCENTILE, median_of, percentile_fields

DEFAULT_PERCENTILES = (0.0, 50.0, 75.0, 90.0, 95.0, 99.0, 100.0)

Runs = list[Floats]  # Sorted once finished.


def with_median(spec: Spec) -> list[float]:
    """The percentiles to compute: the key itself is the median, whether asked for or not."""
    return sorted({50.0, *(spec.percentiles or DEFAULT_PERCENTILES)})


def median_first(fields: Fields, spec: Spec, count: float) -> Fields:
    """The result, from the fields of `with_median(spec)`."""
    asked = 50.0 in (spec.percentiles or DEFAULT_PERCENTILES)
    median = fields[":p50"] if asked else fields.pop(":p50")
    return {"": median, **fields, ":count": count}


class Percentiles(Reducer[Runs]):
    """Keeps every value. Workers do the sorting, so that the aggregator only has to search."""

    name = "percentiles"
    options: ClassVar = {"window": None, "percentiles": DEFAULT_PERCENTILES}
    implied_by = "percentiles"
    suffixes = (ANY_PERCENTILE, ":count")

    def push(self, state: Runs | None, values: Any, weights: Floats | None, spec: Spec) -> Runs:
        runs = state or []
        runs.append(values)
        return runs

    def finish(self, state: Runs, spec: Spec, time: float, elapsed_s: float) -> Runs:
        run = np.concatenate(state)
        run.sort()
        return [run]

    def combine(self, flushes: Sequence[Runs]) -> Runs:
        return [run for runs in flushes for run in runs]

    def condense(self, parts: Mapping[str, Runs]) -> Mapping[str, Runs]:
        return {next(iter(parts)): [np.sort(np.concatenate(self.combine(list(parts.values()))))]}

    def compute(self, parts: Sequence[Runs], spec: Spec) -> Fields:
        runs = self.combine(parts)
        return median_first(percentile_fields(runs, with_median(spec)), spec, sum(map(len, runs)))

    def own_value(self, state: Runs, spec: Spec) -> Any:
        return median_of(state[0]) if len(state) == 1 else percentile_fields(state, [50.0])[":p50"]

    def dump(self, state: Runs) -> bytes:
        (run,) = state
        return dump_floats(run)

    def load(self, data: Any) -> Runs:
        run = load_floats(data)
        # Searching the comparisons as bytes is faster than `.all()`. A NaN fails its comparisons,
        # and in a sorted run only the two ends can be infinite.
        if 0 in (run[1:] >= run[:-1]).tobytes():
            raise ValueError("unsorted samples")
        if not -math.inf < run.item(0) <= run.item(-1) < math.inf:
            raise ValueError("samples that are not finite")
        return [run]

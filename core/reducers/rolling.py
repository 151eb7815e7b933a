"""`rolling`: statistics of each worker's last `window` values, across flushes."""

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
from runfold.core.reducers.order_statistics import ANY_PERCENTILE, percentile_fields


class Recent(NamedTuple):
    """One worker's window."""

    ever: float  # How many values were ever logged.
    values: Floats  # Oldest first.


class Rolling(Reducer[Recent]):
    """Describes the values in all workers' windows together."""

    name = "rolling"
    options: ClassVar = {"window": 100}
    suffixes = (":std", ANY_PERCENTILE, ":count")
    carries_over = True

    def push(self, state: Recent | None, values: Any, weights: Floats | None, spec: Spec) -> Recent:
        assert spec.window is not None
        ever, kept = state or (0.0, values[:0])
        return Recent(ever + len(values), np.concatenate([kept, values])[-spec.window :].copy())

    def finish(self, state: Recent, spec: Spec, time: float, elapsed_s: float) -> Recent:
        assert spec.window is not None
        return Recent(state.ever, state.values[-spec.window :])  # A checkpoint's may be longer.

    def compute(self, parts: Sequence[Recent], spec: Spec) -> Fields:
        values = np.sort(np.concatenate([part.values for part in parts]))
        return {
            "": float(values.mean()),
            ":std": float(values.std()),
            **percentile_fields([values], (0.0, 10.0, 50.0, 90.0, 100.0)),
            ":count": sum(part.ever for part in parts),
        }

    def dump(self, state: Recent) -> bytes:
        return dump_floats(np.concatenate([[state.ever], state.values]))

    def load(self, data: Any) -> Recent:
        block = load_floats(data)
        require(are_counts(block[:1]) and 1 <= len(block) - 1 <= block[0], "an impossible count")
        require(np.isfinite(block).all(), "samples that are not finite")
        return Recent(block.item(0), block[1:])

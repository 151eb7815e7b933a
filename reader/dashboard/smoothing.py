"""A curve's moving average, over all of its points however few of them are drawn. Pure."""

import numpy as np

from runfold.reader.sources.values import Floats


def smoothed(values: Floats, weight: float) -> Floats:
    """At each finite value, the mean of those so far, each counting `weight` times the next one."""
    if not weight:
        return values
    is_finite = np.isfinite(values)
    sums = values[is_finite] * (1 - weight)
    # Each pass doubles how far back the sums reach, which spares a Python loop over the points.
    reach = 1
    while reach < len(sums) and (decay := weight**reach):
        sums[reach:] += decay * sums[:-reach]
        reach *= 2
    means = values.copy()
    means[is_finite] = sums / -np.expm1(np.log(weight) * np.arange(1, len(sums) + 1))
    return means

"""What a few seeds say: their mean, its interval, and whether two groups differ. Pure.

A NaN among the values makes each answer NaN.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

CONFIDENCE = 0.95

_TINY = 1e-300
_MOST_TERMS = 10_000  # The continued fraction needs about the root of the degrees of freedom.


class Welch(NamedTuple):
    """Welch's two-sided test of whether two groups have the same mean."""

    t: float
    degrees: float
    p: float


def mean(values: Sequence[float]) -> float:
    """NaN of none."""
    if not len(values):
        return math.nan
    if not all(map(math.isfinite, values)):
        return float(sum(values))
    if min(values) == max(values):  # Rounding would give them a spread.
        return float(values[0])
    return math.fsum(value / len(values) for value in values)


def iqm(values: Sequence[float]) -> float:
    """The interquartile mean: a quarter of the values, rounded down, is left out at each end."""
    if any(map(math.isnan, values)):
        return math.nan
    cut = len(values) // 4
    return mean(sorted(values)[cut : len(values) - cut])


def interval(values: Sequence[float], confidence: float = CONFIDENCE) -> tuple[float, float] | None:
    """Student's t interval for the mean. One value has none."""
    if len(values) < 2:
        return None
    middle, reach = mean(values), t_critical(len(values) - 1, confidence) * _error(values)
    return middle - reach, middle + reach


def welch(one: Sequence[float], other: Sequence[float]) -> Welch | None:
    """None unless each group has two values."""
    if min(len(one), len(other)) < 2:
        return None
    difference, errors = mean(one) - mean(other), (_error(one), _error(other))
    if (error := math.hypot(*errors)) == 0:  # Neither varies, so any difference is certain.
        t = math.copysign(math.inf, difference) if difference else math.nan
        return Welch(t, math.nan, 0.0 if difference else math.nan)
    shares = [(each / error) ** 2 for each in errors]
    degrees = 1 / (shares[0] ** 2 / (len(one) - 1) + shares[1] ** 2 / (len(other) - 1))
    return Welch(difference / error, degrees, t_tails(difference / error, degrees))


def t_tails(t: float, degrees: float) -> float:
    """The chance that Student's t lies further from zero than `t`."""
    if math.isnan(t) or math.isnan(degrees):
        return math.nan
    if (square := t * t) == math.inf:
        return 0.0
    return _beta(degrees / (degrees + square), square / (degrees + square), degrees / 2, 0.5)


@lru_cache(maxsize=4096)
def t_critical(degrees: float, confidence: float = CONFIDENCE) -> float:
    """How many standard errors an interval reaches to each side."""
    low, high = 0.0, 2.0
    while t_tails(high, degrees) > 1 - confidence:
        low, high = high, 2 * high
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if t_tails(middle, degrees) > 1 - confidence else (low, middle)
    return high


def _error(values: Sequence[float]) -> float:
    """The standard error of the mean."""
    middle, count = mean(values), len(values)
    if not math.isfinite(middle):
        return math.nan
    return math.hypot(*(value - middle for value in values)) / math.sqrt(count * (count - 1))


def _beta(x: float, rest: float, a: float, b: float) -> float:
    """The regularised incomplete beta function. `rest` is 1 - x, without the rounding of that."""
    if x == 0 or rest == 0:
        return float(rest == 0)
    if x > (a + 1) / (a + b + 2):  # The fraction converges quickly only on the other side.
        return 1 - _beta(rest, x, b, a)
    scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    front = math.exp(scale + a * math.log(x) + b * math.log(rest)) / a
    # 1 + d₁ / (1 + d₂ / (1 + …)), from the top down by Lentz's method.
    fraction, above, below = 1.0, 1.0, 0.0
    for n in range(1, _MOST_TERMS):
        m = n // 2
        top = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        term = top * x / ((a + n - 1) * (a + n))
        above, below = (1 + term / above) or _TINY, 1 / ((1 + term * below) or _TINY)
        fraction *= above * below
        if abs(above * below - 1) < 1e-15:
            break
    return front / fraction

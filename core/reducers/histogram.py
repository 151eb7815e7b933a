"""`histogram`: counts in bins, which are either the caller's or chosen by the values.

Chosen bins lie on a grid whose width is a power of two: the narrowest that spans the values in so
many bins. More values can only widen it, and each bin of a grid lies within one bin of any wider
grid. So counts carry over exactly, and the result owes nothing to the order or the split.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.core.limits import MAX_BINS, MAX_WHOLE
from runfold.core.reducers.base import (
    Fields,
    Floats,
    Reducer,
    Spec,
    dump_floats,
    load_floats,
    require,
)

DEFAULT_BINS = 64

_LARGEST = sys.float_info.max
_NONE: Floats = np.empty(0)


class Binned(NamedTuple):
    """Counts on the grid, between given edges, or both for values that came already binned."""

    total: float
    low: float
    high: float
    most: int  # Bins of the grid, which `low` and `high` then fix. 0 where the key has edges.
    grid: Floats
    edges: Floats
    counts: Floats  # Below the edges, in each bin between them, and above them.


class Histogram(Reducer[Binned]):
    """The mean, and counts that equal `numpy.histogram`'s for the edges beside them."""

    name = "histogram"
    options: ClassVar = {"bins": DEFAULT_BINS}
    implied_by = "bins"
    suffixes = (":counts", ":edges", ":count", ":min", ":max", ":below", ":above")
    adds_up = True

    def push(self, state: Binned | None, values: Any, weights: Floats | None, spec: Spec) -> Binned:
        extremes = float(values.min()), float(values.max())
        pushed = _binned(values, None, float(values.sum()), *extremes, spec)
        return pushed if state is None else self.combine([state, pushed])

    def disagreement(self, first: Binned, other: Binned) -> str | None:
        same = first.most == other.most and (first.most or _same_edges(first, other))
        return None if same else "other bins"

    def combine(self, flushes: Sequence[Binned]) -> Binned:
        first, total = flushes[0], sum(each.total for each in flushes)
        low, high = min(each.low for each in flushes), max(each.high for each in flushes)
        grid = edges = counts = _NONE
        if len(first.edges) and all(_same_edges(first, each) for each in flushes):
            edges, counts = first.edges, np.sum([each.counts for each in flushes], axis=0)
        if first.most:
            power, start, length = _grid(low, high, first.most)
            grid = np.zeros(length)
            for each in flushes:
                own_power, own_start, own_length = _grid(each.low, each.high, each.most)
                own = np.arange(own_start, own_start + own_length)
                grid += np.bincount((own >> min(power - own_power, 63)) - start, each.grid, length)
        return Binned(total, low, high, first.most, grid, edges, counts)

    def compute(self, parts: Sequence[Binned], spec: Spec) -> Fields:
        merged = self.combine(parts)
        edges, counts = merged.edges, merged.counts
        if not len(edges):
            edges, counts = _grid_edges(merged), np.pad(merged.grid, 1)
        count = float(counts.sum())
        outside = {":below": counts.item(0), ":above": counts.item(-1)}
        return {
            "": merged.total / count,
            ":counts": counts[1:-1].tolist(),
            ":edges": edges.tolist(),
            ":count": count,
            ":min": merged.low + 0.0,  # Which of 0.0 and -0.0 is the lower depends on their order.
            ":max": merged.high + 0.0,
            **{suffix: number for suffix, number in outside.items() if number},
        }

    def own_value(self, state: Binned, spec: Spec) -> Any:
        return state.total / float((state.counts if len(state.edges) else state.grid).sum())

    def dump(self, state: Binned) -> bytes:
        head = [*state[:4], len(state.edges)]
        return dump_floats(np.concatenate([head, state.edges, state.counts, state.grid]))

    def load(self, data: Any) -> Binned:
        block = load_floats(data)
        require(len(block) > 5 and np.isfinite(block[1:]).all(), "an impossible histogram")
        total, low, high, most, edge_count = block[:5].tolist()
        require(low <= high, "impossible extremes")
        sizes = most, edge_count
        sizes_fit = all(n.is_integer() and n != 1 and 0 <= n <= MAX_BINS + 1 for n in sizes)
        require(sizes_fit and (most or edge_count), "an impossible number of bins")
        lengths = [int(edge_count), int(edge_count) + bool(edge_count)]
        grid_length = _grid(low, high, int(most))[2] if most else 0
        require(len(block) == 5 + sum(lengths) + grid_length, "a histogram of impossible length")
        edges, counts, grid = np.split(block[5:], np.cumsum(lengths))
        require((edges[1:] >= edges[:-1]).all(), "unsorted edges")
        require(all(_are_counts(each) for each in (counts, grid) if len(each)), "impossible counts")
        return Binned(total, low, high, int(most), grid, edges, counts)


def already_binned(
    counts: Floats,
    edges: Floats,
    total: float | None,
    low: float | None,
    high: float | None,
    spec: Spec,
) -> Binned | None:
    """The state of values of which only these counts are known. None if there are none."""
    fits = counts.ndim == 1 and edges.shape == (len(counts) + 1,)
    require(fits, f"counts of shape {counts.shape} need one more edge, not shape {edges.shape}")
    require(len(counts) <= MAX_BINS, f"more than the limit of {MAX_BINS} bins")
    require((edges[1:] >= edges[:-1]).all(), "the edges must ascend")
    if not counts.any():
        return None
    require(_are_counts(counts), "counts must be finite, and not negative")
    edges, filled = edges.clip(-_LARGEST, _LARGEST), np.flatnonzero(counts)
    if low is None or high is None or not -_LARGEST <= low <= high <= _LARGEST:
        low, high = edges.item(filled[0]), edges.item(filled[-1] + 1)
    halves = edges.clip(low, high) / 2
    middles = (halves[:-1] + halves[1:]).clip(low, high)
    with np.errstate(all="ignore"):
        total = float((middles * counts).sum()) if total is None else total
        state = _binned(middles, counts, total, low, high, spec)
    return state._replace(edges=edges, counts=np.pad(counts, 1)) if state.most else state


def _binned(
    values: Floats, weights: Floats | None, total: float, low: float, high: float, spec: Spec
) -> Binned:
    if isinstance(spec.bins, tuple):
        edges = np.array(spec.bins)
        places = edges.searchsorted(values, side="right") - (values == edges[-1])
        counts = np.bincount(places, weights, len(edges) + 1).astype(float)
        return Binned(total, low, high, 0, _NONE, edges, counts)
    most = spec.bins or DEFAULT_BINS
    power, start, length = _grid(low, high, most)
    grid = np.bincount(_places(values, power) - start, weights, length).astype(float)
    return Binned(total, low, high, most, grid, _NONE, _NONE)


def _grid(low: float, high: float, most: int) -> tuple[int, int, int]:
    """Its bins' width as a power of two, the number of the first, and how many it has."""
    # No bin is so narrow that its edges would be the same float.
    power = max(math.frexp(max(-low, high, math.ulp(0)))[1] - 53, -1074)
    if half_span := high / 2 - low / 2:
        power = max(power, math.frexp(half_span)[1] - most.bit_length() - 2)
    while _place(high, power) - _place(low, power) >= most:
        power += 1
    return power, _place(low, power), _place(high, power) - _place(low, power) + 1


def _place(value: float, power: int) -> int:
    return min(math.floor(math.ldexp(value, -power)), -1 if value < 0 else MAX_WHOLE)


def _places(values: Floats, power: int) -> NDArray[np.int64]:
    places: NDArray[np.int64] = np.floor(np.ldexp(values, -power)).astype(np.int64)
    places[(values < 0) & (places == 0)] = -1  # The scaling took it for -0.0.
    return places


def _grid_edges(state: Binned) -> Floats:
    if state.low == state.high:
        return np.array([state.low - 0.5, state.high + 0.5])  # As NumPy does.
    power, start, length = _grid(state.low, state.high, state.most)
    edges = np.ldexp(np.arange(start, start + length + 1).astype(float), power)
    return np.asarray(edges.clip(-_LARGEST, _LARGEST))


def _same_edges(first: Binned, other: Binned) -> bool:
    return np.array_equal(first.edges, other.edges)


def _are_counts(counts: Floats) -> bool:
    """They need not be whole: values that came already binned may have had weights."""
    return bool(((counts >= 0) & (counts <= MAX_WHOLE)).all() and counts.any())

"""A field's values cut down to what a chart can show. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runfold.reader.dashboard.smoothing import smoothed
from runfold.reader.sources.values import Flags, Floats, Iterations

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Axis:
    """What the charts of one run share. Each array has a place for every iteration."""

    iterations: Iterations
    x: Floats  # Not finite where an iteration has no place on the axis.
    partial: Flags
    shown: Flags


def within(x: Floats, low: float, high: float) -> Flags:
    """The places from `low` to `high`, and their neighbours, so that a line reaches the edges."""
    placed = np.flatnonzero(np.isfinite(x))
    before, after = x[placed] < low, x[placed] > high
    crosses = ~(before[:-1] & before[1:]) & ~(after[:-1] & after[1:])
    shown = np.zeros(len(x), bool)
    shown[placed[~before & ~after]] = True
    shown[placed[:-1][crosses]] = shown[placed[1:][crosses]] = True
    return shown


def curve(
    axis: Axis,
    values: Floats,
    spoiled: Flags,
    bands: Mapping[str, tuple[Floats, Floats]],
    points: int,
    smoothing: float = 0.0,
    is_log: bool = False,
) -> dict[str, Any]:
    """One run's part of one chart, with at most `points` points in its line.

    Args:
        values: NaN where there is none, and inf where it is not finite.
        spoiled: Where workers logged NaN or ±inf, whether or not a finite value was left.
        bands: The lower and the upper edge of each, by label.
        smoothing: Above 0, the line's points also have their `smoothed` values, and the bands are
            smoothed.
        is_log: A log scale hides values ≤ 0, so each bucket keeps its least positive one too,
            beyond `points`.
    """
    rows = np.flatnonzero(axis.shown & np.isfinite(values))
    y, starts = values[rows], _bucket_starts(len(rows), points)
    sizes = np.diff(starts, append=len(rows))
    line = rows[_extremes(y, starts, sizes)]
    if is_log and (y <= 0).any():
        line = np.union1d(line, rows[_extremes(np.where(y > 0, y, np.inf), starts, sizes)])
    spoiled = axis.shown & (spoiled | np.isinf(values))
    return {
        "iteration": axis.iterations[line].tolist(),
        "x": axis.x[line].tolist(),
        "y": values[line].tolist(),
        **({"smoothed": smoothed(values, smoothing)[line].tolist()} if smoothing else {}),
        "buckets": {
            "size": int(sizes.max(initial=1)),
            "x": axis.x[rows[starts + sizes // 2]].tolist(),
        },
        "bands": [
            {
                "label": label,
                "low": or_none(np.fmin.reduceat(smoothed(low, smoothing)[rows], starts)),
                "high": or_none(np.fmax.reduceat(smoothed(high, smoothing)[rows], starts)),
            }
            for label, (low, high) in bands.items()
        ],
        "partial": _marks(axis, rows[axis.partial[rows]], rows, values, points),
        "nonfinite": _marks(axis, np.flatnonzero(spoiled), rows, values, points),
    }


def resume_marks(axis: Axis, resumed_from: Sequence[int | None]) -> list[dict[str, Any]]:
    """Where attempts took over, except those whose work a later attempt has archived."""
    placed = np.flatnonzero(np.isfinite(axis.x))
    marks, lowest = [], np.inf
    for attempt, kept in reversed(list(enumerate(resumed_from))):
        if kept is not None and kept < lowest:
            lowest = kept
            if count := axis.iterations[placed].searchsorted(kept, "right"):
                x = axis.x.item(placed[count - 1])
                marks.append({"attempt": attempt, "iteration": kept, "x": x})
    return marks[::-1]


def _bucket_starts(count: int, points: int) -> Rows:
    """Sizes are powers of two, so that a growing run does not shift the buckets at each update."""
    if count <= points:
        return np.arange(count)
    buckets = (points - 2) // 2  # Two points each, and the two ends.
    return np.arange(0, count, 1 << ((count - 1) // buckets).bit_length())


def _extremes(y: Floats, starts: Rows, sizes: Rows) -> Rows:
    """The places of both ends, and of each bucket's minimum and maximum, in order."""
    if len(starts) == len(y):
        return starts
    found = [np.array([0, len(y) - 1])]
    for extreme in (np.minimum, np.maximum):
        reached = np.flatnonzero(y == extreme.reduceat(y, starts).repeat(sizes))
        found.append(reached[reached.searchsorted(starts)])
    return np.unique(np.concatenate(found))


def _marks(axis: Axis, marked: Rows, rows: Rows, values: Floats, points: int) -> dict[str, Any]:
    """Marks on the line through `rows`. Of those too close to tell apart, the first stands."""
    count = len(marked)
    if count > points // 4:
        cells = (marked - marked[0]) * (points // 4) // (marked[-1] - marked[0] + 1)
        marked = marked[np.unique(cells, return_index=True)[1]]
    # An iteration with no finite value is marked at the height of the last one that had.
    before = (rows.searchsorted(marked, "right") - 1).clip(0)
    return {
        "count": count,
        "iteration": axis.iterations[marked].tolist(),
        "x": axis.x[marked].tolist(),
        "y": values[rows[before]].tolist() if len(rows) else [None] * len(marked),
    }


def or_none(values: Floats) -> list[float | None]:
    return list(np.where(np.isfinite(values), values, np.array(None)).tolist())

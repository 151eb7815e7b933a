"""Evaluations, arrays and histograms as labelled grids of numbers, for the page to draw. Pure."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from runfold.reader.figures import (
    Fields,
    Histogram,
    by_class,
    commonest_mistakes,
    kind_of,
    labels_of,
)

_MOST_TO_READ = 30  # Classes in a matrix whose cells can all be read.
_MISTAKES = 50
_LEVELS = 48


class Grid(NamedTuple):
    """`cells` has a list for each of `rows`. `look` says what a cell is compared with."""

    title: str
    corner: str
    rows: Sequence[Any]
    columns: Sequence[Any]
    cells: list[list[Any]]
    look: Literal["bars", "shares", "by row", "by column", "by all"]


def marker_of(key: str, kind: str) -> str:
    """A number that just those iterations have which have the figure."""
    return f"{key}/count" if kind == "evaluation" else f"{key}:count"


def remarks_on(key: str, fields: Fields) -> list[str]:
    said = [fields[f"{key}:error"]] if f"{key}:error" in fields else []
    said += [
        f"{name} is left out: {why}" for name, why in fields.get(f"{key}:left_out", {}).items()
    ]
    repeats = fields.get(f"{key}:duplicates")
    return said + ([f"repeated ids left out: {repeats:,}"] if repeats else [])


def grids_of(key: str, fields: Fields) -> list[Grid]:
    kind = kind_of(key, fields)
    if kind == "histogram":
        counts, edges = (each.tolist() for each in Histogram.of(key, fields))
        bins = [f"{low!r} to {high!r}" for low, high in pairwise(edges)]
        return [Grid("Counts", "bin", bins, ["count"], [[count] for count in counts], "bars")]
    if kind == "array":
        return [_array(np.array(fields[key], float))]
    if kind != "evaluation" or not (columns := by_class(key, fields)):
        return []
    labels = labels_of(f"{key}/class_count", fields)
    cells = list(map(list, zip(*columns.values(), strict=True)))
    grids = [Grid("By class", "class", labels, list(columns), cells, "shares")]
    if kind_of(f"{key}/confusion", fields) == "confusion":
        grids[:0] = _confusion(fields[f"{key}/confusion"], labels)
    return grids


def over_time(histograms: Mapping[int, Histogram]) -> Grid:
    """Iterations have bins of their own, so these counts are estimates. The highest come first."""
    low = min(each.edges[0] for each in histograms.values())
    high = max(each.edges[-1] for each in histograms.values())
    shares = np.linspace(0, 1, _LEVELS + 1)
    edges = low * (1 - shares) + high * shares  # The span itself may overflow.
    counts = np.array([each.over(edges) for each in histograms.values()]).T[::-1]
    middles = (edges[:-1] / 2 + edges[1:] / 2)[::-1].tolist()
    return Grid("Over time", "value", middles, list(histograms), counts.tolist(), "by column")


def _confusion(matrix: list[list[int]], labels: Sequence[str]) -> list[Grid]:
    grids = [Grid("Confusion", "target \\ predicted", labels, labels, matrix, "by row")]
    if len(matrix) > _MOST_TO_READ and (mistakes := commonest_mistakes(matrix, _MISTAKES)):
        pairs = [f"{labels[each.target]} → {labels[each.predicted]}" for each in mistakes]
        cells = [[each.samples] for each in mistakes]
        title, corner = "Commonest mistakes", "target → predicted"
        grids.append(Grid(title, corner, pairs, ["samples"], cells, "bars"))
    return grids


def _array(array: np.ndarray[Any, Any]) -> Grid:
    if array.ndim == 1:
        return Grid(
            "Values", "index", list(range(len(array))), ["value"], array[:, None].tolist(), "bars"
        )
    rows = [", ".join(map(str, place)) for place in np.ndindex(array.shape[:-1])]
    cells = array.reshape(len(rows), -1).tolist()
    return Grid("Values", "index", rows, list(range(array.shape[-1])), cells, "by all")

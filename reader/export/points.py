"""A row as the points of curves, for the tools that keep those. Pure."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from runfold.reader.figures import Histogram, kind_of, labels_of

_MOST_CURVES = 100  # That one key is split into, or rows that its table has.


class Binned(NamedTuple):
    """A histogram, in place of its `:counts` and `:edges`."""

    histogram: Histogram
    mean: float


class Matrix(NamedTuple):
    """A confusion matrix that is small enough to be read as a table."""

    counts: list[list[int]]
    labels: list[str]


def points_of(row: Mapping[str, Any], splits_matrices: bool) -> Mapping[str, Any]:
    """Short lists are split into numbers, since those tools can chart nothing else."""
    keys = [field.rpartition(":")[0] for field in row if field.endswith((":kind", ":edges"))]
    points = dict(row)
    for key in keys:
        kind, value = kind_of(key, row), row.get(key)
        if kind == "histogram":
            points[f"{key}:histogram"] = Binned(Histogram.of(key, row), row.get(key, 0.0))
            del points[f"{key}:counts"], points[f"{key}:edges"]
        elif kind:
            del points[f"{key}:kind"]
        if kind in (None, "class_names") or not isinstance(value, list):
            continue
        if cells := _cells(key, row, splits_matrices):
            del points[key]
            points |= {name: cell for name, cell in cells.items() if cell is not None}
        elif kind == "confusion" and len(value) <= _MOST_CURVES:
            points[key] = Matrix(value, labels_of(key, row))
    return points


def _cells(key: str, row: Mapping[str, Any], splits_matrices: bool) -> dict[str, Any]:
    """Empty if there would be too many, or if two would have one name."""
    array, labels = np.array(row[key], object), labels_of(key, row)
    if array.size > _MOST_CURVES or (array.ndim > 1 and not splits_matrices):
        return {}
    named_axes = 2 if kind_of(key, row) == "confusion" else 1
    cells = {
        "/".join([key, *(labels[n] for n in at[:named_axes]), *map(str, at[named_axes:])]): cell
        for at, cell in np.ndenumerate(array)
    }
    return cells if len(cells) == array.size and cells.keys().isdisjoint(row) else {}

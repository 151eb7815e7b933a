"""The fields of a result that make a figure and not a point: matrices, arrays, histograms. Pure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from runfold.core.fields import parent_key
from runfold.core.reducers.base import Floats

Fields = Mapping[str, Any]

HISTOGRAM_SUFFIXES = (":counts", ":edges", ":below", ":above", ":min", ":max")


def kind_of(key: str, fields: Fields) -> str | None:
    """`histogram`, or a `:kind` of docs/evaluation.md. Any other key has none."""
    if all(isinstance(fields.get(key + suffix), list) for suffix in (":counts", ":edges")):
        return "histogram"
    kind = fields.get(f"{key}:kind")
    return kind if isinstance(kind, str) and key in fields else None


def labels_of(key: str, fields: Fields) -> list[str]:
    """For each row of a key's list: its class's name, or else its number."""
    count, names = len(fields[key]), fields.get(f"{parent_key(key)}/class_names")
    is_named = kind_of(key, fields) != "array" and isinstance(names, list) and len(names) == count
    return [str(each) for each in (names or () if is_named else range(count))]


def by_class(key: str, fields: Fields) -> dict[str, list[Any]]:
    """An evaluation's lists with a value for each class. A regression has none."""
    names = ("precision", "recall", "f1", "count")
    if any(kind_of(f"{key}/class_{name}", fields) != "per_class" for name in names):
        return {}
    columns = {name: fields[f"{key}/class_{name}"] for name in names}
    if kind_of(f"{key}/confusion", fields) == "confusion_per_label":
        cells = np.reshape(fields[f"{key}/confusion"], (-1, 4)).T.tolist()
        columns |= dict(zip(("tn", "fp", "fn", "tp"), cells, strict=True))
    return columns


class Mistake(NamedTuple):
    """A cell of a confusion matrix, off its diagonal."""

    target: int
    predicted: int
    samples: int


def commonest_mistakes(matrix: Sequence[Sequence[int]], most: int) -> list[Mistake]:
    counts = np.array(matrix, np.int64)
    np.fill_diagonal(counts, 0)
    targets, predicted = counts.nonzero()
    samples = counts[targets, predicted]
    first = np.argsort(-samples, kind="stable")[:most]
    return list(map(Mistake, *(each[first].tolist() for each in (targets, predicted, samples))))


class Histogram(NamedTuple):
    """All of a key's values in one iteration. It has one more edge than it has counts."""

    counts: Floats
    edges: Floats

    @classmethod
    def of(cls, key: str, fields: Fields) -> Self:
        """Values outside the given edges get a bin at that end, which reaches to their extreme."""
        counts, edges = list(fields[f"{key}:counts"]), list(fields[f"{key}:edges"])
        if below := fields.get(f"{key}:below"):
            counts, edges = [below, *counts], [fields.get(f"{key}:min", edges[0]), *edges]
        if above := fields.get(f"{key}:above"):
            counts, edges = [*counts, above], [*edges, fields.get(f"{key}:max", edges[-1])]
        return cls(np.array(counts, float), np.array(edges, float))

    def over(self, edges: Floats) -> Floats:
        """Its counts in other bins that cover it, if values lie evenly within each of its own."""
        reached = np.interp(edges, self.edges, np.concatenate(([0], self.counts.cumsum())))
        reached[0], reached[-1] = 0, self.counts.sum()  # A bin of no width may lie on either end.
        return np.diff(reached)

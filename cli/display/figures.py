"""Confusion matrices, values by class, arrays and histograms, for a terminal."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import GOOD, QUIET, cell, number, table, value_cell
from runfold.core.result import Result
from runfold.reader.figures import Histogram, by_class, commonest_mistakes, kind_of, labels_of

_MOST_ROWS, _MOST_COLUMNS = 30, 12
_WHEN_CUT = 10  # How many rows are shown of more than that.
_MOST_BARS = 32
_BARS = " ▁▂▃▄▅▆▇█"
_IN_BLOCKS = ("confusion", "confusion_per_label", "per_class", "class_names", "array")


def has_block(key: str, result: Result) -> bool:
    """Whether `blocks` shows it, so that it needs no row among the numbers."""
    return kind_of(key, result) in _IN_BLOCKS and isinstance(result[key], list)


def blocks(result: Result) -> Iterator[RenderableType]:
    for key in result:
        kind = kind_of(key, result)
        if kind == "evaluation" and by_class(key, result):
            yield _by_class(key, result)
            if kind_of(f"{key}/confusion", result) == "confusion":
                yield _confusion(f"{key}/confusion", result)
        elif kind == "array" and has_block(key, result):
            yield _array(key, result)


def bars(key: str, result: Result) -> Text:
    """A histogram in one line, between its first and last edge."""
    histogram = Histogram.of(key, result)
    low, high = histogram.edges[[0, -1]].tolist()
    counts = histogram.counts
    if len(counts) > _MOST_BARS:
        counts = np.add.reduceat(counts, range(0, len(counts), -(-len(counts) // _MOST_BARS)))
    heights = np.ceil(counts / counts.max() * (len(_BARS) - 1)).astype(int)
    line = "".join(_BARS[height] for height in heights)
    return Text.assemble((f"{number(low, 4)} ", QUIET), line, (f" {number(high, 4)}", QUIET))


def _by_class(key: str, result: Result) -> RenderableType:
    columns = by_class(key, result)
    labels, f1 = labels_of(f"{key}/class_count", result), columns["f1"]
    shown: Sequence[int] = range(len(labels))
    remark = "by class"
    if len(labels) > _MOST_ROWS:
        shown = sorted((row for row in shown if f1[row] is not None), key=f1.__getitem__)
        shown = shown[:_WHEN_CUT]
        remark = f"the {len(shown)} of {len(labels):,} classes with the lowest F1; --json has all"
    rows = table("class", *columns, right=list(columns))
    for row in shown:
        rows.add_row(cell(labels[row]), *(_value(each[row]) for each in columns.values()))
    return _titled(key, remark, rows)


def _confusion(key: str, result: Result) -> RenderableType:
    matrix, labels = result[key], labels_of(key, result)
    if len(matrix) > _MOST_COLUMNS:
        rows = table("target", "predicted", "samples", right=["samples"])
        for target, predicted, samples in commonest_mistakes(matrix, _WHEN_CUT):
            rows.add_row(cell(labels[target]), cell(labels[predicted]), _value(samples))
        remark = f"the commonest mistakes among {len(matrix):,} classes; --json has the matrix"
        return _titled(key, remark, rows) if rows.rows else _titled(key, "no mistakes")
    rows = table("", *labels, right=labels)
    for target, counts in enumerate(matrix):
        styles = (GOOD if at == target else "" if n else QUIET for at, n in enumerate(counts))
        rows.add_row(cell(labels[target], "bold"), *map(Text, map(number, counts), styles))
    return _titled(key, "a row for each target, and a column for each prediction", rows)


def _array(key: str, result: Result) -> RenderableType:
    array = np.array(result[key], float)
    text = np.array2string(
        array, formatter={"float_kind": lambda each: number(float(each))}, threshold=_MOST_ROWS**2
    )
    remark = f"{' × '.join(map(str, array.shape))}, from {result.get(f'{key}:count'):,} logged"
    return _titled(key, remark, Text(text))


def _value(value: float | None) -> Text:
    return Text("–", QUIET) if value is None else value_cell(value, 4)


def _titled(key: str, remark: str, *body: Table | Text) -> RenderableType:
    return Group(Text.assemble(cell(key, "bold"), "  ", (remark, QUIET)), *body)

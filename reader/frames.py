"""A run's blocks as a pandas frame: the one that pandas would make of its results, row by row."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from runfold.core.result import ABOUT
from runfold.reader.sources.blocks import are_ints, values_of
from runfold.reader.sources.values import Block, Column


class _Field:
    """One column as it grows. While it holds only numbers, it holds no Python object for one."""

    def __init__(self, name: str, first_row: int, expected_rows: int) -> None:
        self._name = name
        self.place = first_row, name in ABOUT, ABOUT.index(name) if name in ABOUT else 0, name
        self._numbers = np.empty(expected_rows)
        self._rows = 0
        self._has_only_ints = True
        self._objects: list[Any] | None = None

    def add(self, start: int, column: Column) -> None:
        self._pad(start)
        if column.texts and self._objects is None:
            so_far = self._numbers[:start]
            self._objects = values_of(self._name, Column(so_far, ~np.isnan(so_far), {}), math.nan)
        if self._objects is None:
            numbers = self._extend(len(column.numbers))
            np.add(column.numbers, 0.0, out=numbers)  # A result has no negative zero.
            self._has_only_ints = self._has_only_ints and bool(are_ints(numbers).all())
        else:
            self._objects += values_of(self._name, column, math.nan)

    def finish(self, rows: int) -> Any:
        """An array of numbers, or a list."""
        self._pad(rows)
        if self._objects is not None:
            return self._objects
        return self._numbers[:rows].astype(np.int64 if self._has_only_ints else float, copy=False)

    def _pad(self, rows: int) -> None:
        if self._objects is not None:
            self._objects += [math.nan] * (rows - len(self._objects))
        elif rows > self._rows:
            self._extend(rows - self._rows)[:] = math.nan
            self._has_only_ints = False

    def _extend(self, count: int) -> Any:
        start, self._rows = self._rows, self._rows + count
        if self._rows > len(self._numbers):  # The run has gone on since it was counted.
            self._numbers = np.resize(self._numbers, self._rows + self._rows // 8)
        return self._numbers[start : self._rows]


def frame_of(pandas: Any, blocks: Iterable[Block], expected_rows: int) -> Any:
    """Columns stand in the order in which results first have them."""
    fields: dict[str, _Field] = {}
    listed, rows = [], 0
    for iterations, columns in blocks:
        for name, column in columns.items():
            if name not in fields:
                first_row = 0 if name in ABOUT else rows + _first_row(column)
                fields[name] = _Field(name, first_row, expected_rows)
            fields[name].add(rows, column)
        listed.append(iterations)
        rows += len(iterations)
    if not rows:
        return pandas.DataFrame([], index=pandas.Index([], name="iteration"))
    index = pandas.Index(np.concatenate(listed), name="iteration")
    del fields[":iteration"], columns, column
    fields.setdefault(":conflicts", _Field(":conflicts", 0, rows))
    lists: dict[str, list[Any]] = {}
    arrays = {}
    for name in sorted(fields, key=lambda name: fields[name].place):
        values = fields.pop(name).finish(rows)
        if name == ":conflicts":
            values = [each if isinstance(each, list) else [] for each in values]
        if isinstance(values, list):
            lists[name] = values
        arrays[name] = pa.nulls(rows) if name in lists else pa.array(values)
    # pyarrow lets go of each array as it fills pandas's few large blocks. pandas itself would hold
    # everything twice, or leave the frame in so many pieces that it warns of them.
    table = pa.table(arrays)
    del arrays
    frame = table.to_pandas(self_destruct=True, memory_pool=pa.system_memory_pool())
    frame.index = index
    for name, values in lists.items():
        frame[name] = pandas.Series(values, index=index)
    return frame


def _first_row(column: Column) -> int:
    first_number = int(column.is_number.argmax()) if column.is_number.any() else math.inf
    return int(min([first_number, *column.texts]))

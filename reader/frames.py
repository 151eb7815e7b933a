"""A run's blocks as a pandas frame: the one that pandas would make of its results, row by row."""

import math
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from runfold.core.result import ABOUT
from runfold.reader.sources.blocks import are_ints, values_of
from runfold.reader.sources.values import Block, Column, Floats

_MANY_ROWS = 16_384


class _Field:
    """One column as it grows. While it holds only numbers, it holds no Python object for one."""

    def __init__(self, name: str, first_row: int, expected_rows: int) -> None:
        self._name = name
        self.place = first_row, name in ABOUT, ABOUT.index(name) if name in ABOUT else 0, name
        self._numbers = _room_for(expected_rows)
        self._rows = 0
        self._has_only_ints = True
        self._objects: list[Any] | None = None

    def add(self, start: int, column: Column) -> None:
        self._pad(start)
        if column.texts and self._objects is None:
            so_far, self._numbers = self._numbers[:start], np.empty(0)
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
        numbers = self._numbers[:rows]
        if not self._has_only_ints:
            return numbers
        ints = numbers.view(np.int64)
        ints[:] = numbers.astype(np.int64)
        return ints

    def _pad(self, rows: int) -> None:
        if self._objects is not None:
            self._objects += [math.nan] * (rows - len(self._objects))
        elif rows > self._rows:
            self._extend(rows - self._rows)[:] = math.nan
            self._has_only_ints = False

    def _extend(self, count: int) -> Any:
        start, self._rows = self._rows, self._rows + count
        if self._rows > len(self._numbers):  # The run has gone on since it was counted.
            before, self._numbers = self._numbers[:start], _room_for(self._rows + self._rows // 8)
            self._numbers[:start] = before
        return self._numbers[start : self._rows]


def _room_for(rows: int) -> Floats:
    """Unlike what `malloc` gives, a large one goes back to the system when it is let go of."""
    return (
        np.frombuffer(mmap.mmap(-1, 8 * rows, mmap.MAP_PRIVATE))
        if rows > _MANY_ROWS
        else np.empty(rows)
    )


def frame_of(
    pandas: Any, blocks: Iterable[Block], expected_rows: int, has_conflicts: bool = True
) -> Any:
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
    if has_conflicts:  # A hash has it only where there are some.
        fields.setdefault(":conflicts", _Field(":conflicts", 0, rows))
    if not fields:
        return pandas.DataFrame(index=index)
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
    del arrays, values
    pa.default_memory_pool().release_unused()
    frame = table.to_pandas(self_destruct=True, memory_pool=pa.system_memory_pool())
    frame.index = index
    for name, values in lists.items():
        frame[name] = pandas.Series(values, index=index)
    return frame


def _first_row(column: Column) -> int:
    first_number = int(column.is_number.argmax()) if column.is_number.any() else math.inf
    return int(min([first_number, *column.texts]))

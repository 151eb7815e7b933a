"""Samples as named arrays with a row for each, and those as data for msgpack."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runfold.core.reducers.base import Flags, require

Array = NDArray[Any]
Columns = dict[str, Array]

_WHOLE_TYPES = ("|u1", "<u2", "<i4", "<i8")
_FLOAT_TYPES = ("<f4", "<f8")


class Layout(NamedTuple):
    """What one column may hold."""

    shape: tuple[int, ...] = ()  # Of a row.
    is_float: bool = False
    below: int | None = None  # Whole numbers lie from 0 up to this.


def joined(chunks: Sequence[Columns]) -> Columns:
    if len(chunks) == 1:
        return chunks[0]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def chosen(columns: Columns, rows: Flags) -> Columns:
    return columns if rows.all() else {name: column[rows] for name, column in columns.items()}


def length(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def narrowed(column: Array) -> Array:
    """The same values in the fewest bytes."""
    if column.dtype.kind == "f":
        short = column.astype(np.float32, copy=False)
        is_exact = short is column or (short == column).all()
        return short if is_exact else column.astype(np.float64, copy=False)
    low, high = int(column.min(initial=0)), int(column.max(initial=0))
    fitting = (t for t in _WHOLE_TYPES if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    return column.astype(next(fitting), copy=False)


def dump_columns(columns: Columns) -> dict[str, Any]:
    return {name: [column.dtype.str, column.tobytes()] for name, column in columns.items()}


def load_columns(data: Any, layouts: Mapping[str, Layout], rows: int) -> Columns:
    require(type(data) is dict and data.keys() == layouts.keys(), "the wrong columns")
    return {name: _load(data[name], layout, rows, name) for name, layout in layouts.items()}


def _load(data: Any, layout: Layout, rows: int, name: str) -> Array:
    problem = f"an impossible column {name!r}"
    require(type(data) is list and len(data) == 2 and type(data[1]) is bytes, problem)
    require(data[0] in (_FLOAT_TYPES if layout.is_float else _WHOLE_TYPES), problem)
    row_bytes = np.dtype(data[0]).itemsize * int(np.prod(layout.shape))
    require(len(data[1]) == rows * row_bytes, problem)
    column = np.frombuffer(data[1], data[0]).reshape(rows, *layout.shape)
    if layout.is_float:
        require(not np.isnan(column).any(), problem)
    elif layout.below is not None and rows:
        require(int(column.min()) >= 0 and int(column.max()) < layout.below, problem)
    return column

"""Columns and blocks, from a history's rows and from each other. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from runfold.core.stored.text import parse
from runfold.history.rows import Curve, Rows
from runfold.reader.sources.values import (
    Block,
    Column,
    FieldsOf,
    Flags,
    Floats,
    Iterations,
    Selects,
)


def block_of(groups: Iterable[Rows], selects: Selects | None = None) -> Block:
    """From rows that are in a file's order, and that hold whole results."""
    pieces: dict[str, list[Curve]] = defaultdict(list)
    has_all_about = not isinstance(selects, FieldsOf)
    for rows in groups:
        for field, curve in rows.curves():
            if selects is None or selects(field) or (field[0] == ":" and has_all_about):
                pieces[field].append(curve)
    listed = [curve.iterations for curve in pieces.get(":iteration", ())]
    iterations = np.concatenate([np.empty(0, np.int64), *listed])
    return Block(iterations, {field: column_at(iterations, own) for field, own in pieces.items()})


def column_at(iterations: Iterations, curves: Sequence[Curve]) -> Column:
    """A row for each of `iterations`, from stretches of one field that share no iteration."""
    if len(curves) == 1 and np.array_equal(curves[0].iterations, iterations):
        return Column(*curves[0][1:])  # The usual case, which needs no copy.
    column = Column(np.full(len(iterations), np.nan), np.zeros(len(iterations), bool), {})
    for curve in curves:
        rows = iterations.searchsorted(curve.iterations)
        is_wanted = rows < len(iterations)
        is_wanted[is_wanted] = iterations[rows[is_wanted]] == curve.iterations[is_wanted]
        column.numbers[rows[is_wanted]] = curve.numbers[is_wanted]
        column.is_number[rows[is_wanted]] = curve.is_number[is_wanted]
        if curve.texts:
            places = np.where(is_wanted, rows, -1).tolist()
            texts = curve.texts.items()
            column.texts.update({places[row]: text for row, text in texts if places[row] >= 0})
    return column


def only(block: Block, kept: Flags) -> Block:
    """Some of its rows, and the fields that they have."""
    return block if kept.all() else _gathered(block.iterations[kept], [block])


def merged(blocks: Sequence[Block]) -> Block:
    """Of blocks that share no iteration."""
    if len(filled := [block for block in blocks if len(block.iterations)]) == 1:
        return filled[0]
    return _gathered(np.sort(np.concatenate([block.iterations for block in blocks])), filled)


def _gathered(iterations: Iterations, blocks: Sequence[Block]) -> Block:
    pieces: dict[str, list[Curve]] = defaultdict(list)
    for block in blocks:
        for field, column in block.columns.items():
            pieces[field].append(Curve(block.iterations, *column))
    columns = {field: column_at(iterations, own) for field, own in pieces.items()}
    return Block(iterations, {n: c for n, c in columns.items() if c.texts or c.is_number.any()})


def are_ints(numbers: Floats) -> Flags:
    """Which a `Result` has as ints, since their text has neither a point nor an exponent."""
    return (np.trunc(numbers) == numbers) & (np.abs(numbers) < 1e16)  # type: ignore[no-any-return]


def values_of(field: str, column: Column, lacking: Any) -> list[Any]:
    """Each row's value as a `Result` has it."""
    cells = np.empty(len(column.numbers), object)
    cells.fill(lacking)
    cells[column.is_number] = column.numbers[column.is_number]
    is_int = are_ints(column.numbers)
    cells[is_int] = column.numbers[is_int].astype(np.int64)
    values: list[Any] = cells.tolist()
    for row, text in column.texts.items():
        values[row] = text if field == ":status" else [] if text == "[]" else parse(text)
    return values

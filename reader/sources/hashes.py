"""Result hashes turned into results and columns. Pure."""

from collections.abc import Mapping, Sequence

import numpy as np

from runfold.core.limits import MAX_WHOLE
from runfold.core.result import Result
from runfold.core.stored.text import render
from runfold.history.rows import Rows
from runfold.reader.sources.blocks import block_of
from runfold.reader.sources.values import Block, Column, Selects

Hash = dict[bytes, bytes]  # As Redis gives it.


def as_result(stored: Mapping[bytes, bytes], selects: Selects | None = None) -> Result | None:
    texts = {name.decode(): text.decode() for name, text in stored.items()}
    return result_of(texts, selects) if ":iteration" in texts else None


def result_of(texts: Mapping[str, str], selects: Selects | None = None) -> Result:
    if selects is not None:
        texts = {name: text for name, text in texts.items() if name[0] == ":" or selects(name)}
    return Result._from_hash(texts)


def as_block(hashes: Sequence[Hash], selects: Selects | None = None) -> Block:
    """An empty hash has no row."""
    present = {int(each[b":iteration"]): each for each in hashes if b":iteration" in each}
    return block_of([Rows.of_hashes(present).by_field()], selects)


def as_column(cells: Sequence[bytes | None]) -> Column:
    """From one field of many hashes. A cell is None where its hash lacks the field."""
    numbers, texts = {}, {}
    for row, cell in enumerate(cells):
        if cell is not None:
            try:
                numbers[row] = float(cell)
            except ValueError:
                texts[row] = cell.decode()
    column = Column(np.full(len(cells), np.nan), np.zeros(len(cells), bool), texts)
    rows = np.fromiter(numbers, np.intp)
    column.numbers[rows], column.is_number[rows] = list(numbers.values()), True
    for row in np.flatnonzero(np.abs(column.numbers) > MAX_WHOLE).tolist():
        if (text := (cells[row] or b"").decode()) != render(numbers[row]):
            texts[row] = text
    return column

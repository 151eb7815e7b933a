"""Result hashes, as Redis gives them, turned into results and columns. Pure."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from runfold.core.result import Result
from runfold.reader.sources.values import Column

Hash = dict[bytes, bytes]


def as_result(
    stored: Mapping[bytes, bytes], selects: Callable[[str], bool] | None = None
) -> Result | None:
    if b":iteration" not in stored:
        return None
    texts = {name.decode(): text.decode() for name, text in stored.items()}
    if selects is not None:
        texts = {name: text for name, text in texts.items() if name[0] == ":" or selects(name)}
    return Result._from_hash(texts)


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
    return column

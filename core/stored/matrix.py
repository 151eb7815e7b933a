"""A square matrix of counts, which is stored without its zeros once it is large.

ImageNet's confusion matrix has a million cells, and about one in a hundred is not 0.
"""

import json
from typing import Any, NamedTuple

MOST_ROWS = 2_048  # A reader's plain list of this size takes 34 MB.
# No mapping of a user's is written with this letter escaped, so none can be mistaken for a matrix.
SPARSE_START = '{"m\\u0061trix":'

_DENSE_UP_TO = 100
_COMPACT = json.JSONEncoder(separators=(",", ":")).encode


class Matrix(NamedTuple):
    """The cells that are not 0."""

    size: int
    rows: list[int]
    columns: list[int]
    counts: list[int]

    def tolist(self) -> list[list[int]]:
        cells = [[0] * self.size for _ in range(self.size)]
        for row, column, count in zip(self.rows, self.columns, self.counts, strict=True):
            cells[row][column] = count
        return cells

    def text(self) -> str:
        if self.size <= _DENSE_UP_TO:
            return _COMPACT(self.tolist())
        cells = _COMPACT({"rows": self.rows, "columns": self.columns, "counts": self.counts})
        return f"{SPARSE_START}{self.size},{cells[1:]}"


def parse_sparse(text: str) -> list[list[int]]:
    return Matrix(*json.loads(text).values()).tolist()


def expanded(value: Any) -> Any:
    """A field's value as a reader would get it."""
    return value.tolist() if type(value) is Matrix else value

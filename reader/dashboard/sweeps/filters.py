"""The runs that a line of text asks for, such as `sweep-* lr<0.01 state!=failed`. Pure."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from runfold.core.stored.text import parse
from runfold.reader.dashboard.sweeps.cells import (
    GROUP,
    SETTING,
    TAGS,
    Cell,
    Columns,
    Row,
    UnknownNameError,
    cell_of,
)
from runfold.reader.patterns import Patterns

_Test = Callable[[Row], bool]

_WORD = r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|[^\s<>=!]|!(?!=))+"""
_TERM = re.compile(rf"({_WORD})(?:\s*(<=|>=|!=|==|[<>=])\s*({_WORD})?)?|\S+")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OF_PYTHON = {"True": "true", "False": "false", "None": "null"}
_QUOTES = str.maketrans("“”‘’", "\"\"''")  # As a phone's keyboard types them.


def matching(rows: Sequence[Row], text: str, columns: Columns) -> list[Row]:
    """The rows that pass every term. Raises ValueError for a term that no run at all could."""
    tests = [_test(term, rows, columns) for term in _TERM.finditer(text.translate(_QUOTES))]
    return [row for row in rows if all(test(row) for test in tests)]


def _test(term: re.Match[str], rows: Sequence[Row], columns: Columns) -> _Test:
    name, sign, typed = term.groups()
    if sign is None:
        return _search(_unquoted(term[0]), rows)
    # Runs are often named after their settings, as `lr=0.1_seed=2` is.
    if sign == "=" and not _is_column(name, columns) and any(term[0] in r.name for r in rows):
        return _search(term[0], rows)
    column = columns.find(_unquoted(name))
    if typed is None:
        raise ValueError(f"{name}{sign} needs a value")
    if sign in _ORDERINGS:
        return _comparison(column, sign, typed)
    wanted = _typed_cell(typed) if _is_typed(column) else Cell(_unquoted(typed))

    def is_equal(row: Row) -> bool:
        return any(_are_equal(cell, wanted) for cell in _cells(row, column))

    if sign == "!=":
        return lambda row: not is_equal(row)
    if not any(map(is_equal, rows)):
        known = sorted({cell for row in rows for cell in _cells(row, column)}, key=Cell.order)
        texts = [cell.text for cell in known]
        others = f"it is {', '.join(texts)}" if 0 < len(texts) <= 8 else ""
        problem = f"no run has {name}={typed}"
        raise (
            ValueError(f"{problem}; {others}")
            if others
            else UnknownNameError(problem, typed, texts)
        )
    return is_equal


def _search(text: str, rows: Sequence[Row]) -> _Test:
    """A pattern is for a whole name. Other text may be anywhere in a name or a label."""
    pattern, folded = Patterns([text]), text.casefold()

    def is_found(row: Row) -> bool:
        labels = (cell.text for c in (GROUP, TAGS, ":notes") if (cell := row.cell(c)))
        return pattern.matches(row.name) or any(folded in t.casefold() for t in (row.name, *labels))

    if not any(map(is_found, rows)):
        known = [*(row.name for row in rows), *(tag for row in rows for tag in row.tags)]
        raise UnknownNameError(f"no run matches {text!r}", text.strip("*?"), known)
    return is_found


def _comparison(column: str, sign: str, typed: str) -> _Test:
    if (limit := _typed_cell(typed).number) is None:
        raise ValueError(f"{sign} needs a number, not {typed}")

    def passes(row: Row) -> bool:
        cell = row.cell(column)
        return cell is not None and cell.number is not None and _ORDERINGS[sign](cell.number, limit)

    return passes


def _is_column(name: str, columns: Columns) -> bool:
    with suppress(UnknownNameError):
        return bool(columns.find(_unquoted(name)))
    return False


def _is_typed(column: str) -> bool:
    """Whether its texts tell a word from a number, as those of a name or a tag need not."""
    return column.startswith(SETTING) or not column.startswith(":")


def _cells(row: Row, column: str) -> list[Cell]:
    if column == TAGS:
        return list(map(Cell, row.tags))
    return [cell] if (cell := row.cell(column)) else []


def _are_equal(cell: Cell, wanted: Cell) -> bool:
    return cell.text == wanted.text or (wanted.number is not None and cell.number == wanted.number)


def _typed_cell(typed: str) -> Cell:
    if (text := _unquoted(typed)) != typed:
        return cell_of(text)
    for read in (int, float, parse):
        with suppress(ValueError):
            return cell_of(read(_OF_PYTHON.get(typed, typed)))
    return cell_of(typed)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text

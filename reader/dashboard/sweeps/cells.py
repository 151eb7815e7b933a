"""The columns of the runs' table, and a run's cell in each. Pure.

A column's id is a metric's field, such as `loss` or `loss:best_min`, or else starts with a colon,
as no key does: `:state`, `:config/lr`.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runfold.core.stored.text import render
from runfold.reader.comparing.choosing import natural_order
from runfold.reader.comparing.summaries import settings_of
from runfold.reader.wording import did_you_mean

NAME, STATE, ITERATION, UPDATED = ":name", ":state", ":iteration", ":updated"
GROUP, TAGS = ":group", ":tags"
ABOUT = {
    NAME: "Run",
    STATE: "State",
    ITERATION: "Iteration",
    UPDATED: "Last result",
    ":workers": "Workers",
    GROUP: "Group",
    TAGS: "Tags",
    ":notes": "Notes",
    ":command": "Command",
    ":commit": "Commit",
}
SETTING = ":config/"
EXTREMES = {":best_min": "lowest", ":best_max": "highest"}
NOT_SET = "not set"

_NOT_WORDS = frozenset({"", "true", "false", "null", "–", NOT_SET})


class UnknownNameError(ValueError):
    """A column, pattern or value that no run has. The message names those that are near."""

    def __init__(self, problem: str, typed: str = "", known: Iterable[str] = ()) -> None:
        hint = did_you_mean(typed, list(dict.fromkeys(known)))
        super().__init__(f"{problem}; {hint}" if hint else problem)


class Cell(NamedTuple):
    """A value. Its text is exact, and differs from that of every other value."""

    text: str
    number: float | None = None  # An int stays one, so that any two compare exactly.

    @property
    def is_finite(self) -> bool:
        return self.number is not None and abs(self.number) < math.inf

    def order(self) -> tuple[Any, ...]:
        """Numbers by size, and then texts, with `run-2` before `run-10`."""
        if self.is_finite:
            return 0, self.number
        return 1, natural_order(self.text.casefold()), self.text


@dataclass(frozen=True)
class Row:
    """One run."""

    name: str
    cells: Mapping[str, Cell]  # Of `ABOUT` and of its settings, by column.
    metrics: Mapping[str, float]  # By column. They are too many to make a cell of each.
    tags: tuple[str, ...] = ()
    health: Mapping[str, Any] = field(default_factory=dict)  # For the page to word.

    def cell(self, column: str) -> Cell | None:
        if column.startswith(":"):
            return self.cells.get(column)
        return cell_of(self.metrics[column]) if column in self.metrics else None

    def has_diverged(self, column: str) -> bool:
        """Whether the column is the lowest or highest of a key that has ended in NaN or ±inf."""
        key, which = split_metric(column)
        return which != "last" and not math.isfinite(self.metrics.get(key, 0))


def cell_of(value: object) -> Cell:
    """Text has quotes where it could pass for anything else, which tells `"1"` from 1."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Cell(render(value), value)
    if isinstance(value, str) and _is_word(value):
        return Cell(value)
    return Cell(render(value))


def setting_cells(config: Mapping[str, Any]) -> dict[str, Cell]:
    return {SETTING + name: cell_of(value) for name, value in settings_of(config)}


def _is_word(text: str) -> bool:
    with suppress(ValueError):
        float(text)
        return False
    is_plain = text.isprintable() and text == text.strip()
    return is_plain and text not in _NOT_WORDS and not text.startswith(('"', "[", "{"))


def title_of(column: str) -> str:
    return ABOUT.get(column) or column.removeprefix(SETTING)


def split_metric(column: str) -> tuple[str, str]:
    """Its key, and which of the key's values it has: `last`, `lowest` or `highest`."""
    for suffix, which in EXTREMES.items():
        if column.endswith(suffix):
            return column.removesuffix(suffix), which
    return column, "last"


class Columns:
    """Those that any of the runs has."""

    def __init__(self, rows: Iterable[Row]) -> None:
        cells: dict[str, Any] = {}
        metrics: dict[str, Any] = {}
        for row in rows:
            cells.update(row.cells)
            metrics.update(row.metrics)
        self.settings = [column for column in cells if column.startswith(SETTING)]
        self.keys = sorted(c for c in metrics if split_metric(c)[1] == "last")
        # Of two with one name the later stands, so an id always means its own column.
        self._by_name = {
            "tag": TAGS,
            **{column[1:]: column for column in (*ABOUT, *self.settings)},
            **{title_of(column): column for column in self.settings},
            **{column: column for column in (*metrics, *ABOUT, *self.settings)},
        }

    def find(self, typed: str) -> str:
        """The column for an id, or for a name as it is typed: `optim.lr`, `config/lr`, `state`."""
        if column := self._by_name.get(typed) or self._by_name.get(typed.replace(".", "/")):
            return column
        name = typed.removeprefix(":").removeprefix(SETTING[1:])
        known = [*map(title_of, self.settings), *self.keys, *(column[1:] for column in ABOUT)]
        raise UnknownNameError(f"no run has a setting or key {name!r}", name, known)

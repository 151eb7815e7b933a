"""The table of runs, as the page shows it: filtered, grouped and sorted. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from runfold.core.stored.text import render
from runfold.reader.comparing import statistics
from runfold.reader.dashboard.sweeps import variety
from runfold.reader.dashboard.sweeps.cells import (
    ABOUT,
    EXTREMES,
    GROUP,
    ITERATION,
    NAME,
    SETTING,
    STATE,
    TAGS,
    UPDATED,
    Cell,
    Columns,
    Row,
    UnknownNameError,
    cell_of,
    split_metric,
    title_of,
)
from runfold.reader.dashboard.sweeps.effects import effects
from runfold.reader.dashboard.sweeps.filters import matching

_USUAL_SETTINGS, _USUAL_KEYS = 6, 3
_MOST_AXES = 24

_Sorted = TypeVar("_Sorted")


@dataclass(frozen=True)
class TableQuery:
    """What the page's address says of the table. Columns may be named as people type them."""

    where: str = ""
    columns: Sequence[str] = field(default_factory=list)  # With none, the runs decide.
    by: Sequence[str] = field(default_factory=list)
    sort: str = ""
    descending: bool = False
    metric: str | None = None  # To set against the settings. Empty for the likeliest.

    @property
    def needs_extremes(self) -> bool:
        named = self.where, self.sort, self.metric or "", *self.columns
        return any(suffix in text for text in named for suffix in EXTREMES)


def table(everything: Sequence[Row], query: TableQuery) -> dict[str, Any]:
    """A name that no run has is among its `problems`, and the rest of the query still holds."""
    known, problems = Columns(everything), []

    def found(names: Sequence[str]) -> list[str]:
        columns = []
        for name in filter(None, names):
            try:
                columns.append(known.find(name))
            except UnknownNameError as error:
                problems.append(str(error))
        return list(dict.fromkeys(columns))

    try:
        rows = matching(everything, query.where, known)
    except ValueError as error:
        rows = []
        problems.append(str(error))
    differing, swept = variety.differing(rows), variety.swept(rows)
    keys = variety.telling_keys(rows)
    sort = next(iter(found([query.sort])), None)
    by = [variety.SEEDS] * (variety.SEEDS in query.by)
    by += found([name for name in query.by if name != variety.SEEDS])
    shown = found(query.columns) if query.columns else _usual_columns(rows, swept, keys)
    # At the end of the row, the column that explains the order could be off the screen.
    lead = [sort] if sort and sort not in shown else []
    shown = [column for column in (*lead, *shown) if column not in (NAME, STATE)]
    if sort:
        rows = _in_order(rows, lambda r: (r.cell(sort), r.has_diverged(sort)), query.descending)
    answer = {
        "total": len(everything),
        "columns": list(map(_heading, shown)),
        "sort": sort,
        "by": by,
        "runs": [_line(row, shown) for row in rows],
        "groups": _groups(rows, by, shown, sort, query.descending) if by else None,
        "choices": {
            "about": [_heading(column) for column in ABOUT if column not in (NAME, STATE)],
            "settings": list(map(_heading, dict.fromkeys(differing + known.settings))),
            "differing": len(differing),
            "keys": known.keys,
        },
        "problems": problems,
    }
    if query.metric is not None:
        # The metric that the table is sorted by is the one that its reader cares about.
        likely = [c for c in (*found([query.metric]), sort, *shown, *keys) if c and c[0] != ":"]
        answer["effects"] = effects(rows, swept[:_MOST_AXES], likely[0]) if likely else None
        answer["more_settings"] = max(0, len(swept) - _MOST_AXES)
    return answer


def groups(rows: Sequence[Row], by: Sequence[str]) -> dict[str, Any]:
    """The groups that overlaid runs fall into, and what else they could be grouped by."""
    answer = table(rows, TableQuery(columns=[NAME], by=by))
    if by and not answer["by"]:  # The runs are still to be seen, each by itself.
        answer["groups"] = [{"name": row.name, "runs": [row.name]} for row in rows]
    return {name: answer[name] for name in ("groups", "by", "choices", "problems")}


def _usual_columns(rows: Sequence[Row], swept: list[str], keys: list[str]) -> list[str]:
    settings = swept or Columns(rows[:1]).settings * (len(rows) == 1)
    labels = [column for column in (GROUP, TAGS) if any(row.cell(column) for row in rows)]
    return [*settings[:_USUAL_SETTINGS], *keys[:_USUAL_KEYS], ITERATION, UPDATED, *labels]


def _heading(column: str) -> dict[str, str]:
    if column.startswith(":"):
        kind = "setting" if column.startswith(SETTING) else "about"
        return {"id": column, "title": title_of(column), "kind": kind}
    key, which = split_metric(column)
    return {"id": column, "title": key, "kind": "metric", "which": which}


def _line(row: Row, columns: Sequence[str]) -> dict[str, Any]:
    cells = [None if (cell := row.cell(column)) is None else cell.text for column in columns]
    diverged = list(filter(row.has_diverged, columns))
    return {"run": row.name, "cells": cells, "diverged": diverged, "tags": row.tags, **row.health}


def _in_order(
    items: Sequence[_Sorted], judge: Callable[[_Sorted], tuple[Cell | None, bool]], descending: bool
) -> list[_Sorted]:
    """Either way numbers come first, then those of runs that diverged, NaNs, and lacking a cell.

    `judge` gives an item's cell, and whether it has diverged.
    """
    ranked, spoiled, lacking = [], [], []
    for item in items:
        own, has_diverged = judge(item)
        if own is None:
            lacking.append(item)
        elif own.number is not None and not own.is_finite:
            spoiled.append(item)
        else:
            ranked.append((own.order(), has_diverged, item))
    ranked.sort(key=lambda each: each[0], reverse=descending)
    ranked.sort(key=lambda each: each[1])
    return [item for *_, item in ranked] + spoiled + lacking


def _groups(
    rows: Sequence[Row], by: list[str], shown: list[str], sort: str | None, descending: bool
) -> list[dict[str, Any]]:
    found = variety.grouped(rows, by)
    if sort:
        found = _in_order(found, lambda g: (_shared(g, sort), _has_diverged(g, sort)), descending)
    return [
        {
            "name": group.name,
            "runs": [row.name for row in group.rows],
            "cells": [_group_cell(group, column) for column in shown],
            "diverged": [column for column in shown if _has_diverged(group, column)],
            "shorter": _count_shorter(group.rows),
        }
        for group in found
    ]


def _shared(group: variety.Group, column: str) -> Cell | None:
    """A metric's mean, or else the cell that all of the group's runs have."""
    if column == NAME:
        return Cell(group.name)
    if not column.startswith(":"):
        values = _values(group, column)
        return cell_of(statistics.mean(values)) if values else None
    first, *others = (row.cell(column) for row in group.rows)
    return first if first and all(each and each.text == first.text for each in others) else None


def _group_cell(group: variety.Group, column: str) -> dict[str, Any] | None:
    if (cell := _shared(group, column)) is None:
        return None
    if column.startswith(":"):
        return {"text": cell.text}
    values = _values(group, column)
    ends = statistics.interval(values) if cell.is_finite else None
    return {"text": cell.text, "runs": len(values), "interval": ends and list(map(render, ends))}


def _has_diverged(group: variety.Group, column: str) -> bool:
    return any(row.has_diverged(column) for row in group.rows)


def _values(group: variety.Group, column: str) -> list[float]:
    return [row.metrics[column] for row in group.rows if column in row.metrics]


def _count_shorter(rows: Sequence[Row]) -> int:
    """Of those that have finished: a state says more of the others."""
    reached = [(cell.number or 0) if (cell := row.cell(ITERATION)) else -1 for row in rows]
    is_finished = (row.cell(STATE) == Cell("finished") for row in rows)
    furthest = max(reached)
    return sum(is_so and own < furthest for is_so, own in zip(is_finished, reached, strict=True))

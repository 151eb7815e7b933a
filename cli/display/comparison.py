"""A comparison of runs, as a table and a verdict."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import (
    ALARM,
    QUIET,
    WARNING,
    cell,
    console,
    number,
    print_block,
    table,
    value_cell,
)
from runfold.reader.comparing.ranking import Comparison, Row, is_ranked
from runfold.reader.comparing.scores import LACKING, NONFINITE, Measure
from runfold.reader.wording import some_of

_WORDS = {NONFINITE: "NaN or inf"}


def print_comparison(
    comparison: Comparison, measure: Measure, is_grouped: bool, only_finished: bool
) -> None:
    out, rows = console(), comparison.rows
    out.print(cell(_heading(measure), "bold"))
    out.print()
    print_block(_groups_table(rows) if is_grouped else _runs_table(rows))
    if remarks := list(_remarks(comparison, is_grouped, only_finished)):
        out.print()
    for remark in remarks:
        out.print(remark, soft_wrap=True)


def _heading(measure: Measure) -> str:
    which = f"{'best' if measure.is_best else 'last'} {measure.key}"
    if measure.at is not None:
        which += f" up to {measure.x or 'iteration'} {number(measure.at)}"
    return f"{which}, {'highest' if measure.is_max else 'lowest'} first"


def _runs_table(rows: list[Row]) -> Table:
    made = table("#", "run", "value", "marks", right=("#", "value"))
    for place, row in enumerate(rows, 1):
        marks = Text(", ").join(_mark(mark, "") for mark in row.marks)
        made.add_row(_rank(place, row), cell(row.name), _number(row.mean), marks)
    return made


def _groups_table(rows: list[Row]) -> Table:
    numbers = "runs", "mean", "95% interval", "IQM"
    made = table("#", "group", *numbers, "marks", right=("#", *numbers))
    for place, row in enumerate(rows, 1):
        has_interval = row.low is not None and is_ranked(row)
        made.add_row(
            _rank(place, row),
            cell(row.name),
            f"{row.runs:,}",
            _number(row.mean),
            Text.assemble(_number(row.low), " to ", _number(row.high)) if has_interval else "",
            _number(row.iqm),
            Text(", ").join(_mark(mark, f"{len(runs):,} ") for mark, runs in row.marks.items()),
        )
    return made


def _rank(place: int, row: Row) -> str:
    return str(place) if is_ranked(row) else "-"


def _number(value: float | None) -> Text:
    return Text() if value is None else value_cell(value, 4)


def _mark(mark: str, count: str) -> Text:
    return Text(count + _WORDS.get(mark, mark), ALARM if mark in ("failed", NONFINITE) else WARNING)


def _remarks(comparison: Comparison, is_grouped: bool, only_finished: bool) -> Iterator[Text]:
    rows = comparison.rows
    if not is_ranked(rows[0]):
        yield Text("None has a finite value, so none is first.", WARNING)
    elif comparison.p is not None:
        verdict = "tells" if comparison.separated else "does not tell"
        yield Text(f"Welch's test {verdict} the first two apart (p = {comparison.p:.2g}).")
    elif is_grouped and len(rows) > 1 and is_ranked(rows[1]):
        yield Text("Welch's test needs two runs in each of the first two groups.")
    marked: dict[str, list[str]] = {}
    for row in rows:
        for mark, runs in row.marks.items():
            marked.setdefault(mark, []).extend(runs)
    for mark, runs in marked.items() if is_grouped else ():
        yield Text.assemble(_mark(mark, ""), ": ", cell(some_of(runs)))
    if marked.keys() - {LACKING, NONFINITE}:
        if only_finished:
            yield Text("Unfinished and shorter runs are left out of the numbers.", QUIET)
        elif any(run in row.values for row in rows for own in row.marks.values() for run in own):
            yield Text("Marked runs count too; --only-finished leaves them out.", QUIET)
    if comparison.varying:
        yield cell(f"Within a group, runs differ in {some_of(comparison.varying)}.", QUIET)

"""Each worker's own values of one result."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import QUIET, cell, table, value_cell
from runfold.core.result import Result

_MOST_COLUMNS = 8


def by_worker_table(
    result: Result, by_key: Mapping[str, Mapping[str, Any]], workers: list[str]
) -> Table:
    """A column for each of a few workers. Many share one cell, which wraps."""
    has_columns = len(workers) <= _MOST_COLUMNS
    headers = [f"worker {each}" for each in workers] if has_columns else ["by worker"]
    rows = table("metric", "value", *headers, right=["value", *(headers if has_columns else ())])
    for key, values in by_key.items():
        own = {worker: value_cell(value, longest=24) for worker, value in values.items()}
        if has_columns:
            cells = [own.get(worker, Text()) for worker in workers]
        else:
            pairs = (Text.assemble(cell(worker, QUIET), "=", text) for worker, text in own.items())
            cells = [Text("  ").join(pairs)]
        rows.add_row(cell(key), value_cell(result[key], longest=24), *cells)
    return rows

"""Several runs in one export: a table says whose each row is, and a folder has one for each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runfold.core.stored.folders import run_folder
from runfold.core.stored.text import render
from runfold.reader.comparing.summaries import RunSummary, fields_of, settings_of
from runfold.reader.export.sink import RUN, Row
from runfold.reader.sources.values import Block, Column


def labels_of(runs: Sequence[RunSummary]) -> Iterator[Row]:
    """For each run, what a table adds to its rows. A metric's key never gives way to a setting."""
    keys = {name for run in runs for name in fields_of(run)}
    for run in runs:
        settings = settings_of(run.config, "config/")
        yield {RUN: run.name, **{f":{n}" if n in keys else n: value for n, value in settings}}


def labelled(rows: Iterator[Row | Block], labels: Mapping[str, Any]) -> Iterator[Row | Block]:
    for each in rows:
        if isinstance(each, Block):
            more = {name: _repeated(value, len(each.iterations)) for name, value in labels.items()}
            yield Block(each.iterations, {**each.columns, **more})
        else:
            yield {**labels, **each}


def folder_name(run: str) -> str:
    """Safe whatever the run is called, and different for different runs."""
    return run_folder(run).removeprefix("run=")


def _repeated(value: Any, rows: int) -> Column:
    if type(value) is float or (type(value) is int and abs(value) <= 2**53):
        return Column(np.full(rows, float(value)), np.ones(rows, bool), {})
    texts = dict.fromkeys(range(rows), render(value))
    return Column(np.full(rows, np.nan), np.zeros(rows, bool), texts)

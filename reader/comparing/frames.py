"""Many runs as pandas frames."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runfold.reader.comparing.summaries import RunSummary, settings_of
from runfold.reader.sources.blocks import values_of
from runfold.reader.sources.interface import RunSource, StoredRun

_PAGE = 50_000


def summary_frame(pandas: Any, runs: Sequence[RunSummary]) -> Any:
    columns: dict[str, Any] = {
        "state": [run.state for run in runs],
        ":iteration": [math.nan if run.iteration is None else run.iteration for run in runs],
        ":group": [run.record.group for run in runs],
        ":tags": [run.record.tags for run in runs],
    }
    configs = [dict(settings_of(run.config, "config/")) for run in runs]
    for name in dict.fromkeys(name for config in configs for name in config):
        columns[name] = _exact(pandas, [config.get(name, math.nan) for config in configs])
    keys = sorted({key for run in runs for key in run.last})
    for key in keys:
        columns[_free(key, columns)] = [run.last.get(key, math.nan) for run in runs]
        for suffix, part in ((":best_min", "lowest"), (":best_max", "highest")):
            values = [getattr(run, part).get(key, math.nan) for run in runs]
            columns[_free(key + suffix, columns)] = values
    frame = pandas.DataFrame(columns)
    frame.index = pandas.Index([run.name for run in runs], name="run", dtype=object)
    return frame


def history_frame(
    pandas: Any, source: RunSource, runs: Sequence[RunSummary], keys: Sequence[str]
) -> Any:
    """A row for each run and iteration that has any of the keys."""
    pages = [(run.name, page) for run in runs for page in _pages(source.run(run.name), keys)]
    names = np.array([name for name, _ in pages], object)
    columns = {"run": np.repeat(names, [len(page[0]) for _, page in pages])}
    for at, name in enumerate(["iteration", *keys]):
        parts = (page[at] for _, page in pages)
        columns[_free(name, columns)] = np.concatenate([np.empty(0, np.int64), *parts])
    return pandas.DataFrame(columns)


def _pages(run: StoredRun, keys: Sequence[str]) -> list[list[Any]]:
    """In each, the iterations and then each key's values."""
    iterations, pages = run.iterations(), []
    for start in range(0, len(iterations), _PAGE):
        page = iterations[start : start + _PAGE]
        columns, kept = run.columns(page, keys), np.zeros(len(page), bool)
        arrays: list[Any] = [page]
        for key in keys:
            column, values = columns[key], columns[key].numbers
            if column.texts:
                values = np.fromiter(values_of(key, column, math.nan), object)
            if key[0] != ":":  # Every result has those.
                kept |= column.is_number
                kept[list(column.texts)] = True
            arrays.append(values)
        pages.append([each[kept] for each in arrays])
    return pages


def _exact(pandas: Any, values: list[Any]) -> Any:
    """Beside a NaN, pandas would round a 64-bit seed to a float."""
    has_large = any(type(value) is int and abs(value) > 2**53 for value in values)
    return pandas.Series(values, dtype=object) if has_large else values


def _free(name: str, columns: dict[str, Any]) -> str:
    """A key may be called `state`, or anything else that a column is."""
    while name in columns:
        name += ":value"
    return name

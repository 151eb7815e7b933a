"""A history that can be taken away, and what DuckDB alone finds in one."""

import json
import os
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import duckdb

from runfold.aggregator.tiers import job
from runfold.core.stored.folders import prefix_folder, run_folder


class Mount:
    """The history lies behind a link, so that it can go and come at once."""

    def __init__(self, folder):
        (folder / "store").mkdir(parents=True)
        (folder / "file").touch()  # No folder can be made in it.
        self._link = folder / "mount"
        self._link.symlink_to("store")
        self.history = self._link / "history"

    @contextmanager
    def away(self):
        self._point_at("file")
        try:
            yield
        finally:
            self._point_at("store")

    def _point_at(self, target):
        draft = self._link.with_name("link")
        draft.symlink_to(target)
        draft.rename(self._link)


def in_turn(monkeypatch):
    """An aggregator's work on files is done at once, so that a seed decides what happens."""

    def start(work):
        done = Future()
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)
        return done

    monkeypatch.setattr(job, "start", start)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def folder_of(settings, run):
    return Path(settings.history_address.path, prefix_folder(settings.prefix), run_folder(run))


def queried(settings, run, table="results"):
    """Iteration → field → value or, in a table of workers' values, worker → value."""
    folder, found = folder_of(settings, run) / table, {}
    if not any(folder.glob("*.parquet")):
        return found
    worker = "worker" if table.endswith("workers") else "NULL"
    query = f"SELECT iteration, field, {worker}, value, text FROM '{folder}/*.parquet'"
    for iteration, field, name, number, text in _database().execute(query).fetchall():
        fields = found.setdefault(iteration, {})
        cells, key = (fields, field) if name is None else (fields.setdefault(field, {}), name)
        assert key not in cells, f"the files have {field} of iteration {iteration} twice"
        cells[key] = number if text is None else json.loads(text)
    return found


@cache
def _database():
    return duckdb.connect(config={"threads": 1})

"""Finished runs written straight into a history, for sweeps and curves too large to log."""

import json
import time

import numpy as np
import pyarrow as pa

from runfold.config.history import HistoryAddress
from runfold.core.stored.extremes import EXTREMES_FIELD, Extremes
from runfold.core.stored.keys import LAYOUT_VERSION, RunKeys, runs_key
from runfold.core.stored.records import Process, RunState
from runfold.core.stored.text import render
from runfold.core.stored.tiers import MARK_FIELD, HistoryMark
from runfold.core.stored.tree import Attempt, Start, Tree
from runfold.history.folder import History
from runfold.history.names import RESULTS
from runfold.history.rows import Rows
from runfold.history.writing import Edit

_ROWS_AT_ONCE = 2_000_000
_TEXTS = {":status": '"complete"', ":missing": "[]"}


def write_run(folder, name, curves, config=None, client=None):
    """Each of `curves` becomes a `mean` with its three fields, from iteration 0 on.

    With a `client`, Redis gets the run's small keys too, as when all its results have left.
    """
    address, count = HistoryAddress.parse(str(folder)), len(next(iter(curves.values())))
    columns = _columns(curves, count)
    writer = History(address, "runfold").writer(name)
    step = _ROWS_AT_ONCE // len(columns)
    for start in range(0, count, step):
        iterations = np.arange(start, min(start + step, count))
        writer.stage({RESULTS: Edit(iterations, _rows(columns, iterations))})
    hashes = _small_hashes(columns, count, config)
    hashes["meta"][EXTREMES_FIELD.encode()] = _extremes(curves, count)
    manifest = writer.save({}, hashes=hashes)
    if client:
        keys = RunKeys("runfold", name)
        mark = HistoryMark(address.url, manifest.origin, manifest.serial, count - 1, "", False)
        pipe = client.pipeline(transaction=False)
        pipe.hset(keys.meta, mapping=hashes["meta"] | {MARK_FIELD: mark.pack()})
        pipe.hset(keys.processes, mapping=hashes["processes"])
        pipe.hset(keys.current.latest, mapping=hashes["latest"])
        notice = {"v": 1, "kind": "result", "iteration": count - 1}
        pipe.xadd(keys.notices, {"data": json.dumps(notice)})
        pipe.zadd(runs_key(keys.prefix), {name: 0})
        pipe.execute()


def _columns(curves, count):
    ones = np.ones(count)
    columns = {":iteration": np.arange(count) * 1.0, ":workers": ones, ":expected": ones}
    columns |= {":revision": 0 * ones, ":attempt": 0 * ones}
    columns[":time"] = time.time() - 3600 - count + np.arange(count)
    for key, values in curves.items():
        values = np.asarray(values, float)
        columns |= {key: values, f"{key}:pooled": values, f"{key}:count": ones}
    return columns


def _rows(columns, iterations):
    fields, count = [*columns, *_TEXTS], len(iterations)
    numbers = pa.array(np.concatenate([values[iterations] for values in columns.values()]))
    texts = [pa.repeat(text, count) for text in _TEXTS.values()]
    cells = {
        "value": pa.concat_arrays([numbers, pa.nulls(count * len(texts), pa.float64())]),
        "text": pa.concat_arrays([pa.nulls(len(numbers), pa.string()), *texts]),
    }
    codes = np.arange(len(fields), dtype=np.int32).repeat(count)
    return Rows(fields, codes, np.tile(iterations, len(fields)), pa.table(cells))


def _extremes(curves, count):
    """Only the iterations at which some curve is lowest or highest decide them."""
    deciding = {int(pick(own)) for own in curves.values() for pick in (np.argmin, np.argmax)}
    results = {n: {key: render(float(own[n])) for key, own in curves.items()} for n in deciding}
    extremes = Extremes()
    extremes.cover(0, count - 1, results)
    return extremes.pack()


def _small_hashes(columns, count, config):
    began, ended = columns[":time"][[0, -1]].tolist()
    process = Process("0", False, began, None, None, None, 0, began, ended, ended, ended, count - 1)
    process.name, process.world_size = "process", 1
    latest = {field: render(values.item(-1)) for field, values in columns.items()}
    latest |= {":status": "complete", ":missing": "[]"}
    meta = {
        b"layout": b"%d" % LAYOUT_VERSION,
        b"state": RunState(reached=count - 1, highest=count - 1, published=count).pack(),
        b"tree": Tree([Attempt(config="config")], [Start(0, began, 1)]).pack(),
        b"config": render(config or {}).encode(),
    }
    return {
        "meta": meta,
        "latest": {field.encode(): text.encode() for field, text in latest.items()},
        "processes": {b"process": process.pack()},
    }

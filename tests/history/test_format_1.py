"""A history of format 1. If one of these fails, mend the code, never the fixture."""

import json
import shutil
from pathlib import Path

import duckdb
import pytest

from runfold import Reader

FIXTURE = Path(__file__).parents[1] / "fixtures" / "history-1"


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    return Path(shutil.copytree(FIXTURE, tmp_path / "history"))


def curve(reader, key):
    return {each.iteration: each[key] for each in reader.history() if key in each}


def test_it_reads_with_no_server(history):
    now, before = (Reader("golden", url=history.as_uri(), attempt=n) for n in (None, 0))
    assert curve(now, "loss") == {0: 0.5, 1: 1.5, 2: 2.5, 3: 35, 4: 45}
    assert list(curve(now, "steps").values()) == [2, 4, 6, 26, 46]
    assert list(curve(before, "steps").values()) == [2, 4, 6, 8, 10, 12]
    assert (now.config(), before.config(), now.latest()["note"]) == ({"scale": 10}, {"scale": 1}, 7)
    assert now.by_worker(3, "loss") == {"0": 30, "1": 40}
    assert before.by_worker(3, "loss") == {"0": 3, "1": 4}
    described = json.loads((history / "run=golden" / "run.json").read_text())
    assert [each["resume_from"] for each in described["attempts"]] == [None, 2]


def test_a_server_that_never_had_it_resumes_it_with_its_totals(history, own_server, own_rig):
    own_server.start()
    own_rig.run = "golden"
    [worker] = own_rig.ranks(1, resume_from=1)
    worker.log_value("steps", 100, reduce="lifetime_sum")
    worker.flush(2)
    reader = own_rig.drain(history=history)
    assert (curve(reader, "steps"), reader.latest()["note"]) == ({0: 2, 1: 4, 2: 104}, 7)
    assert list(curve(own_rig.reader(attempt=1), "steps").values()) == [2, 4, 6, 26, 46]
    query = "SELECT iteration, value FROM '{}/*.parquet' WHERE field = 'steps' ORDER BY 1"
    for table, rows in {
        "results": [(0, 2), (1, 4), (2, 104)],
        "attempts/0/results": [(2, 6), (3, 8), (4, 10), (5, 12)],
        "attempts/1/results": [(3, 26), (4, 46)],
    }.items():
        assert duckdb.sql(query.format(history / "run=golden" / table)).fetchall() == rows

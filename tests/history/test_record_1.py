"""A stored record, edits and extremes. If one of these fails, mend the code, never the fixture."""

import json
import shutil
from pathlib import Path

import pytest

import runfold

FIXTURE = Path(__file__).parents[1] / "fixtures" / "record-1"
RECORD = {
    "group": "g",
    "tags": ["b", "c"],
    "notes": "edited",
    "command": "python train.py --token ***",
    "commit": "c0ffee",
    "dirty": True,
    "hosts": ["node7"],
    "versions": {"python": "3.11.0"},
}


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    return Path(shutil.copytree(FIXTURE, tmp_path / "history"))


def test_they_read_with_no_server_and_no_results(history):
    shutil.rmtree(history / "run=golden" / "results")
    [run] = runfold.runs(url=history.as_uri())
    assert run.record.as_dict() == RECORD
    assert json.loads((history / "run=golden" / "run.json").read_text())["record"] == RECORD
    assert [own["loss"] for own in (run.last, run.lowest, run.highest)] == [3, 1, 9]
    assert run.last["rare"] == run.lowest["rare"] == run.highest["rare"] == -7


def test_a_server_that_never_had_the_run_goes_on_from_them(history, own_server, own_rig):
    own_server.start()
    own_rig.run = "golden"
    [worker] = own_rig.ranks(1, resume_from=2, notes="again")
    worker.log_value("loss", 4)
    worker.flush(3)
    own_rig.drain(history=history)
    [run] = runfold.runs()
    assert (run.record.group, run.record.tags, run.record.notes) == ("g", ["b", "c"], "edited")
    assert [own["loss"] for own in (run.last, run.lowest, run.highest)] == [4, 2, 9]


def test_a_history_from_before_them_has_an_empty_record_and_its_extremes(monkeypatch):
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    [run] = runfold.runs(url=FIXTURE.with_name("history-1").as_uri())
    assert not any(run.record.as_dict().values())
    assert (run.lowest["loss"], run.highest["loss"], run.highest["note"]) == (0.5, 45, 7)

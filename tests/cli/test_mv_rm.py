"""Renaming and deleting a run that has a history."""

import pytest

import runfold as package
from support.commands import in_process
from support.delivery import flush_numbers, numbers
from support.histories import folder_of
from support.saved_runs import all_of, play_two_attempts


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


@pytest.fixture
def given(tmp_path):
    return {"history": tmp_path / "history", "redis_iterations": 2}


def finished(rig, run, **settings):
    rig.run = run
    with rig.producer(0, 1) as producer:
        flush_numbers(producer, range(5))
    rig.drain(**settings)


def keys_of(rig, run):
    return rig.client.keys(f"{rig.keys.prefix}:{{{run}}}:*")


def test_a_renamed_run_reads_the_same_and_goes_on(rig, runfold, given):
    play_two_attempts(rig, **given)
    before, settings = all_of(rig.url, attempts=[None, 0]), rig.settings(**given)
    assert runfold("mv", "run", "a/b", "--json").json() == {"run": "a/b", "was": "run"}
    assert all_of(rig.url, "a/b", [None, 0]) == before
    assert not keys_of(rig, "run") and not folder_of(settings, "run").exists()
    rig.run = "a/b"
    producer = rig.producer(0, 1, resume_from=1)
    producer.log_value("steps", 1, reduce="lifetime_sum")
    producer.flush(2)
    rig.drain(**given)
    files = package.Reader("a/b", url=settings.history_address.url)
    assert [each["steps"] for each in files.history()] == [20, 40, 41]


def test_mv_refuses_a_live_run_and_a_name_that_either_tier_has(rig, runfold, given):
    for name in ("saved", "listed", "run"):
        finished(rig, name, **given)
    rig.client.delete(*keys_of(rig, "saved"))
    rig.client.zrem(f"{rig.keys.prefix}:runs", "saved")
    for taken in ("saved", "listed", "run"):
        assert "already" in runfold("mv", "run", taken).error()
    assert "brace" in runfold("mv", "run", "{").error()
    assert "no run 'nothing'" in runfold("mv", "nothing", "new").error()
    assert numbers(rig.reader()) == [1, 2, 3, 4, 5] and not keys_of(rig, "saved")
    rig.producer(0, 1).flush(5)
    rig.send()
    assert "live" in runfold("mv", "run", "new").error()


def test_rm_deletes_both_tiers_and_a_run_that_only_history_has(rig, runfold, given, monkeypatch):
    settings = rig.settings(**given)
    for name in ("both", "saved", "other"):
        finished(rig, name, **given)
    assert runfold("rm", "both").status == 0  # The run says where its history is.
    assert not keys_of(rig, "both") and not folder_of(settings, "both").exists()
    rig.client.delete(*keys_of(rig, "saved"))
    rig.client.zrem(f"{rig.keys.prefix}:runs", "saved")
    monkeypatch.setenv("RUNFOLD_HISTORY", str(given["history"]))
    assert runfold("mv", "saved", "moved").status == runfold("rm", "moved").status == 0
    assert [each["run"] for each in runfold("runs", "--json").json()] == ["other"]


def test_neither_touches_the_folder_of_another_run_of_that_name(rig, runfold, given, monkeypatch):
    finished(rig, "run", **given)
    monkeypatch.setenv("RUNFOLD_HISTORY", str(given["history"]))
    for command in (["mv", "run", "new"], ["rm", "run"]):
        rig.client.delete(*keys_of(rig, "run") or ["nothing"])
        with monkeypatch.context() as patch:
            patch.delenv("RUNFOLD_HISTORY")
            finished(rig, "run")
        assert runfold(*command).status == 0
        assert not keys_of(rig, "run") and folder_of(rig.settings(), "run").exists()


def test_both_work_on_what_the_stand_in_has_left(runfold, monkeypatch, tmp_path):
    monkeypatch.delenv("RUNFOLD_URL")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("RUNFOLD_DATA_DIR", str(tmp_path / "data"))
    with package.local(tmp_path / "data") as url, package.Producer("run", url=url) as producer:
        flush_numbers(producer, range(2))
    assert runfold("mv", "run", "new").status == 0
    assert runfold("show", "new", "--json").json()[":iteration"] == 1
    assert runfold("rm", "new").status == 0
    assert runfold("runs", "--json").json() == []

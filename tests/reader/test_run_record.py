"""A run's record, from the workers to a reader."""

import json
import platform
import socket
from contextlib import closing

import numpy as np
import pytest

from runfold import Producer, Reader
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import SettingsError, load_settings
from runfold.reader.sources.opening import open_source
from support.commands import in_process
from support.histories import Mount, folder_of


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


@pytest.fixture
def history(tmp_path):
    return tmp_path / "history"


def labels_of(rig, **settings):
    record = record_of(rig, **settings)
    return record.group, record.tags, record.notes


def record_of(rig, url=None, **settings):
    with closing(open_source(load_settings(url=url or rig.url, **settings))) as source:
        return source.run(rig.run).record()


def work(producer, iterations=(0,), key="loss"):
    with producer:
        for iteration in iterations:
            producer.log_value(key, 1.0)
            producer.flush(iteration)


def test_the_labels_and_the_host_are_kept(rig):
    work(rig.producer(group="sweep", tags=["a", "<b>", "a"], notes="two\nlines"))
    rig.drain()
    record = record_of(rig)
    assert (record.group, record.tags, record.notes) == ("sweep", ["a", "<b>"], "two\nlines")
    assert record.hosts == [socket.gethostname()]
    assert record.versions["python"] == platform.python_version()
    assert record.versions["numpy"] == np.__version__


@pytest.mark.parametrize("tags", ["a, b c,", '["a", "b c"]'])
def test_settings_give_what_the_arguments_leave_out(rig, monkeypatch, tags):
    for name, value in {"GROUP": "7", "TAGS": tags, "NOTES": "set"}.items():
        monkeypatch.setenv(f"RUNFOLD_{name}", value)
    work(rig.producer(notes="given"))
    rig.drain()
    record = record_of(rig)
    assert (record.group, record.tags, record.notes) == ("7", ["a", "b c"], "given")


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ({"group": "a\nb"}, "group .* not printable"),
        ({"tags": [0.5]}, "tag must be text"),
        ({"tags": {"a": 1}}, "tags must be text or a list"),
        ({"tags": range(101)}, "101 tags; the limit is 100"),
        ({"notes": "x" * 10_001}, "the limit is 10000"),
    ],
)
def test_a_bad_label_raises_at_the_call(labels, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Producer("run", **labels)


def test_a_bad_label_in_a_variable_names_it(monkeypatch):
    monkeypatch.setenv("RUNFOLD_TAGS", "0.10")
    assert load_settings().tags == ("0.10",)
    monkeypatch.setenv("RUNFOLD_TAGS", "[[1]]")
    with pytest.raises(SettingsError, match="'tags' in RUNFOLD_TAGS"):
        Producer("run")


def test_the_command_is_the_trainings_through_evaluations_until_a_resume(rig, monkeypatch):
    def script(name, key, iterations, **arguments):
        monkeypatch.setattr("sys.orig_argv", ["python", name, "--token", "hunter2"])
        work(rig.producer(0, 1, **arguments), iterations, key)
        rig.send()
        assert b"hunter2" not in repr(rig.client.xrange(rig.keys.snapshots)).encode()
        rig.drain()
        return record_of(rig).command

    assert script("train.py", "loss", range(3), group="g") == "python train.py --token ***"
    assert script("eval.py", "score", [2], tags="scored") == "python train.py --token ***"
    assert script("eval.py", "score", [2]) == "python train.py --token ***"
    assert script("again.py", "loss", [2], resume_from=1) == "python again.py --token ***"
    assert labels_of(rig) == ("g", ["scored"], None)


def test_the_record_comes_through_a_spool_and_stays_through_mv(rig, runfold, history, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HISTORY", str(history))
    with monkeypatch.context() as offline:
        offline.setenv("RUNFOLD_OFFLINE", "1")
        work(Producer("run", group="g", tags=["a"]))
    assert runfold("sync").status == 0
    assert runfold("edit", "run", "--notes", "kept").status == 0
    before = record_of(rig)
    assert (before.group, before.notes, "python" in before.versions) == ("g", "kept", True)
    assert runfold("mv", "run", "new").status == 0
    rig.run = "new"
    assert record_of(rig) == record_of(rig, history.as_uri()) == before
    described = json.loads((folder_of(rig.settings(), "new") / "run.json").read_text())
    assert described["record"] == before.as_dict()


def test_a_restart_does_not_undo_an_edit_even_after_redis_has_lost_the_run(rig, runfold, history):
    work(rig.producer(0, 1, group="g", tags=["a", "b"], notes="first"), range(3))
    rig.drain(history=history)
    edited = runfold("edit", "run", "--group", "", "--untag", "a", "--tag", "z, y", "--json")
    assert edited.json()["tags"] == ["b", "y", "z"]
    assert labels_of(rig, url=history.as_uri()) == (None, ["b", "y", "z"], "first")
    for is_lost in (False, True):
        if is_lost:
            rig.client.delete(*rig.client.keys(f"{rig.keys.prefix}:*"))
        work(rig.producer(0, 1, resume_from=1, group="g", tags=["a", "c"], notes="second"), [2])
        Aggregator(rig.settings(history=history)).drain()
        expected = None, ["c", "y", "z"], "second"
        assert labels_of(rig) == labels_of(rig, url=history.as_uri()) == expected


def test_a_run_that_only_history_has_is_edited_there(rig, runfold, history, monkeypatch):
    work(rig.producer(0, 1))
    rig.drain(history=history)
    rig.client.delete(*rig.client.keys(f"{rig.keys.prefix}:*"))
    assert runfold("edit", "run", "--tag", "a", "--url", history.as_uri()).status == 0
    monkeypatch.setenv("RUNFOLD_HISTORY", str(history))
    assert runfold("edit", "run", "--notes", "n").status == 0
    assert labels_of(rig) == (None, ["a"], "n")
    assert rig.client.keys(f"{rig.keys.prefix}:*") == []


def test_an_aggregator_carries_an_edit_to_the_tier_that_missed_it(rig, runfold, tmp_path):
    mount = Mount(tmp_path / "disk")
    files = rig.settings(history=mount.history).history_address.url
    work(rig.producer(0, 1))
    rig.drain(history=mount.history)
    assert runfold("edit", "run", "--tag", "in-files", "--url", files).status == 0
    with mount.away():
        assert runfold("edit", "run", "--tag", "in-redis").status == 0
    rig.drain(history=mount.history)
    assert record_of(rig).tags == record_of(rig, files).tags == ["in-files", "in-redis"]


def test_a_live_run_is_edited_and_goes_on_being_saved(rig, runfold, history):
    rig.serve(history=history, lease_s=1)
    producer, files = rig.producer(0, 1), Reader("run", url=history.as_uri())
    producer.log_value("loss", 1)
    producer.flush(0)
    files.wait(0, timeout=60)
    assert runfold("edit", "run", "--group", "g").status == 0
    work(producer, [1])
    files.wait(1, timeout=60)
    assert record_of(rig).group == record_of(rig, history.as_uri()).group == "g"


def test_edit_refuses_what_it_cannot_do(rig, runfold):
    work(rig.producer(0, 1, tags=["baseline"]))
    rig.drain()
    assert "nothing to change" in runfold("edit", "run").error(2)
    assert "did you mean 'run'" in runfold("edit", "rum", "--tag", "a").error()
    assert "did you mean 'baseline'" in runfold("edit", "run", "--untag", "baselin").error()
    assert "both" in runfold("edit", "run", "--tag", "a", "--untag", "a").error(2)
    assert "not printable" in runfold("edit", "run", "--group", "a\x1bb").error(2)
    many = ",".join(map(str, range(100)))
    assert "the limit is 100" in runfold("edit", "run", "--tag", many).error()
    assert labels_of(rig) == (None, ["baseline"], None)


def test_a_terminal_gets_labels_and_commands_as_text(rig, runfold, monkeypatch):
    monkeypatch.setattr("sys.orig_argv", ["python", "[red]\x1b[2J", "\udcff"])
    labels = {"group": "[bold]g", "tags": ["[/]", ":smile:"], "notes": "one\x1b[0m\n[link=x]two"}
    work(rig.producer(0, 1, config={"opt": {"lr": 0.1}}, **labels))
    rig.drain()
    assert runfold("runs").row("run")[-3:] == ["[bold]g", "[/],", ":smile:"]
    assert runfold("runs", "--json").json()[0]["notes"] == labels["notes"]
    assert runfold("show", "run").row("notes") == ["notes", r"one\x1b[0m"]
    shown = runfold("show", "run", "--record")
    assert "[link=x]two" in shown.out and "\x1b" not in shown.out
    assert shown.row("command")[2:] == [r"'[red]\x1b[2J'", r"'\udcff'"]
    assert shown.row("config/opt/lr")[1] == "0.1"
    assert runfold("show", "run", "--record", "--json").json()["config"] == {"opt": {"lr": 0.1}}

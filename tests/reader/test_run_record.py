"""A run's record, from the workers to a reader."""

import platform
import socket
from contextlib import closing

import numpy as np
import pytest

from runfold import Producer
from runfold.config.settings import SettingsError
from runfold.reader.sources.opening import open_source


def record_of(rig, **settings):
    with closing(open_source(rig.settings(**settings))) as source:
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
    monkeypatch.setenv("RUNFOLD_TAGS", "[[1]]")
    with pytest.raises(SettingsError, match="'tags' in RUNFOLD_TAGS"):
        Producer("run")

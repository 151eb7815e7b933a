"""What users of the first release have pickled or typed. If one fails, mend the code.

tests/frameworks/test_first_release_callbacks.py has the callbacks' pickles.
"""

import logging
import re
import subprocess
import sys
import tomllib

import pytest
from pytest import approx

import runfold
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys
from support.commands import as_process
from support.examples import ROOT
from support.pickles import FOLDER, RUN, as_saved, unpickled


@pytest.fixture
def pickled(own_server, own_rig, monkeypatch):
    """The run that the pickles name, on a server of its own because they name its prefix too."""
    own_server.start()
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    own_rig.run, own_rig.keys = RUN, RunKeys("runfold", RUN)
    return own_rig


def with_a_guest(rig, act):
    """The result of an iteration in which `act` logs through a copy that it returns."""
    worker = rig.producer(0, 1)
    copy = act()
    copy.flush(0)
    assert copy.close().sent == 1
    worker.flush(0)
    return rig.drain().get(0)


def test_a_metric_of_every_reducer_goes_on():
    metrics = unpickled("metrics")
    for metric in metrics.values():
        metric.push(10)
    assert metrics["mean"].compute() == {"": 4, ":pooled": 4, ":count": 4, ":nan": 1, ":inf": 1}
    assert metrics["summary"].compute()[":std"] == approx(12.5**0.5)
    assert metrics["asked"].compute()[":p12.5"] == 1.375
    assert metrics.pop("item_series").peek() == [1, 2, 3, 10]
    assert metrics.pop("windowed items").peek() == [3, 10]
    assert {name: metric.peek() for name, metric in metrics.items()} == approx(
        {"mean": 4, "pooled_mean": 4, "sum": 16, "min": 1, "max": 10, "lifetime_sum": 16}
        | {"ema": 6.125, "item": 10, "summary": 4, "percentiles": 2.5, "sketch": 2.019548}
        | {"rolling": 6.5, "windowed": 13, "asked": 2.5, "empty": 10}
    )


def test_an_old_metric_merges_with_a_new_one():
    new = runfold.Metric("mean")
    new.push(6)
    old = unpickled("metrics")["mean"]
    assert (old.compute(new)[""], old.merge(new).peek()) == (4, 3)


def test_the_stats_classes_load_and_can_be_logged(rig):
    report, info, timing, returns = unpickled("stats")
    assert (type(info), type(timing)) == (runfold.InfoStats, runfold.TimingStats)
    assert returns == runfold.SequenceSummaryStats(mean=20, std=10, min=10, max=30, count=2)
    producer = rig.producer(0, 1)
    producer.log_stats(report)
    producer.flush(3)
    epoch = rig.drain().epoch(3)
    assert (epoch.info_stat, epoch.training_stat) == (info, {"loss": 0.25})
    assert (info.train_step, info.gradient_step, info.best_reward) == (200, 7, 50)


@pytest.mark.parametrize("name", ["tracker", "tracker-state"])
def test_an_epoch_tracker_goes_on(name):
    tracker = saved = unpickled(name)
    if name == "tracker-state":
        (tracker := runfold.EpochTracker()).load_state_dict(saved)
    tracker.collected(steps=100, returns=[50])
    assert not tracker.tested(steps=50, returns=[49])
    report = tracker.end_epoch(4)
    info = report.info_stat
    assert (info.train_step, info.test_step, info.gradient_step) == (300, 100, 7)
    assert report.train_collect_stat["returns_stat"].mean == (30 if name == "tracker" else 50)


def test_a_result_keeps_its_fields_and_what_it_says_of_its_iteration():
    result = unpickled("result")
    assert result.nested() == {"train": {"loss": 0.5, "loss:count": 8}}
    about = {"iteration": 3, "status": "partial", "workers": 1, "expected": 2, "missing": ["1"]}
    about |= {"revision": 4, "attempt": 2, "time": 1_700_000_000.5, "conflicts": []}
    assert {name: getattr(result, name) for name in about} == about


def test_a_reader_reads_its_run(pickled):
    producer = pickled.producer(0, 1)
    producer.log_value("x", 3, reduce="max")
    producer.flush(0)
    pickled.drain()
    assert list(unpickled("reader").history()) == [{"x": 3}]


def test_a_producer_logs_as_a_guest_that_knows_its_keys(pickled):
    def act():
        copy = unpickled("producer")
        copy.log_values("longest", [5, 7])
        copy.log_values("ema", [0, 8])
        return copy

    assert with_a_guest(pickled, act) == {"longest": 7, "ema": 4}


def test_a_metric_handle_logs_through_its_producer(pickled):
    def act():
        log = unpickled("handle")
        log(5.0)
        log(7.0)
        return log.__self__._producer

    assert with_a_guest(pickled, act) == {"longest": 7}


@pytest.mark.parametrize(("name", "episodes"), [("gymnasium", 1), ("gymnasium-vector", 2)])
def test_a_wrapped_environment_goes_on_with_its_episode(pickled, name, episodes):
    def act():
        env = unpickled(name)
        for _ in range(3):
            env.step(env.action_space.sample())
        return env._episodes._metrics

    result = with_a_guest(pickled, act)
    assert (result["episode/length"], result["episode/length:count"]) == (5, episodes)


def test_a_disabled_producer_stays_so():
    producer = unpickled("producer-disabled")
    producer.log_value("x", 1)
    assert producer.peek("x", None) is None


def test_a_producer_goes_on_from_a_pickled_state_dict(rig):
    producer = rig.producer(0, 1)
    producer.load_state_dict(unpickled("producer-state"))
    producer.log_dict({"ema": 4.25, "rolling": 5})
    assert (producer.peek("ema"), producer.peek("rolling")) == (3.25, 4)


def test_pickled_settings_get_a_default_for_each_setting_added_since():
    state = {name: v for name, v in vars(Settings(prefix="old")).items() if name != "lease_s"}
    settings = Settings.__new__(Settings)
    settings.__setstate__(state)
    assert (settings.prefix, settings.lease_s) == ("old", Settings().lease_s)


def test_the_pickles_load_in_a_process_that_has_not_imported_runfold():
    script = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)[0]).__name__)"
    printed = subprocess.check_output([sys.executable, "-c", script], input=as_saved("stats"))
    assert printed == b"EpochStats\n"


def test_the_pickles_name_no_real_server_and_no_folder():
    for file in FOLDER.glob("*.pickle"):
        assert not re.search(rb"redis://|127\.0\.0\.1|\x8c\x01/\x94", file.read_bytes()), file


def test_the_command_runs_as_a_module():
    outcome = as_process("--help")
    assert outcome.status == 0 and "aggregate" in outcome.out


def test_workers_and_aggregators_log_under_their_own_names(rig, caplog):
    caplog.set_level(logging.INFO)
    producer = rig.producer(0, 1)
    producer.close()
    producer.log_value("late", 1)
    assert {record.name for record in caplog.records} == {"runfold"}
    caplog.clear()
    rig.client.xadd(rig.keys.snapshots, {"data": b"junk"})
    rig.drain()
    assert {record.name for record in caplog.records} == {"runfold.aggregator"}


def test_every_extra_can_still_be_asked_for():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    first = "all dashboard mlflow pandas parquet prometheus tensorboard torch wandb"
    assert extras.keys() >= set(first.split())

"""Format version 1, as first released. If one of these fails, mend the code, never the fixture."""

import json
import math
import shutil
from pathlib import Path

import msgpack
import pytest
from pytest import approx

from runfold import Metric
from runfold.core.stored.keys import RunKeys
from runfold.core.stored.text import render
from runfold.producer.delivery.sync import sync
from support.offline import Offline, decoded, fields_of
from support.stored import restore

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
SPOOL = V1 / "p1-1.0000000000000003.spool"
NEVER_SEAL = {"seal_after_s": 1e9}  # The run was stored long ago.

# Rank 0 logged 1, 2 and 3 to each key, and rank 1 logged 10.
MERGED = {
    "mean": {"": 6, ":pooled": 4, ":count": 4},
    "pooled_mean": {"": 4, ":weight": 4, ":count": 4},
    "weighted": {"": 7.75, ":weight": 4, ":count": 2},
    "sum": {"": 16},
    "rate": {"": 200, ":per_s": 75},
    "min": {"": 1},
    "max": {"": 10},
    "lifetime_sum": {"": 16, ":delta": 16},
    "ema": {"": 6.125},
    "item": {"": 10},
    "summary": {"": 4, ":std": 12.5**0.5, ":min": 1, ":max": 10, ":count": 4},
    "percentiles": {"": 2.5, ":p0": 1, ":p50": 2.5, ":p75": 4.75, ":p90": 7.9, ":p95": 8.95}
    | {":p99": 9.79, ":p100": 10, ":count": 4},
    "asked": {"": 2.5, ":p12.5": 1.375, ":count": 4},
    "sketch": {"": 2.019548, ":p0": 1, ":p50": 2.019548, ":p100": 10, ":count": 4}
    | dict.fromkeys([":p75", ":p90", ":p95", ":p99"], 3.000824),
    "rolling": {"": 5, ":std": 3.559026, ":p0": 2, ":p10": 2.2, ":p50": 3, ":p90": 8.6}
    | {":p100": 10, ":count": 4},
    "time/step": {"": 5.5, ":pooled": 5.5, ":count": 2, ":slowest": "1", ":skew": 10 / 5.5},
    "spoiled": {"": 1, ":nan": 2, ":inf": 2},
    "epoch": {"": 3},
    "info_stat/": {"best_reward": 20, "best_reward_std": 1, "gradient_step": 7}
    | {"train_step": 200, "train_episode": 4, "test_step": 20, "test_episode": 2},
    "info_stat/timing/": {"total_time": 10, "update_speed": 100, "train_time": 0, "test_time": 0}
    | {"train_time_collect": 0, "train_time_update": 0},
    "training_stat/": {"lr": 0.5, "by": "adam"},
    "training_stat/returns/": {"mean": 4, "std": 12.5**0.5, "min": 1, "max": 10, "count": 4},
}


def snapshot(name):
    return (V1 / f"{name}.snapshot").read_bytes()


def step(loss, steps, delta):
    return {
        "loss": loss,
        "loss:pooled": loss,
        "loss:count": 2,
        "steps": steps,
        "steps:delta": delta,
    }


@pytest.fixture
def golden(own_server, own_rig, monkeypatch):
    """The stored run, on a server of its own because the spool file names its prefix."""
    own_server.start()
    monkeypatch.setenv("RUNFOLD_PREFIX", "runfold")
    own_rig.run, own_rig.keys = "golden", RunKeys("runfold", "golden")
    restore(own_rig.client, "runfold", json.loads((V1 / "run.json").read_text()))
    return own_rig


def test_snapshots_of_every_reducer_merge_to_their_known_values():
    fields = fields_of([snapshot("flush-1"), snapshot("flush-0")])
    assert render(fields.pop("json")) == '{"é":[null,true,"n\\u0061n",-1e999,1]}'
    assert fields.pop("item_series") == [1, 2, 3, 10]
    assert fields.pop("spoiled:nonfinite_workers") == ["0", "1"]
    assert fields == approx({k + s: v for k, each in MERGED.items() for s, v in each.items()})


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (
            "flush-1",
            {"worker": "1", "process": "p1", "time": 1_700_000_004, "kind": "flush", "iteration": 3}
            | {"world_size": 2, "launch": "job/0/1", "resume_from": 2},
        ),
        (
            "rest",
            {"worker": "guest/actor", "process": "child", "time": 1_700_000_005, "kind": "rest"}
            | {"guest": True, "parent": "p0"},
        ),
        ("join", {"worker": "script", "kind": "join", "lone": True}),
        ("close", {"worker": "script", "kind": "close", "lone": True, "seq": 2}),
        ("drop", {"worker": "script", "kind": "drop", "lone": True, "seq": 3}),
    ],
)
def test_every_header_field_keeps_its_meaning(name, fields):
    absent = dict.fromkeys(["iteration", "world_size", "launch", "resume_from", "parent"])
    wanted = absent | {"started": 1_700_000_000, "seq": 1, "guest": False, "lone": False} | fields
    (read,) = decoded([snapshot(name)])
    assert {field: getattr(read.header, field) for field in wanted} == wanted
    assert read.config == ('{"lr":0.001}' if name == "flush-1" else None)


def test_a_producer_goes_on_from_its_state_dict():
    producer = Offline()
    producer.load_state_dict(json.loads((V1 / "producer-state.json").read_text()))
    producer.log_dict({"ema": 4.25, "rolling": 5})
    assert {"ema": 3.25, "rolling": 4, "rolling:count": 4}.items() <= producer.result().items()


def test_a_metric_of_every_reducer_goes_on_from_its_state_dict():
    states = msgpack.unpackb((V1 / "metric-states.msgpack").read_bytes())
    metrics = {reduce: Metric.from_state_dict(state) for reduce, state in states.items()}
    for metric in metrics.values():
        metric.push(10)
    assert metrics["mean"].compute() == {"": 4, ":pooled": 4, ":count": 4, ":nan": 1, ":inf": 1}
    assert metrics["summary"].compute()[":std"] == approx(math.sqrt(12.5))
    assert metrics.pop("item_series").peek() == [1, 2, 3, 10]
    assert {reduce: metric.peek() for reduce, metric in metrics.items()} == approx(
        {"mean": 4, "pooled_mean": 4, "sum": 16, "min": 1, "max": 10, "lifetime_sum": 16}
        | {"ema": 6.125, "item": 10, "summary": 4}
        | {"percentiles": 2.5, "sketch": 2.019548, "rolling": 6.5}
    )


def test_a_reader_reads_the_stored_run_and_its_archived_attempt(golden):
    reader, archived = golden.reader(), golden.reader(attempt=0)
    kept = [step(0.5, 20, 20) | {"early": "kept"}, step(1.5, 40, 20)]
    assert list(reader.history()) == [*kept, step(2.5, 42, 2)]
    assert list(archived.history()) == [*kept, step(2.5, 60, 20), step(3.5, 80, 20)]
    assert (reader.config(), archived.config()) == ({"attempt": 1}, {"attempt": 0})
    latest = reader.latest()
    assert latest == step(2.5, 42, 2) | {"early": "kept"}
    about = latest.iteration, latest.attempt, latest.status, latest.workers, latest.time
    assert about == (2, 1, "complete", 2, 1_700_007_214)
    assert reader.by_worker(2, "loss") == {"0": 2, "1": 3}
    assert golden.state().refused == 1


def test_an_aggregator_publishes_what_was_waiting_pending_and_unread(golden):
    results = list(golden.drain(**NEVER_SEAL).history())
    assert results == [
        step(0.5, 20, 20) | {"early": "kept", "accuracy": 0.5},  # Sealed: it takes a new key.
        step(1.5, 40, 20),
        step(2.5, 42, 2) | {"accuracy": 0.75},
        step(3, 43, 1) | {"loss:count": 1, "episodes": 5},
    ]
    assert [result.revision for result in results] == [1, 0, 1, 0]
    assert (results[3].status, results[3].missing) == ("partial", ["1"])
    assert (golden.state().refused, golden.state().lost, golden.state().duplicates) == (1, 0, 0)


def test_an_aggregator_seals_the_stored_iterations_that_have_grown_old(golden):
    golden.drain()
    assert not golden.client.exists(golden.keys.held(1))
    assert golden.reader().get(1) == step(1.5, 40, 20)


def test_the_spool_file_completes_the_stored_run_and_a_new_attempt_goes_on_from_it(golden):
    settings = golden.settings(**NEVER_SEAL)
    settings.spool_dir.mkdir(parents=True)
    shutil.copy(SPOOL, settings.spool_dir)
    (outcome,) = sync(settings, lambda *_: golden.drain(**NEVER_SEAL))
    assert (outcome.run, outcome.sent, outcome.kept_because) == ("golden", 1, None)
    result = golden.reader().get(3)
    assert (result, result.status) == (step(3.5, 44, 2) | {"episodes": 5}, "complete")

    (producer,) = golden.ranks(1, resume_from=2, launch="job/2")
    producer.log_value("steps", 100, reduce="lifetime_sum")
    producer.flush()
    result = golden.drain(**NEVER_SEAL).latest()
    assert (result.iteration, result.attempt, result["steps"]) == (3, 2, 142)
    assert golden.reader(attempt=1).get(3)["steps"] == 44

"""Evaluations through late data, restarts, spools and history, as a Reader sees them."""

import math

import numpy as np
import pytest

from runfold import Reader
from support.delivery import sync_spools
from support.offline import Offline

SCORES, TARGETS = np.array([0.9, 0.2, 0.6, 0.4, 0.7, 0.1]), np.array([1, 0, 0, 1, 1, 0])


def log(producer, rows):
    producer.log_classification("val", SCORES[rows], TARGETS[rows], ids=rows)
    producer.log_regression("fit", SCORES[rows].round(), TARGETS[rows], ids=rows)
    producer.log_values("scores", SCORES[rows], bins=4, ids=rows)
    for row in rows:
        producer.log_array("by_target", np.eye(2)[TARGETS[row]])


def evaluate(producer, rows, iteration=0):
    log(producer, rows)
    producer.flush(iteration)


def alone(rows):
    log(producer := Offline(), rows)
    return {f: pytest.approx(v) if type(v) is float else v for f, v in producer.result().items()}


def test_a_late_rank_revises_the_result_and_an_empty_one_completes_it(rig):
    late, first, empty = rig.ranks(3)
    evaluate(first, [1, 2])
    evaluate(empty, [])
    before = rig.drain().get(0)
    assert (before, before.status) == (alone([1, 2]), "partial")
    assert "auroc" in before["val:left_out"]
    evaluate(late, [0, 3, 2])
    reader = rig.drain()
    assert reader.get(0) == reader.latest() == alone([0, 3, 2, 1, 2])
    assert (reader.get(0).status, reader.get(0)["val:duplicates"]) == ("complete", 1)
    assert reader.by_worker(0, "val/accuracy") == {"0": 1 / 3, "1": 0.5}


def test_a_rank_that_comes_after_the_sealing_still_counts_each_id_once(rig):
    late, first = rig.ranks(2)
    evaluate(first, [1, 2])
    rig.drain(seal_bytes=1)
    evaluate(late, [0, 3, 2])
    assert rig.drain(seal_bytes=1).get(0) == alone([0, 3, 2, 1, 2])


def test_a_resumed_run_keeps_no_metric_of_the_evaluation_that_it_replaces(rig):
    with rig.producer(0, 1) as first:
        for iteration in range(2):
            evaluate(first, [0, 1, 2], iteration)
    rig.drain()
    with rig.producer(0, 1, resume_from=0) as second:
        evaluate(second, [1], 1)
    assert list(rig.drain().history()) == [alone([0, 1, 2]), alone([1])]
    assert rig.reader(attempt=0).get(1) == alone([0, 1, 2])


def numbers_in(result, key="val"):
    """Those of an evaluation: the ones that it has, and the names of the NaNs."""
    own = {f: v for f, v in result.items() if f.startswith(f"{key}/")}
    nans = sorted(f for f, v in own.items() if v != v)
    return {f: v for f, v in own.items() if f not in nans}, nans


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("drains", [False, True])
def test_latest_has_no_metric_of_an_earlier_evaluation(rig, order, drains):
    producer = rig.producer(0, 1)
    for iteration in order:
        evaluate(producer, [[0, 1, 2], [0, 3]][iteration], iteration)
        if drains:
            rig.drain()
    reader = rig.drain()
    assert numbers_in(reader.latest()) == (numbers_in(reader.get(1))[0], ["val/auroc", "val/mcc"])
    assert "val/auroc" not in reader.wait(1, timeout=5, keys=["val", "val/auroc"])
    evaluate(producer, [0, 1], 2)
    assert rig.drain().latest() == alone([0, 1])


def test_latest_follows_an_evaluation_through_a_revision_and_a_resume(rig):
    ranks = rig.ranks(2)
    for rank in ranks:
        evaluate(rank, [0, 1, 2])
    ranks[0].log_classification("val", [0.9, 0.1], [1, 0], ids=[0, 1])
    ranks[0].flush(1)
    assert rig.drain().latest()["val/auroc"] == 1
    ranks[1].log_classification("val", [math.nan] * 2, [1, 0], ids=[2, 3])
    ranks[1].flush(1)
    for rank in ranks:
        rank.log_classification("val", [math.nan], [1], ids=[0])
        rank.flush(2)
        rank.close()
    left = numbers_in(rig.drain().latest())
    assert left[0] == {"val/count": 0}
    assert {"val/auroc", "val/f1"} < {*left[1]}
    with rig.producer(0, 1, resume_from=0) as second:
        second.log_value("loss", 1, reduce="item")
        second.flush(1)
    reader = rig.drain()
    assert reader.latest() == {**reader.get(0), "loss": 1}
    assert numbers_in(rig.reader(attempt=0).latest()) == left


def test_the_key_of_an_evaluation_brings_its_metrics_and_no_others(rig, tmp_path, caplog):
    with rig.producer(0, 1) as producer:
        for rows in ([0, 1, 2], [0]):
            producer.log_dict({"val/loss": 1, "plain": 2, "plain/count": 3})
            producer.log_classification("val", np.eye(3)[rows], rows, top_k=2)
            producer.flush()
    live = rig.drain(history=str(tmp_path / "history"))
    wanted = [
        {f: v for f, v in each.items() if not f.startswith(("val/loss", "plain/count"))}
        for each in live.history()
    ]
    assert {"val/top2_accuracy", "val/auroc", "val/confusion:kind"} < wanted[0].keys()
    for reader in (live, Reader(rig.run, url=(tmp_path / "history").as_uri())):
        assert list(reader.history(keys=["val", "plain"])) == wanted
        assert {*reader.to_pandas(keys=["val", "plain"])} == {*wanted[0], *wanted[1]}
    assert "has no key" not in caplog.text


def test_a_second_script_replaces_an_evaluation_whole(rig):
    others = {f"other/{n}": n for n in range(60)}
    with rig.producer() as first:
        first.log_dict({"val/loss": 1, **{f"train/{n}": n for n in range(60)}})
        evaluate(first, [0, 1, 2])
    rig.drain()
    with rig.producer(launch="again") as second:
        second.log_dict(others)
        evaluate(second, [1])
    result = rig.drain().get(0)
    assert (result["val/count"], result["val/loss"], result["other/1"]) == (1, 1, 1)
    assert "val/auroc" not in result


def test_a_sealed_evaluation_takes_no_metric_from_one_late_guest(rig):
    (worker,) = rig.ranks(1)
    evaluate(worker, [1])
    rig.drain(seal_bytes=1)
    evaluate(rig.producer(guest=True), [0, 1, 2])
    assert rig.drain(seal_bytes=1).get(0) == alone([1])
    assert [reason[:7] for reason in rig.dead_letters()] == ["sealed:"]


def test_spools_give_what_live_delivery_would(rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_OFFLINE", "true")
    for producer, rows in zip(rig.ranks(2), ([0, 2, 4], [1, 3, 0]), strict=True):
        with producer:
            evaluate(producer, rows)
    monkeypatch.delenv("RUNFOLD_OFFLINE")
    sync_spools(rig)
    assert rig.drain().get(0) == alone([0, 2, 4, 1, 3, 0])


def test_history_has_every_field_and_each_workers_own_values(rig, tmp_path):
    for rank, producer in enumerate(rig.ranks(2)):
        producer.log_classification("wide", [rank, 5], [rank, 149], num_classes=150)
        evaluate(producer, [rank, 2 + rank, 4 + rank])
    live = rig.drain(history=str(tmp_path / "history"))
    matrix = np.zeros((150, 150), int)
    matrix[[0, 1, 149], [0, 1, 5]] = 1, 1, 2
    assert len(rig.hash(0)["wide/confusion"]) < 100
    for reader in (live, Reader(rig.run, url=(tmp_path / "history").as_uri())):
        assert reader.get(0) == reader.latest() == live.get(0)
        assert reader.get(0)["wide/confusion"] == matrix.tolist()
        assert reader.by_worker(0, "val/f1") == {"0": 0.8, "1": 0}
        assert reader.by_worker(0, "val/confusion")["1"] == [[2, 0], [1, 0]]
        assert reader.by_worker(0, "by_target") == {"0": [1, 2], "1": [2, 1]}
        row = reader.to_pandas().loc[0]
        assert (row["val/accuracy"], row["wide/confusion"]) == (4 / 6, matrix.tolist())
        assert row["scores:counts"] == live.get(0)["scores:counts"]
        assert [*next(reader.history(keys=["val/f1"]))] == ["val/f1"]


def test_history_has_a_workers_own_metric_that_the_result_leaves_out(rig, tmp_path):
    first, second = rig.ranks(2)
    first.log_classification("val", [0.1], [0], ids=[7])
    second.log_classification("val", [0.9, 0.2], [1, 0], ids=[7, 8])  # Its only 1 is a repeat.
    for producer in (first, second):
        producer.flush(0)
    live = rig.drain(history=tmp_path / "history")
    assert "auroc" in live.get(0)["val:left_out"]
    for reader in (live, Reader(rig.run, url=(tmp_path / "history").as_uri())):
        assert reader.by_worker(0, "val/auroc") == {"1": 1}


@pytest.mark.parametrize("ids", [None, [7, 8]])
def test_nan_scores_are_a_finding_that_names_their_rank(rig, ids):
    for rank, producer in enumerate(rig.ranks(3)):
        own = ids and [10 * rank + each for each in ids]
        producer.log_classification("val", [0.5, math.nan if rank == 1 else 0.9], [0, 1], ids=own)
        producer.flush(4)
    (finding,) = rig.drain().findings()
    assert (finding.kind, finding.workers, finding.since) == ("nonfinite", ["1"], 4)
    assert finding.where == "val"

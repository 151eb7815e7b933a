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


@pytest.mark.parametrize("ids", [None, [7, 8]])
def test_nan_scores_are_a_finding_that_names_their_rank(rig, ids):
    for rank, producer in enumerate(rig.ranks(3)):
        own = ids and [10 * rank + each for each in ids]
        producer.log_classification("val", [0.5, math.nan if rank == 1 else 0.9], [0, 1], ids=own)
        producer.flush(4)
    (finding,) = rig.drain().findings()
    assert (finding.kind, finding.workers, finding.since) == ("nonfinite", ["1"], 4)
    assert finding.where == "val"

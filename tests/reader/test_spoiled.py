"""The findings `nonfinite` and `diverged`, from runs that are really logged."""

import math
import random

import pytest

from runfold.core.stored.troubles import MOST_KEYS, TROUBLES_FIELD
from support.long_history import command_counts, store_results

NAN = math.nan


def train(rig, ranks, iterations, value, key="loss", **options):
    for iteration in iterations:
        for rank, producer in enumerate(ranks):
            producer.log_value(key, value(rank, iteration), **options)
            producer.flush(iteration)
    return rig.drain()


def brief(findings):
    return [(each.kind, each.workers, each.since, each.where) for each in findings]


def test_a_nan_is_dated_from_its_first_iteration_and_a_view_has_the_findings_of_its_time(rig):
    reader = train(rig, rig.ranks(6), range(285), lambda r, n: NAN if r == 5 and n >= 30 else 1)
    (found,) = reader.findings()
    assert brief([found]) == [("nonfinite", ["5"], 30, "loss")]
    assert found.detail.endswith("since iteration 30: NaN or inf in loss")
    assert reader.findings(0, 11) == []
    assert brief(reader.findings(100, 120)) == brief([found])


def test_a_nan_that_has_ended_is_still_named(rig):
    ranks = rig.ranks(2)
    reader = train(rig, ranks, range(60), lambda r, n: NAN if r and 10 <= n <= 29 else 1)
    (found,) = reader.findings()
    assert brief([found]) == [("nonfinite", ["1"], 10, "loss")]
    assert "first at iteration 10 and last at 29" in found.detail
    assert "since iteration 10" in reader.findings(stop=20)[0].detail
    assert "last at 29" in reader.findings(stop=40)[0].detail
    assert reader.findings(start=30) == []


def test_the_first_sender_is_the_culprit_and_not_those_it_spreads_to(rig):
    ranks = rig.ranks(3)
    for n in range(8):
        for rank, producer in enumerate(ranks):
            producer.log_value("loss", math.inf if n > 4 or (rank, n) == (2, 4) else 1)
            producer.log_dict(dict.fromkeys(("a/norm", "b/norm"), NAN if n >= 4 else 1))
            producer.flush(n)
    cause, effect = rig.drain().findings()
    assert brief([cause]) == [("nonfinite", ["2"], 4, "loss")]
    assert cause.detail.endswith("at iteration 7 it is ranks 0-2")
    assert "in a/norm, b/norm" in effect.detail and "none stands out" in effect.detail


def test_a_nan_that_nobody_sent_is_named_and_a_huge_int_is_none(rig):
    ranks = rig.ranks(1)
    ranks[0].log_value("checksum", 2**2000, reduce="same")
    reader = train(rig, ranks, range(3), lambda _, n: NAN if n == 1 else 2**2000, reduce="item")
    assert brief(reader.findings()) == [("nonfinite", [], 1, "loss")]


def test_a_resume_from_before_a_nan_leaves_it_to_the_earlier_attempt(rig):
    ranks = rig.ranks(2)
    train(rig, ranks, range(20), lambda r, n: NAN if r and n >= 15 else 1)
    for producer in ranks:
        producer.close()
    reader = train(rig, rig.ranks(2, resume_from=9), range(10, 30), lambda *_: 1)
    assert reader.findings() == []
    assert brief(rig.reader(attempt=0).findings()) == [("nonfinite", ["1"], 15, "loss")]


def test_a_replica_that_drifts_is_named_and_a_tie_singles_nobody_out(rig):
    def checksum(rank, iteration):
        return 2**63 + iteration + (rank == 1 and iteration >= 7)

    reader = train(rig, rig.ranks(3), range(12), checksum, "weights", reduce="same")
    assert brief(reader.findings()) == [("diverged", ["1"], 7, "weights")]
    assert reader.get(7)["weights:differs"] == ["1"] and reader.get(7)["weights"] == 2**63 + 7
    assert reader.by_worker(7, "weights")["1"] == 2**63 + 8
    assert reader.findings(stop=7) == []

    rig.run = "pair"
    (tie,) = train(rig, rig.ranks(2), range(12), checksum, "weights", reduce="same").findings()
    assert tie.workers == ["0", "1"] and "none stands out" in tie.detail


@pytest.mark.parametrize("seed", range(3))
def test_any_view_agrees_with_reading_every_result(rig, seed):
    rng, (producer,) = random.Random(seed), rig.ranks(1)
    iterations = sorted(rng.sample(range(20_000), 150))
    for n in rng.sample(iterations, len(iterations)):
        producer.log_dict({key: NAN if rng.random() < 0.15 else 1.0 for key in "abc"})
        producer.flush(n)
    reader = rig.drain()
    bad = {key: [r.iteration for r in reader.history() if math.isnan(r[key])] for key in "abc"}
    for start, stop in (sorted(rng.sample(range(20_000), 2)) for _ in range(20)):
        seen = {n[0] for n in bad.values() if any(start <= each < stop for each in n)}
        assert [each.since for each in reader.findings(start, stop)] == sorted(seen)


def test_a_long_run_is_not_read_through(rig):
    (producer,) = rig.ranks(1)
    for n in range(1_000):
        producer.log_dict({"always": NAN, "once": NAN if n == 500 else 1.0, "never": 1.0})
        producer.flush(n)
    reader = rig.drain()
    before = command_counts(rig.client)
    assert [(each.where, each.since) for each in reader.findings()] == [
        ("always", 0),
        ("once", 500),
    ]
    after = command_counts(rig.client)
    assert sum(after[name] - before.get(name, 0) for name in ("hmget", "hgetall")) < 300


def test_the_record_stays_small_when_every_key_goes_nan(rig):
    (producer,) = rig.ranks(1)
    producer.log_dict({f"k{n}": NAN for n in range(3 * MOST_KEYS)})
    producer.flush(0)
    (found,) = rig.drain().findings()
    assert found.since == 0 and rig.client.hstrlen(rig.keys.meta, TROUBLES_FIELD) < 20 * MOST_KEYS


def test_results_of_the_first_release_are_searched_too(rig, monkeypatch):
    monkeypatch.setattr("runfold.reader.findings.spells._CELLS_SCANNED_AT_ONCE", 10)
    results = {n: {"loss": 1, "total": 1} for n in range(200)}
    results[7] |= {"loss": "nan", "loss:nan": 1, "loss:nonfinite_workers": '["3"]'}
    results[190]["total"] = "inf"
    store_results(rig.client, rig.keys, results)
    expected = [("nonfinite", ["3"], 7, "loss"), ("nonfinite", [], 190, "total")]
    assert brief(rig.reader().findings()) == expected

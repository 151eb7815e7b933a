"""Known answers, from a Producer through a real server to the hash."""

import gc
import math
import threading
import time
import weakref

import numpy as np
import pytest
from pytest import approx

from support.needs import torch


def flush(producers, iteration=0):
    for producer in producers:
        producer.flush(iteration)


def test_mean_is_the_mean_of_the_workers_means_with_the_pooled_mean_beside_it(rig):
    a, b = rig.ranks(2)
    for value in (1, 2, 3, 4, 5):
        a.log_value("x", value)
    b.log_value("x", 15)
    flush([a, b])
    assert rig.drain().get(0) == {"x": 9, "x:pooled": 5, "x:count": 6}


def test_a_workers_flushes_for_one_iteration_merge_into_its_part_first(rig):
    a, b = rig.ranks(2)
    a.log_value("x", 1)
    a.flush(0)
    a.log_values("x", [2, 3])
    b.log_value("x", 10)
    flush([a, b])
    assert rig.drain().get(0) == {"x": 6, "x:pooled": 4, "x:count": 4}


def test_weights_give_the_weighted_mean_and_a_zero_weight_skips_its_value(rig):
    ranks = rig.ranks(3)
    for producer, value, weight in zip(ranks, (2.0, 4.0, 99.0), (10, 30, 0), strict=True):
        producer.log_value("x", value, weight=weight)
    flush(ranks)
    assert rig.drain().get(0) == {"x": 3.5, "x:weight": 40, "x:count": 2}


def test_percentiles_are_over_all_workers_values(rig):
    a, b = rig.ranks(2)
    a.log_values("x", [1, 2, 3, 4], reduce="percentiles")
    b.log_value("x", 100, percentiles=True)
    flush([a, b])
    result = rig.drain().get(0)
    assert (result["x"], result["x:p50"], result["x:p90"]) == (3, 3, approx(61.6))


def test_a_rolling_window_carries_over_flushes(rig):
    (a,) = rig.ranks(1)
    for iteration, values in enumerate([(5, 7), (7, 10)]):
        a.log_values("x", values, reduce="rolling", window=3)
        a.flush(iteration)
    result = rig.drain().get(1)
    assert [result[name] for name in ("x", "x:count", "x:p0", "x:p100")] == [8, 4, 7, 10]


def test_an_ema_starts_at_its_first_value_even_if_that_is_zero(rig):
    (a,) = rig.ranks(1)
    for value in (0, 8, 8):
        a.log_value("x", value, ema_coeff=0.5)
        a.flush()
    assert [result["x"] for result in rig.drain().history()] == [0, 4, 6]


def test_a_standard_deviation_survives_a_large_offset(rig):
    a, b = rig.ranks(2)
    a.log_values("x", [1e9 + 1, 1e9 + 2], reduce="summary")
    b.log_value("x", 1e9 + 3, reduce="summary")
    flush([a, b])
    assert rig.drain().get(0)["x:std"] == approx(math.sqrt(2 / 3), rel=1e-12)


def test_an_ema_counts_even_when_its_worker_logged_nothing_new(rig):
    a, b = rig.ranks(2)
    a.log_value("x", 1, reduce="ema")
    b.log_value("x", 9, reduce="ema")
    flush([a, b], 0)
    a.log_value("x", 1)
    flush([a, b], 1)
    assert [result["x"] for result in rig.drain().history()] == [5, 5]


@pytest.mark.parametrize("reverse", [False, True])
def test_the_item_flushed_last_stands_whichever_arrives_first(rig, reverse):
    for producer, item in zip(reversed(rig.ranks(2)), "ab", strict=True):
        producer.log_value("x", item, reduce="item")
        producer.flush(0)
        rig.send()
    entries = rig.client.xrange(rig.keys.snapshots)
    rig.client.delete(rig.keys.snapshots)
    for _, fields in reversed(entries) if reverse else entries:
        rig.client.xadd(rig.keys.snapshots, fields)
    assert rig.drain().get(0)["x"] == "b"


def test_a_low_precision_value_is_summed_in_float64(rig):
    (a,) = rig.ranks(1)
    for _ in range(1000):
        a.log_value("x", torch.tensor(1.0, dtype=torch.bfloat16), reduce="sum")
    a.flush(0)
    rig.drain()
    assert rig.hash(0)["x"] == "1000"


def test_non_finite_values_are_counted_and_their_senders_named(rig):
    a, b = rig.ranks(2)
    a.log_values("x", [1, math.nan])
    b.log_value("x", 3.0)
    b.log_value("x", math.inf)
    b.log_value("spoiled", math.nan)
    flush([a, b])
    result = rig.drain().get(0)
    assert [result[f"x{s}"] for s in ("", ":count", ":nan", ":inf")] == [2, 2, 1, 1]
    assert result["x:nonfinite_workers"] == ["0", "1"]
    assert rig.hash(0)["spoiled"] == "nan"
    assert "spoiled:inf" not in result


def test_a_key_with_no_values_has_no_field(rig):
    (a,) = rig.ranks(1)
    record = a.metric("x", reduce="max")
    a.flush(0)
    record(-5)
    a.flush(1)
    assert list(map(dict, rig.drain().history())) == [{}, {"x": -5}]


def test_workers_may_have_different_keys_or_none(rig):
    a, b, c = rig.ranks(3)
    a.log_dict({"loss": 1, "aux": 10})
    b.log_dict({"loss": 3})
    flush([a, b, c])
    result = rig.drain().get(0)
    assert (result["loss"], result["aux"]) == (2, 10)
    assert (result.status, result.workers, result.expected) == ("complete", 3, 3)


def test_threads_lose_nothing_while_another_flushes(rig):
    (a,) = rig.ranks(1)

    def log():
        for _ in range(250_000):
            a.log_value("x", 1.0)

    threads = [threading.Thread(target=log) for _ in range(4)]
    for thread in threads:
        thread.start()
    while alive := [thread for thread in threads if thread.is_alive()]:
        a.flush()
        alive[0].join(0.002)
    a.flush()
    results = [result for result in rig.drain().history() if result]
    assert sum(result["x:count"] for result in results) == 1_000_000
    assert {result["x"] for result in results} == {1}


@pytest.mark.parametrize("call", ["log_value", "log_values"])
def test_a_logged_tensor_is_copied_and_its_graph_let_go(rig, call):
    (a,) = rig.ranks(1)
    leaf = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    loss = leaf * 3
    getattr(a, call)("x", loss)
    with torch.no_grad():
        loss += 100
    alive = weakref.ref(leaf)
    del leaf, loss
    gc.collect()
    assert alive() is None
    a.flush(0)
    assert rig.drain().get(0)["x"] == 6


def test_times_name_the_slowest_worker_and_its_skew(rig, monkeypatch):
    ranks = rig.ranks(4)
    for producer, seconds in zip(ranks, (1, 2, 12, 4), strict=True):
        with monkeypatch.context() as patch:
            patch.setattr(
                "runfold.producer.recording.timer.perf_counter", iter((0.0, seconds)).__next__
            )
            with producer.log_time("t"):
                pass
    flush(ranks)
    result = rig.drain().get(0)
    assert (result["t"], result["t:slowest"], result["t:skew"]) == (4.75, "2", 4)


def test_a_timed_block_ignores_the_wall_clock(rig, monkeypatch):
    (a,) = rig.ranks(1)
    wall, before = time.time, time.perf_counter()
    with monkeypatch.context() as patch, a.log_time("t"):
        patch.setattr(time, "time", lambda: wall() - 60)
    assert 0 <= a.peek("t") <= time.perf_counter() - before


def test_the_whole_path_agrees_with_numpy_on_random_data(rig):
    random = np.random.default_rng(7)
    ranks = rig.ranks(5)
    logged = [[random.normal(3, 10, random.integers(1, 12_000)) for _ in ranks] for _ in range(3)]
    for iteration, parts in enumerate(logged):
        for producer, values in zip(ranks, parts, strict=True):
            for name in ("mean", "sum", "min", "max", "lifetime_sum", "summary", "percentiles"):
                for value in values.tolist():
                    producer.log_value(name, value, reduce=name)
            producer.log_values("weighted", values, weight=np.abs(values))
            producer.flush(iteration)
    total = 0.0
    for result, parts in zip(rig.drain().history(), logged, strict=True):
        values = np.concatenate(parts)
        total += values.sum()
        expected = {
            "mean": np.mean([part.mean() for part in parts]),
            "mean:pooled": values.mean(),
            "sum": values.sum(),
            "min": values.min(),
            "max": values.max(),
            "lifetime_sum": total,
            "summary:std": values.std(),
            "weighted": np.average(values, weights=np.abs(values)),
        }
        assert {name: result[name] for name in expected} == approx(expected, rel=1e-11)
        for percent in (0, 50, 75, 90, 95, 99, 100):
            assert result[f"percentiles:p{percent}"] == np.percentile(values, percent)

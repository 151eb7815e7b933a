"""The Producer's calls besides `log_value`."""

import asyncio
import copy
import io
import json
import math
import pickle
import re
import threading

import numpy as np
import pytest

from runfold import Metric, Producer
from support.needs import torch
from support.offline import Offline, decoded, fields_of


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("runfold.producer.recording.timer.perf_counter", lambda: now[0])

    def advance(seconds):
        now[0] += seconds

    return advance


def test_peek_gives_this_workers_value_since_its_flush_and_changes_nothing():
    producer = Offline()
    producer.log_values("x", [3, 1], percentiles=[100])
    assert producer.peek("x") == producer.peek("x") == 2
    producer.log_value("x", 8.0)
    assert producer.peek("x") == 3
    assert producer.result() == {"x": 3, "x:p100": 8, "x:count": 3}
    assert math.isnan(producer.peek("x"))
    assert producer.peek("x", None) is None


def test_peek_of_an_unknown_key_raises_unless_it_has_a_default():
    assert Offline().peek("x", default=0) == 0
    with pytest.raises(KeyError, match="key 'x' has not been logged"):
        Offline().peek("x")


def test_peek_sees_what_outlasts_a_flush():
    producer = Offline()
    for reduce in ("ema", "rolling", "lifetime_sum"):
        producer.log_value(reduce, 4, reduce=reduce)
    producer.flush()
    assert [producer.peek(key) for key in ("ema", "rolling", "lifetime_sum")] == [4, 4, 4]
    producer.log_value("lifetime_sum", 1)
    assert producer.peek("lifetime_sum") == 5


def test_peek_tells_an_item_of_none_and_a_nan_from_no_value():
    producer = Offline()
    producer.log_value("item", None, reduce="item")
    producer.log_value("x", math.inf)
    assert producer.peek("item", "nothing") is None
    assert math.isnan(producer.peek("x", 0))


def test_a_handle_and_log_value_feed_one_key_in_order_across_flushes():
    producer = Offline()
    log = producer.metric(("a", "b"), reduce="sum", window=2)
    assert producer.result() == {}
    log(1.0)
    producer.log_value("a/b", 2)
    log(torch.tensor(4))
    assert producer.result() == {"a/b": 6}
    with pytest.raises(TypeError, match="key 'a/b'"):
        log("text")
    with pytest.raises(ValueError, match="key 'a/b': 'sum' takes no weight="):
        log(1.0, weight=2)


def test_a_handle_takes_weights_and_a_value_without_one_weighs_one():
    producer = Offline()
    log = producer.metric("x", reduce="pooled_mean")
    log(1.0, 3)
    log(5.0)
    assert producer.result() == {"x": 2, "x:weight": 4, "x:count": 2}


def test_log_dict_logs_each_leaf_under_its_path():
    producer = Offline()
    nested = {"a": 1, "b": {0: torch.tensor(2.0), ("c", "d"): np.array([1, 2])}, "e": [], "f": {}}
    producer.log_dict(nested, key=("p", "q"), reduce="sum")
    producer.log_dict({"tags": ["x", "y"]}, reduce="item")
    assert producer.result() == {"p/q/a": 1, "p/q/b/0": 2, "p/q/b/c/d": 3, "tags": ["x", "y"]}


def test_log_dict_keeps_each_keys_own_reducer_and_names_a_bad_leaf():
    producer = Offline()
    producer.log_value("a", 1, reduce="max")
    producer.log_dict({"a": 5})
    assert producer.peek("a") == 5
    with pytest.raises(TypeError, match="key 'b/c': expected a number"):
        producer.log_dict({"b": {"c": "text"}})
    with pytest.raises(TypeError, match="log_dict takes a mapping, not list"):
        producer.log_dict([1])


def test_log_dict_skips_none_unless_its_key_keeps_items():
    producer = Offline()
    producer.log_value("note", "warm", reduce="item")
    producer.log_dict({"loss": 2, "auc": None, "accuracy": 0.5}, reduce="sum")
    producer.log_dict({"loss": None, "note": None})
    producer.log_dict({"auc": None}, reduce="item")
    assert producer.result() == {"loss": 2, "accuracy": 0.5, "note": None, "auc": None}


@pytest.mark.parametrize("bad", [{"x": "text"}, {"x": [1, None]}, {"": 1}, {"max": 1}, {"x": 1j}])
def test_a_log_dict_that_raises_logs_nothing_and_fixes_no_keys_reducer(bad):
    producer = Offline()
    producer.metric("max", reduce="max")
    producer.log_value("known", 1, reduce="sum")
    with pytest.raises((TypeError, ValueError)):
        producer.log_dict({"known": 2.0, "new": 2.0, **bad, "later": 2.0}, reduce="sum")
    producer.log_value("new", "free", reduce="item")
    assert producer.result() == {"known": 1, "new": "free"}


def test_a_list_in_log_dict_counts_as_samples_with_one_warning_unless_a_reducer_was_named(caplog):
    producer = Offline()
    producer.log_dict({"named": [1, 0]}, reduce="mean")
    producer.log_dict({"named": [1, 0], "single": np.array([1])})
    producer.log_dict({"implied": [1, 0]}, percentiles=True)
    assert not caplog.text
    for _ in range(2):
        producer.log_dict({"recall": [1, 0.5, 0]})
    assert producer.peek("recall") == 0.5
    assert caplog.text.count("['recall'], which count as samples") == 1


@pytest.mark.parametrize("three", [12 / 4, np.float32(3), np.array(3.0)])
def test_a_whole_number_may_be_a_float(three):
    producer = Offline()
    producer.flush(three)
    assert decoded(producer.packed())[0].header.iteration == 3


@pytest.mark.parametrize("number", [2.5, math.nan, math.inf, "3"])
def test_an_iteration_that_is_not_whole_is_refused(number):
    with pytest.raises(TypeError, match="iteration must be an int"):
        Offline().flush(number)


def test_log_time_logs_a_block_that_raises_and_lets_the_error_through(clock):
    producer = Offline()
    with pytest.raises(KeyError), producer.log_time("t", device="cpu"):
        clock(2)
        raise KeyError
    assert producer.result() == {"t": 2, "t:pooled": 2, "t:count": 1}


def test_a_decorated_function_keeps_its_name_and_result_and_may_recurse(clock):
    producer = Offline()

    @producer.log_time("t", reduce="item_series")
    def count_down(n):
        clock(1)
        return n and count_down(n - 1) + 1

    assert (count_down.__name__, count_down(2)) == ("count_down", 2)
    assert producer.peek("t") == [1, 2, 3]


def test_overlapping_calls_of_a_coroutine_are_each_timed_to_their_end(clock):
    producer = Offline()

    @producer.log_time("t", reduce="item_series")
    async def work(seconds):
        clock(seconds)
        await asyncio.sleep(0)
        return seconds

    async def both():
        return await asyncio.gather(work(1), work(10))

    assert asyncio.run(both()) == [1, 10]
    assert producer.peek("t") == [11, 10]


def test_one_timer_may_be_entered_again_and_by_several_threads(clock):
    producer = Offline()
    timer = producer.log_time("t", reduce="item_series")
    entered, left = threading.Event(), threading.Event()

    def overlap():
        with timer:
            entered.set()
            left.wait(30)

    thread = threading.Thread(target=overlap)
    with timer:
        clock(1)
        with timer:
            clock(2)
        thread.start()
        entered.wait(30)
        clock(4)
    left.set()
    thread.join()
    assert producer.peek("t") == [2, 7, 4]


def test_one_timer_may_be_entered_by_overlapping_tasks(clock):
    producer = Offline()
    timer = producer.log_time("t", reduce="item_series")

    async def work(seconds):
        with timer:
            clock(seconds)
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(work(1), work(10))

    asyncio.run(both())
    assert producer.peek("t") == [11, 10]


def test_a_generator_cannot_be_decorated_since_calling_it_takes_no_time():
    def batches():
        yield

    with pytest.raises(TypeError, match="can't decorate the generator 'batches'"):
        Offline().log_time("t")(batches)


@pytest.mark.parametrize(("device", "message"), [("gpu", "not a torch device"), ("mps", "not mps")])
def test_a_device_that_cannot_be_timed_is_named(device, message):
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match=f"key 't': .*{message}"):
        Offline().log_time("t", device=device)


@pytest.mark.parametrize("reduce", ["mean", "sum", "percentiles", "ema"])
def test_a_timed_key_names_the_slowest_worker_with_any_reducer(clock, reduce):
    payloads = []
    for rank, seconds in enumerate([1, 4, 2]):
        producer = Offline(rank)
        with producer.log_time("t", reduce=reduce):
            clock(seconds)
        payloads.append(producer.snapshot())
    assert {"t:slowest": "1", "t:skew": 2}.items() <= fields_of(payloads).items()
    assert "t:slowest" not in fields_of(payloads[:1])


def trained():
    producer = Offline()
    producer.log_values("ema", [0, 8], ema_coeff=0.5)
    producer.log_values("recent", [1, 2, 3, 4], reduce="rolling", window=3)
    producer.log_value("loss", 1)
    return producer


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("store", [through_torch, lambda state: json.loads(json.dumps(state))])
def test_a_producer_goes_on_from_a_checkpoint_as_if_it_had_never_stopped(store):
    old, new = trained(), Offline()
    new.load_state_dict(store(old.state_dict()))
    old.flush()
    assert new.result() == old.result()
    for producer in (old, new):
        producer.log_dict({"ema": 8, "recent": 8})
    assert new.result() == old.result()
    assert (new.peek("ema"), new.peek("recent")) == (6, 5)


@pytest.mark.parametrize("loads_first", [True, False])
def test_the_codes_window_stands_over_the_checkpoints(loads_first):
    producer = Offline()
    steps = [
        lambda: producer.metric("recent", reduce="rolling", window=2),
        lambda: producer.load_state_dict(trained().state_dict()),
    ]
    for step in reversed(steps) if loads_first else steps:
        step()
    assert producer.result()["recent"] == 3.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": [0.5, 1]}, "an impossible count"),
        ({"state": "1, 2"}, "expected a number"),
        ({"reduce": "mean"}, "'mean' keeps no state"),
        ({"options": None}, "mapping"),
    ],
)
def test_a_damaged_checkpoint_names_the_key_and_changes_nothing(change, message):
    producer, state = Offline(), trained().state_dict()
    state["metrics"]["recent"] |= change
    with pytest.raises(ValueError, match=f"key 'recent': can't load .*{re.escape(message)}"):
        producer.load_state_dict(state)
    assert producer.result() == {}


@pytest.mark.parametrize(
    ("state", "message"),
    [(None, "not the state_dict"), ({}, "not the"), ({"version": 2, "metrics": {}}, "upgrade")],
)
def test_something_else_than_a_state_dict_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        Offline().load_state_dict(state)


def test_a_disabled_producer_needs_no_run_and_does_nothing():
    threads = set(threading.enumerate())
    with pickle.loads(pickle.dumps(Producer(enabled=False))) as producer:
        producer.log_value("x", 1.0)
        producer.log_values("x", [1.0], weight=2)
        producer.log_dict({"x": 1.0})
        producer.metric("x")(1.0, weight=2)
        assert producer.log_time("t", device="cuda")(lambda: 7)() == 7
        producer.load_state_dict(trained().state_dict())
        producer.flush()
        assert (producer.peek("x", 0), producer.state_dict()["metrics"]) == (0, {})
        assert producer.drain(0)
        assert set(threading.enumerate()) <= threads
    assert tuple(producer.close()) == (0, 0, 0)


def test_what_is_logged_after_close_is_ignored_with_one_warning(rig, caplog):
    (producer,) = rig.ranks(1)
    log = producer.metric("x", reduce="sum")
    log(1.0)
    assert producer.close().sent == 1
    log(2.0)
    assert "is closed" in caplog.text
    producer.log_value("x", 4.0)
    producer.log_value("new", 8.0)
    producer.log_values("x", [16])
    producer.flush()
    assert caplog.text.count("is closed") == 1
    assert (producer.peek("x", 0), producer.peek("new", 0)) == (0, 0)
    assert list(rig.drain().history()) == [{"x": 1}]


def test_a_pickled_producer_is_an_empty_guest_that_knows_the_reducers(rig):
    (producer,) = rig.ranks(1)
    log = producer.metric("x", reduce="sum")
    log(1.0)
    guest, guests_log = pickle.loads(pickle.dumps((producer, log)))
    with guest:
        guests_log(2.0)
        guest.log_value("x", 4.0)
        assert guest.peek("x") == 6
        guest.flush(0)
    producer.flush(0)
    result = rig.drain().get(0)
    assert (result, result.workers) == ({"x": 7}, 1)


def test_a_deep_copy_of_a_model_logs_to_the_same_producer():
    producer = Offline()
    model = copy.deepcopy({"metrics": producer, "log": producer.metric("x", reduce="sum")})
    model["metrics"].log_value("x", 1.0)
    model["log"](2.0)
    assert producer.peek("x") == 3


def test_a_final_value_on_one_rank_leaves_the_others_carried_state_in_latest(rig):
    first, second = rig.ranks(2)
    for rank, loss in ((first, 1), (second, 9)):
        rank.log_value("loss", loss, reduce="ema")
        rank.log_value("return", loss, reduce="rolling")
        rank.flush(0)
    first.log_value("accuracy", 0.9, reduce="ema")
    assert (first.close(None), second.close(None)) == ((2, 0, 0), (1, 0, 0))
    latest = rig.drain().latest()
    assert (latest["loss"], latest["return"], latest["accuracy"]) == (5, 5, 0.9)


def test_a_key_whose_first_value_was_refused_can_take_the_errors_advice():
    producer = Offline()
    with pytest.raises(TypeError, match=r"'phase'.*reduce='item'"):
        producer.log_value("phase", "warm")
    with pytest.raises(TypeError, match="'names'"):
        producer.log_values("names", ["a"])
    producer.log_value("phase", "warm", reduce="item")
    producer.log_values("names", ["a"], reduce="item_series")
    assert producer.result() == {"phase": "warm", "names": ["a"]}


def test_a_metric_takes_the_tensors_that_a_producer_does():
    metric = Metric("pooled_mean")
    metric.push(
        torch.tensor([1.0, 4.0], requires_grad=True), weight=torch.tensor([2, 1]).bfloat16()
    )
    assert metric.peek() == 2

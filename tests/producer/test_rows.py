"""A `log_dict` like an earlier one is kept as a row, and gives what `log_value` would."""

import random
import tracemalloc

import numpy as np
import pytest

from runfold.producer.recording import recorder
from support.offline import Offline, fields_of

# All but the sum depend on the order of their values.
OPTIONS = {
    "ema": {"reduce": "ema", "ema_coeff": 0.5},
    "g/rolling": {"reduce": "mean", "window": 3},
    "g/sum": {"reduce": "sum"},
    "item": {"reduce": "item"},
}
SHAPES = [["ema"], ["ema", "g/sum"], ["g/sum", "g/rolling", "ema"], ["ema", "item"]]


@pytest.mark.parametrize("seed", range(5))
def test_dicts_among_other_calls_give_what_single_values_give(monkeypatch, seed):
    monkeypatch.setattr(recorder, "FOLD_AT", 4)
    monkeypatch.setattr(recorder, "_MAX_LOOSE", 60)
    choose, ours, plain = random.Random(seed), Offline(), Offline()
    for producer in (ours, plain):
        for key, options in OPTIONS.items():
            producer.log_value(key, 1.0, **options)

    def number():
        return choose.choice([float, float, float, int, np.float32])(choose.randrange(100))

    for _ in range(300):
        action, key = choose.random(), choose.choice(list(OPTIONS))
        if action < 0.6:
            values = {name: number() for name in choose.choice(SHAPES)}
            nested = {name: v for name, v in values.items() if "/" not in name}
            nested["g"] = {name[2:]: v for name, v in values.items() if "/" in name}
            ours.log_dict(choose.choice([values, nested]))
            for name, value in values.items():
                plain.log_value(name, value)
        elif action < 0.75:
            value = number()
            for producer in (ours, plain):
                producer.log_value(key, value)
        elif action < 0.8:
            assert ours.peek(key, None) == pytest.approx(plain.peek(key, None))
        else:
            assert ours.result() == pytest.approx(plain.result())


def test_a_dict_like_an_earlier_one_is_still_checked():
    producer = Offline()
    for _ in range(2):
        producer.log_dict({"a": 1.0, "b": 2.0})
        producer.flush()
    with pytest.raises(TypeError, match="'b'"):
        producer.log_dict({"a": 5.0, "b": "text"})
    with pytest.raises(ValueError, match="first logged with reduce='mean'"):
        producer.log_dict({"a": 5.0, "b": 5.0}, reduce="sum")
    producer.log_dict({"a": 1.0, "b": np.nan})
    with pytest.raises(ValueError, match="takes no weight"):
        producer.log_dict({"a": 5.0, "b": 5.0}, weight=2)
    producer.log_dict({"a": 5.0, "b": None})
    producer.log_dict({"a": 7.0, "b": 8.0}, key="other")
    result = producer.result()
    assert (result["a"], result["b:nan"], result["other/b"]) == (3, 1, 8)


def test_two_spellings_of_one_key_in_a_dict_both_count_in_their_order():
    producer = Offline()
    for _ in range(2):
        producer.log_dict({"a/b": 1.0, "a": {"b": 2.0}}, window=2)
        producer.log_dict({"a/b": 3.0, "a": {"b": 4.0}}, window=2)
        assert producer.result()["a/b"] == 3.5


def test_rows_that_are_never_flushed_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(recorder, "_MAX_LOOSE", 1_000)
    monkeypatch.setattr("runfold.producer.batches._MAX_BACKLOG", 10_000)
    producer = Offline()
    producer.log_dict({"x": 0.0})
    producer.flush(0)
    tracemalloc.start()
    for number in range(10_000):
        producer.log_dict({"x": float(number)})
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 200_000  # The rows would take 1.3 MB.
    assert fields_of([producer.snapshot(1)])["x"] == 4999.5

"""What is particular to single reducers, to `Metric`, and to merging workers that disagree."""

import math
import pickle

import numpy as np
import pytest
from pytest import approx

from runfold import Metric
from runfold.core.merge import merge
from runfold.core.reducers import order_statistics
from support.offline import Offline, decoded, fields_of, texts_of

PERCENTS = (0, 0.01, 1, 25, 33.3, 50, 99, 99.99, 100)
SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "all equal": lambda rng, n: np.full(n, 7.0),
    "two values": lambda rng, n: rng.integers(2, size=n) * 1.0,
    "mostly zeros": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.02),
    "small integers": lambda rng, n: rng.integers(-20, 20, size=n) * 1.0,
    "adjacent floats": lambda rng, n: 1 + rng.integers(4, size=n) * 2.0**-52,
    "heavy tails": lambda rng, n: rng.standard_cauchy(n) ** 3,
    "disjoint runs": lambda rng, n: rng.random(n) + 10 * rng.integers(100),
    "all magnitudes": lambda rng, n: rng.choice([-1, 1], n) * 10 ** rng.uniform(-300, 300, n),
}
RUN_LENGTHS = ([1], [2, 1], [3000] * 4, [20_000, 1, 1, 2, 7], [1, 5, 12_000, 300], [40] * 300)

every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def holding(values, *arguments, **options):
    metric = Metric(*arguments, **options)
    metric.push(values)
    return metric


@every_shape
def test_percentiles_equal_numpys_to_the_bit(shape, monkeypatch):
    by_brackets, calls = order_statistics._by_brackets, []
    monkeypatch.setattr(
        order_statistics, "_by_brackets", lambda *a: calls.append(by_brackets(*a)) or calls[-1]
    )
    rng = np.random.default_rng(0)
    for lengths in RUN_LENGTHS:
        runs = [shape(rng, length) for length in lengths]
        fields = Metric.compute(*(holding(run, percentiles=PERCENTS) for run in runs))
        wanted = np.percentile(np.concatenate(runs), PERCENTS).tolist()
        assert [fields[f":p{percent}"] for percent in PERCENTS] == wanted
    assert 0 < len(calls) < len(RUN_LENGTHS) and None not in calls


@every_shape
def test_a_workers_own_median_equals_numpys_to_the_bit(shape):
    for length in (1, 2, 3, 10, 11):
        run = np.sort(shape(np.random.default_rng(length), length))
        assert order_statistics.median_of(run) == np.percentile(run, 50)


@every_shape
def test_brackets_are_right_or_say_that_they_missed_at_any_stride_and_margin(shape):
    rng = np.random.default_rng(1)
    for stride in (1, 2, 3, 8, 50):
        for count, longest in ((2, 40), (3, 40), (5, 40), (60, 6)):
            runs = [np.sort(shape(rng, n)) for n in rng.integers(1, longest, count)]
            values = np.sort(np.concatenate(runs)).tolist()
            pairs = list(zip(values, [*values[1:], values[-1]], strict=True))
            assert (
                order_statistics._by_brackets(runs, range(len(values)), stride, count + 1) == pairs
            )
            for rank in range(0, len(values), 7):
                for margin in (0, 1):
                    assert order_statistics._by_brackets(runs, [rank], stride, margin) in (
                        [pairs[rank]],
                        None,
                    )


def test_percentiles_stay_exact_when_a_bracket_misses(monkeypatch):
    runs = [np.sort(np.random.default_rng(n).normal(size=3000)) for n in range(100)]
    values = np.sort(np.concatenate(runs))
    monkeypatch.setattr(
        order_statistics, "hash", lambda _: 0, raising=False
    )  # Now the sample is biased.
    assert order_statistics._by_brackets(runs, [150_000], 86, 20) is None
    assert order_statistics.neighbours(runs, [150_000]) == [(values[150_000], values[150_001])]


@every_shape
def test_a_sketch_is_within_one_percent_of_the_value_at_each_rank(shape):
    rng = np.random.default_rng(2)
    percents = [*range(0, 100, 2), 99.9, 100]
    for lengths in RUN_LENGTHS[:-1]:
        runs = [shape(rng, length) for length in lengths]
        values = np.concatenate(runs)
        fields = Metric.compute(*(holding(run, "sketch", percentiles=percents) for run in runs))
        wanted = np.percentile(values, percents, method="lower").tolist()
        assert [fields[f":p{percent}"] for percent in percents] == approx(wanted, rel=0.01, abs=0)
        exact = values.min(), values.max(), len(values)
        assert (fields[":p0"], fields[":p100"], fields[":count"]) == exact


def test_a_sketchs_size_depends_on_the_range_of_its_values_and_not_on_their_number():
    rng = np.random.default_rng(3)

    def size(values):
        return len(holding(values, "sketch").state_dict()["state"])

    assert size(10 ** rng.uniform(-3, 3, 500_000)) < 6 * 1900
    magnitudes = 2.0 ** np.arange(-1074, 1024, 0.01)
    assert size(np.concatenate([magnitudes, -magnitudes])) < 2_400_000


def test_the_key_is_the_median_and_only_the_percentiles_asked_for_appear():
    metric = holding([1, 2, 3], percentiles=np.array([99.9, 25], dtype=np.float32))
    assert metric.compute() == {"": 2, ":p25": 1.5, ":p99.9": approx(2.998), ":count": 3}


def test_workers_that_ask_for_different_percentiles_get_them_all():
    a, b = Offline(0), Offline(1)
    a.log_value("x", 1, percentiles=[10])
    b.log_value("x", 2, percentiles=[90])
    wanted = {"": 1.5, ":p10": 1.1, ":p90": 1.9, ":count": 2}
    assert fields_of([a.snapshot(), b.snapshot()]) == {f"x{s}": v for s, v in wanted.items()}
    assert holding(1, percentiles=[10]).compute(holding(2, percentiles=[90])) == wanted


def test_an_ema_forgets_an_early_spike_completely():
    assert holding([1e20, *[1.0] * 200], ema_coeff=0.5).peek() == 1
    assert holding([1e20, 0.1], ema_coeff=1).peek() == 0.1


def test_an_ema_of_a_constant_is_that_constant():
    assert holding([0.1] * 1000, "ema").peek() == 0.1


def test_whole_numbers_add_up_exactly_to_2_to_the_53():
    producer = Offline()
    producer.log_values("x", np.array([2**53 - 2, 1]), reduce="sum")
    assert texts_of([producer.snapshot()]) == {"x": "9007199254740991"}


@pytest.mark.filterwarnings("error")
def test_a_total_that_overflows_shows_as_inf():
    producer = Offline()
    producer.log_values("x", [1e308, 1e308], reduce="sum")
    assert texts_of([producer.snapshot()]) == {"x": "inf"}
    payloads = []
    for worker in (Offline(0), Offline(1)):  # Now it is the merge that overflows.
        worker.log_value("x", 1e308, reduce="sum")
        payloads.append(worker.snapshot())
    assert texts_of(payloads) == {"x": "inf"}
    assert holding(1e308, "sum").merge(holding(1e308, "sum")).peek() == math.inf


def test_a_zero_weight_skips_even_a_nan_and_an_unusable_weight_counts_as_one():
    metric = Metric("pooled_mean")
    metric.push(math.nan, 1, 2, 3, weight=[0, math.nan, math.inf, 2])
    assert metric.compute() == {"": 3, ":weight": 2, ":count": 1, ":nan": 2}


def test_a_key_with_nothing_finite_is_nan_and_names_its_senders_in_order():
    producers = [Offline(worker) for worker in ("guest/a", 10, "eval", 9)]
    for producer in producers:
        producer.log_value("x", math.inf, reduce="summary")
    assert texts_of([producer.snapshot() for producer in producers]) == {
        "x": "nan",
        "x:inf": "4",
        "x:nonfinite_workers": '["9","10","eval","guest/a"]',
    }


def test_a_nan_does_not_poison_state_that_carries_over():
    producer = Offline()
    producer.log_values("x", [2, math.nan], reduce="ema")
    assert producer.result() == {"x": 2, "x:nan": 1, "x:nonfinite_workers": ["0"]}
    assert producer.result() == {"x": 2}


def test_a_window_starts_again_at_each_flush():
    producer = Offline()
    producer.log_values("x", [1, 2, 3], reduce="sum", window=2)
    first = producer.snapshot()
    producer.log_value("x", 10)
    assert fields_of([first, producer.snapshot()]) == {"x": 15}


def test_a_lone_workers_flushes_are_pooled_for_each_key_apart():
    producer, payloads = Offline(), []
    for values in ({"a": 1, "b": 10}, {"a": 3, "b": 30}):
        producer.log_dict(values, reduce="sum")
        payloads.append(producer.snapshot())
    assert fields_of(payloads) == {"a": 4, "b": 40}


def test_a_workers_new_process_replaces_only_the_keys_that_it_sends():
    old, new = Offline(0, process="old", started=1.0), Offline(0, process="new", started=2.0)
    old.log_dict({"both": 1, "old only": 2}, reduce="sum")
    new.log_value("both", 10, reduce="sum")
    assert fields_of([new.snapshot(), old.snapshot()]) == {"both": 10, "old only": 2}


def test_a_rolling_window_from_a_checkpoint_is_cut_to_the_codes_window_at_once():
    before, after = Offline(), Offline()
    before.log_values("x", [100, 1, 3], reduce="rolling", window=3)
    after.metric("x", reduce="rolling", window=2)
    after.load_state_dict(before.state_dict())
    assert after.result()["x"] == 2


@pytest.mark.parametrize("other", ["sum", "item", "percentiles"])
def test_where_workers_disagree_on_a_reducer_the_lowest_stands_and_other_keys_are_untouched(other):
    low, high = Offline(2), Offline(10)
    for producer, reduce in ((low, "max"), (high, other)):
        producer.log_value("before", 1, reduce="sum")
        producer.log_value("x", int(producer is high) + 5, reduce=reduce)
        producer.log_value("after", "a", reduce="item_series")
    merged = merge(decoded([high.snapshot(), low.snapshot()]))
    assert merged.fields() == {"before": 2, "x": 5, "after": ["a", "a"]}
    assert merged.conflicts == {"x"}


def test_a_derived_field_stands_over_a_key_of_its_name():
    producer = Offline()
    producer.log_value("loss:count", 99)
    producer.log_value("loss:mine", 7, reduce="max")
    producer.log_value("loss", 2)
    merged = merge(decoded([producer.snapshot()]))
    assert merged.fields() == {"loss": 2, "loss:pooled": 2, "loss:count": 1, "loss:mine": 7}
    assert merged.conflicts == {"loss:count"}


def test_an_empty_metric_has_no_fields_and_peeks_its_default():
    assert (Metric().compute(), Metric().peek(), Metric().peek(-1)) == ({}, None, -1)


@pytest.mark.parametrize("reduce", ["mean", "percentiles", "item_series", "rolling"])
def test_peek_merge_and_state_dict_leave_a_metric_as_it_was(reduce):
    metric, twin = holding(1, reduce), holding(1, reduce)
    merged, saved = metric.merge(holding(5, reduce)), metric.state_dict()
    before = merged.compute(), pickle.dumps(saved)
    metric.peek()
    metric.push(2)
    twin.push(2)
    assert metric.compute() == twin.compute()
    assert (merged.compute(), pickle.dumps(saved)) == before


def test_a_restored_or_pickled_metric_goes_on_with_its_options():
    metric = holding([0, 8], ema_coeff=0.5)
    for copy in (Metric.from_state_dict(metric.state_dict()), pickle.loads(pickle.dumps(metric))):
        copy.push(8)
        assert copy.peek() == 6


def test_peeking_at_a_restored_window_changes_nothing():
    metric = Metric.from_state_dict(holding("a", "item_series", window=2).state_dict())
    metric.push("b")
    assert metric.peek() == metric.peek() == ["a", "b"]


def test_a_metric_keeps_its_own_copy_of_an_array():
    values = np.array([1.0, 2.0, 3.0])
    metric = holding(values, "percentiles")
    values[:] = 0
    assert metric.peek() == 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Metric("median"), "unknown reducer 'median'"),
        (lambda: Metric("record"), "unknown reducer 'record'"),
        (lambda: Metric().push(1, weight=2), "'mean' takes no weight="),
        (lambda: Metric().push("1"), "expected a number, got text"),
        (lambda: Metric().push(np.ones((2, 2))), "expected 1 dimension"),
        (lambda: Metric().merge(Metric("sum")), "different reducers: mean, sum"),
        (lambda: Metric().compute(Metric("sum")), "different reducers: mean, sum"),
        (lambda: Metric.from_state_dict({"version": 1}), "not the state_dict of a Metric"),
        (lambda: Metric.from_state_dict(Metric().state_dict() | {"version": 2}), "upgrade"),
        (lambda: Metric.from_state_dict(Metric().state_dict() | {"state": bytes(16)}), "imposs"),
    ],
)
def test_misuse_of_a_metric_says_what_is_wrong(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()

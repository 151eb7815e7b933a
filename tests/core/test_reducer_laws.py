"""The laws that every reducer keeps. A new reducer needs one line in `CASES`."""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import make_dataclass
from fractions import Fraction
from typing import NamedTuple

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from runfold import Metric
from runfold.core.fields import COMMON_SUFFIXES, base_key, parent_key
from runfold.core.merge import merge_onto
from runfold.core.reducers import CHOICES, REDUCERS
from runfold.core.reducers.base import Spec
from runfold.core.reducers.record import Record
from runfold.core.remainder import Remainder
from runfold.core.stored.text import parse, render
from runfold.producer.recording.tracks import FOLD_AT
from support.offline import Offline, decoded, fields_of, texts_of

# An oracle takes each worker's finite values, and knows nothing of flushes.


def mean(values):
    return float(sum(map(Fraction, values)) / len(values))


def joined(workers):
    return [value for values in workers for value in values]


def weight_of(value):
    return 1.0 + abs(value) % 3 if math.isfinite(value) else 1.0


def mean_of_means(workers):
    pooled = joined(workers)
    return {"": mean([*map(mean, workers)]), ":pooled": mean(pooled), ":count": len(pooled)}


def weighted_mean(workers):
    values = joined(workers)
    weight = math.fsum(map(weight_of, values))
    total = math.fsum(value * weight_of(value) for value in values)
    return {"": total / weight, ":weight": weight, ":count": len(values)}


def of_all(function, *suffixes):
    return lambda workers: dict.fromkeys(("", *suffixes), function(joined(workers)))


def mean_of_emas(workers):
    def ema(values):
        average = values[0]
        for value in values[1:]:
            average = 0.75 * average + 0.25 * value
        return average

    return {"": mean([*map(ema, workers)])}


def summary(workers):
    values = joined(workers)
    spread = {":std": statistics.pstdev(values), ":min": min(values), ":max": max(values)}
    return {"": mean(values), **spread, ":count": len(values)}


def percentiles(workers, percents=(0, 50, 75, 90, 95, 99, 100), method="linear"):
    values = joined(workers)
    fields = {f":p{p}": np.percentile(values, p, method=method) for p in percents}
    return {"": fields[":p50"], **fields, ":count": len(values)}


def rolling(workers):
    windows = [values[-4:] for values in workers]
    moments = {"": mean(joined(windows)), ":std": statistics.pstdev(joined(windows))}
    return percentiles(windows, (0, 10, 50, 90, 100)) | moments | {":count": len(joined(workers))}


def perplexity(workers):
    fields = weighted_mean(workers)
    return fields | {"": math.exp(fields[""])}


def histogram(workers, most=8):
    values = joined(workers)
    low, high = Fraction(min(values)), Fraction(max(values))
    edges = [low - Fraction(1, 2), high + Fraction(1, 2)]
    if low < high:
        width = Fraction(math.ulp(max(-low, high)))
        while high // width - low // width >= most:
            width *= 2
        edges = [n * width for n in range(low // width, high // width + 2)]
    counts, edges = np.histogram(values, [*map(float, edges)])
    bins = {":counts": counts.tolist(), ":edges": edges.tolist()}
    return {
        "": mean(values),
        **bins,
        ":count": len(values),
        ":min": min(values),
        ":max": max(values),
    }


def commonest(workers):
    lasts = [json.loads(json.dumps(values[-1], sort_keys=True)) for values in workers]
    return {"": parse(statistics.mode(render(parse(render(last))) for last in lasts))}


NUMBERS = st.one_of(
    st.integers(-3, 3).map(float),
    st.floats(-1e6, 1e6).filter(lambda value: abs(value) > 1e-30),
    st.sampled_from([math.nan, math.inf, -math.inf, -0.0, 0.1]),
)
ITEMS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


class Case(NamedTuple):
    oracle: Callable
    options: dict = {}  # noqa: RUF012
    values: st.SearchStrategy = NUMBERS
    error: float = 1e-9


CASES = {
    "mean": Case(mean_of_means),
    "pooled_mean": Case(weighted_mean),
    "sum": Case(of_all(math.fsum)),
    "min": Case(of_all(min), error=0),
    "max": Case(of_all(max), error=0),
    "lifetime_sum": Case(of_all(math.fsum, ":delta")),
    "ema": Case(mean_of_emas, {"ema_coeff": 0.25}),
    "item": Case(of_all(lambda items: items[-1]), values=ITEMS),
    "item_series": Case(of_all(list), values=ITEMS),
    "summary": Case(summary),
    "percentiles": Case(percentiles, error=0),
    "sketch": Case(lambda workers: percentiles(workers, method="lower"), error=0.01),
    "rolling": Case(rolling, {"window": 4}),
    "same": Case(commonest, values=ITEMS),
    "perplexity": Case(perplexity, values=st.floats(0, 20) | st.just(math.nan)),
    "histogram": Case(histogram, {"bins": 8}),
}

# Each logs the samples with these numbers. test_evaluation_oracle.py has their oracles.
OF_SAMPLES = {
    "by_id": lambda producer, n: producer.log_values("x", n / 2, ids=n % 7),
    "array": lambda producer, n: [producer.log_array("x", [each, 1]) for each in n],
    "classification": lambda producer, n: producer.log_classification("x", n % 5 / 4, n % 2),
    "multilabel": lambda p, n: p.log_classification(
        "x", n[:, None] % [3, 5] / 4, n[:, None] % [2, 3] > 0
    ),
    "regression": lambda producer, n: producer.log_regression("x", n % 3, n, ids=n % 11),
}

every_reducer = pytest.mark.parametrize("name", CASES)
WINDOWED = [name for name, r in CHOICES.items() if "window" in r.options and not r.carries_over]
NAMING_WORKERS = (":nonfinite_workers", *(s for r in CHOICES.values() for s in r.worker_suffixes))
examples = settings(max_examples=20)


def nested(values, *most):
    """Workers of flushes of pushes of values, as many levels as are asked for."""
    for size in reversed(most):
        values = st.lists(values, min_size=1, max_size=size)
    return values


def weights(name, values):
    return {"weight": [*map(weight_of, values)]} if REDUCERS[name].takes_weights else {}


def plain(name, values, **options):
    metric = Metric(name, **CASES[name].options, **options)
    metric.push(*values, **weights(name, values))
    return metric


def snapshots(name, workers, **options):
    """Of workers of flushes of pushes. A push of one value goes the way of `log_value`."""
    options = {"reduce": name, **CASES[name].options, **options}
    payloads = []
    for rank, flushes in enumerate(workers):
        producer = Offline(rank * 5)  # As text, 10 would come before 5.
        for pushes in flushes:
            for values in pushes:
                log = producer.log_values if len(values) > 1 else producer.log_value
                given = values if len(values) > 1 else values[0]
                log("x", given, **options, **weights(name, values))
            payloads.append(producer.snapshot())
    return payloads


def through_a_remainder(payloads):
    """The fields once it has taken them one by one: with the last still whole, and condensed."""
    remainder, waiting = Remainder(), decoded(payloads)
    while waiting:
        taken = [*remainder.whole, waiting.pop()]
        fields = merge_onto(remainder.gathered, taken).fields()
        remainder.condense(taken, {each.header.worker for each in waiting}.__contains__)
        remainder = Remainder.unpack(remainder.pack())
    return fields, merge_onto(remainder.gathered, []).fields()


def by_suffix(fields):
    return {n.removeprefix("x"): v for n, v in fields.items() if not n.endswith(NAMING_WORKERS)}


def expected(name, workers, last=None):
    if CASES[name].values is ITEMS:
        return CASES[name].oracle([values[-(last or 0) :] for values in workers])
    finite = [[*filter(math.isfinite, values)][-(last or 0) :] for values in workers]
    fields = CASES[name].oracle([*filter(None, finite)]) if any(finite) else {"": math.nan}
    spoiled = (value for value in joined(workers) if not math.isfinite(value))
    return fields | Counter(":nan" if math.isnan(value) else ":inf" for value in spoiled)


def assert_agree(name, actual, wanted):
    case = CASES[name]
    if case.values is ITEMS:
        assert render(actual) == render(parse(render(wanted)))  # An item of -0.0 is read as 0.
    else:
        lists = {suffix: value for suffix, value in wanted.items() if isinstance(value, list)}
        assert {suffix: actual[suffix] for suffix in lists} == lists
        actual, wanted = (each | dict.fromkeys(lists, 0) for each in (actual, wanted))
        rounding = 1e-7 if case.error == 1e-9 else 0  # Of sums near 1e6 that cancel.
        assert actual == approx(wanted, rel=case.error, abs=rounding, nan_ok=True)


def test_no_reducer_is_missing_from_the_suite():
    assert CASES.keys() == CHOICES.keys()
    # A record has the last test here to itself.
    assert REDUCERS.keys() - CHOICES.keys() == {"record", *OF_SAMPLES}


@every_reducer
@examples
@given(data=st.data())
def test_a_metric_agrees_with_a_naive_oracle_however_it_is_pushed_and_merged(name, data):
    workers = data.draw(nested(CASES[name].values, 3, 3, 5))
    parts = []
    for pushes in workers:
        part = plain(name, pushes[0])
        for values in pushes[1:]:
            if REDUCERS[name].carries_over or data.draw(st.booleans()):
                part.push(*values, **weights(name, values))
            else:
                part = part.merge(plain(name, values))
        parts.append(part)
    assert_agree(name, Metric.compute(*parts), expected(name, [*map(joined, workers)]))


@every_reducer
@examples
@given(data=st.data())
def test_any_grouping_into_flushes_and_any_order_of_arrival_give_the_same_result(name, data):
    workers = data.draw(nested(CASES[name].values, 3, 3, 2, 3))
    payloads = snapshots(name, workers)
    values = [joined(joined(flushes)) for flushes in workers]
    assert_agree(name, by_suffix(fields_of(payloads)), expected(name, values))
    assert texts_of(data.draw(st.permutations(payloads))) == texts_of(payloads)


@every_reducer
@settings(max_examples=10)
@given(data=st.data())
def test_a_remainder_that_takes_workers_in_any_order_gives_the_same_result(name, data):
    workers = data.draw(nested(CASES[name].values, 4, 2, 1, 3))
    payloads = snapshots(name, workers)
    values = [joined(joined(flushes)) for flushes in workers]
    for each in through_a_remainder(data.draw(st.permutations(payloads))):
        assert_agree(name, by_suffix(each), expected(name, values))
        naming = [field for field in fields_of(payloads) if field.endswith(NAMING_WORKERS)]
        assert [each[field] for field in naming] == [fields_of(payloads)[field] for field in naming]


@every_reducer
def test_a_reducer_gives_the_fields_that_it_declares_and_no_others(name):
    reducer = REDUCERS[name]
    options = {"with_throughput": True} if "with_throughput" in reducer.options else {}
    options |= {"bins": [1.5, 3]} if "bins" in reducer.options else {}
    fields = fields_of(snapshots(name, [[[[1.0, 2.0]]], [[[4.0]]]], **options))
    assert {base_key(field) for field in fields} == {"x"}
    suffixes = by_suffix(fields).keys() - {""}
    matches = [{s for s in suffixes if re.fullmatch(declared, s)} for declared in reducer.suffixes]
    assert all(matches) and set().union(*matches) == suffixes
    assert suffixes.isdisjoint(COMMON_SUFFIXES)
    assert not reducer.accumulates or fields["x:delta"] == fields["x"]


@every_reducer
def test_a_workers_own_value_is_the_result_that_it_would_give_alone(name):
    producer, values = Offline(), [3.0, -1.0, 7.5]
    producer.log_values("x", values, reduce=name, **CASES[name].options, **weights(name, values))
    assert producer.peek("x") == producer.result()["x"]


@pytest.mark.parametrize("name", [name for name in CASES if REDUCERS[name].carries_over])
def test_a_state_that_carries_over_survives_a_producers_checkpoint(name):
    before, after = Offline(), Offline()
    before.log_values("x", [3.0, -1.0], reduce=name, **CASES[name].options)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())))
    after.log_value("x", 7.5)
    assert_agree(name, by_suffix(after.result()), expected(name, [[3.0, -1.0, 7.5]]))


@every_reducer
@examples
@given(data=st.data())
def test_a_state_survives_msgpack_and_an_empty_metric_changes_nothing(name, data):
    metric = plain(name, data.draw(nested(CASES[name].values, 8)))
    empty, wanted = plain(name, []), render(metric.compute())
    saved = msgpack.packb(metric.state_dict())
    copy = Metric.from_state_dict(msgpack.unpackb(saved))
    assert msgpack.packb(copy.state_dict()) == saved
    for same in (copy, metric.merge(empty), empty.merge(metric)):
        assert render(same.compute()) == render(empty.compute(same)) == wanted


@every_reducer
@settings(max_examples=10)
@given(data=st.data())
def test_many_keys_reduced_in_bulk_equal_each_reduced_alone(name, data):
    """Workers differ in their keys and in the keys' order, so tables are stacked and mixed."""
    logged = st.dictionaries(st.sampled_from("abc"), nested(CASES[name].values, 4), min_size=1)
    workers = data.draw(nested(logged, 3)) * 2
    payloads = []
    for rank, by_key in enumerate(workers):
        producer = Offline(rank)
        for key, values in by_key.items():
            for value in values:
                producer.log_value(key, value, reduce=name, **CASES[name].options)
        payloads.append(producer.snapshot())
    fields = fields_of(payloads)
    for key in set().union(*workers):
        parts = [Metric(name, **CASES[name].options) for _ in workers]
        for part, by_key in zip(parts, workers, strict=True):
            part.push(*by_key.get(key, ()))
        alone = {key + suffix: value for suffix, value in Metric.compute(*parts).items()}
        in_bulk = {field: fields.pop(field) for field in alone}
        assert render(in_bulk) == render(alone)
    assert all(field.endswith(NAMING_WORKERS) for field in fields)


@pytest.mark.parametrize("name", WINDOWED)
@settings(max_examples=10)
@given(data=st.data())
def test_a_window_keeps_each_workers_last_finite_values(name, data):
    workers = data.draw(nested(CASES[name].values, 3, 3, 4))
    wanted = expected(name, [*map(joined, workers)], last=3)
    payloads = snapshots(name, [[pushes] for pushes in workers], window=3)
    assert_agree(name, by_suffix(fields_of(payloads)), wanted)
    parts = [plain(name, [], window=3) for _ in workers]
    for part, pushes in zip(parts, workers, strict=True):
        for values in pushes:
            part.push(*values)
    assert_agree(name, Metric.compute(*parts), wanted)


@every_reducer
def test_folding_a_full_buffer_before_the_flush_loses_nothing(name):
    values = np.random.default_rng(1).normal(5, 3, 2 * FOLD_AT + 100).tolist()
    payloads = snapshots(name, [[[[value] for value in values]]])
    assert_agree(name, by_suffix(fields_of(payloads)), expected(name, [values]))


@pytest.mark.parametrize("name", [name for name, each in CHOICES.items() if each.takes_ids])
@settings(max_examples=5)
@given(data=st.data())
def test_with_ids_a_result_is_that_of_each_ids_first_value(name, data):
    workers = data.draw(nested(st.tuples(st.integers(0, 9), CASES[name].values), 3, 2, 4))
    payloads, seen, firsts = [], set(), []
    for rank, flushes in enumerate(workers):
        producer = Offline(rank * 5)
        for ids, values in (zip(*pairs, strict=True) for pairs in flushes):
            options = CASES[name].options | weights(name, values)
            producer.log_values("x", values, ids=ids, reduce=name, **options)
            payloads.append(producer.snapshot())
        firsts.append([value for n, value in joined(flushes) if not (n in seen or seen.add(n))])
    repeats = {":duplicates": len(joined(joined(workers))) - len(seen)}
    fields = by_suffix(fields_of(data.draw(st.permutations(payloads))))
    assert_agree(name, fields, expected(name, firsts) | repeats)


@pytest.mark.parametrize("name", OF_SAMPLES)
@settings(max_examples=10)
@given(workers=nested(st.integers(0, 30), 3, 2, 2, 3), random=st.randoms())
def test_samples_give_the_same_declared_fields_in_any_split_and_survive_the_codec(
    name, workers, random
):
    reducer, payloads, whole = REDUCERS[name], [], Offline()
    for rank, flushes in enumerate(workers):
        producer = Offline(rank * 5)
        for pushes in flushes:
            for numbers in pushes:
                OF_SAMPLES[name](producer, np.array(numbers))
            payloads.append(producer.snapshot())
            (data,) = msgpack.unpackb(payloads[-1])["states"]
            assert msgpack.packb(reducer.dump(reducer.load(data))) == msgpack.packb(data)
    OF_SAMPLES[name](whole, np.array(joined(joined(joined(workers)))))
    fields, wanted = fields_of(payloads), whole.result()
    for each in (fields, *through_a_remainder(random.sample(payloads, len(payloads)))):
        assert each == {f: approx(v) if type(v) is float else v for f, v in wanted.items()}
    assert texts_of(random.sample(payloads, len(payloads))) == texts_of(payloads)
    assert {parent_key(base_key(field)) or base_key(field) for field in fields} == {"x"}


@examples
@given(workers=nested(st.floats(-1e6, 1e6), 3, 3), random=st.randoms())
def test_each_workers_last_record_stands_in_any_order_and_survives_the_codec(workers, random):
    stats = make_dataclass("Stats", ["loss"])
    payloads = []
    for rank, losses in enumerate(workers):
        producer = Offline(rank)
        for loss in losses:
            producer.log_stats(stats(loss))
            payloads.append(producer.snapshot())
        (data,) = msgpack.unpackb(payloads[-1])["states"]
        assert Record().dump(Record().load(data)) == data
        assert Record().compute([Record().load(data)], Spec("record")) == {"": {"loss": losses[-1]}}
    assert fields_of(payloads) == {"loss": approx(mean([w[-1] for w in workers]), abs=1e-7)}
    assert texts_of(random.sample(payloads, len(payloads))) == texts_of(payloads)

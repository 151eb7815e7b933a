"""What the law suite leaves open: extreme values, fixed edges, and counts that come ready-made."""

import sys

import numpy as np
import pytest
from pytest import approx

from runfold import Metric
from runfold.core.merge import merge
from runfold.core.wire.decoder import Decoder
from support.offline import Offline, by_hand, decoded, fields_of, floats

LARGEST = sys.float_info.max


def split_over_workers(values, rng, **options):
    payloads = []
    for rank, own in enumerate(np.array_split(rng.permutation(values), 3)):
        producer = Offline(rank)
        for flush in np.split(own, [rng.integers(len(own) + 1)]):
            producer.log_values("x", flush, reduce="histogram", **options)
            payloads.append(producer.snapshot())
    return fields_of(payloads)


@pytest.mark.parametrize("bins", [2, 64, [-1, 0, 0.25, 1]])
@pytest.mark.parametrize(
    "values",
    [
        [0.0, -0.0, 0.0],
        [1e9, 1e9 + 1e-6, 1e9 + 1],
        [-LARGEST, -5e-324, 0, 1, LARGEST],
        [5e-324, 1e-323, 0],
        [-1, 0, 0.25, 1, 1],
        np.random.default_rng(0).standard_cauchy(300),
    ],
)
def test_any_split_gives_the_same_bins_and_numpys_counts(values, bins):
    rng = np.random.default_rng(1)
    first, second = (split_over_workers(values, rng, bins=bins) for _ in range(2))
    assert first | {"x": 0} == second | {"x": 0}
    with np.errstate(all="ignore"):
        assert first["x:counts"] == np.histogram(values, first["x:edges"])[0].tolist()
    outside = first.get("x:below", 0) + first.get("x:above", 0)
    assert sum(first["x:counts"]) + outside == first["x:count"] == len(values)
    assert first["x:edges"] == bins or (len(first["x:counts"]) <= bins and not outside)


@pytest.mark.parametrize(
    ("bins", "cause"),
    [
        (1, "from 2 to 4096"),
        ("auto", "a number of bins, or a list of edges"),
        ([1, 1], "ascend"),
        ([0, np.inf], "finite"),
        (range(10**9), "from 2 to 4097 edges"),
        (np.array([0, 2, 4]), r"first logged with bins=\(0.0, 1.0\)"),
    ],
)
def test_bins_that_are_impossible_or_changed_raise(bins, cause):
    producer = Offline()
    producer.log_value("x", 1, bins=[0, 1])
    with pytest.raises(ValueError, match=f"key 'x': .*{cause}"):
        producer.log_value("x", 1, bins=bins)


def test_edges_that_were_changed_in_place_raise():
    producer, edges = Offline(), np.array([0.0, 1.0])
    producer.log_value("x", 1, bins=edges)
    edges[1] = 2
    with pytest.raises(ValueError, match="first logged with bins"):
        producer.log_value("x", 1, bins=edges)


def test_workers_with_other_bins_are_a_conflict():
    producers = [Offline(rank) for rank in range(3)]
    for producer, bins in zip(producers, ([0, 1], 8, [0, 1]), strict=True):
        producer.log_value("x", 0.5, bins=bins)
    merged = merge(decoded([producer.snapshot() for producer in producers]))
    assert (merged.conflicts, merged.fields()["x:counts"]) == ({"x"}, [2])
    said = "key 'x': unlike worker 0, worker 1 has other bins and is left out"
    assert merged.fields()["x:error"] == said
    a, b = Metric(bins=4), Metric(bins=8)
    a.push(1)
    b.push(1)
    with pytest.raises(ValueError, match="other bins"):
        a.compute(b)


def test_ready_made_counts_keep_their_edges_while_all_have_the_same():
    a, b = Offline(0), Offline(1)
    a._log_histogram("x", [1, 2], [0, 0.3, 1], total=1.5, low=0.1, high=0.9)
    a._log_histogram("x", [0, 0], [5, 6, 7])
    b._log_histogram("x", [4, 0], [0, 0.3, 1])
    assert fields_of([a.snapshot(), b.snapshot()]) == {
        "x": approx((1.5 + 4 * 0.15) / 7),
        "x:counts": [5, 2],
        "x:edges": [0, 0.3, 1],
        "x:count": 7,
        "x:min": 0,
        "x:max": 0.9,
    }


def test_ready_made_counts_with_other_edges_count_at_their_middles():
    a, b = Offline(0), Offline(1)
    a._log_histogram("x", [1, 2], [-np.inf, 2, np.inf], low=0, high=4)
    b._log_histogram("x", [3], [10, 20])
    b.log_value("x", 7)
    fields = fields_of([a.snapshot(), b.snapshot()])
    middles = [1, 3, 3, 15, 15, 15, 7]
    assert fields["x:counts"] == np.histogram(middles, fields["x:edges"])[0].tolist()
    assert fields["x"] == approx(np.mean(middles))


@pytest.mark.parametrize(
    ("counts", "edges"), [([1], [0]), ([1], [1, 0]), ([-1], [0, 1]), ([np.nan], [0, 1])]
)
def test_impossible_ready_made_counts_raise(counts, edges):
    with pytest.raises(ValueError, match="key 'x'"):
        Offline()._log_histogram("x", counts, edges)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (floats(1, 2, 1, 4, 0, 1), "impossible extremes"),
        (floats(1, 1, 1, 1, 0, 1), "number of bins"),
        (floats(1, 1, 1, 0, 0, 1), "number of bins"),
        (floats(1, 1, 1, 4, 0, 1, 1), "impossible length"),
        (floats(1, 1, 1, 4, 0, 0), "impossible counts"),
        (floats(1, 1, 1, 0, 2, 1, 0, 0, 1, 0), "unsorted edges"),
    ],
)
def test_an_impossible_state_is_refused(state, reason):
    (refused,) = Decoder().decode([by_hand({"histogram": ["x"]}, states=[state])])
    assert reason in refused.reason

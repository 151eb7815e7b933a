"""A group's mean curve, beside NumPy and SciPy."""

import math

import numpy as np
import pytest
from scipy import stats

from runfold.reader.dashboard.sweeps.means import group_curve
from runfold.reader.dashboard.sweeps.seeds import Series, mean_curve, series_of
from runfold.reader.dashboard.view import ChartQuery

NAN, INF = math.nan, math.inf


def series(x, y):
    return Series(np.array(x, float), np.array(y, float))


def mean_of(*runs, low=-INF, high=INF, points=600):
    return mean_curve(runs, low, high, points)


def naive_value(run, at):
    points = list(zip(run.x.tolist(), run.y.tolist(), strict=True))
    before, after = [p for p in points if p[0] <= at], [p for p in points if p[0] >= at]
    if not (before and after):
        return NAN
    (x0, y0), (x1, y1) = before[-1], after[0]
    return y0 if x0 == x1 else y0 + (y1 - y0) * (at - x0) / (x1 - x0)


@pytest.mark.parametrize("seed", range(8))
def test_the_mean_and_its_interval_are_scipys_where_runs_differ_in_length_and_x(seed):
    random, runs = np.random.default_rng(seed), []
    for _ in range(random.integers(2, 7)):
        x = np.unique(random.integers(random.integers(10), random.integers(20, 60), 15))
        runs.append(series(x, np.where(random.random(len(x)) < 0.1, NAN, random.random(len(x)))))
    found = mean_of(*runs)
    assert found.x.tolist() == sorted({x for run in runs for x in run.x})
    expected = []
    for at in found.x:
        values = [v for run in runs if not math.isnan(v := naive_value(run, at))]
        mean, ends = np.mean(values) if values else NAN, (NAN, NAN)
        if len(values) > 1:
            ends = stats.t.interval(0.95, len(values) - 1, mean, stats.sem(values))
        reaching = sum(run.x[0] <= at <= run.x[-1] for run in runs)
        expected.append([mean, *ends, len(values), reaching - len(values)])
    np.testing.assert_allclose(np.transpose(found[1:6]), expected, rtol=1e-9, atol=1e-12)


def test_no_run_counts_past_its_ends_and_one_run_has_no_interval():
    found = mean_of(series([0, 10], [0, 10]), series([5, 20], [7, 22]))
    assert found.mean.tolist() == [0, 6, 11, 22]
    assert found.runs.tolist() == [1, 2, 2, 1]
    assert np.isnan(found.low).tolist() == [True, False, False, True]


def test_a_large_offset_costs_the_interval_no_digits():
    found = mean_of(*(series([0], [1e12 + n]) for n in range(3)))
    assert found.high[0] - found.mean[0] == pytest.approx(stats.t.ppf(0.975, 2) / 3**0.5, 1e-3)


def test_a_zoom_reaches_its_edges_but_never_past_a_run():
    runs = series([0, 10], [0, 10]), series([0, 4], [2, 6])
    found = mean_of(*runs, low=2, high=30)
    assert (found.x.tolist(), found.mean.tolist()) == ([2, 4, 10], [3, 5, 10])
    assert mean_of(*runs, low=6, high=8).runs.tolist() == [1, 1]
    assert len(mean_of(*runs, low=11, high=30).x) == len(mean_of().x) == 0


def test_long_runs_are_averaged_and_keep_their_ends_and_a_lone_nan():
    random = np.random.default_rng(0)
    runs = [series(np.arange(n), random.normal(size=n)) for n in (20_000, 20_000, 7_001)]
    runs[0].y[12_345] = NAN
    found = mean_of(*runs, points=100)
    assert (found.x[0], found.x[-1], len(found.x), found.is_exact) == (0, 19_999, 100, False)
    assert found.runs.tolist() == [3 if x <= 7_000 else 2 for x in found.x]
    assert found.spoiled.nonzero()[0].tolist() == [np.abs(found.x - 12_345).argmin()]
    nearest = np.abs(np.arange(7_000)[:, None] - found.x).argmin(axis=1) == 10
    own = [run.y[:7_000][nearest].mean() for run in runs]
    ends = stats.t.interval(0.95, 2, np.mean(own), stats.sem(own))
    assert (found.low[10], found.high[10]) == pytest.approx(ends)


def test_an_x_that_goes_back_or_stands_still_is_put_in_order():
    found = series_of(np.array([2, 1, 1, NAN, 3, 4]), np.array([5, 1, 3, 9, NAN, INF]))
    np.testing.assert_array_equal(found, [[1, 2, 4], [2, 5, NAN]])


def test_a_run_that_turns_nan_is_marked_once_and_leaves_the_mean():
    x = np.arange(4.0)
    runs = [(x, np.array(y, float)) for y in ([1, 1, INF, INF], [3, 3, 3, 3])]
    curve = group_curve(runs, ChartQuery([]))
    assert (curve["y"], curve["count"]) == ([2, 2, 3, 3], [2, 2, 1, 1])
    assert curve["nonfinite"] == {"count": 1, "x": [2], "y": [3]}
    assert curve["bands"][0]["low"][2:] == [None, None]
    assert group_curve(runs[1:], ChartQuery([]))["bands"] == []


def test_runs_are_smoothed_before_their_interval_is_taken():
    import pandas

    values = np.random.default_rng(0).normal(size=(3, 30))
    curve = group_curve([(np.arange(30.0), y) for y in values], ChartQuery([], smoothing=0.8))
    smooth = pandas.DataFrame(values.T).ewm(alpha=0.2).mean().to_numpy()
    low, _ = stats.t.interval(0.95, 2, smooth.mean(axis=1), stats.sem(smooth, axis=1))
    np.testing.assert_allclose([curve["y"], curve["smoothed"]], [values.mean(0), smooth.mean(1)])
    np.testing.assert_allclose(curve["bands"][0]["low"], low)

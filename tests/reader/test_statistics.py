"""The statistics of seeds, beside SciPy's."""

import math

import numpy as np
import pytest
from scipy import stats

from runfold.reader.comparing import statistics


def samples(seed):
    random = np.random.default_rng(seed)
    scale, counts = 10.0 ** random.integers(-8, 9), random.choice([2, 3, 4, 5, 7, 30, 900], 2)
    return [(scale * random.normal(random.normal(), random.random(), n)).tolist() for n in counts]


@pytest.mark.parametrize("seed", range(40))
def test_the_mean_iqm_interval_and_welchs_test_are_scipys(seed):
    one, other = samples(seed)
    assert statistics.mean(one) == pytest.approx(np.mean(one), rel=1e-11, abs=0)
    assert statistics.iqm(one) == pytest.approx(stats.trim_mean(one, 0.25), rel=1e-11, abs=0)
    expected = stats.t.interval(0.95, len(one) - 1, np.mean(one), stats.sem(one))
    assert statistics.interval(one) == pytest.approx(expected, rel=1e-8, abs=0)
    test = stats.ttest_ind(one, other, equal_var=False)
    expected = test.statistic, test.df, test.pvalue
    assert statistics.welch(one, other) == pytest.approx(expected, rel=1e-8, abs=1e-300)


@pytest.mark.parametrize("degrees", [1, 1.5, 2, 9, 100, 99_999])
def test_students_distribution_is_scipys(degrees):
    for confidence in (0.5, 0.95, 0.999):
        expected = stats.t.ppf(0.5 + confidence / 2, degrees)
        assert statistics.t_critical(degrees, confidence) == pytest.approx(expected, rel=1e-8)
    for t in (0, 1e-6, -0.7, 2, 30, math.inf):
        expected = 2 * stats.t.sf(abs(t), degrees)
        assert statistics.t_tails(t, degrees) == pytest.approx(expected, rel=1e-8, abs=0)


def test_one_value_has_no_interval_and_no_test():
    assert statistics.interval([1.0]) is None
    assert statistics.welch([1.0], [2.0, 3.0]) is None


def test_equal_values_have_no_spread():
    assert statistics.interval([0.1] * 3) == (0.1, 0.1)
    assert statistics.welch([0.1] * 3, [0.2] * 2).p == 0
    assert math.isnan(statistics.welch([0.1] * 3, [0.1] * 7).p)


def test_values_near_the_largest_float_do_not_overflow():
    assert statistics.mean([1.5e308, 1.7e308]) == pytest.approx(1.6e308)
    assert statistics.welch([1e200, 2e200], [1e200, 4e200]).t == pytest.approx(-(0.4**0.5))


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_value_that_is_not_finite_leaves_no_interval_and_no_verdict(odd):
    values = [1.0, 2.0, 3.0, odd]
    assert all(map(math.isnan, statistics.interval(values)))
    assert math.isnan(statistics.welch(values, [1.0, 2.0]).p)
    assert math.isnan(statistics.iqm(values)) == math.isnan(odd)

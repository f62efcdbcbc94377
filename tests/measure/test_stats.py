import numpy as np
import pytest

from feedrate.measure.stats import median_interval, speed_ratio


@pytest.mark.parametrize(("n", "low", "high"), [(1, 1, 1), (5, 1, 5), (9, 2, 8), (20, 6, 15)])
def test_the_interval_of_a_median_matches_the_published_tables(n, low, high):
    estimate = median_interval(range(n, 0, -1))
    assert (estimate.low, estimate.value, estimate.high) == (low, (n + 1) / 2, high)


@pytest.mark.parametrize("n", [2, 5, 7, 10, 20])
def test_the_interval_of_a_ratio_holds_the_truth_95_times_in_100(n):
    runs = np.random.default_rng(n).lognormal(0, 0.1, (2000, 2, n))
    ratios = [speed_ratio(1.3 * a, b) for a, b in runs]
    assert np.mean([r.low < 1.3 < r.high for r in ratios]) == pytest.approx(0.95, abs=0.02)


def test_drift_that_hits_both_alike_cancels():
    machine = np.array([100, 60, 140, 80, 120])
    assert speed_ratio(1.1 * machine, machine).differs


def test_a_sure_but_small_difference_is_a_tie():
    assert not speed_ratio([102, 102.1, 102], [100, 100, 100]).differs


def test_one_disturbed_run_does_not_hide_a_difference():
    assert speed_ratio([125, 126, 40, 124, 125, 127, 123], [100] * 7).differs


def test_single_runs_differ_only_by_a_lot():
    assert not speed_ratio([120], [100]).differs
    assert speed_ratio([200], [100]).differs

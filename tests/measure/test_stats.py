from statistics import NormalDist

import numpy as np
import pytest

from feedrate.measure.stats import median_interval, rounds_to_settle, speed_ratio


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
    ratio = speed_ratio([102, 102.1, 102], [100, 100, 100])
    assert (ratio.differs, ratio.is_tie, ratio.is_undecided) == (False, True, False)


def test_equal_means_with_a_wide_interval_are_undecided_and_no_tie():
    ratio = speed_ratio([90, 100, 110], [100, 100, 100])
    assert (ratio.differs, ratio.is_tie, ratio.is_undecided) == (False, False, True)


def test_one_disturbed_run_does_not_hide_a_difference():
    assert speed_ratio([125, 126, 40, 124, 125, 127, 123], [100] * 7).differs


@pytest.mark.parametrize(("rounds", "looks"), [(1, False), (1, True), (2, True)])
def test_too_few_rounds_give_no_interval_however_large_the_gap(rounds, looks):
    ratio = speed_ratio([900] * rounds, [100] * rounds, repeated_looks=looks)
    assert ratio.value == pytest.approx(9)
    assert (ratio.has_interval, ratio.is_undecided) == (False, True)


def test_three_rounds_that_agree_by_luck_do_not_part_twins():
    one, twin = [3502, 3606, 3638], [3319, 3421, 3424]
    assert speed_ratio(one, twin, repeated_looks=True).is_undecided
    assert speed_ratio(one * 2, twin * 2, repeated_looks=True).differs


def test_the_interval_of_two_rounds_is_students_alone():
    ratio = speed_ratio([100 * np.e**0.1, 100 * np.e**0.3], [100, 100])
    assert np.log([ratio.low, ratio.high]) == pytest.approx([0.2 - 1.2706, 0.2 + 1.2706])


def ever_wrong(runs, looks):
    """Return the share of series in which the interval misses the truth after any round."""

    def misses(a, b):
        ratios = (speed_ratio(a[:n], b[:n], repeated_looks=looks) for n in range(2, len(a) + 1))
        return any(not ratio.low <= 1 <= ratio.high for ratio in ratios)

    return np.mean([misses(a, b) for a, b in runs.tolist()])


@pytest.mark.parametrize("disturbed", [0, 0.1])
def test_looking_after_every_round_does_not_inflate_the_error_rate(disturbed):
    rng, shape = np.random.default_rng(0), (300, 2, 25)
    runs = rng.lognormal(0, 0.1, shape) * np.where(rng.random(shape) < disturbed, 0.5, 1)
    assert ever_wrong(runs, looks=True) <= 0.05 < 0.15 < ever_wrong(runs, looks=False)


@pytest.mark.parametrize("looks", [False, True])
@pytest.mark.parametrize("gap", [1, 1.1])
def test_the_forecast_rounds_settle_runs_that_go_on_alike(gap, looks):
    def after(rounds):
        logs = [NormalDist(0, 0.12).inv_cdf((i + 0.5) / rounds) for i in range(rounds)]
        return speed_ratio((gap * np.exp(logs)).tolist(), [1] * rounds, repeated_looks=looks)

    assert after(5).is_undecided
    assert not after(rounds_to_settle(after(5), repeated_looks=looks)).is_undecided

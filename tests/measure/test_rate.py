from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedrate.measure.rate import sustained_rate


def rate(gaps, epoch_ends=(), queue=0, size=64):
    return sustained_rate(list(accumulate(gaps)), [size] * len(gaps), epoch_ends, queue)


@pytest.mark.parametrize("count", [20, 21])
def test_bursts_do_not_flatter(count):
    assert rate(([0.1, 0.001] * 11)[:count]) == pytest.approx(1267, abs=1)


@pytest.mark.parametrize("declared", [0, 64])
def test_a_queue_that_filled_during_start_up_is_left_out(declared):
    assert rate([5.0] + [1e-5] * 63 + [0.05] * 130, queue=declared) == pytest.approx(1280)


def test_a_full_queue_behind_a_step_that_is_nearly_as_slow_is_left_out():
    assert rate([5.0] + [0.04] * 40 + [0.05] * 60) == pytest.approx(1280)


def test_a_buffer_that_drains_at_the_end_is_left_out():
    assert rate([0.5] + [0.05] * 40 + [0.002] * 10, epoch_ends=[51]) == pytest.approx(1280)


def test_restarts_between_long_epochs_are_left_out():
    assert rate(([0.3] + [0.05] * 49) * 3, epoch_ends=[50, 100, 150]) == pytest.approx(1280)


@pytest.mark.parametrize("drain", [1e-5, 0.02])
def test_a_loader_that_does_each_epoch_up_front_pays_for_it(drain):
    epoch = [1.0] + [drain] * 31
    assert rate(epoch * 2 + [1.0], epoch_ends=[32, 64]) == pytest.approx(32 * 64 / sum(epoch))


def test_the_rate_falls_smoothly_as_restarts_grow():
    rates = [rate(([restart / 50] + [1 / 32] * 31) * 3, [32, 64, 96]) for restart in range(2, 100)]
    assert all(0.94 < later / earlier <= 1.0001 for earlier, later in pairwise(rates))


def test_a_stall_counts():
    assert rate([0.01] * 51 + [1.0] + [0.01] * 49) == pytest.approx(99 * 64 / 1.98)


def test_epochs_of_one_batch():
    assert rate([0.5] * 4, epoch_ends=[1, 2, 3]) == pytest.approx(128)
    assert rate([0.5], epoch_ends=[1]) == pytest.approx(128)


@given(st.integers(1, 32), st.integers(0, 31), st.floats(0, 0.9), st.floats(0.1, 30))
def test_workers_that_deliver_in_rounds_give_their_true_rate(workers, extra, stagger, start_up):
    """Each worker takes a second a batch. Where the timing stops within a round does not matter."""
    step = stagger / workers
    one_round = [1 - step * (workers - 1)] + [step] * (workers - 1)
    gaps = [start_up, *one_round[1:]] + one_round * 6 + one_round[: extra % workers]
    assert rate(gaps, queue=2 * workers, size=1) == pytest.approx(workers, rel=1e-3)


@given(st.integers(2, 64), st.floats(2, 3.5), st.integers(1, 2), st.floats(0, 0.9))
def test_two_rounds_are_enough_if_the_workers_are_known(workers, rounds, prefetch, stagger):
    count = int(rounds * workers)
    arrivals = [1 + i // workers + i % workers * stagger / workers for i in range(count)]
    measured = sustained_rate(arrivals, [1] * count, (), prefetch * workers, workers)
    assert measured == pytest.approx(workers, rel=1e-3)

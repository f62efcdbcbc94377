import random

import pytest

from feedrate.diagnosis.costs import in_turns


@pytest.mark.parametrize(("workers", "period"), [(1, 8), (2, 4), (4, 2), (10, 1)])
def test_even_batches_scale_until_the_step_limits(workers, period):
    assert in_turns([8], workers, step=1) == pytest.approx(period)


def test_one_worker_that_gets_every_slow_batch_sets_the_pace():
    assert in_turns([40, 0, 0, 0], 4, step=1) == pytest.approx(10)


def test_a_queue_hides_only_part_of_a_rare_slow_batch():
    # While it is made, the step can take the three batches before it, and no others.
    assert in_turns([50] + [0] * 99, 2, step=1) == pytest.approx((100 + 50 - 4) / 100)


@pytest.mark.parametrize("seed", range(20))
def test_a_period_lies_between_full_overlap_and_none(seed):
    rng = random.Random(seed)
    loads = [rng.expovariate(1) ** 2 for _ in range(50)]
    workers, step, mean = rng.randint(1, 8), rng.random(), sum(loads) / 50
    assert 0.98 * max(step, mean / workers) <= in_turns(loads, workers, step) <= step + mean

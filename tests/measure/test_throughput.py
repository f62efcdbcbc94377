import random

import pytest

from feedrate.measure.costs import Costs
from feedrate.measure.throughput import choose_workers, ordered_period, period


@pytest.mark.parametrize(("workers", "expected"), [(1, 8), (2, 4), (4, 2), (10, 1)])
def test_even_batches_scale_until_the_step_limits(workers, expected):
    assert ordered_period([8], workers, step=1) == pytest.approx(expected)


def test_one_worker_that_gets_every_slow_batch_sets_the_pace():
    assert ordered_period([40, 0, 0, 0], 4, step=1) == pytest.approx(10)


def test_a_queue_hides_only_part_of_a_rare_slow_batch():
    # While it is made, the step can take the three batches before it, and no others.
    assert ordered_period([50] + [0] * 99, 2, step=1) == pytest.approx((100 + 50 - 4) / 100)


@pytest.mark.parametrize("seed", range(20))
def test_a_period_lies_between_full_overlap_and_none(seed):
    rng = random.Random(seed)
    loads = [rng.expovariate(1) ** 2 for _ in range(50)]
    workers, step, mean = rng.randint(1, 8), rng.random(), sum(loads) / 50
    assert (
        0.98 * max(step, mean / workers) <= ordered_period(loads, workers, step=step) <= step + mean
    )


@pytest.mark.parametrize(
    ("costs", "workers", "expected"),
    [
        (Costs(load=8, cpu=1, step=1), 0, 9),
        (Costs(load=8, cpu=1, step=1), 2, 4),
        (Costs(load=8, cpu=8, step=1), 8, 2),
        (Costs(load=8, cpu=1, step=3, receive=1), 8, 4),
    ],
    ids=["no workers", "the workers", "the CPUs", "the consumer"],
)
def test_the_tightest_bound_sets_the_period(costs, workers, expected):
    assert period(costs, workers, cpus=4) == pytest.approx(expected)


def test_a_short_epoch_pays_for_its_start_and_its_first_batch():
    costs = Costs(load=2, cpu=0, step=1, launch=0.5, start_wait=1)
    assert period(costs, 4, cpus=4, epoch_batches=10) == pytest.approx((3 + 2 + 10) / 10)


@pytest.mark.parametrize("seed", range(20))
def test_the_chosen_workers_are_nearly_as_fast_as_any_number(seed):
    rng = random.Random(seed)
    cpu, cpus = rng.uniform(0.01, 1), rng.choice([2, 8, 32])
    spread = rng.choice([(), tuple(rng.expovariate(1) for _ in range(97))])
    costs = Costs(
        cpu + rng.choice([0, rng.random()]),
        cpu,
        send=rng.choice([0, cpu]),
        step=rng.random() / 10,
        relative_loads=spread,
    )
    best = min(period(costs, count, cpus) for count in range(1, 65))
    assert period(costs, choose_workers(costs, cpus, 64), cpus) <= 1.2 * best

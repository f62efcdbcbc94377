"""The throughput model: how fast batches reach the step with some number of workers.

Three things bound the time between two steps, and the tightest decides: the workers, the CPUs that
they share with the consumer, and the consumer's own thread. This is Plumber's accounting. Each
epoch also pays for starting its workers and for filling their queue.

"auto" and `diagnose` use `choose_workers` directly. `tune` evaluates the same bounds for many
plausible machines, and lets trials decide between them.
"""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from feedrate.measure.costs import Costs, Seconds

HEADROOM = 1.1  # Workers that only just keep up would leave the step waiting now and then.
_NEAR_BEST = 1.04  # More workers must gain more than this.
_PREFETCH, _REPLAYED_BATCHES = 2, 1000
_TINY_SECONDS = 1e-9


class PeriodBounds(NamedTuple):
    """The least time between two steps that each resource allows."""

    workers: Seconds
    cpus: Seconds
    consumer: Seconds


def period_bounds(costs: Costs, workers: Any, cpus: Any) -> PeriodBounds:
    computing = costs.cpu + costs.send + costs.receive + costs.sampler + costs.step_cpu
    return PeriodBounds((costs.load + costs.send) / workers, computing / cpus, _consuming(costs))


def period_without_workers(costs: Costs) -> Seconds:
    """Nothing is handed over, and nothing overlaps."""
    return costs.step + costs.sampler + costs.load


def start_seconds(costs: Costs, workers: Any) -> Seconds:
    return np.maximum(costs.start_wait + workers * costs.launch, 0)


def epoch_seconds(costs: Costs, workers: Any, steady_period: Seconds, batches: Any) -> Seconds:
    """The time of a whole epoch. A short one lasts longer than its steady period suggests."""
    rounds_of_workers = np.ceil(batches / workers) * (costs.load + costs.send)
    after_first_batch = costs.load + costs.send + batches * _consuming(costs)
    running = np.maximum(batches * steady_period, np.maximum(rounds_of_workers, after_first_batch))
    return start_seconds(costs, workers) + running


def period(costs: Costs, workers: int, cpus: int, epoch_batches: float = math.inf) -> float:
    """Predict the mean time from one step to the next, over a whole epoch."""
    if not workers:
        return float(period_without_workers(costs))
    steady = max(bounds := period_bounds(costs, workers, cpus))
    if costs.relative_loads:
        loads = [(costs.load + costs.send) * each for each in costs.relative_loads]
        steady = max(steady, ordered_period(loads, workers, step=bounds.consumer))
    if epoch_batches == math.inf:
        return float(steady)
    return float(epoch_seconds(costs, workers, steady, epoch_batches) / epoch_batches)


def ordered_period(loads: Sequence[float], workers: int, step: float) -> float:
    """Simulate torch's loader, which deals batches to workers in turn and delivers them in order.

    One slow batch holds up all behind it, and the other workers then idle on their full queues.
    `loads` are the batches' times, and are repeated as often as needed.
    """
    ahead = _PREFETCH * workers
    count = ahead * math.ceil(_REPLAYED_BATCHES / ahead)
    made, taken = [0.0] * workers, [0.0] * ahead
    for load in islice(cycle(loads), ahead + count):
        made.append(max(made[-workers], taken[-ahead]) + load)
        taken.append(max(made[-1], taken[-1] + step))
    return (taken[-1] - taken[-1 - count]) / count


def most_workers(cpus: int) -> int:
    """The most that are chosen unasked. Workers that wait for storage may far outnumber CPUs."""
    return max(64, 4 * cpus)


def choose_workers(costs: Costs, cpus: int, most: int, epoch_batches: float = math.inf) -> int:
    """Return the workers that keep up with the step, or that fill the CPUs if those are fewer.

    It is at least one. `loss_without_workers` says whether any are worth having.
    """
    # Past this many, starting one more in each epoch takes longer than it saves.
    work = epoch_batches * max(_making(costs), _TINY_SECONDS)
    worth_starting = math.sqrt(work / max(costs.launch, _TINY_SECONDS)) + 0.5
    most = int(max(1, min(most, epoch_batches, worth_starting)))
    count = max(1, min(workers_to_keep_up(costs), workers_to_fill(costs, cpus, slack=0.3), most))
    if not costs.relative_loads:
        return count
    # Workers that idle behind a slow batch neither keep up nor fill a CPU, so more may pay.
    periods = {n: period(costs, n, cpus, epoch_batches) for n in range(count, most + 1)}
    return next(n for n, each in periods.items() if each <= _NEAR_BEST * min(periods.values()))


def loss_without_workers(costs: Costs, workers: int, cpus: int, epoch_batches: float) -> float:
    """The share of its time that the consumer would lose by making the batches itself."""
    alone = max(period(costs, 0, cpus), _TINY_SECONDS)
    return 1 - period(costs, workers, cpus, epoch_batches) / alone


def workers_to_keep_up(costs: Costs, margin: float = 1) -> int:
    making = HEADROOM * margin * _making(costs)
    return math.ceil(float(making / max(_consuming(costs), _TINY_SECONDS)))


def workers_to_fill(costs: Costs, cpus: int, *, slack: float) -> int:
    """The workers that keep every CPU busy. Their waits overlap at random, so they count 1.5x."""
    computing = max(float(costs.cpu + costs.send), _TINY_SECONDS)
    return math.ceil(cpus * (1 + 1.5 * costs.blocked / computing) - slack)


def _making(costs: Costs) -> Seconds:
    """The time that a worker spends on a batch, as it was measured."""
    return costs.load + costs.queued + costs.send


def _consuming(costs: Costs) -> Seconds:
    return costs.step + costs.sampler + costs.receive + costs.receive_wait

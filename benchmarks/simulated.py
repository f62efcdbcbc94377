"""The automatic tuner on simulated machines of 8 to 128 cores, with 10% noise in every figure.

    python benchmarks/simulated.py [MACHINES]

The tuner gets twelve trials in all, those that confirm its choice included. A machine follows other
equations than the tuner's model, and has traits that no probe shows. Exits with 1 if the median
loss is 3% or more, or if one machine in ten loses a fifth.
"""

import math
import random
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

from torch.utils.data import DataLoader

from feedrate.measure.throughput import most_workers
from feedrate.measure.timing import Settings, Trial
from feedrate.measure.torch_loader import worker_settings
from feedrate.system.machine import describe_machine
from feedrate.tuning.auto import tune_by_racing
from feedrate.tuning.candidates import (
    CandidateBuilder,
    FreeResources,
    ResourceLimits,
    SearchOptions,
)
from feedrate.tuning.result import Tuning
from feedrate.tuning.search.prior import Prior
from feedrate.tuning.search.profile import Profile
from feedrate.tuning.trials import BudgetedTrials

CORES, NOISE, TRIALS, BATCH = (8, 16, 32, 64, 128), 0.1, 12, 64


@dataclass(frozen=True)
class Simulated:
    cores: int
    cpu: float
    """Seconds for a batch, like the next three."""
    wait: float
    receive: float
    step: float
    variation: float
    batches: int
    launch: float
    sibling_yield: float
    """What the second half of the cores adds. Below 1 they are hyperthreads."""
    bandwidth_loss: float
    switching_loss: float
    connections: float
    polling: float

    @classmethod
    def drawn(cls, rng: random.Random, cores: int) -> "Simulated":
        def between(low: float, high: float) -> float:
            return math.exp(rng.uniform(math.log(low), math.log(high)))

        cpu = between(3e-4, 1)
        return cls(
            cores=cores,
            cpu=cpu,
            wait=rng.choice([0, between(0.005, 2)]),
            receive=between(2e-4, 1e-3) + cpu * between(0.001, 0.03),
            step=rng.choice([0, between(0.003, 0.2)]),
            variation=between(0.03, 1.2),
            batches=round(between(200, 20_000)),
            launch=between(0.005, 0.08),
            sibling_yield=rng.choice([1, rng.uniform(0.15, 0.4)]),
            bandwidth_loss=between(0.01, 0.4),
            switching_loss=between(0.02, 0.3),
            connections=rng.choice([math.inf, between(4, 200)]),
            polling=between(0.001, 0.05),
        )

    def speed(self, settings: Settings) -> float:
        """Samples a second over an epoch, without noise."""
        count, depth = settings["num_workers"], settings["prefetch_factor"]
        if not count:
            return BATCH / (0.9 * self.cpu + self.wait + self.step)
        computing = count * self.cpu / (self.cpu + self.wait)
        for _ in range(40):  # How many compute at once depends on how slow that makes them.
            running = max(min(computing, self.cores - 0.5), 1)
            power = min(running, self.cores / 2) + self.sibling_yield * max(
                running - self.cores / 2, 0
            )
            slowdown = max(computing / power, 1) * (1 + self.bandwidth_loss * running / self.cores)
            slowdown *= 1 + self.switching_loss * max(computing / self.cores - 1, 0)
            waiting = self.wait * max((count - computing) / self.connections, 1)
            batch = self.cpu * slowdown + waiting
            computing = (computing + count * self.cpu * slowdown / batch) / 2
        consume = self.step + self.receive * (1 + self.polling * count)
        straggling = 1 + 0.6 * self.variation * math.sqrt(2 * math.log(count) / depth)
        supply = (batch * straggling + (self.receive if depth == 1 else 0)) / count
        sharpness = 3 + math.sqrt(count * depth) / self.variation
        slower, faster = max(supply, consume), min(supply, consume)
        period = slower * (1 + (faster / slower) ** sharpness) ** (1 / sharpness)
        return BATCH * self.batches / (count * self.launch + batch + self.batches * period)

    def best_speed(self) -> float:
        counts = range(1, min(most_workers(self.cores), self.batches) + 1)
        points = [
            worker_settings(0),
            *(worker_settings(n, depth) for n in counts for depth in (1, 2, 4, 8)),
        ]
        return max(map(self.speed, points))

    def profile(self, rng: random.Random) -> Profile:
        cpu, shape = noisy(self.cpu, rng), self.variation**-2
        times = [max(rng.gammavariate(shape, 1), 1e-3) for _ in range(20)]
        return Profile(
            batch_size=BATCH,
            batch_seconds=cpu + noisy(self.wait, rng),
            cpu_seconds=cpu,
            spread=tuple(each / statistics.fmean(times) for each in times),
            receive_seconds=noisy(self.receive, rng),
            launch_seconds=noisy(self.launch, rng),
            step_seconds=noisy(self.step, rng),
        )


def noisy(value: float, rng: random.Random) -> float:
    return value * rng.lognormvariate(0, NOISE)


def tune(
    simulated: Simulated,
    rng: random.Random,
    *,
    own_workers: int = 0,
    trials: int = TRIALS,
    speed: Callable[[Settings], float] | None = None,
) -> Tuning:
    """The real tuner from the probe on, under a clock on which each trial takes one second."""
    now = 0.0

    class Runner:
        def run(self, settings: Settings, *_: object) -> Trial:
            nonlocal now
            now += 1
            if measured := speed(settings) if speed else noisy(simulated.speed(settings), rng):
                return Trial(settings, "ok", samples_per_second=measured)
            return Trial(settings, "failed", reason="broken")

    machine = replace(describe_machine(), cpus=simulated.cores, gpus=())
    loader = DataLoader(range(simulated.batches * BATCH), BATCH, num_workers=own_workers)
    prior = Prior(simulated.profile(rng), {}, simulated.cores, simulated.batches)
    bounds = ResourceLimits(FreeResources(10**12, math.inf, math.inf), prior)
    field, _ = CandidateBuilder(loader, SearchOptions(), machine, own_step=True).within(bounds)
    with (
        mock.patch("time.monotonic", side_effect=lambda: now),
        mock.patch.object(BudgetedTrials, "seconds_for", return_value=1),
    ):
        field = replace(field, offers={})  # A simulated machine knows workers and prefetch only.
        return tune_by_racing(
            Runner(), field, machine=machine, budget=trials, on_trial=lambda *_: None
        )


def losses(cores: int, machines: int) -> tuple[list[float], list[float], int]:
    """The tuner's loss on each machine, that of cores minus one, and the most trials taken."""
    ours, rule, most = [], [], 0
    for seed in range(machines):
        rng = random.Random(f"{cores} {seed}")
        simulated = Simulated.drawn(rng, cores)
        found, best = tune(simulated, rng, own_workers=rng.choice([0, 2])), simulated.best_speed()
        ours.append(1 - simulated.speed(found.settings) / best)
        rule.append(1 - simulated.speed(worker_settings(cores - 1)) / best)
        most = max(most, len(found.trials))
    return ours, rule, most


def main(machines: int) -> int:
    print(
        "| cores | median loss | nine in ten under | most trials | cores minus one: median loss |"
    )
    print("| ---: | ---: | ---: | ---: | ---: |")
    missed = False
    for cores in CORES:
        ours, rule, most = losses(cores, machines)
        median, tail = statistics.median(ours), statistics.quantiles(ours, n=10)[-1]
        print(f"| {cores} | {median:.1%} | {tail:.1%} | {most} | {statistics.median(rule):.1%} |")
        missed |= median >= 0.03 or tail >= 0.2 or most > TRIALS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100))

"""The online controller, on a simulated loader with batches that vary."""

import heapq
import random
from dataclasses import dataclass, replace

import pytest

from feedrate.loader.controller import Controller, ResourceBudget
from feedrate.measure.costs import BatchCost


@dataclass
class World:
    budget: ResourceBudget
    cpu: float
    wait: float = 0.0
    step: float = 1e-4
    lanes: float = float("inf")
    """How many batches the storage serves at once."""
    straggle: float = 0.0
    size: int = 1000


class Simulation:
    def __init__(self, world):
        self.world, self.controller, self.random = world, Controller(1), random.Random(0)
        self.now = self.due = 0.0
        self.free_at, self.asked, self.queue, self.unreported = [], [], [], []
        self.most = 0

    def cost(self):
        world, count = self.world, max(self.controller.workers, 1)
        cpu = world.cpu * self.random.uniform(0.9, 1.1)
        wait = world.wait * max(1, count / world.lanes)
        wait += world.straggle * (self.random.random() < 0.15)
        queued = max(0.0, count * cpu / world.budget.cpus - cpu - wait - 0.15 * world.straggle)
        return BatchCost(cpu + wait + queued, cpu, queued, world.size)

    def run(self, seconds):
        """Returns the share of the time spent waiting."""
        controller, start, waited = self.controller, self.now, 0.0
        while self.now < start + seconds:
            count = controller.workers
            self.free_at = sorted([*self.free_at, *[self.now] * count][:count])
            self.asked += [self.now] * (controller.depth - len(self.queue) - len(self.asked))
            while count and self.asked and (self.free_at[0] <= self.now or not self.queue):
                cost = self.cost()
                done = max(heapq.heappop(self.free_at), self.asked.pop(0)) + cost.seconds
                heapq.heappush(self.free_at, done)
                heapq.heappush(self.unreported, (done, cost))
                self.queue.append(done)
            if not self.queue:
                cost = self.cost()
                self.unreported, self.queue = [(0, cost)], [self.now + cost.seconds]
            wait = max(0.0, self.queue.pop(0) - self.now)
            waited += wait
            self.now += wait + self.world.step
            controller.totals.add_step(self.world.step, wait)
            while self.unreported and self.unreported[0][0] <= self.now:
                controller.totals.add_load(heapq.heappop(self.unreported)[1])
            if self.now >= self.due:
                controller.decide(self.world.budget)
                self.due, self.most = self.now + 0.1, max(self.most, controller.workers)
        return waited / (self.now - start)


def settled(world):
    simulation = Simulation(world)
    simulation.run(20)
    return simulation


@pytest.mark.parametrize("cpus", [2, 16, 128])
def test_computing_fills_the_cpus_and_no_more(cpus):
    simulation = settled(World(ResourceBudget(cpus, most=512), cpu=0.2))
    assert simulation.controller.workers == simulation.most == cpus


def test_waiting_for_storage_goes_far_past_the_cpus():
    assert settled(World(ResourceBudget(2), cpu=0.002, wait=0.6)).controller.workers == 64


@pytest.mark.parametrize(("cpu", "needed"), [(0.2, 1), (0.5, 2), (1.55, 6)])
def test_a_step_gets_the_fewest_workers_that_keep_up(cpu, needed):
    simulation = settled(World(ResourceBudget(32), cpu=cpu, step=0.3))
    assert simulation.run(30) < 0.01
    assert simulation.controller.workers == needed


def test_stragglers_are_met_with_depth_more_than_with_workers():
    simulation = settled(World(ResourceBudget(2), cpu=0.0005, wait=0.008, straggle=0.2, step=0.01))
    assert simulation.run(30) < 0.02
    assert simulation.controller.workers <= 7
    assert simulation.controller.depth >= 25


def test_storage_that_does_not_scale_is_not_flooded():
    simulation, counts = settled(World(ResourceBudget(8), cpu=0.001, wait=0.1, lanes=6)), []
    for _ in range(100):
        simulation.run(1)
        counts.append(simulation.controller.workers)
    assert 6 <= sorted(counts)[50] <= 9
    assert max(counts) <= 20


def test_it_follows_the_load_down_to_no_workers_and_up_again():
    simulation, counts = Simulation(World(ResourceBudget(16), cpu=0.4, step=0.05)), []
    for cpu in (0.4, 0.08, 0.0002, 0.2):
        simulation.world = replace(simulation.world, cpu=cpu)
        simulation.run(15)
        counts.append(simulation.controller.workers)
    assert counts == [pytest.approx(9.5, abs=0.5), 2, 0, 5]


def test_short_epochs_do_not_pay_for_slow_starts():
    budget = ResourceBudget(16, ready_seconds=3, start_seconds=0.02, epoch_batches=20)
    assert settled(World(budget, cpu=0.05, step=0.01)).controller.workers == 0


def test_memory_bounds_workers_and_queue_together():
    budget = ResourceBudget(64, memory_bytes=10e9, worker_bytes=1e9)
    simulation = settled(World(budget, cpu=0.05, straggle=5, size=200_000_000))
    workers, depth = simulation.controller.workers, simulation.controller.depth
    assert workers == simulation.most == 6
    assert workers * 1e9 + (depth + 2) * 2e8 <= 10e9

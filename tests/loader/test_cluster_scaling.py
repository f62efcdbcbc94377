"""How many CPUs of a cluster "auto" holds: the real autoscaler, on a simulated cluster."""

import heapq
import math
import random
from dataclasses import dataclass, replace

import pytest

import feedrate
from feedrate.loader.autoscaler import Autoscaler
from feedrate.loader.cluster_scaling import Capacity, ClusterStatus, LinkMeter
from feedrate.loader.placement import Placement
from feedrate.loader.workers.pool import PoolStatus
from feedrate.measure.costs import BatchCost


@dataclass
class Job:
    cpu: float
    step: float
    wait: float = 0.0
    link: float = 1e-4
    """The seconds that a batch from another node takes up the link."""
    local_cpus: int = 4
    cluster_cpus: int = 200
    worker_bytes: int = 10**8


class SimulatedCluster:
    """Actors start in 3 s. The first ones are local, and the others share one link."""

    def __init__(self, job):
        self.job, self.random, self.meter = job, random.Random(0), LinkMeter()
        self.capacity = Capacity(*[job.cluster_cpus] * 3, bytes_per_cpu=4e9)
        loader = feedrate.DataLoader(range(10), num_workers="auto", worker_method="ray")
        self.autoscaler = Autoscaler(config := replace(loader._epoch_config(), batches=None))
        self.now = self.due = self.link_free = 0.0
        self.actors, self.workers, self.queue, self.most_cpus = [], [], [], 0
        self.autoscaler.begin(config, Placement(1, None), keeps_workers=True, cluster=self.status())

    def status(self):
        ready, per_cpu = sum(at <= self.now for at in self.actors), self.plan.workers_per_cpu
        local = min(len(self.workers), self.job.local_cpus * per_cpu)
        link = self.meter.seconds_per_batch()
        return ClusterStatus(ready, ready * per_cpu, local, link, self.capacity)

    @property
    def plan(self):
        return self.autoscaler.cpu_plan

    def rescale(self):
        count = len(self.workers)
        pool = PoolStatus(count, False, (self.job.worker_bytes,) * count, cluster=self.status())
        self.target = self.autoscaler.decide(pool, most=math.inf)
        self.workers = [*self.workers, *[self.now] * self.target.workers][: self.target.workers]
        in_use = math.ceil(len(self.workers) / self.plan.workers_per_cpu)
        del self.actors[max(self.plan.cpus, in_use) :]
        self.actors += [self.now + 3] * self.capacity.cpus_to_add(
            self.plan.cpus, len(self.actors), ranks=1
        )
        self.due, self.most_cpus = self.now + 0.1, max(self.most_cpus, len(self.actors))

    def submit(self):
        job, cpu = self.job, self.job.cpu * self.random.uniform(0.9, 1.1)
        _, number = heapq.nsmallest(1, ((at, n) for n, at in enumerate(self.workers)))[0]
        arrival = made = self.workers[number] = max(self.workers[number], self.now) + cpu + job.wait
        is_remote = number >= job.local_cpus * self.plan.workers_per_cpu
        if is_remote:
            arrival = self.link_free = max(self.link_free, made) + job.link
        self.queue.append((made, arrival, is_remote, BatchCost(cpu + job.wait, cpu, 0, 1000)))

    def run(self, seconds):
        """Return the batches a second."""
        start, batches = self.now, 0
        while self.now < start + seconds:
            if self.now >= self.due:
                self.rescale()
            while len(self.queue) < self.target.depth:
                self.submit()
            made, arrival, is_remote, cost = self.queue.pop(0)
            if is_remote:
                self.meter.record(made, arrival)
            self.autoscaler.record_load(cost)
            self.autoscaler.record_step(self.job.step, waited := max(arrival - self.now, 0))
            self.now, batches = self.now + waited + self.job.step, batches + 1
        return batches / (self.now - start)


def settled(job):
    cluster = SimulatedCluster(job)
    cluster.run(40)
    return cluster


def test_it_holds_the_cpus_that_keep_the_step_fed_and_gives_them_back():
    cluster = settled(Job(cpu=2, step=0.05))
    assert cluster.run(20) == pytest.approx(20, rel=0.02)
    assert 40 <= len(cluster.actors) <= cluster.most_cpus <= 47
    cluster.job.step = 0.7
    cluster.run(60)
    assert cluster.run(20) == pytest.approx(1 / 0.7, rel=0.02)
    assert len(cluster.actors) <= 4


def test_workers_that_wait_share_a_cpu_as_far_as_memory_allows():
    cluster = settled(Job(cpu=0.02, wait=2, step=0.05))
    assert cluster.run(20) == pytest.approx(20, rel=0.02)
    assert len(cluster.workers) >= 40
    assert len(cluster.actors) == 3
    large = settled(Job(cpu=0.02, wait=2, step=0.05, worker_bytes=10**9))
    assert large.plan.workers_per_cpu == 2
    assert large.run(20) == pytest.approx(20, rel=0.02)


def test_it_stops_where_the_link_is_the_limit():
    cluster = settled(Job(cpu=1, step=0.01, link=0.05))
    assert cluster.run(30) >= 20  # Over the link alone, and the step would take 100 CPUs.
    assert len(cluster.actors) <= 31
    assert cluster.most_cpus <= 64


def test_it_stops_at_the_size_of_the_cluster():
    cluster = settled(Job(cpu=1, step=0.01, cluster_cpus=10))
    assert len(cluster.workers) == cluster.most_cpus == 10


def test_transfers_that_overlap_count_once():
    meter = LinkMeter()
    for second in range(4):
        assert meter.seconds_per_batch() == 0
        meter.record(second + 0.1, second + 0.4)
        meter.record(second, second + 0.3)
    assert meter.seconds_per_batch() == pytest.approx(0.2)


@pytest.mark.parametrize(("total", "taken"), [(64, 0), (64, 40), (9, 1)])
def test_ranks_get_equal_parts_of_what_is_free(total, taken):
    held = [0] * 8
    for _ in range(5):
        capacity = Capacity(total, total - taken - sum(held), total)
        held = [each + capacity.cpus_to_add(1000, each, ranks=8) for each in held]
    assert held == [(total - taken) // 8] * 8


def test_a_rank_that_is_alone_at_first_leaves_the_others_their_share():
    held = 0
    for _ in range(50):
        held += Capacity(64, 64 - held, 64).cpus_to_add(1000, held, ranks=8)
    assert held == 8


def test_only_a_cluster_that_can_grow_is_asked_for_more_than_is_free():
    assert Capacity(8, 0, 8).cpus_to_add(20, 4, ranks=1) == 0
    assert Capacity(8, 0, 100).cpus_to_add(20, 4, ranks=1) == 16
    assert Capacity(0, 0, 100).shortage(20, 0, ranks=1) is None


@pytest.mark.parametrize(
    ("capacity", "ranks", "message"),
    [
        (Capacity(3, 3, 3), 1, "needs 4 CPUs, and the Ray cluster has 3"),
        (Capacity(8, 8, 12), 4, "for each of 4 ranks, and the Ray cluster may grow to 12"),
        (Capacity(8, 1, 8), 1, "has only 3 free of its 8"),
    ],
)
def test_a_lack_of_cpus_is_put_into_numbers(capacity, ranks, message):
    assert message in capacity.shortage(4, 2, ranks)
    assert Capacity(8, 2, 8).shortage(4, 2, 1) is None

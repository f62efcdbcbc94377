"""Chooses the number of workers and the prefetch depth for "auto", from epoch to epoch.

It passes the measurements, and the limits of the machine and of the placement, to the controller.
It starts no worker itself. With Ray, it also says how many of the cluster's CPUs to hold.
"""

import math
import time
import warnings
from dataclasses import replace
from typing import NamedTuple

import psutil

from feedrate.loader.cluster_scaling import ClusterStatus, CpuPlan, plan_cpus
from feedrate.loader.config import LoaderConfig
from feedrate.loader.controller import Controller, ResourceBudget
from feedrate.loader.fetch.gather import Gather, fills_deterministically
from feedrate.loader.placement import Placement
from feedrate.loader.workers.pool import PoolStatus
from feedrate.measure.costs import BatchCost
from feedrate.measure.throughput import most_workers
from feedrate.protocols.batch_source import can_fill
from feedrate.system.cgroup import ControlGroups
from feedrate.system.machine import describe_machine
from feedrate.system.ranks import world_size
from feedrate.system.watchdog import free_memory_bytes
from feedrate.units import format_bytes

_TICK_SECONDS = 0.1
_QUICK_BATCH_SECONDS = 0.02  # Under this, the time to hand a worker its next job would show.
_SHORT_EPOCH_SECONDS = 10.0  # Under this, the time to fork a template would show.
_RAY_HANDOVER_SECONDS = 1e-3  # What Ray's calls hold the GIL for. Copies are made without it.
_FILES_PER_WORKER = 4
_TASKS_PER_WORKER = 4  # Its process and its listener, and our threads that serve it.


class ScalingTarget(NamedTuple):
    workers: int
    depth: int
    """The number of batches in flight, over all workers."""
    jobs_per_worker: int


class Autoscaler:
    def __init__(self, config: LoaderConfig) -> None:
        self._machine = describe_machine(with_gpus=False)
        self._groups = ControlGroups()
        # Where batches are assigned well ahead, a second worker would be slow to take its share.
        # A dataset that fills them in place is built for speed, and would wait for it to start.
        is_eager = config.spec.samples_ahead or can_fill(config.dataset)
        pair = is_eager and self._machine.cpus > 1 and config.max_memory is None
        is_copy = Gather.of(config.spec) or (
            fills_deterministically(config.spec) and not config.spec.samples_ahead
        )
        self._controller = Controller(workers=0 if is_copy else 2 if pair else 1)
        self._ceiling = min(
            1024,
            (self._machine.open_files or 4096) // 2 // _FILES_PER_WORKER,
            *(max(1, free // 2 // _TASKS_PER_WORKER) for free in self._groups.free_tasks()),
        )
        self._cap = math.inf
        self._due = 0.0
        self._last_epoch: tuple[int | None, float] = None, math.inf
        self._costs = PoolStatus()
        self._worker_bytes: int | None = None
        self._warm_cpu_seconds = math.inf
        self._warned = False
        self.cpu_plan = CpuPlan(1, 1, math.inf)
        """What to hold of a cluster, as of the latest decision."""

    def begin(
        self,
        config: LoaderConfig,
        placement: Placement,
        *,
        keeps_workers: bool,
        cluster: ClusterStatus | None = None,
    ) -> int:
        """Take the next epoch's bounds, and return the most workers that it can have."""
        self._config, self._keeps_workers = config, keeps_workers
        self._began_at = time.perf_counter()
        cpus = cluster.capacity.total // world_size() if cluster else self._machine.cpus
        most = most_workers(cpus) if placement.most is None else placement.most
        self._fewest, self._most = placement.fewest, max(placement.fewest, min(most, self._ceiling))
        return self._most

    def end(self) -> None:
        """Record that the epoch has run to its end."""
        self._last_epoch = self._config.batches, time.perf_counter() - self._began_at

    def expects_short_epoch(self, config: LoaderConfig) -> bool:
        batches, seconds = self._last_epoch
        return batches == config.batches and seconds < _SHORT_EPOCH_SECONDS

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def is_overdue(self, quiet_seconds: float) -> bool:
        """Return whether no batch has come for far longer than one takes."""
        return quiet_seconds > max(1, 4 * self._controller.recent.load)

    def cap(self, workers: int) -> None:
        """Ask for no more than this from now on, because no more could be started."""
        self._cap = workers

    def record_load(self, cost: BatchCost) -> None:
        """Record a batch's cost, less the one-off part of a cold batch.

        Counting that part would deepen the queue, which needs new buffers and so more cold batches.
        """
        if not cost.is_cold:
            self._warm_cpu_seconds = cost.cpu_seconds
        elif (extra := cost.cpu_seconds - self._warm_cpu_seconds) > 0:
            cost = cost._replace(
                seconds=max(cost.seconds - extra, self._warm_cpu_seconds),
                cpu_seconds=self._warm_cpu_seconds,
            )
        self._controller.totals.add_load(cost)

    def record_step(self, seconds: float, waited: float) -> None:
        self._controller.totals.add_step(seconds, waited)

    def decide(self, status: PoolStatus, *, most: float, blocked: bool = False) -> ScalingTarget:
        """Choose anew, with at most `most` workers beyond the placement's fewest.

        `blocked` says that every worker has been at one batch for far too long.
        """
        controller, budget = self._controller, self._budget(status, most)
        if status.cluster:
            budget = self._on_cluster(budget, status, status.cluster)
        controller.decide(budget)
        if blocked:
            controller.unblock(budget)
        self._due = time.perf_counter() + _TICK_SECONDS
        is_quick = controller.recent.load < _QUICK_BATCH_SECONDS
        jobs = max(budget.jobs_per_worker, 2 if is_quick else 1)
        return ScalingTarget(controller.workers, controller.depth, jobs)

    def _on_cluster(
        self, budget: ResourceBudget, status: PoolStatus, cluster: ClusterStatus
    ) -> ResourceBudget:
        """Plan the CPUs to hold, and return the budget of those that are held already.

        Workers take no memory of this process's, and their actors stay from epoch to epoch.
        """
        controller, seen = self._controller, self._controller.lasting
        budget = replace(
            budget,
            cpus=max(cluster.cpus, 1),
            memory_bytes=self._memory(status.workers * controller.recent.largest_bytes),
            worker_bytes=0,
            handover_seconds=_RAY_HANDOVER_SECONDS,
            start_seconds=0,
            ready_seconds=0,
            jobs_per_worker=2,
        )
        self.cpu_plan = plan = CpuPlan(max(budget.fewest, 1), 1, math.inf)
        if budget.fewest < budget.most and seen.loads:
            self.cpu_plan = plan = plan_cpus(
                budget.costs(seen),
                cluster,
                workers=controller.workers,
                most=budget.most,
                worker_bytes=self._worker_bytes or 0,
            )
        most = min(budget.most, plan.most_workers, max(cluster.room, status.workers))
        return replace(budget, most=int(max(most, budget.fewest)))

    def _budget(self, status: PoolStatus, most: float) -> ResourceBudget:
        config, controller = self._config, self._controller
        if status.memory_bytes:
            self._worker_bytes = max(status.memory_bytes)
        if status.ready_seconds and not config.threads:
            self._costs = status
        if self._worker_bytes is None:  # One worker first, to learn what one holds.
            most = min(most, max(1, controller.workers))
        held = sum(status.memory_bytes) + status.workers * controller.recent.largest_bytes
        restarts = PoolStatus() if self._keeps_workers else self._costs
        return ResourceBudget(
            cpus=self._machine.cpus,
            fewest=int(min(self._fewest, self._cap)),
            most=int(min(max(most, self._fewest), self._most, self._cap)),
            memory_bytes=self._memory(held),
            worker_bytes=self._worker_bytes or 0,
            handover_seconds=max(2 * self._costs.handover_seconds, ResourceBudget.handover_seconds),
            start_seconds=restarts.start_seconds,
            ready_seconds=restarts.ready_seconds,
            epoch_batches=config.batches or math.inf,
            starting=status.is_starting,
        )

    def _memory(self, held: int) -> float:
        """Return the memory budget: half of what would be free without us, within `max_memory`."""
        allowed = (held + free_memory_bytes(self._groups) / self._machine.local_ranks) / 2
        if (limit := self._config.max_memory) is None:
            return allowed
        own_bytes = psutil.Process().memory_info().rss
        if own_bytes > limit and not self._warned:
            self._warned = True
            warnings.warn(
                f"this process holds {format_bytes(own_bytes)}, which leaves no room for workers "
                f"under max_memory={format_bytes(limit)}. The limit is for both together.",
                RuntimeWarning,
                stacklevel=2,
            )
        return min(allowed, limit - own_bytes)

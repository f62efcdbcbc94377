"""Chooses how many CPUs of a cluster a loader holds. It talks to no cluster itself.

The controller chooses the workers as it does on one machine, among the CPUs that are held. This
decides how many those are: what the throughput model needs to keep up with the step, unless the
link to the trainer or the rank's share of the cluster is the limit.
"""

import math
from collections import deque
from typing import NamedTuple

from feedrate.measure import throughput
from feedrate.measure.costs import Costs
from feedrate.units import format_count

MOST_WORKERS_PER_CPU = 16
_MOST_GROWTH = 4  # Each step waits for the last, so that a limit shows before it is far exceeded.
_LINK_HEADROOM = 1.25
_LINK_BATCHES, _FEWEST_LINK_BATCHES = 128, 8


class Capacity(NamedTuple):
    """A cluster's CPUs."""

    total: int
    free: int
    most: int
    """What it would have if its autoscaler added every node that it may."""
    bytes_per_cpu: float = math.inf

    @property
    def can_grow(self) -> bool:
        return self.most > self.total

    def cpus_to_add(self, wanted: int, held: int, ranks: int) -> int:
        """Return how many more one rank may ask for now.

        Each takes only its part of what is free, so that the first to ask does not take all that
        other jobs have left. Asking for more than is free is what makes an autoscaler add nodes.
        """
        missing = min(wanted, max(1, self.most // ranks)) - held
        return max(0, missing if self.can_grow else min(missing, math.ceil(self.free / ranks)))

    def shortage(self, needed: int, held: int, ranks: int) -> str | None:
        """Say why a rank cannot have `needed` CPUs, if it cannot."""
        if needed * ranks > self.most:
            has = f"{'may grow to' if self.can_grow else 'has'} {self.most:,}"
        elif needed > held + self.free and not self.can_grow:
            has = f"has only {held + self.free:,} free of its {self.total:,}"
        else:
            return None
        each = f" for each of {ranks:,} ranks" * (ranks > 1)
        fewer = ', or pass fewer workers, or "auto"' * (needed > 1)
        return (
            f"the loader needs {format_count(needed, 'CPU')}{each}, and the Ray cluster {has}. "
            f"Add nodes, or end other jobs{fewer}."
        )


class ClusterStatus(NamedTuple):
    """What one loader has of a cluster."""

    cpus: int
    """The CPUs that are ready for workers."""
    room: int
    """How many of its workers fit on those."""
    local_workers: int
    link_seconds: float
    """The time that each batch from another node takes up the link, or 0 if that is not known."""
    capacity: Capacity


class CpuPlan(NamedTuple):
    cpus: int
    workers_per_cpu: int
    most_workers: float
    """More than these would only queue for the link."""


def plan_cpus(
    costs: Costs, status: ClusterStatus, *, workers: int, most: int, worker_bytes: int
) -> CpuPlan:
    """Plan for a loader that has `workers` now, and may have `most`."""
    making, computing = costs.load + costs.send, costs.cpu + costs.send
    in_memory = status.capacity.bytes_per_cpu / 2 / max(worker_bytes, 1)
    per_cpu = int(max(1, min(round(making / computing), MOST_WORKERS_PER_CPU, in_memory)))
    on_link = math.inf
    if status.link_seconds:
        remote = _LINK_HEADROOM * (making + costs.queued) / status.link_seconds
        on_link = status.local_workers + math.ceil(remote)
    wanted = min(throughput.workers_to_keep_up(costs), _MOST_GROWTH * workers, most, on_link)
    cpus = max(wanted / per_cpu, wanted * computing / making, 1)
    return CpuPlan(math.ceil(cpus), per_cpu, on_link)


class LinkMeter:
    """Measures how long a batch takes up the link to the trainer.

    Transfers that overlap count once. So the figure falls as workers are added, for as long as the
    link has room, and then stays at a batch's size over the bandwidth.
    """

    def __init__(self) -> None:
        self._transfers: deque[tuple[float, float]] = deque(maxlen=_LINK_BATCHES)

    def record(self, start: float, end: float) -> None:
        self._transfers.append((start, end))

    def seconds_per_batch(self) -> float:
        transfers, busy, reached = sorted(self._transfers.copy()), 0.0, -math.inf
        for start, end in transfers:
            busy += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return busy / len(transfers) if len(transfers) >= _FEWEST_LINK_BATCHES else 0.0

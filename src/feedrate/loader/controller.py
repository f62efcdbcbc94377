"""Chooses the workers and the prefetch of a running loader, from what it measures.

`measure.throughput` says how many workers are useful, and the controller decides when to act on
that. It grows at once when the loop waits, and shrinks only on seconds of evidence. If the time
that batches wait for storage grows with the workers, the storage is the limit: the controller backs
off, and tries again later.
"""

import math
from collections import deque
from dataclasses import dataclass

from feedrate.measure import throughput
from feedrate.measure.costs import Costs, CostTotals

_NOTABLE_WAIT_SHARE = 0.01  # A share of the time that is worth a worker.
_MOST_GROWTH = 8
_MOST_DEPTH = 256
_HELD_BATCHES = 2  # The loop holds these, and so does each worker: one written, one returned.


@dataclass(frozen=True)
class ResourceBudget:
    """The limits and the overheads, as they are now."""

    cpus: int
    fewest: int = 0
    most: int = 64
    memory_bytes: float = math.inf
    """The memory for the workers and the queue together."""
    worker_bytes: float = 0
    handover_seconds: float = 2e-4
    """The time that sending one batch costs the worker, and the main process too."""
    start_seconds: float = 0.0
    """The time that starting a worker costs the main process in every epoch."""
    ready_seconds: float = 0.0
    """How long every epoch waits for its workers."""
    epoch_batches: float = math.inf
    starting: bool = False
    """Whether some workers have yet to take part."""
    jobs_per_worker: int = 1
    """How many jobs each worker needs in flight, so as not to idle between two."""

    def costs(self, seen: CostTotals) -> Costs:
        load = seen.cpu + seen.blocked
        return Costs(
            load=load,
            cpu=seen.cpu,
            queued=seen.load - load,
            send=self.handover_seconds,
            receive=self.handover_seconds,
            step=seen.step,
            launch=self.start_seconds,
            start_wait=self.ready_seconds,
        )

    def useful_workers(self, seen: CostTotals) -> int:
        return throughput.choose_workers(self.costs(seen), self.cpus, self.most, self.epoch_batches)

    def workers_to_keep_up(self, seen: CostTotals, margin: float = 1) -> int:
        return throughput.workers_to_keep_up(self.costs(seen), margin)

    def workers_to_fill(self, seen: CostTotals) -> int:
        return throughput.workers_to_fill(self.costs(seen), self.cpus, slack=0.1)

    def loss_without_workers(self, seen: CostTotals) -> float:
        costs, workers = self.costs(seen), self.useful_workers(seen)
        return throughput.loss_without_workers(costs, workers, self.cpus, self.epoch_batches)


class Controller:
    """Holds the current `workers` and `depth`.

    Record costs into `totals`, and call `decide` a few times a second.
    """

    def __init__(self, workers: int) -> None:
        self.workers, self.depth = workers, 2 * workers
        self.totals = CostTotals()
        self.recent = self.lasting = CostTotals()
        """The totals of the latest second or so, and of the latest five."""
        self._history: deque[CostTotals] = deque(maxlen=400)
        self._since_resize = CostTotals()
        self._clock = 0.0
        self._reserve = 0
        self._before_growth: tuple[int, CostTotals] | None = None
        self._grew = self._probing = False
        self._ceiling, self._retry_at, self._patience = math.inf, 0.0, 2.0

    def decide(self, budget: ResourceBudget) -> None:
        latest, self.totals = self.totals, CostTotals()
        if latest.loads or latest.steps:
            self._history.appendleft(latest)
            self._clock += latest.seconds
            self._since_resize.add(latest)
        if budget.starting:
            self._since_resize = CostTotals()
        elif self._probing and self._since_resize.loads >= self.workers:
            # Some of those batches were under way before the storage had more to do.
            self._since_resize, self._probing = CostTotals(), False
        self.recent = short = CostTotals.of(self._history, 1, 4)
        self.lasting = long = CostTotals.of(self._history, 5, 12)
        wanted = self.workers
        if self._since_resize.loads >= max(self.workers, 1) and (short.steps or short.loads >= 4):
            wanted = self._choose(budget, short, long)
        self._set(max(budget.fewest, min(wanted, self._affordable(budget, long))))
        self.depth = self._depth(budget, long)

    def unblock(self, budget: ResourceBudget) -> None:
        """Add a worker, because every one has been at its batch for far too long."""
        most = min(max(budget.cpus, 2), self._affordable(budget, self.recent))
        if 0 < self.workers < most:
            self._set(self.workers + 1)
            self.depth = max(self.depth, self._depth(budget, self.recent))

    def _set(self, workers: int) -> None:
        if workers != self.workers:
            self.workers, self._since_resize = workers, CostTotals()

    def _choose(self, budget: ResourceBudget, short: CostTotals, long: CostTotals) -> int:
        count, since_resize = self.workers, self._since_resize
        if not count:
            pays = since_resize.loads >= 4 and budget.loss_without_workers(
                short
            ) > 0.02 + 0.25 * _load_share(short)
            return budget.useful_workers(short) if pays else 0
        seen_enough = since_resize.loads >= 16 or (
            since_resize.loads >= 4 and since_resize.seconds >= 1
        )
        if (
            not budget.fewest
            and seen_enough
            and max(budget.loss_without_workers(t) for t in (short, long)) < 0.01
        ):
            return 0
        if (saturated := self._saturated()) is not None:
            return saturated

        waits = (
            min(since_resize, short, key=lambda totals: totals.seconds).wait_share
            > _NOTABLE_WAIT_SHARE
        )
        if (wanted := budget.useful_workers(short)) > count and (
            waits or long.load / long.step > count
        ):
            return self._grow(wanted, short)
        if not waits:
            self._before_growth = None
        elif budget.workers_to_keep_up(short) <= count and since_resize.loads >= 2 * count + 2:
            # There are enough workers on average, so it is the batches or the steps that bunch.
            self._reserve, self._since_resize = (
                min(max(2 * self._reserve, 2), _MOST_DEPTH // 2),
                CostTotals(),
            )
        if since_resize.seconds < 2 or since_resize.loads < max(8, 2 * count):
            return count
        doubt = 1 + long.spread / math.sqrt(long.loads)
        needed = (
            count
            if waits
            else max(budget.workers_to_keep_up(short), budget.workers_to_keep_up(long, doubt))
        )
        return min(count, needed, max(budget.workers_to_fill(each) for each in (short, long)))

    def _grow(self, wanted: int, now: CostTotals) -> int:
        if self._clock < self._retry_at:
            return max(self.workers, int(min(wanted, self._ceiling)))
        self._before_growth, self._grew = self._before_growth or (self.workers, now), True
        self._probing = self._ceiling < math.inf
        return min(wanted, self.workers * (2 if self._probing else _MOST_GROWTH))

    def _saturated(self) -> int | None:
        """Return how many workers the storage can serve, if the last growth went past that."""
        grew, self._grew = self._grew, False
        if not (grew and self._before_growth):
            return None
        (count, before), after = self._before_growth, self._since_resize
        slowed = (before.cpu + after.blocked) / (before.cpu + before.blocked)
        doubt = math.sqrt(1 / before.loads + 1 / after.loads)
        if math.log(slowed / 1.4) < 2 * max(before.spread, after.spread) * doubt:
            self._ceiling, self._patience = math.inf, 2.0
            return None
        served = self.workers / slowed
        self._ceiling = math.ceil(1.2 * served) if served > 1.2 * count else count
        self._retry_at, self._patience = self._clock + self._patience, min(2 * self._patience, 120)
        self._before_growth = None
        return int(min(self._ceiling, self.workers))

    def _affordable(self, budget: ResourceBudget, seen: CostTotals) -> int:
        each = budget.worker_bytes + _HELD_BATCHES * seen.largest_bytes
        spare = budget.memory_bytes - _HELD_BATCHES * seen.largest_bytes
        return int(max(0, min(budget.most, spare / max(each, 1))))

    def _depth(self, budget: ResourceBudget, seen: CostTotals) -> int:
        """Return a depth at which the other workers stay busy during the slowest batch."""
        if not (count := self.workers):
            return 0
        period = max(seen.step, seen.load / count)
        wanted = math.ceil(1.25 * seen.longest_load / period) + 2 + self._reserve
        busy = count * budget.jobs_per_worker
        spare = budget.memory_bytes - count * budget.worker_bytes
        fits = spare / max(seen.largest_bytes, 1) - count - _HELD_BATCHES
        return int(max(count, min(max(wanted, busy + 2), count + _MOST_DEPTH, fits)))


def _load_share(seen: CostTotals) -> float:
    return seen.load / (seen.load + seen.step)

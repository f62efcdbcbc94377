"""Chooses the workers and the prefetch of a running loader, from what it measures.

A worker gives a batch every `load` seconds and the caller wants one every `step`, so `load / step`
workers keep up. More than fill the CPUs are of no use, and that is more than there are CPUs when
batches wait for storage. The controller goes straight to the lesser of the two. It grows at once
when the caller waits, and shrinks only on seconds of evidence. If the waiting for storage grows
with the workers, the storage is the limit, and the controller backs off and tries again later.
"""

import math
from collections import deque
from dataclasses import dataclass

from feedrate.loader.costs import CostTotals

_WAITING = 0.01  # A share of the time that is worth a worker.
_HEADROOM = 1.1
_BOLDEST_GROWTH = 8
_DEEPEST = 256
_HELD_BATCHES = 2  # By the caller, and by each worker as it writes one and gets one back.


@dataclass(frozen=True)
class ResourceBudget:
    """The limits and the overheads, as they are now."""

    cpus: int
    fewest: int = 0
    most: int = 64
    memory_bytes: float = math.inf
    """For the workers and the queue together."""
    worker_bytes: float = 0
    handover_seconds: float = 2e-4
    """What a batch from a worker costs each side."""
    start_seconds: float = 0.0
    """What a worker costs the caller in every epoch."""
    ready_seconds: float = 0.0
    """How long every epoch waits for its workers."""
    epoch_batches: float = math.inf
    starting: bool = False
    """Whether some workers have yet to take part."""


class Controller:
    """Record into `tally`, and call `decide` a few times a second."""

    def __init__(self, workers: int) -> None:
        self.workers, self.depth = workers, 2 * workers
        self.totals = CostTotals()
        self.recent = CostTotals()
        self._history: deque[CostTotals] = deque(maxlen=400)
        self._since = CostTotals()  # The last change of workers.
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
            self._since.add(latest)
        if budget.starting:
            self._since = CostTotals()
        elif self._probing and self._since.loads >= self.workers:
            # Some of those batches were under way before the storage had more to do.
            self._since, self._probing = CostTotals(), False
        self.recent = short = CostTotals.of(self._history, 1, 4)
        long = CostTotals.of(self._history, 5, 12)
        wanted = self.workers
        if self._since.loads >= max(self.workers, 1) and (short.steps or short.loads >= 4):
            wanted = self._choose(budget, short, long)
        self._set(max(budget.fewest, min(wanted, self._affordable(budget, long))))
        self.depth = self._depth(budget, long)

    def unblock(self, budget: ResourceBudget) -> None:
        """Every worker has been at one batch for far too long. Another can get on with the rest."""
        most = min(max(budget.cpus, 2), self._affordable(budget, self.recent))
        if 0 < self.workers < most:
            self._set(self.workers + 1)
            self.depth = max(self.depth, self._depth(budget, self.recent))

    def _set(self, workers: int) -> None:
        if workers != self.workers:
            self.workers, self._since = workers, CostTotals()

    def _choose(self, budget: ResourceBudget, short: CostTotals, long: CostTotals) -> int:
        count, since = self.workers, self._since
        if not count:
            pays = since.loads >= 4 and _loss_alone(budget, short) > 0.02 + 0.25 * _share(short)
            return _useful(budget, short) if pays else 0
        seen_enough = since.loads >= 16 or (since.loads >= 4 and since.seconds >= 1)
        if (
            not budget.fewest
            and seen_enough
            and max(_loss_alone(budget, t) for t in (short, long)) < 0.01
        ):
            return 0
        if (saturated := self._saturated()) is not None:
            return saturated

        waits = min(since, short, key=lambda totals: totals.seconds).wait_share > _WAITING
        if (wanted := _useful(budget, short)) > count and (waits or long.load / long.step > count):
            return self._grow(wanted, short)
        if not waits:
            self._before_growth = None
        elif _keeping_up(short) <= count and since.loads >= 2 * count + 2:
            # There are enough workers on average, so it is the batches or the steps that bunch.
            self._reserve, self._since = min(max(2 * self._reserve, 2), _DEEPEST // 2), CostTotals()
        if since.seconds < 2 or since.loads < max(8, 2 * count):
            return count
        doubt = 1 + long.spread / math.sqrt(long.loads)
        needed = count if waits else max(_keeping_up(short), _keeping_up(long, doubt))
        return min(count, needed, max(_filling(budget, each, 0.1) for each in (short, long)))

    def _grow(self, wanted: int, now: CostTotals) -> int:
        if self._clock < self._retry_at:
            return max(self.workers, int(min(wanted, self._ceiling)))
        self._before_growth, self._grew = self._before_growth or (self.workers, now), True
        self._probing = self._ceiling < math.inf
        return min(wanted, self.workers * (2 if self._probing else _BOLDEST_GROWTH))

    def _saturated(self) -> int | None:
        """After growth: the workers that storage can serve, if that is fewer than there are."""
        grew, self._grew = self._grew, False
        if not (grew and self._before_growth):
            return None
        (count, before), after = self._before_growth, self._since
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
        """Deep enough for the others to carry on while the slowest batch is made."""
        if not (count := self.workers):
            return 0
        period = max(seen.step, seen.load / count)
        wanted = math.ceil(1.25 * seen.longest_load / period) + 2 + self._reserve
        spare = budget.memory_bytes - count * budget.worker_bytes
        fits = spare / max(seen.largest_bytes, 1) - count - _HELD_BATCHES
        return int(max(count, min(max(wanted, count + 2), count + _DEEPEST, fits)))


def _keeping_up(seen: CostTotals, margin: float = 1) -> int:
    return math.ceil(_HEADROOM * margin * seen.load / seen.step)


def _filling(budget: ResourceBudget, seen: CostTotals, slack: float) -> int:
    """The workers that keep every CPU busy. Their waits do not take neat turns, so add half."""
    return math.ceil(budget.cpus * (1 + 1.5 * seen.blocked / seen.cpu) - slack)


def _useful(budget: ResourceBudget, seen: CostTotals) -> int:
    # Past this many, starting one more in each epoch takes longer than it saves.
    worth_starting = math.sqrt(budget.epoch_batches * seen.load / max(budget.start_seconds, 1e-9))
    most = min(budget.most, budget.epoch_batches, worth_starting + 0.5)
    return int(max(1, min(_keeping_up(seen), _filling(budget, seen, 0.3), most)))


def _share(seen: CostTotals) -> float:
    return seen.load / (seen.load + seen.step)


def _loss_alone(budget: ResourceBudget, seen: CostTotals) -> float:
    """The share of its time that the caller would lose by loading the batches itself."""
    count, handover, own = _useful(budget, seen), budget.handover_seconds, seen.cpu + seen.blocked
    period = max(seen.step + handover, own / count, (seen.cpu + 2 * handover) / budget.cpus)
    period += (budget.ready_seconds + count * budget.start_seconds) / budget.epoch_batches
    return 1 - period / (seen.step + own)

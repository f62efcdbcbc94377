"""Turns an observation into what a batch costs, and a model of how fast training could go."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from feedrate.diagnosis.observation import Observation
from feedrate.diagnosis.stages import Site
from feedrate.records.diagnosis import Cost, Stage

# What workers cost at the least, for a loader that has none yet.
_RECEIVE_SECONDS, _START_SECONDS = 0.0004, 0.04


@dataclass(frozen=True)
class Costs:
    """Times are for one batch, unless they are an epoch's."""

    seen: Observation
    batch_size: float
    cpu: float
    wait: float
    send: float
    receive: float
    """In the consumer's own thread, where more workers do not help."""
    sampler: float
    step_cpu: float
    startup: float
    """Of each epoch but the first, if workers persist."""
    first_startup: float

    @classmethod
    def of(cls, seen: Observation) -> "Costs":
        totals, work, setup = seen.totals, seen.work, seen.setup
        tally, count = work.usual, max(work.usual.batches, 1)
        waits = any(waiting for _, waiting in tally.ticks)
        others, loading = max(totals.batches - totals.epochs, 1), tally.seconds / count
        sampler = totals.sampler_seconds / max(totals.batches, 1)
        later = (totals.turn_seconds - totals.first_turn_seconds) / max(totals.epochs - 1, 1)
        turn = later if setup.persistent else totals.turn_seconds / max(totals.epochs, 1)
        receive = totals.receive_seconds / others - sampler if work.starts else 0
        return cls(
            seen,
            batch_size=tally.samples / count or setup.batch_size or 1,
            cpu=tally.cpu_seconds / count,
            wait=tally.wait_seconds / count * waits,
            send=work.send_seconds / max(work.batches, 1),
            receive=max(receive, 0),
            sampler=sampler,
            step_cpu=totals.step_cpu_seconds / max(totals.steps, 1),
            startup=max(turn - loading - sampler, 0),
            first_startup=max(totals.first_turn_seconds - loading - sampler, 0),
        )

    def by(self, name_of: Callable[[Site], str]) -> tuple[Cost, ...]:
        """What a sample costs under each name, the dearest first."""
        sums: dict[tuple[Stage, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for site, waiting, seconds in self._shares():
            if name := name_of(site):
                sums[site.stage, name][waiting] += seconds / self.batch_size
        costs = (Cost(stage, name, cpu, wait) for (stage, name), (cpu, wait) in sums.items())
        return tuple(sorted((cost for cost in costs if cost.seconds), key=lambda c: -c.seconds))

    def period(self, step: float, cpus: int, workers: int, *, persistent: bool) -> float:
        """The time from one step to the next that other settings would give."""
        if not workers:
            return step + self.cpu + self.wait + self.sampler
        had_workers, loading = self.seen.setup.workers > 0, self.cpu + self.send + self.wait
        own = (self.receive if had_workers else _RECEIVE_SECONDS) + self.sampler
        computing = (self.cpu + self.send + own + self.step_cpu) / cpus
        start = 0 if persistent else self.startup if had_workers else _START_SECONDS
        first = max(loading, self.cpu * workers / cpus)
        steady = max(step + own, loading / workers, computing)
        return steady + (start + max(first - steady, 0)) / self.epoch_batches

    @property
    def epoch_batches(self) -> float:
        totals = self.seen.totals
        if totals.epochs > 1:
            return max(totals.batches / totals.epochs, self.seen.setup.epoch_batches or 1)
        return self.seen.setup.epoch_batches or max(totals.batches, 1000)

    def _shares(self) -> Iterator[tuple[Site, bool, float]]:
        ticks = self.seen.work.usual.ticks
        for waiting, whole in ((False, self.cpu), (True, self.wait)):
            counts = {site: count for (site, state), count in ticks.items() if state == waiting}
            total = sum(counts.values())
            yield from ((site, waiting, whole * count / total) for site, count in counts.items())
        yield Site("transfer", "sending", ""), False, self.send
        yield Site("transfer", "receiving", ""), False, self.receive
        yield Site("other", "the sampler", ""), False, self.sampler

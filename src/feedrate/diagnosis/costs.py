"""Turns an observation into what a batch costs, and a model of how fast training could go."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice

from feedrate.diagnosis.observation import Observation
from feedrate.diagnosis.stages import Site
from feedrate.records.diagnosis import Cost, Stage

# For a loader that has no workers yet: what a small batch's handover costs at each end.
_SEND_SECONDS, _RECEIVE_SECONDS = 0.001, 0.0015
_WORKER_SECONDS = 0.04  # To fork a process of torch's size, and to end it. They go one by one.
_PREFETCH, _REPLAYED = 2, 1000
_UNSEEN = {(Site("other", "", ""), waiting): 1 for waiting in (False, True)}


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
        waits = not tally.ticks or any(waiting for _, waiting in tally.ticks)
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
        had = self.seen.setup.workers
        send, receive = (self.send, self.receive) if had else (_SEND_SECONDS, _RECEIVE_SECONDS)
        loading, own = self.cpu + send + self.wait, receive + self.sampler
        computing = (self.cpu + send + own + self.step_cpu) / cpus
        start = self.startup * bool(had) + _WORKER_SECONDS * max(workers - had, 0)
        start *= not persistent
        first = max(loading, self.cpu * workers / cpus)
        # A handover is a dialogue, so the consumer waits for the worker as long again.
        taking = step + own + receive
        replayed = in_turns([loading * each for each in self._lengths], workers, taking)
        steady = max(taking, loading / workers, computing, replayed)
        return steady + (start + max(first - steady, 0)) / self.epoch_batches

    @property
    def epoch_batches(self) -> float:
        totals = self.seen.totals
        if totals.epochs > 1:
            return max(totals.batches / totals.epochs, self.seen.setup.epoch_batches or 1)
        return self.seen.setup.epoch_batches or max(totals.batches, 1000)

    @cached_property
    def _lengths(self) -> list[float]:
        """The latest batches' times over their mean. Our own loader works around the slow ones."""
        loads = ([s for s in spans if s[0] == "load"] for spans in self.seen.work.tracks.values())
        later = sorted(chain(*(spans[1:] for spans in loads)), key=lambda span: span[1])
        seconds = [length for _, _, length in later]
        if self.seen.setup.is_ours or not any(seconds):
            return [1]
        mean = statistics.fmean(seconds)
        return [each / mean for each in seconds]

    def _shares(self) -> Iterator[tuple[Site, bool, float]]:
        ticks = self.seen.work.usual.ticks or _UNSEEN
        for waiting, whole in ((False, self.cpu), (True, self.wait)):
            counts = {site: count for (site, state), count in ticks.items() if state == waiting}
            total = sum(counts.values())
            yield from ((site, waiting, whole * count / total) for site, count in counts.items())
        yield Site("transfer", "sending", ""), False, self.send
        yield Site("transfer", "receiving", ""), False, self.receive
        yield Site("other", "the sampler", ""), False, self.sampler


def in_turns(loads: Sequence[float], workers: int, step: float) -> float:
    """The mean time between steps when batches are dealt to workers in turn and taken in order.

    One slow batch holds up all behind it, and the other workers then idle on their full queues.
    """
    ahead = _PREFETCH * workers
    made, taken = [0.0] * workers, [0.0] * ahead
    for load in islice(cycle(loads), ahead + _REPLAYED):
        made.append(max(made[-workers], taken[-ahead]) + load)
        taken.append(max(made[-1], taken[-1] + step))
    return (taken[-1] - taken[-1 - _REPLAYED]) / _REPLAYED

"""Turns an observation into the costs of a batch, and splits those by stage and by line of code."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from feedrate.diagnosis.observation import Observation, ProfiledBatches
from feedrate.diagnosis.result import Cost, Stage
from feedrate.diagnosis.stages import Site
from feedrate.measure.costs import Costs

# Assumed for a loader that has no workers yet: a small batch's handover, at each end.
_SEND_SECONDS, _RECEIVE_SECONDS = 0.001, 0.0015
_LAUNCH_SECONDS = 0.04  # To fork a process of torch's size, and to end it.
_ENOUGH_LOOKS = 20
_UNSEEN = {(Site("other", "", ""), waiting): 1 for waiting in (False, True)}


@dataclass(frozen=True)
class Breakdown:
    seen: Observation
    costs: Costs
    """As measured. Here `start_wait` is the whole start of a usual epoch."""
    batch_size: float
    first_startup: float
    """The start of the first epoch, which persistent workers pay for alone."""

    @classmethod
    def of(cls, seen: Observation) -> "Breakdown":
        totals, work, profiled = seen.totals, seen.work, seen.work.steady
        count = max(profiled.costs.loads, 1)
        cpu, loading = profiled.costs.cpu_seconds / count, profiled.costs.load_seconds / count
        sampler = totals.sampler_seconds / max(totals.batches, 1)
        if seen.loader.persistent:
            later_changes = totals.epoch_change_seconds - totals.first_start_seconds
            epoch_change = later_changes / max(totals.epochs - 1, 1)
        else:
            epoch_change = totals.epoch_change_seconds / max(totals.epochs, 1)
        received = max(totals.batches - totals.epochs, 1)
        costs = Costs(
            load=cpu + _blocked(profiled),
            cpu=cpu,
            send=work.send_seconds / max(work.batches, 1),
            receive=max(totals.receive_seconds / received - sampler, 0) if work.starts else 0,
            sampler=sampler,
            step_cpu=totals.step_cpu_seconds / max(totals.steps, 1),
            start_wait=max(epoch_change - loading - sampler, 0),
        )
        batch_size = profiled.samples / count or seen.loader.batch_size or 1
        return cls(seen, costs, batch_size, max(totals.first_start_seconds - loading - sampler, 0))

    @property
    def queued(self) -> float:
        """What a batch waits for a free CPU."""
        return max(self.seen.work.steady.costs.load - self.costs.load, 0)

    @property
    def idle_workers(self) -> int:
        return max(min(len(self.seen.work.idle), self.seen.loader.workers - 1), 0)

    @property
    def fusable_share(self) -> float:
        """The share of a sample's time that `feedrate.fuse` has a faster way for."""
        shares = list(self._shares())
        whole = sum(seconds for _, _, seconds in shares) or 1
        has_pillow = any(site.stage == "decode" and site.part == "PIL" for site, _, _ in shares)
        return has_pillow * sum(seconds for site, _, seconds in shares if site.is_fusable) / whole

    @property
    def epoch_batches(self) -> float:
        totals = self.seen.totals
        if totals.epochs > 1:
            return max(totals.batches / totals.epochs, self.seen.loader.epoch_batches or 1)
        return self.seen.loader.epoch_batches or max(totals.batches, 1000)

    def for_prediction(self, step: float, *, persistent: bool) -> Costs:
        """Return the costs for any number of workers, with assumptions for what was not seen."""
        costs, workers = self.costs, self.seen.loader.workers
        if not workers:
            costs = replace(costs, send=_SEND_SECONDS, receive=_RECEIVE_SECONDS, start_wait=0)
        return replace(
            costs,
            step=step,
            receive_wait=costs.receive,  # It waits about as long again for the worker's replies.
            launch=0 if persistent else _LAUNCH_SECONDS,
            start_wait=0 if persistent else costs.start_wait - workers * _LAUNCH_SECONDS,
            relative_loads=self._relative_loads(),
        )

    def keeps_up(self, step: float) -> bool:
        """Whether the workers made even their slowest batch before its turn came."""
        seconds, workers = self._later_loads(), self.seen.loader.workers - self.idle_workers
        # Only the latest batches have spans, but a slow sample is remembered.
        return bool(seconds) and max(*seconds, *self.seen.work.slowest.values(), 0) < workers * step

    def by(self, name_of: Callable[[Site], str]) -> tuple[Cost, ...]:
        """Return what a sample costs under each name, the costliest first."""
        sums: dict[tuple[Stage, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for site, waiting, seconds in self._shares():
            if name := name_of(site):
                sums[site.stage, name][waiting] += seconds / self.batch_size
        costs = (Cost(stage, name, cpu, wait) for (stage, name), (cpu, wait) in sums.items())
        return tuple(sorted((cost for cost in costs if cost.seconds), key=lambda c: -c.seconds))

    def _relative_loads(self) -> tuple[float, ...]:
        """The latest batches' times over their mean. Our own loader works around the slow ones."""
        seconds = self._later_loads()
        if self.seen.loader.is_ours or not any(seconds):
            return ()
        mean = statistics.fmean(seconds)
        return tuple(each / mean for each in seconds)

    def _later_loads(self) -> list[float]:
        """The latest batches' times in their order, without each worker's first."""
        loads = ([s for s in spans if s[0] == "load"] for spans in self.seen.work.tracks.values())
        later = sorted(chain(*(spans[1:] for spans in loads)), key=lambda span: span[1])
        return [length for _, _, length in later]

    def _shares(self) -> Iterator[tuple[Site, bool, float]]:
        stack_samples, costs = self.seen.work.steady.stack_samples or _UNSEEN, self.costs
        for waiting, whole in ((False, costs.cpu), (True, costs.blocked)):
            counts = {
                site: count for (site, state), count in stack_samples.items() if state == waiting
            }
            total = sum(counts.values())
            yield from ((site, waiting, whole * count / total) for site, count in counts.items())
        yield Site("transfer", "sending", ""), False, costs.send
        yield Site("transfer", "receiving", ""), False, costs.receive
        yield Site("other", "the sampler", ""), False, costs.sampler


def _blocked(profiled: ProfiledBatches) -> float:
    """What a batch waits for anything but a CPU.

    The clocks count too much on a crowded machine, where the profiler's own thread is held up with
    the GIL, and where the hypervisor takes the CPU. So the stacks must have shown such waiting too.
    """
    looks, costs = sum(profiled.stack_samples.values()), profiled.costs
    waiting = sum(count for (_, is_waiting), count in profiled.stack_samples.items() if is_waiting)
    if looks and not waiting:
        return 0
    return (
        costs.blocked
        if looks < _ENOUGH_LOOKS
        else min(costs.blocked, 2 * waiting / looks * costs.load)
    )

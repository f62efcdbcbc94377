"""What to change, with the gain that the throughput model predicts."""

import math
from dataclasses import dataclass, replace

from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.observation import LoaderFacts
from feedrate.diagnosis.result import Advice, Cost, Diagnosis, RemoteNeeds
from feedrate.measure import throughput
from feedrate.measure.costs import Costs
from feedrate.measure.frameworks import as_arguments
from feedrate.measure.stats import SMALLEST_DIFFERENCE, Estimate
from feedrate.measure.timing import Settings

LEAST_GAIN = 1.07
_LOSS_WORTH_WORKERS = 0.04
_LEAST_SURE_GAIN = 1.02
_CPU_DRIFT = 0.1
_PERSISTENCE = "Workers then miss what you change in the dataset between epochs"
_STORAGE = "That takes storage which serves so many at once"
# What a stage's time may be multiplied by, at best and at worst.
_SHARED_CORES, _SAME_WORKERS, _WAITS, _ASSUMED = (0.85, 1.35), (0.95, 1.05), (0.9, 1.1), (0.3, 2)


@dataclass(frozen=True)
class SettingsChange:
    settings: Settings
    gain: Estimate
    caveat: str = ""
    assumption: str = ""
    """What the prediction rests on, and a trial would settle."""
    framework: str = ""

    def advice(self) -> Advice:
        text, gain = as_arguments(self.settings, self.framework), self.gain
        caveat = ". ".join(filter(None, [self.caveat, self.assumption]))
        return Advice(text, gain.value, "predicted", caveat, (gain.low, gain.high))


def is_sure(advice: Advice) -> bool:
    """Whether a prediction is a gain even at its worst. No other is promised without a trial."""
    return advice.interval is not None and advice.interval[0] >= _LEAST_SURE_GAIN


def least_margin(costs: Costs) -> float:
    """Return the ratio that a gain is uncertain by, however steady its timings were.

    Short timings stand for whole epochs. And timings that are seconds apart cannot show how a
    shared CPU's speed drifts over minutes, which moves a gain as far as the CPU bounds loading.
    """
    on_cpu: float = costs.cpu + costs.send + costs.receive
    return 1 + SMALLEST_DIFFERENCE + _CPU_DRIFT * on_cpu / (on_cpu + costs.blocked or 1)


def changes(breakdown: Breakdown, found: Diagnosis) -> list[SettingsChange]:
    """Propose the best settings, and before those the best without persistent workers."""
    loader, cpus, batches = breakdown.seen.loader, found.machine.cpus, breakdown.epoch_batches
    if not loader.is_dataloader or (loader.is_auto and not loader.workers):
        return []
    proposed: list[SettingsChange] = []
    for persistent in dict.fromkeys([loader.persistent, True]):
        costs = breakdown.for_prediction(found.step_seconds or 0, persistent=persistent)
        count = _best_workers(loader, costs, cpus, batches)
        settings: Settings = {"num_workers": count} if count != loader.workers else {}
        if count and persistent != loader.persistent:
            settings["persistent_workers"] = True
        elif loader.persistent and not count:
            settings["persistent_workers"] = False
        gain = _predict(breakdown, found, costs, count)
        if settings and gain.value >= LEAST_GAIN * max((c.gain.value for c in proposed), default=1):
            # "auto" restarts persistent workers by itself, when the dataset changes.
            caveat = _PERSISTENCE * bool(settings.get("persistent_workers") and not loader.is_auto)
            assumption = _STORAGE * (count > max(loader.workers, 1) and costs.blocked > costs.cpu)
            proposed.append(SettingsChange(settings, gain, caveat, assumption, loader.framework))
    return proposed


def _predict(breakdown: Breakdown, found: Diagnosis, costs: Costs, workers: int) -> Estimate:
    """Compare the model's period at other settings with the model's own at the present ones.

    The measured period may be longer than the model explains. At worst that part stays as it is,
    and at best the change removes it, so it widens the interval and is no part of the gain.
    """
    loader, measured = breakdown.seen.loader, 1 / found.batches_per_second

    def period(costs: Costs, workers: int) -> float:
        busy = workers - breakdown.idle_workers * (workers == loader.workers)
        return max(
            throughput.period(costs, busy, found.machine.cpus, breakdown.epoch_batches), 1e-9
        )

    def varied(side: int) -> Costs:
        cpu = costs.cpu * (_SHARED_CORES if workers > loader.workers else _SAME_WORKERS)[side]
        handover = 1 if loader.workers else _ASSUMED[side]
        launch = costs.launch * _ASSUMED[side]
        return replace(
            costs,
            cpu=cpu,
            load=cpu + costs.blocked * _WAITS[side],
            send=costs.send * handover,
            receive=costs.receive * handover,
            receive_wait=costs.receive_wait * _ASSUMED[side],
            launch=launch,
            start_wait=costs.start_wait - loader.workers * (launch - costs.launch),
        )

    own = breakdown.for_prediction(found.step_seconds or 0, persistent=loader.persistent)
    now = period(own, loader.workers)
    low = measured / (period(varied(1), workers) + max(measured - now, 0))
    high = min(max(measured, now) / period(varied(0), workers), found.ceiling or math.inf)
    value = min(max(min(now, measured) / period(costs, workers), low), high)
    # The present period drifts too, and the ceiling with it.
    drift = least_margin(breakdown.costs)
    drifted_low, drifted_high = 1 + (value - 1) / drift, 1 + (value - 1) * drift
    return Estimate(value, min(low, value, drifted_low), max(high, drifted_high))


def _best_workers(loader: LoaderFacts, costs: Costs, cpus: int, batches: float) -> int:
    if loader.is_auto or (loader.is_stream and loader.workers > 1):
        return loader.workers
    # A stream that does not shard itself would be read once by each worker.
    most = 1 if loader.is_stream else throughput.most_workers(cpus)
    count = throughput.choose_workers(costs, cpus, most, batches)
    loss = throughput.loss_without_workers(costs, count, cpus, batches)
    return count if loss > _LOSS_WORTH_WORKERS else 0


def bound(breakdown: Breakdown, found: Diagnosis) -> list[Advice]:
    """Say how much faster training would be if the bottleneck's costliest part were free."""
    stage = next((each for each in found.stages if each.stage == found.bottleneck), None)
    if stage is None or stage.stage == "transfer":
        return []
    parts = [each for each in found.parts if each.stage == stage.stage]
    named = stage.stage in ("transform", "other") and parts and parts[0].seconds > stage.seconds / 2
    costliest: Cost = parts[0] if named else stage
    share = costliest.seconds / sum(each.seconds for each in found.stages)
    period, step = 1 / found.batches_per_second, found.step_seconds or 0
    fixed = breakdown.costs.start_wait / breakdown.epoch_batches
    if found.workers and costliest.name != "the sampler":
        then = max(step + breakdown.costs.receive, (period - fixed) * (1 - share)) + fixed
    else:
        then = period - (period - step - fixed) * share
    gain = period / max(then, 1e-9)
    name = costliest.name if named else f"the {stage.stage} stage"
    return [Advice(name, gain, "bound")] if gain >= LEAST_GAIN else []


def remote_needs(breakdown: Breakdown, found: Diagnosis) -> RemoteNeeds | None:
    """Predict what other machines must add, if this one's CPUs cannot keep up with the step."""
    seen, costs, step = breakdown.seen, breakdown.costs, found.step_seconds
    if not step or seen.loader.is_stream or not seen.loader.is_dataloader:
        return None
    needed = (costs.cpu + costs.send) / step
    spare = max(found.machine.cpus - (costs.step_cpu + costs.receive + costs.sampler) / step, 0)
    if needed <= spare:
        return None
    size = seen.compact_bytes or seen.work.steady.costs.largest_bytes
    cpus = math.ceil(throughput.HEADROOM * needed - spare)
    return RemoteNeeds(cpus, (1 - spare / needed) * size / step)


def in_order(advice: list[Advice]) -> tuple[Advice, ...]:
    """Sort advice by gain. A bound comes first, so that a verdict ends with code to paste."""
    return tuple(sorted(advice, key=lambda each: (each.basis != "bound", -each.gain)))

"""What to change, with the gain that the throughput model predicts."""

from dataclasses import dataclass

from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.observation import LoaderFacts
from feedrate.diagnosis.result import Advice, Cost, Diagnosis
from feedrate.measure import throughput
from feedrate.measure.costs import Costs
from feedrate.measure.frameworks import as_arguments
from feedrate.measure.timing import Settings

LEAST_GAIN = 1.07
_LOSS_WORTH_WORKERS = 0.04
_PERSISTENCE = "Workers then miss what you change in the dataset between epochs"


@dataclass(frozen=True)
class SettingsChange:
    settings: Settings
    gain: float
    is_auto: bool = False
    """Whether the loader restarts persistent workers by itself, when the dataset changes."""
    framework: str = ""

    def advice(self) -> Advice:
        pairs = as_arguments(self.settings, self.framework)
        caveat = (
            _PERSISTENCE if self.settings.get("persistent_workers") and not self.is_auto else ""
        )
        return Advice(pairs, self.gain, "predicted", caveat)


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
        now = 1 / found.batches_per_second
        if count == loader.workers:  # Persistence alone cannot save what the model fails to see.
            own = breakdown.for_prediction(found.step_seconds or 0, persistent=loader.persistent)
            now = min(now, throughput.period(own, count, cpus, batches))
        gain = now / max(throughput.period(costs, count, cpus, batches), 1e-9)
        if settings and gain >= LEAST_GAIN * max((each.gain for each in proposed), default=1):
            proposed.append(SettingsChange(settings, gain, loader.is_auto, loader.framework))
    return proposed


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


def in_order(advice: list[Advice]) -> tuple[Advice, ...]:
    """Sort advice by gain. A bound comes first, so that a verdict ends with code to paste."""
    return tuple(sorted(advice, key=lambda each: (each.basis != "bound", -each.gain)))

"""What to change, with the gain that the model predicts."""

import math
from dataclasses import dataclass

from feedrate.diagnosis.costs import Costs
from feedrate.records.diagnosis import Advice, Cost, Diagnosis
from feedrate.records.timing import Settings

LEAST_GAIN = 1.07
_PERSISTENCE = "Workers then miss what you change in the data set between epochs"


@dataclass(frozen=True)
class Change:
    settings: Settings
    gain: float
    is_auto: bool = False
    """Whether the loader restarts persistent workers by itself, when the data set changes."""

    def advice(self) -> Advice:
        pairs = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        caveat = (
            _PERSISTENCE if self.settings.get("persistent_workers") and not self.is_auto else ""
        )
        return Advice(pairs, self.gain, "predicted", caveat)


def changes(costs: Costs, found: Diagnosis) -> list[Change]:
    """The best settings, and the best without persistence if they need that."""
    setup, step, cpus = costs.seen.setup, found.step_seconds or 0, found.machine.cpus
    if not setup.is_dataloader or (setup.is_auto and not setup.workers):
        return []
    most = min(max(32, 2 * cpus), math.ceil(costs.epoch_batches))
    # A stream that does not shard itself would be read once by each worker.
    counts = [0, 1] if setup.is_stream else list(range(most + 1))
    counts = [setup.workers] if setup.is_auto or (setup.is_stream and setup.workers > 1) else counts
    proposed: list[Change] = []
    for persistent in dict.fromkeys([setup.persistent, True]):
        periods = {n: costs.period(step, cpus, n, persistent=persistent) for n in counts}
        count = next(n for n, period in periods.items() if period <= 1.04 * min(periods.values()))
        settings: Settings = {"num_workers": count} if count != setup.workers else {}
        if count and persistent != setup.persistent:
            settings["persistent_workers"] = True
        elif setup.persistent and not count:
            settings["persistent_workers"] = False
        gain = 1 / (found.batches_per_second * max(periods[count], 1e-9))
        if settings and gain >= LEAST_GAIN * max((each.gain for each in proposed), default=1):
            proposed.append(Change(settings, gain, setup.is_auto))
    return proposed


def bound(costs: Costs, found: Diagnosis) -> list[Advice]:
    """What the dearest part of the bottleneck is worth, at the settings that there are."""
    stage = next((each for each in found.stages if each.stage == found.bottleneck), None)
    if stage is None or stage.stage == "transfer":
        return []
    parts = [each for each in found.parts if each.stage == stage.stage]
    named = stage.stage in ("transform", "other") and parts and parts[0].seconds > stage.seconds / 2
    dearest: Cost = parts[0] if named else stage
    share = dearest.seconds / sum(each.seconds for each in found.stages)
    period, step = 1 / found.batches_per_second, found.step_seconds or 0
    fixed = costs.startup / costs.epoch_batches
    if found.workers and dearest.name != "the sampler":
        then = max(step + costs.receive, (period - fixed) * (1 - share)) + fixed
    else:
        then = period - (period - step - fixed) * share
    gain = period / max(then, 1e-9)
    name = dearest.name if named else f"the {stage.stage} stage"
    return [Advice(name, gain, "bound")] if gain >= LEAST_GAIN else []


def in_order(advice: list[Advice]) -> tuple[Advice, ...]:
    """A verdict ends with something to paste, so a bound comes first."""
    return tuple(sorted(advice, key=lambda each: (each.basis != "bound", -each.gain)))

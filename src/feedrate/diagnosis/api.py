"""`feedrate.diagnose`."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from feedrate.diagnosis import advice, verdict
from feedrate.diagnosis.costs import Costs
from feedrate.diagnosis.experiments import Experiments, Pace, TimedStep
from feedrate.diagnosis.remedies import Remedy, prepare, remedies
from feedrate.diagnosis.subjects import plain_loader, session
from feedrate.diagnosis.watcher import counters_of, name_of
from feedrate.errors import InputError, RunError
from feedrate.measure.loop import Step
from feedrate.measure.outcome import Outcome
from feedrate.measure.steps import EmulatedStep
from feedrate.records.diagnosis import Advice, Cost, Diagnosis
from feedrate.records.notice import Notice
from feedrate.tuning.request import Request
from feedrate.units import format_seconds, parse_seconds

_TRIAL_SECONDS, _ROUNDS = 1.0, 3


def diagnose(
    loader: DataLoader[Any],
    *,
    step: float | str | Callable[[Any], object] | None = None,
    budget: float | str = 20,
    progress: bool = True,
) -> Diagnosis:
    """Find whether a loader keeps a step waiting, where its time goes, and what would help.

    Args:
        loader: A DataLoader, which is left as it is.
        step: What consumes each batch: nothing, an emulated step of so many seconds, or a callable.
            A callable really runs, in this process. One with an optimiser in it trains the model.
        budget: The longest that it may take, apart from loading the image kernels.
        progress: Whether to say on standard error what is being measured.
    """
    loader, consumer = plain_loader(loader, "diagnose"), _consumer(step)
    if (
        isinstance(consumer, EmulatedStep)
        and consumer.seconds > parse_seconds(budget, "budget") / 4
    ):
        raise InputError(
            f"a step of {format_seconds(consumer.seconds)} is too long for the budget. Raise that, "
            'or give the step\'s unit, as in "50ms".'
        )
    with session(loader, consumer, budget, progress=progress) as request:
        found = _diagnose(loader, request)
        counters, notices = counters_of(loader), (*request.ranks.notices, *found.notices)
        return replace(found, notices=notices, traffic=counters.read() if counters else None)


def _consumer(step: float | str | Step | None) -> Step | None:
    if step is None or callable(step):
        return step and TimedStep(step)
    seconds = parse_seconds(step, "step", allow_zero=True)
    return EmulatedStep(seconds) if seconds else None


def _diagnose(loader: DataLoader[Any], request: Request) -> Diagnosis:
    lab, say = Experiments(request), request.progress.update
    seconds = min(_TRIAL_SECONDS, request.budget / 15)
    perfect = None
    if request.own_step:
        say("Replaying one batch")
        perfect = _sure(lab.replay(loader, seconds / 2))
    say("Timing the loader as it is")
    paces = [_sure(lab.pace(loader, 1.5 * seconds, request.budget / 6))]
    found = _paced(loader, request, paces, perfect)
    if found.bottleneck == "none":
        return found

    say("Finding where the time goes")
    costs = Costs.of(lab.observe(loader, 2 * seconds, request.budget / 6))
    loads = request.ranks.gather((request.ranks.rank, costs.cpu + costs.wait))
    found = _explained(found, costs, paces[0])
    caching = None if costs.seen.setup.is_stream else lab.caching(loader, seconds)
    lab = Experiments(replace(request, budget=request.budget + prepare(loader)))
    # The slowest rank proposes, so that all try the same.
    slowest = max(loads, key=lambda pair: pair[1])[0]
    tried = request.ranks.gather(list(remedies(loader, costs, found)))[slowest]
    gains = _race(lab, loader, tried, paces, seconds, say)

    found = _explained(_paced(loader, request, paces, perfect), costs, paces[0])
    notices = verdict.slow_ranks(loads)
    if found.bottleneck == "none":
        return found
    given = _earned(tried, gains) + advice.bound(costs, found)
    if any(not each for each in gains):
        notices.append(Notice("budget", "Not every remedy could be tried.", "Raise the budget."))
    return replace(found, caching=caching, advice=advice.in_order(given), notices=tuple(notices))


def _paced(
    loader: DataLoader[Any], request: Request, paces: list[Pace], perfect: Pace | None
) -> Diagnosis:
    pace = Pace(*map(statistics.median, zip(*paces, strict=True)))
    share = pace.wait_share if request.step else None
    ceiling = 1 / (pace.step_seconds * pace.batches_per_second) if request.step else None
    if perfect:
        ceiling = perfect.batches_per_second / pace.batches_per_second
    return Diagnosis(
        name_of(loader),
        "none" if share is not None and share < verdict.FINE else "other",
        share,
        ceiling and max(ceiling, 1),
        pace.batches_per_second,
        pace.batch_size,
        pace.step_seconds or None,
        int(loader.num_workers),
        request.machine,
        rank=request.ranks.rank,
    )


def _explained(found: Diagnosis, costs: Costs, pace: Pace) -> Diagnosis:
    found = replace(found, workers=costs.seen.setup.workers)
    found = verdict.explain(found, costs, costs.startup / costs.epoch_batches)
    if not pace.device_seconds:
        return found
    moving = Cost("transfer", "to the GPU", 0, pace.device_seconds / pace.batch_size)
    dearest = pace.device_seconds * found.batches_per_second > (found.wait_share or 1) / 2
    bottleneck = "transfer" if dearest and found.bottleneck != "none" else found.bottleneck
    return replace(found, parts=(*found.parts, moving), bottleneck=bottleneck)


def _race(
    lab: Experiments,
    loader: DataLoader[Any],
    tried: list[Remedy],
    paces: list[Pace],
    seconds: float,
    say: Callable[[str], None],
) -> list[list[float]]:
    """Each remedy's gain in each round, over the loader as it is. Adds to `paces`."""
    gains: list[list[float]] = [[] for _ in tried]
    changed = [remedy.apply(loader) for remedy in tried]
    round_seconds = 0.0
    for number in range(_ROUNDS if tried else 0):
        if (left := lab.seconds_left()) < max(1.2 * round_seconds, 2 * seconds):
            break
        most = left / (len(tried) + 1) / 3
        if number and isinstance(own := lab.pace(loader, seconds, most), Pace):
            paces.append(own)
        for remedy, other, its_gains in zip(tried, changed, gains, strict=True):
            say(f"Trying {remedy.advice.change}")
            if lab.seconds_left() < seconds:
                break
            if isinstance(pace := lab.pace(other, seconds, most), Pace):
                its_gains.append(pace.batches_per_second / paces[-1].batches_per_second)
            elif pace.code != "budget":
                its_gains.append(0)
        round_seconds = (left - lab.seconds_left()) * (1 + (not number) / len(tried))
    return gains


def _earned(tried: list[Remedy], gains: list[list[float]]) -> list[Advice]:
    """A larger change has to beat the smaller ones."""
    earned, best = [], 1.0
    for remedy, its_gains in zip(tried, gains, strict=True):
        if not its_gains:
            earned += [] if remedy.engine else [remedy.advice]
        elif (
            min(its_gains) > 1
            and (gain := statistics.median(its_gains)) >= advice.LEAST_GAIN * best
        ):
            earned.append(replace(remedy.advice, gain=gain, basis="measured"))
            best = gain
    return earned


def _sure(pace: Pace | Outcome) -> Pace:
    if isinstance(pace, Outcome):
        remedy = (
            "Raise the budget." if pace.code == "budget" else "`feedrate check` looks for faults."
        )
        raise RunError(f"the loader could not be timed: {pace.reason.rstrip('.?')}. {remedy}")
    return pace

"""`feedrate.diagnose`: times a loader, profiles it, and tries the remedies in turns.

Under several ranks, all take every trial and go by the worst one's. So each branch below depends
only on values that all ranks have.
"""

import contextlib
import itertools
import os
import pickle
import statistics
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from feedrate.diagnosis import advice, verdict
from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.page_cache import time_cold_and_warm
from feedrate.diagnosis.remedies import Remedy, load_kernels, remedies
from feedrate.diagnosis.result import Advice, Caching, Cost, Diagnosis
from feedrate.diagnosis.watch import watched_by
from feedrate.diagnosis.watcher import Watcher
from feedrate.errors import InputError, RunError
from feedrate.measure.batches import count_bytes
from feedrate.measure.costs import FINE_WAIT_SHARE, wait_share
from feedrate.measure.experiment import Experiment
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.session import Session, open_inspection, parse_step
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import Timing, Trial
from feedrate.measure.torch_loader import (
    batches_of_keys,
    check_repeatable,
    clone,
    is_on_ray,
    name_of,
)
from feedrate.measure.torch_trials import for_trial, under_test
from feedrate.measure.trials import LoaderUnderTest
from feedrate.measure.user_loader import require_loader
from feedrate.notices import Notice
from feedrate.protocols.batch_source import BatchSource, can_fill
from feedrate.system import pagecache
from feedrate.system.plain_data import from_data
from feedrate.units import format_seconds, parse_seconds

_TRIAL_SECONDS = 1.0
_SHORTEST_TRIAL = 0.3  # As a share of the usual one.
_ROUNDS, _MOST_ROUNDS, _WIDEST_TIE = 4, 6, 1.2
_AS_IT_IS = -1  # The candidate that each remedy, known by its index, is compared with.
_ON_RAY = Notice(
    "on-ray",
    "Its workers run on Ray, and this measured it on this machine alone.",
    "To see what it waits on the cluster, read loader.stats.",
)


def diagnose(
    loader: Any,
    *,
    step: float | str | Callable[[Any], object] | None = None,
    budget: float | str = 20,
    progress: bool = True,
) -> Diagnosis:
    """Find whether a loader keeps a step waiting, where its time goes, and what would help.

    Args:
        loader: A DataLoader, which is left as it is. Or a wrapper around one, a
            LightningDataModule or a Trainer.
        step: What consumes each batch: nothing, an emulated step of so many seconds, or a callable.
            A callable really runs, in this process. One with an optimiser in it trains the model.
        budget: The longest that it may take, apart from loading the image kernels.
        progress: Whether to say on standard error what is being measured.

    Returns:
        The verdict, with the cost of each stage and the advice. It prints as a report.

    Example:
        ```python
        found = feedrate.diagnose(loader, step="50ms")
        print(found.wait_share, found.bottleneck)  # 0.62 decode
        ```
    """
    own = require_loader(loader, "diagnose")
    loader, consumer = own.plain(), parse_step(step)
    if on_ray := is_on_ray(loader):
        loader = clone(loader, worker_method="multiprocessing")
        loader.num_workers = "auto"
    if isinstance(consumer, EmulatedStep):
        if consumer.seconds > parse_seconds(budget, "budget") / 4:
            raise InputError(
                f"a step of {format_seconds(consumer.seconds)} is too long for the budget. Raise "
                'that, or give the step\'s unit, as in "50ms".'
            )
        consumer = consumer if consumer.seconds else None
    with open_inspection(consumer, budget, progress=progress) as session:
        if not session.runner(under_test(loader)).forks:
            check_repeatable(loader)
        found = _Diagnoser(loader, own.framework, session).diagnose()
        notices = (*session.ranks.notices, *own.notices, *[_ON_RAY] * on_ray, *found.notices)
        return replace(found, notices=notices, traffic=BatchSource.of(loader.dataset).traffic)


class _Diagnoser:
    def __init__(self, loader: DataLoader[Any], framework: str, session: Session) -> None:
        self._loader, self._framework, self._session = loader, framework, session
        self._seconds = min(_TRIAL_SECONDS, session.budget / 15)
        self._own_trials: list[Trial] = []
        """Of the loader as it is."""
        self._perfect: Trial | None = None

    def diagnose(self) -> Diagnosis:
        loader, session, say = self._loader, self._session, self._session.progress.update
        if session.own_step:
            say("Replaying one batch")
            self._perfect = _required(self._replay())
        say("Timing the loader as it is")
        spec = TimingSpec(1.5 * self._seconds, max_seconds=session.budget / 6)
        self._own_trials.append(_required(self._trial(under_test(loader), spec)))
        if (found := self._summary()).bottleneck == "none":
            return found

        say("Finding where the time goes")
        breakdown = self._profile()
        loads = session.ranks.gather((session.ranks.rank, breakdown.costs.load))
        caching = None if breakdown.seen.loader.is_stream else self._page_cache()
        self._session = replace(session, budget=session.budget + load_kernels(loader))
        # The slowest rank proposes, so that all try the same.
        slowest = max(loads, key=lambda pair: pair[1])[0]
        proposed = list(remedies(loader, breakdown, self._explained(breakdown)))
        tried = session.ranks.gather(proposed)[slowest]
        experiment = self._compare(tried)
        if (found := self._explained(breakdown)).bottleneck == "none":
            return found
        confirmed, notices = _confirmed_advice(
            tried, experiment, advice.least_margin(breakdown.costs)
        )
        if not any(remedy.images and experiment.speeds(n) for n, remedy in enumerate(tried)):
            notices += verdict.fusing_notices(breakdown)
        others = statistics.median(_timing(each).other_load for each in self._own_trials)
        notices += verdict.other_programs(found, others)
        return replace(
            found,
            caching=caching,
            advice=advice.in_order(confirmed + advice.bound(breakdown, found)),
            notices=(*verdict.slow_ranks(loads), *found.notices, *notices),
        )

    def _seconds_left(self) -> float:
        return min(self._session.ranks.gather(self._session.seconds_left))

    def _trial(self, loader: LoaderUnderTest, spec: TimingSpec) -> Trial:
        return self._session.runner(loader).run({}, spec, max(self._seconds_left(), 1))

    def _replay(self) -> Trial:
        """Time the step on one batch again and again, as a perfect loader would feed it."""
        build = under_test(self._loader).build
        repeating = LoaderUnderTest(lambda _: itertools.repeat(next(iter(build({})))))
        seconds = self._seconds / 2
        return self._trial(repeating, TimingSpec(seconds, min_batches=4, max_seconds=3 * seconds))

    def _profile(self) -> Breakdown:
        loader, session, caller = self._loader, self._session, os.getpid()
        runner = session.runner(under_test(loader))
        past_first_batches = 3 * loader.num_workers + 3
        spec = TimingSpec(
            2 * self._seconds, min_batches=past_first_batches, max_seconds=session.budget / 6
        )

        def job() -> str:
            watcher = Watcher(name_of(loader), every_batch=True)
            watched = watched_by(trial := for_trial(loader, {}, caller), watcher)
            timer = runner.device_timer() if session.own_step else None
            time_batches(lambda: watched, spec, step=runner.make_step(), device=timer)
            seen = replace(watcher.observe(), compact_bytes=_compact_bytes(trial))
            return b64encode(pickle.dumps(seen)).decode()

        outcome = runner.guarded(job, max(self._seconds_left(), 1))
        if failure := runner.worst_failure(outcome):
            remedy = " Raise the budget." if failure.code in ("budget", "time-limit") else ""
            reason = failure.reason.rstrip(".")
            raise RunError(f"the loader could not be profiled: {reason}.{remedy}")
        seen = pickle.loads(b64decode(outcome.value))
        return Breakdown.of(replace(seen, loader=replace(seen.loader, framework=self._framework)))

    def _page_cache(self) -> Caching | None:
        loader, seconds, caller = self._loader, self._seconds, os.getpid()
        runner = replace(self._session, step=None).runner(under_test(loader))
        if not (runner.forks and pagecache.CAN_EVICT):
            return None
        outcome = runner.guarded(
            lambda: time_cold_and_warm(for_trial(loader, {}, caller), seconds), 3 * seconds
        )
        return from_data(outcome.value, Caching) if outcome.value else None

    def _compare(self, tried: list[Remedy]) -> Experiment[int]:
        """Time the remedies in turns with the loader as it is."""
        loaders = {_AS_IT_IS: self._loader} | {
            n: r.apply(self._loader) for n, r in enumerate(tried)
        }
        experiment = Experiment(dict.fromkeys(loaders, ()))
        shortest = overhead = _SHORTEST_TRIAL * self._seconds
        for number, turns in experiment.rounds(_MOST_ROUNDS):
            left, running = self._seconds_left(), len(experiment.running)
            has_rivals = running > 1 and _AS_IT_IS in experiment.running
            if not has_rivals or left < running * (shortest + overhead):
                break
            # An interval takes several rounds, so trials get shorter before rounds get fewer.
            share = 0.9 * left / running / max(_ROUNDS + 1 - number, 1)
            seconds = min(max(share - overhead, shortest), self._seconds)
            spec = TimingSpec(seconds, max_seconds=max(share - overhead, seconds))
            for each in turns:
                if self._seconds_left() < seconds:
                    return experiment
                if each != _AS_IT_IS:
                    self._session.progress.update(f"Trying {tried[each].advice.change}")
                trial = self._trial(under_test(loaders[each]), spec)
                if trial.code is None:
                    experiment.record(each, _batch_rate(trial))
                    self._own_trials += [trial] if each == _AS_IT_IS else []
                elif trial.code == "budget" or each == _AS_IT_IS:
                    experiment.retire(each)
                else:
                    experiment.disqualify(each)
            overhead = max((left - self._seconds_left()) / running - seconds, 0)
            for each in experiment.running[1:] if number >= _ROUNDS else ():
                gain = experiment.ratio(each, _AS_IT_IS)
                if gain and gain.is_settled(widest_tie=_WIDEST_TIE):
                    experiment.retire(each)
        return experiment

    def _summary(self) -> Diagnosis:
        """What the trials alone say, before any cause is known."""
        trials, session = self._own_trials, self._session
        rate = statistics.median(map(_batch_rate, trials))
        step = statistics.median(_timing(each).step_seconds or 0 for each in trials)
        share = ceiling = None
        if session.step:
            share = wait_share(1 / rate - step, step)
            best = _batch_rate(self._perfect) if self._perfect else 1 / max(step, 1e-9)
            ceiling = max(best / rate, 1)
        return Diagnosis(
            name_of(self._loader),
            "none" if share is not None and share < FINE_WAIT_SHARE else "other",
            share,
            ceiling,
            rate,
            statistics.median(_timing(each).batch_size for each in trials),
            step or None,
            int(self._loader.num_workers),
            session.machine,
            rank=session.ranks.rank,
            batches=sum(len(_timing(each).arrivals) for each in trials),
            wait_shares=tuple(each.wait_share or 0 for each in trials if session.step),
        )

    def _explained(self, breakdown: Breakdown) -> Diagnosis:
        found = replace(self._summary(), workers=breakdown.seen.loader.workers)
        starting, batches = breakdown.costs.start_wait, breakdown.epoch_batches
        first = starting + breakdown.costs.load + breakdown.queued
        found = replace(found, first_batch_seconds=first)
        found = verdict.explain(found, breakdown, starting / batches, first / batches)
        if not (transfer := _timing(self._own_trials[0]).transfer_seconds):
            return found
        to_gpu = Cost("transfer", "to the GPU", 0, transfer / found.batch_size)
        is_most = transfer * found.batches_per_second > (found.wait_share or 1) / 2
        bottleneck = "transfer" if is_most and found.bottleneck != "none" else found.bottleneck
        return replace(found, parts=(*found.parts, to_gpu), bottleneck=bottleneck)


def _confirmed_advice(
    tried: list[Remedy], experiment: Experiment[int], least: float
) -> tuple[list[Advice], list[Notice]]:
    """Keep the remedies that were faster. A larger change also has to beat the smaller ones."""
    confirmed, notices, best = [], [], 1.0
    for number, remedy in enumerate(tried):
        if number in experiment.disqualified:
            continue
        if not (gain := experiment.ratio(number, _AS_IT_IS)):
            is_predicted = advice.is_sure(remedy.advice) and not remedy.uses_our_loader
            confirmed += [remedy.advice] * is_predicted
            notices.append(
                Notice("budget", "Not every remedy could be tried.", "Raise the budget.")
            )
        elif gain.value >= advice.LEAST_GAIN * best and gain.differs:
            confirmed.append(
                replace(
                    remedy.advice,
                    gain=gain.value,
                    basis="measured",
                    caveat=remedy.caveat,
                    interval=(
                        min(gain.low, gain.value / least),
                        max(gain.high, gain.value * least),
                    ),
                    rounds=min(len(experiment.speeds(each)) for each in (number, _AS_IT_IS)),
                )
            )
            best = gain.value
        elif gain.value >= advice.LEAST_GAIN * best:
            message = (
                f"{remedy.advice.change} may help, but was within the noise: {gain.value:.2f}x as "
                f"fast ({gain.low:.2f} to {gain.high:.2f})."
            )
            notices.append(Notice("undecided", message, "Raise the budget."))
    return confirmed, list(dict.fromkeys(notices))


def _compact_bytes(loader: DataLoader[Any]) -> int:
    """Return the size in which Ray workers would send a batch that the dataset fills itself."""
    if loader.collate_fn is default_collate and can_fill(loader.dataset):
        with contextlib.suppress(Exception):  # The trials have said what is wrong with it.
            source, keys = BatchSource.of(loader.dataset), next(batches_of_keys(loader))
            return count_bytes(
                source.fill_compact(keys, lambda *spec: torch.empty(spec[0], dtype=spec[1]))
            )
    return 0


def _required(trial: Trial) -> Trial:
    if trial.code == "budget":
        reason = "it gave too few batches within the budget. Raise the budget."
    elif trial.code:
        reason = f"{trial.reason.rstrip('.?')}. `feedrate check` looks for faults."
    else:
        return trial
    raise RunError(f"the loader could not be timed: {reason}")


def _timing(trial: Trial) -> Timing:
    assert trial.timing
    return trial.timing


def _batch_rate(trial: Trial) -> float:
    """Batches a second over a whole epoch, with its start."""
    return (trial.samples_per_second or 0) / _timing(trial).batch_size

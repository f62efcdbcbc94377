"""Decides how to probe a DataLoader, and does so under guard, on all ranks at once."""

import math
import os
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from feedrate.measure.outcome import Outcome
from feedrate.records.codec import from_data
from feedrate.records.timing import Settings
from feedrate.records.tuning import Profile
from feedrate.tuning.memory import DatasetSignature
from feedrate.tuning.request import Request
from feedrate.tuning.stock.dataloader import can_resize, is_iterable_style, workers
from feedrate.tuning.stock.probe import probe
from feedrate.tuning.stock.resources import FreeResources
from feedrate.tuning.stock.subject import as_subject, for_trial

_SLOW_BATCH_SECONDS = 0.25
_MOST_WORKERS = 8


def profile_loader(
    loader: DataLoader[Any], signature: DatasetSignature, request: Request, resources: FreeResources
) -> Profile | Outcome:
    """The profile of the slowest rank, or how the probe went wrong."""
    signature = request.ranks.gather(signature)[0]
    first, size, stepless = workers(1), loader.batch_size or 1, replace(request, step=None)
    profile: Profile | Outcome | None = None
    if can_resize(loader) and size * signature.sample_seconds > _SLOW_BATCH_SECONDS:
        # Smaller batches tell the same sooner, though not about a step that needs whole ones.
        enough = _SLOW_BATCH_SECONDS / 3 / signature.sample_seconds
        first |= {"batch_size": min(size, max(2 ** math.floor(math.log2(enough)), 2))}
        profile = _probe(loader, first, signature, stepless if request.own_step else request)
        if isinstance(profile, Profile) and request.own_step:
            profile = replace(profile, step_seconds=signature.step_seconds)
    # Its collate function may need the full size.
    if profile is None or (isinstance(profile, Outcome) and profile.code in ("exception", "crash")):
        profile = _probe(loader, first := workers(1), signature, request)
    if isinstance(profile, Outcome) or is_iterable_style(loader):
        return profile

    # Waits have long tails, which one worker may not have met. More meet them at no cost in time.
    each = profile.worker_bytes + 5 * profile.largest_batch_bytes
    count = min(_MOST_WORKERS, resources.memory_bytes // (2 * each + 1))
    waits = profile.wait_seconds > 2 * profile.cpu_seconds
    if waits and count > 2 and profile.start_cpu_seconds < 0.2:
        wider = _probe(loader, first | workers(count, 4), signature, stepless)
        if isinstance(wider, Profile):
            seconds = wider.wait_seconds + profile.cpu_seconds
            return replace(profile, batch_seconds=seconds, spread=wider.spread)
    return profile


def _probe(
    loader: DataLoader[Any], settings: Settings, signature: DatasetSignature, request: Request
) -> Profile | Outcome:
    trials, caller = request.trials(as_subject(loader, signature.sample_bytes)), os.getpid()
    plain = {"pin_memory": False, "persistent_workers": False, "in_order": True}

    def job() -> Profile:
        rebuilt = for_trial(loader, settings | plain, caller)
        scale = 1 / trials.subject.batch_scale(settings)
        return probe(rebuilt, as_subject(rebuilt, 0).count, trials.make_step(), scale)

    if refusal := trials.shm_refusal(settings):
        return Outcome(code="shm", reason=refusal)
    outcomes = request.ranks.gather(trials.guarded(job, max(request.seconds_left, 1)))
    if failed := [outcome for outcome in outcomes if not outcome.ok]:
        return failed[0]
    profiles = [from_data(outcome.value, Profile) for outcome in outcomes]
    return replace(
        max(profiles, key=lambda each: each.batch_seconds),
        worker_bytes=max(each.worker_bytes for each in profiles),
        largest_batch_bytes=max(each.largest_batch_bytes for each in profiles),
    )

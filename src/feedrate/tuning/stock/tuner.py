"""Tunes a torch DataLoader: reuses a remembered result, or probes it and searches."""

import math
import os
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from feedrate.errors import InputError, RunError
from feedrate.measure.outcome import Outcome
from feedrate.measure.spawning import start_method
from feedrate.measure.steps import EmulatedStep
from feedrate.records.codec import from_data
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings
from feedrate.records.tuning import OWN_SETTINGS, Tuning
from feedrate.report.text import join_names
from feedrate.storage.cache import digest
from feedrate.tuning.memory import DatasetSignature, recall, remember
from feedrate.tuning.request import Request
from feedrate.tuning.search.model import Model
from feedrate.tuning.stock import dataloader
from feedrate.tuning.stock.candidates import Candidates, Wishes, baselines_of, grids_of
from feedrate.tuning.stock.profiling import profile_loader
from feedrate.tuning.stock.resources import Bounds, FreeResources
from feedrate.tuning.stock.signature import describe_source, probe_signature
from feedrate.tuning.stock.subject import as_subject, for_trial

_KIND_SECONDS = 10
_CUT_SHORT = ("budget", "unconfirmed")


def tune_dataloader(
    loader: DataLoader[Any], wishes: Wishes, request: Request, *, fresh: bool
) -> Tuning:
    dataloader.check_rebuildable(loader)
    if wishes.batch_sizes and not dataloader.can_resize(loader):
        raise InputError(
            "batch_sizes needs a loader that was given a batch_size. With a batch sampler of your "
            'own, pass a function that builds the loader: tune(build, space={"size": [32, 64]}).'
        )
    grids = grids_of(loader, wishes.space, request.machine)
    request.progress.update("probing the data set")
    signature = _find_signature(loader, request)
    key = _key(loader, replace(wishes, space=wishes.space and grids), request)
    # What a budget cut short is the answer for that budget alone.
    keys = (key, digest(key, request.budget))
    found = (
        [] if fresh or isinstance(signature, str) else [recall(each, signature) for each in keys]
    )
    if earlier := request.ranks.gather(next(filter(None, found), None))[0]:
        return _reused(earlier, loader)

    known = signature if isinstance(signature, DatasetSignature) else DatasetSignature()
    if request.strategy == "grid":
        subject = as_subject(loader, known.sample_bytes)
        tuning = request.grid(subject, grids, baselines_of(loader, request.machine))
    else:
        tuning = _tune_automatically(loader, wishes, known, request)
    notices = (*tuning.notices, *_cautions(loader, wishes, tuning.settings))
    kwargs = dataloader.as_kwargs(loader, tuning.settings)
    tuning = replace(tuning, kwargs=kwargs, notices=notices)
    unkept = request.ranks.gather(
        _keep(keys, signature, tuning) if request.ranks.rank == 0 else []
    )[0]
    return replace(tuning, notices=(*notices, *unkept))


def _tune_automatically(
    loader: DataLoader[Any], wishes: Wishes, signature: DatasetSignature, request: Request
) -> Tuning:
    machine, resources = request.machine, FreeResources.of(request)
    profile = profile_loader(loader, signature, request, resources)
    candidates = Candidates(loader, wishes, machine, request.own_step)
    if isinstance(profile, Outcome):
        field = candidates.unprobed(with_workers=profile.code not in ("shm", "memory-limit"))
        message = f"The probe with one worker failed, so few settings were tried: {profile.reason}."
        notices = [Notice("no-profile", message)]
    else:
        model = Model(
            profile,
            dataloader.other_settings(loader) | {"batch_size": None},
            machine.cpus,
            dataloader.epoch_batches(loader),
            emulated_step=isinstance(request.step, EmulatedStep),
            gpu=bool(machine.gpus),
        )
        field, notices = candidates.field(Bounds(resources, model))
    if not field.entrants:
        raise RunError(
            f"none of the settings that may be chosen fit. {notices[0] if notices else ''}"
        )
    tuning = request.race(as_subject(loader, signature.sample_bytes), field)
    if tuning.settings["num_workers"] > max(machine.cpus, loader.num_workers):
        message = "torch will warn that there are more workers than CPUs. Here they pay."
        notices.append(Notice("many-workers", message))
    return replace(tuning, notices=(*notices, *tuning.notices))


def _find_signature(loader: DataLoader[Any], request: Request) -> DatasetSignature | str:
    """The signature of the dataset, or the reason why that could not be found."""
    trials, caller = request.trials(as_subject(loader, 0)), os.getpid()
    if not trials.forks:
        dataloader.check_repeatable(loader)
    step = trials.make_step() if request.own_step else None
    outcome = trials.guarded(
        lambda: probe_signature(for_trial(loader, {}, caller), step),
        # A step of one's own may be slow.
        math.inf if step else min(_KIND_SECONDS, max(request.budget / 3, 1)),
    )
    return from_data(outcome.value, DatasetSignature) if outcome.ok else outcome.reason


def _key(loader: DataLoader[Any], wishes: Wishes, request: Request) -> str:
    """What must be the same, beside the size and cost of a sample, for a tuning to hold again."""
    step = request.step
    consumer = step.seconds if isinstance(step, EmulatedStep) else step is not None
    asked = (request.strategy, wishes, consumer, request.guard.max_memory_bytes, request.ranks.size)
    collate = getattr(loader.collate_fn, "__qualname__", type(loader.collate_fn).__qualname__)
    # Start-up weighs more in a short epoch, so the length matters, by its order of magnitude.
    length = len(str(dataloader.epoch_batches(loader) or ""))
    fixed_workers = loader.num_workers if dataloader.is_iterable_style(loader) else None
    batching = (dataloader.batch_size_of(loader), collate, length, fixed_workers)
    options = (dataloader.other_settings(loader), start_method(loader.multiprocessing_context))
    return digest(
        request.machine.identity, asked, describe_source(loader.dataset), batching, options
    )


def _reused(tuning: Tuning, loader: DataLoader[Any]) -> Tuning:
    own, kwargs = dataloader.own_settings(loader), dataloader.as_kwargs(loader, tuning.settings)
    still_true = (
        each for each in tuning.comparisons if each.baseline != OWN_SETTINGS or each.settings == own
    )
    return replace(tuning, kwargs=kwargs, comparisons=tuple(still_true), remembered=True)


def _keep(keys: tuple[str, str], signature: DatasetSignature | str, tuning: Tuning) -> list[Notice]:
    """Remember a tuning, unless something went wrong in a way that may pass."""
    if isinstance(signature, str):
        message = f"The result is not remembered, since probing the data set failed: {signature}"
        return [Notice("not-remembered", message)]
    codes = {notice.code for notice in tuning.notices}
    unsound = any(t.status in ("failed", "timeout") for t in tuning.trials if t.stage == "search")
    if unsound or codes & {"no-profile", "predicted", "alone"}:
        return []
    try:
        remember(keys[not codes.isdisjoint(_CUT_SHORT)], signature, tuning)
    except (OSError, InputError) as error:
        return [Notice("not-remembered", f"The result could not be remembered: {error}")]
    return []


def _cautions(loader: DataLoader[Any], wishes: Wishes, chosen: Settings) -> list[Notice]:
    notices = []
    if dataloader.is_iterable_style(loader):
        message = "Each worker repeats all of an IterableDataset, unless it shards itself."
        kept = chosen["num_workers"] == loader.num_workers and not (wishes.space or wishes.allow)
        remedy = "So the worker count stays." if kept else "Make sure that this one does."
        notices.append(Notice("iterable", message, remedy))
    if loader.worker_init_fn and loader.num_workers and not chosen["num_workers"]:
        message = "With no workers, your worker_init_fn is never called."
        remedy = 'If the data set needs it, pass space={"num_workers": [1, 2, 4]}.'
        notices.append(Notice("worker-init", message, remedy))
    if "worker_threads" in chosen:
        message = f"This needs worker_threads={chosen['worker_threads']}, which DataLoader lacks."
        notices.append(Notice("threads", message, "feedrate.tune(loader).loader() applies it."))
    if chosen["num_workers"] and (names := dataloader.unsendable(loader)):
        message = (
            f"A plain DataLoader cannot send {join_names(names)} to workers that are not forked."
        )
        remedy = "Use feedrate.tune(loader).loader(), which can, or define them in a module."
        notices.append(Notice("unpicklable", message, remedy))
    return notices

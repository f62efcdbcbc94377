"""Tunes a torch DataLoader: what to try, what to compare with, and when to reuse a result."""

import math
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure.steps import EmulatedStep
from feedrate.records.codec import from_data
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings
from feedrate.records.tuning import OWN_SETTINGS, Tuning
from feedrate.storage.cache import digest
from feedrate.tuning import dataloader
from feedrate.tuning.grid import Space, checked_space, dpt_space
from feedrate.tuning.memory import Kind, recall, remember
from feedrate.tuning.probe import describe_source, probe_kind
from feedrate.tuning.request import Request

_PROBE_SECONDS = 10


def tune_dataloader(
    loader: DataLoader[Any], space: Space | None, request: Request, *, fresh: bool
) -> Tuning:
    dataloader.check_rebuildable(loader)
    machine, step = request.machine, request.step
    space = _space_for(loader, space, machine)
    kind = _probe(loader, request)
    consumer = step.seconds if isinstance(step, EmulatedStep) else step is not None
    limit = request.guard.max_memory_bytes
    key = digest(machine.identity, _identity(loader), space, consumer, limit)
    if isinstance(kind, Kind) and not fresh and (earlier := recall(key, kind)):
        return _reused(earlier, dataloader.own_settings(loader))

    subject = dataloader.as_subject(loader, kind.sample_bytes if isinstance(kind, Kind) else 0)
    tuning = request.search(subject, space, _baselines(loader, machine))
    notices = (*tuning.notices, *_iterable_notice(loader))
    tuning = replace(tuning, kwargs=dict(tuning.settings), notices=notices)
    return replace(tuning, notices=(*notices, *_keep(key, kind, tuning)))


def _probe(loader: DataLoader[Any], request: Request) -> Kind | str:
    """The kind of data set, or the reason why that could not be found."""
    trials = request.trials(dataloader.as_subject(loader, 0))
    if not trials.forks:
        dataloader.check_repeatable(loader)
    outcome = trials.guarded(
        lambda: probe_kind(trials.subject.build({}), request.own_step),
        math.inf if trials.own_step else _PROBE_SECONDS,  # A first step may compile the model.
    )
    return from_data(outcome.value, Kind) if outcome.status == "ok" else outcome.reason


def _space_for(loader: DataLoader[Any], space: Space | None, machine: Machine) -> Space:
    """The grids to search, with no prefetch factor where there are no workers."""
    own = loader.num_workers
    if space is None:
        space = dpt_space(machine.cpus, len(machine.gpus))
        if dataloader.is_iterable_style(loader):
            space["num_workers"] = [own]
    grids = []
    for axes in checked_space(space):
        if unknown := sorted(set(axes) - set(dataloader.TUNABLE)):
            raise InputError(
                f"cannot tune {', '.join(unknown)} on a DataLoader, only "
                f"{', '.join(dataloader.TUNABLE)}. For others, pass a function that builds it."
            )
        counts = axes.pop("num_workers", [own])
        factors = axes.pop("prefetch_factor", [loader.prefetch_factor or 2])
        if not all(type(n) is int and n >= 0 for n in counts) or not all(
            type(n) is int and n >= 1 for n in factors
        ):
            raise InputError("num_workers takes whole numbers from 0, and prefetch_factor from 1.")
        if 0 in counts:
            grids.append({**axes, "num_workers": [0], "prefetch_factor": [None]})
        if some := [count for count in counts if count]:
            grids.append({**axes, "num_workers": some, "prefetch_factor": sorted(factors)})
    return grids


def _baselines(loader: DataLoader[Any], machine: Machine) -> dict[str, Settings]:
    baselines = {OWN_SETTINGS: dataloader.own_settings(loader)}
    if not dataloader.is_iterable_style(loader):
        baselines["PyTorch's default"] = dataloader.workers(0)
        baselines["half the cores"] = dataloader.workers(max(1, machine.cpus // 2))
    return baselines


def _identity(loader: DataLoader[Any]) -> tuple[object, ...]:
    """What must be the same, beside the size and cost of a sample, for a tuning to hold again."""
    collate = getattr(loader.collate_fn, "__qualname__", type(loader.collate_fn).__qualname__)
    context = type(loader.multiprocessing_context).__name__
    # Start-up weighs more in a short epoch, so the length matters, by its order of magnitude.
    length = len(str(dataloader.epoch_batches(loader) or ""))
    options = (loader.pin_memory, loader.persistent_workers, context, collate, length)
    return describe_source(loader.dataset), dataloader.batch_size_of(loader), options


def _reused(tuning: Tuning, own: Settings) -> Tuning:
    still_true = (
        each for each in tuning.comparisons if each.baseline != OWN_SETTINGS or each.settings == own
    )
    return replace(tuning, comparisons=tuple(still_true), remembered=True)


def _keep(key: str, kind: Kind | str, tuning: Tuning) -> list[Notice]:
    """Remember a tuning, unless it was cut short or a trial went wrong in a way that may pass."""
    if isinstance(kind, str):
        message = f"The result is not remembered, since probing the data set failed: {kind}"
        return [Notice("not-remembered", message)]
    unsound = any(t.status in ("failed", "timeout") for t in tuning.trials if t.stage == "search")
    if unsound or any(notice.code in ("budget", "unconfirmed") for notice in tuning.notices):
        return []
    try:
        remember(key, kind, tuning)
    except (OSError, InputError) as error:
        return [Notice("not-remembered", f"The result could not be remembered: {error}")]
    return []


def _iterable_notice(loader: DataLoader[Any]) -> list[Notice]:
    if not dataloader.is_iterable_style(loader):
        return []
    message = "Each worker repeats all of an IterableDataset, unless it shards itself."
    remedy = "So the worker count stays, unless `space` lists others: then make sure that it does."
    return [Notice("iterable", message, remedy)]

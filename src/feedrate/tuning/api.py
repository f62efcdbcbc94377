"""`feedrate.tune`."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

import psutil
from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure.machine import describe_machine
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.usage import memory_bytes
from feedrate.records.codec import from_data
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings
from feedrate.records.tuning import OWN_SETTINGS, Tuning
from feedrate.report.progress import Progress
from feedrate.report.tuning import trial_line
from feedrate.storage.cache import digest
from feedrate.tuning import dataloader
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.grid import Space, checked_space, dpt_space
from feedrate.tuning.memory import Kind, recall, remember
from feedrate.tuning.probe import describe_source, probe_kind
from feedrate.tuning.state import random_state_kept
from feedrate.tuning.subject import Subject
from feedrate.tuning.trials import Trials
from feedrate.units import format_bytes, parse_bytes, parse_seconds

_PROBE_SECONDS = 10


class Tuned(Tuning):
    """A tuning that can build the loader which it describes."""

    _build: Callable[[], Any]

    def __init__(self, tuning: Tuning, build: Callable[[], Any]) -> None:
        super().__init__(*(getattr(tuning, each.name) for each in fields(tuning)))
        self._build = build

    def loader(self) -> Any:
        """The loader that was tuned, rebuilt with the chosen settings."""
        return self._build()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the record alone, and not the user's data set."""
        return Tuning, tuple(getattr(self, each.name) for each in fields(self))


def tune(
    loader: DataLoader[Any] | Callable[..., Iterable[Any]],
    *,
    step: float | str | Callable[[Any], object] | None = None,
    budget: float | str | None = 60,
    strategy: str = "grid",
    space: Space | None = None,
    max_memory: int | str | None = None,
    timeout: float | str | None = None,
    fresh: bool = False,
    progress: bool = True,
) -> Tuned:
    """Find the fastest settings for a loader, by trying them.

    Args:
        loader: A DataLoader, which is left as it is. Or a function that builds any loader from
            keyword settings, together with `space`.
        step: What consumes each batch: nothing, an emulated step of so many seconds, or a callable.
            A callable really runs, in this process. One with an optimiser in it trains the model.
        budget: How long to take. None lets the search finish.
        strategy: "grid" is DPT's search over workers and prefetch factor.
        space: The values to try for each setting, such as `{"num_workers": [2, 4, 8]}`.
        max_memory: The most that this process and a trial's workers may hold together.
        timeout: When a trial counts as hung. By default a quarter of the budget, or at least 10 s.
        fresh: Measure again, even if a result is remembered.
        progress: Whether to report each trial on standard error.
    """
    started = time.monotonic()
    if strategy != "grid":
        raise InputError(f'strategy must be "grid": {strategy!r}')
    seconds = math.inf if budget is None else parse_seconds(budget, "budget")
    guard = Guard(
        min(max(seconds / 4, 10), 600) if timeout is None else parse_seconds(timeout, "timeout"),
        None if max_memory is None else parse_bytes(max_memory, "max_memory"),
    )
    if (
        guard.max_memory_bytes
        and (held := memory_bytes([psutil.Process()])) > guard.max_memory_bytes
    ):
        raise InputError(
            f"max_memory includes this process, which holds {format_bytes(held)} already."
        )
    if step is not None and not callable(step):
        step = EmulatedStep(parse_seconds(step, "step", allow_zero=True))
    own_step = step is not None and not isinstance(step, EmulatedStep)
    machine = describe_machine()

    def trials_of(subject: Subject) -> Trials:
        return Trials(subject, guard, lambda: step, own_step, gpu=bool(machine.gpus))

    def search(subject: Subject, space: Space, baselines: dict[str, Settings]) -> Tuning:
        with Progress(enabled=progress) as shown:
            return tune_on_grid(
                trials_of(subject),
                space,
                baselines,
                machine=machine,
                budget=seconds - (time.monotonic() - started),
                on_trial=lambda trial, left: shown.update(trial_line(trial), left),
            )

    with random_state_kept():
        if not isinstance(loader, DataLoader):
            if not callable(loader) or space is None:
                raise InputError(
                    f"cannot tune a {type(loader).__name__}. Wrap a data set in a DataLoader, or "
                    'pass a function that builds a loader: tune(build, space={"threads": [1, 2]}).'
                )
            tuning = search(Subject(lambda settings: loader(**settings)), space, {})
            return Tuned(tuning, lambda: loader(**tuning.settings))

        dataloader.check_rebuildable(loader)
        space = _space_for(loader, space, machine)
        unsized = dataloader.as_subject(loader, 0)
        if not trials_of(unsized).forks:
            dataloader.check_repeatable(loader)
        probe = trials_of(unsized).guarded(
            lambda: probe_kind(unsized.build({}), step if own_step else None),
            math.inf if own_step else _PROBE_SECONDS,  # A first step may compile the model.
        )
        kind = from_data(probe.value, Kind) if probe.status == "ok" else None
        consumer = step.seconds if isinstance(step, EmulatedStep) else own_step
        key = digest(machine.identity, _identity(loader), space, consumer, guard.max_memory_bytes)
        if kind and not fresh and (earlier := recall(key, kind)):
            tuning = _reused(earlier, dataloader.own_settings(loader))
        else:
            subject = dataloader.as_subject(loader, kind.sample_bytes if kind else 0)
            tuning = search(subject, space, _baselines(loader, machine))
            tuning = replace(tuning, kwargs=dict(tuning.settings))
            tuning = _with_notices(
                tuning, _iterable_notice(loader) + _keep(key, kind or probe.reason, tuning)
            )
        return Tuned(tuning, lambda: dataloader.rebuild(loader, tuning.kwargs))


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
    """Remember a tuning, unless it was cut short or a trial went wrong in a way that may pass.

    In place of a kind comes the reason why the data set could not be probed.
    """
    if isinstance(kind, str):
        message = f"The result is not remembered, since no sample loads without a worker: {kind}"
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


def _with_notices(tuning: Tuning, notices: list[Notice]) -> Tuning:
    return replace(tuning, notices=(*tuning.notices, *notices))

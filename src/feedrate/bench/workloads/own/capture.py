"""Takes a user's loader, in the process that has it, for the processes of a benchmark."""

from collections.abc import Iterator
from itertools import takewhile
from types import FunctionType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, default_collate, default_convert

from feedrate.bench.workloads.own import snapshot
from feedrate.bench.workloads.own.facts import CapturedFacts
from feedrate.errors import InputError
from feedrate.measure import torch_loader
from feedrate.measure.timing import Settings
from feedrate.measure.torch_loader import clone, is_stream
from feedrate.measure.user_loader import UserLoader
from feedrate.notices import Notice

_ENGINES = ("torch.", "torchdata.", "feedrate.")
_REPLACEABLE = ("torch.", "feedrate.")
_OPTIONS = ("worker_init_fn", "generator", "pin_memory", "multiprocessing_context", "timeout")
"""Each is false by default."""


def capture(user: UserLoader, address: str) -> CapturedFacts:
    """Put a copy of the loader into a store. The loader itself is neither run nor changed."""
    loader, notices = _without_subclass(original := user.plain())
    if any(isinstance(each, Iterator) for each in (loader.sampler, loader.batch_sampler)):
        raise InputError(
            "the sampler can be read only once, and a benchmark needs many epochs. Give it an "
            "`__iter__` method that starts anew."
        )
    parts = torch_loader.worker_parts(loader) | {"sampler": loader.sampler} | vars(loader)
    saved = snapshot.save(address, loader, parts)
    is_fixed = not is_stream(loader) and not _is_told_the_epoch(loader.dataset)
    names = [name for _, name in user.wrappers]
    return CapturedFacts(
        title=torch_loader.name_of(loader),
        is_stream=is_stream(loader),
        has_length=not is_stream(loader) and batch_count(loader) is not None,
        settings=_settings(loader),
        arguments=arguments_of(loader),
        bare_batch_size=loader.batch_size if user.is_bare else None,
        holder="".join(f".{name}" for name in names) if all(names) else "",
        framework=user.framework,
        subclass=type(original).__name__ if _adds_methods(type(original)) else "",
        is_ours=type(loader).__module__.startswith("feedrate."),
        can_persist=loader.persistent_workers or is_fixed,
        libraries=saved.libraries,
        handle=saved.handle,
        has_open_file=saved.has_open_file,
        notices=(*user.notices, *notices),
    )


def arguments_of(loader: DataLoader[Any]) -> tuple[str, ...]:
    """Name the attributes that a new DataLoader needs from this one, apart from its workers."""
    batches, drop_last = loader.batch_sampler, ["drop_last"] * loader.drop_last
    if is_stream(loader):
        keys = ["batch_size", *drop_last]
    elif batches is None or (torch_loader.can_resize(loader) and _batches_its_sampler(loader)):
        keys = ["batch_size", "sampler", *drop_last]
    else:
        keys = ["batch_sampler"]
    has_collate = loader.collate_fn is not (default_convert if batches is None else default_collate)
    options = [name for name in _OPTIONS if getattr(loader, name)]
    unordered = ["in_order"] * (not loader.in_order)
    return ("dataset", *keys, *["collate_fn"] * has_collate, *options, *unordered)


def batch_count(loader: DataLoader[Any]) -> int | None:
    try:
        return torch_loader.epoch_batches(loader)
    except OverflowError:  # A sampler may stand for an endless one by its length.
        return None


def _batches_its_sampler(loader: DataLoader[Any]) -> bool:
    batches = loader.batch_sampler
    return isinstance(batches, BatchSampler) and batches.sampler is loader.sampler


def _settings(loader: DataLoader[Any]) -> Settings:
    if torch_loader.is_auto(loader):
        return {"num_workers": "auto"}
    if not loader.num_workers:
        return {"num_workers": 0}
    return torch_loader.own_settings(loader) | {"persistent_workers": loader.persistent_workers}


def _without_subclass(loader: DataLoader[Any]) -> tuple[DataLoader[Any], list[Notice]]:
    """Other libraries cannot run a subclass's `__iter__`, so for equal work none does."""
    kinds = type(loader).__mro__
    engine = next(kind for kind in kinds if kind.__module__.startswith(_ENGINES))
    own = [kind for kind in kinds[: kinds.index(engine)] if "__iter__" in vars(kind)]
    message = f"What {type(loader).__name__} does in its own __iter__ was not measured."
    running = {
        name: None
        for name, each in vars(loader).items()
        if isinstance(each, Iterator) and name not in ("dataset", "sampler", "batch_sampler")
    }
    return clone(loader, engine, **running), [Notice("wrapper", message)] * bool(own)


def _adds_methods(kind: type) -> bool:
    """A subclass with only a constructor, which may choose a collate function, adds none."""
    added = takewhile(lambda each: not each.__module__.startswith(_REPLACEABLE), kind.__mro__)
    members = ((name, member) for each in added for name, member in vars(each).items())
    return any(isinstance(member, FunctionType) and name != "__init__" for name, member in members)


def _is_told_the_epoch(dataset: Any, depth: int = 0) -> bool:
    """Workers that stay would miss a call of the dataset's `set_epoch`."""
    parts = getattr(dataset, "datasets", None)
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    inner = [getattr(dataset, "dataset", None), *(parts if isinstance(parts, list | tuple) else ())]
    return hasattr(dataset, "set_epoch") or (
        depth < 4 and any(_is_told_the_epoch(each, depth + 1) for each in inner if each is not None)
    )

"""Reads a torch DataLoader's settings, and makes copies of it with other ones.

A user's loader is never built again through its constructor, whose arguments a subclass may have
changed. Every variant of it comes from `clone`.
"""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from feedrate.errors import InputError
from feedrate.measure.timing import Settings
from feedrate.system.forking import stop_openmp_threads
from feedrate.system.spawning import CloudpickleContext, start_method, unimportable


def clone(loader: Any, kind: type | None = None, **attributes: Any) -> Any:
    """Return a shallow copy that has no running workers, with some attributes replaced.

    Given a `kind`, the copy is of that class, and the loader's own `__copy__` is not called.
    """
    twin = copy.copy(loader) if kind is None else object.__new__(kind)
    vars(twin).update((vars(loader) if kind else {}) | {"_iterator": None} | attributes)
    if "_initial_iter_for_state_dict" in vars(twin):  # StatefulDataLoader's note of an iterator.
        twin._initial_iter_for_state_dict = False
    return twin


def rebuild(loader: DataLoader[Any], settings: Settings) -> DataLoader[Any]:
    """Return the same loader with other settings: its own arguments, or "worker_threads"."""
    arguments = {name: value for name, value in settings.items() if name != "worker_threads"}
    if "batch_size" in settings:
        batches = BatchSampler(loader.sampler, settings["batch_size"], loader.drop_last)
        arguments["batch_sampler"] = batches
    rebuilt: DataLoader[Any] = clone(loader, **arguments)
    if rebuilt.num_workers == 0:
        vars(rebuilt).update(prefetch_factor=None, timeout=0, persistent_workers=False)
        rebuilt.multiprocessing_context = None
        return rebuilt
    rebuilt.prefetch_factor = rebuilt.prefetch_factor or 2
    if threads := settings.get("worker_threads"):
        rebuilt.worker_init_fn = WorkerThreads(threads, loader.worker_init_fn)
    if unsendable(loader):
        method = start_method(loader.multiprocessing_context)
        rebuilt.multiprocessing_context = CloudpickleContext(method)
    return rebuilt


def check_repeatable(loader: DataLoader[Any]) -> None:
    """Refuse a loader that trials in the caller's own process would use up."""
    sources = {"the sampler": loader.sampler, "the batch sampler": loader.batch_sampler}
    if is_stream(loader):
        sources |= {f"the dataset's `{name}`": each for name, each in vars(loader.dataset).items()}
    for name, source in sources.items():
        if isinstance(source, Iterator):
            raise InputError(
                f"{name} can be read only once, and trials in this process would use it up. "
                "Make or open it in an `__iter__` method instead."
            )


def worker_settings(count: int, prefetch_factor: int = 2) -> Settings:
    """torch refuses a prefetch factor without workers."""
    return {"num_workers": count, "prefetch_factor": prefetch_factor if count else None}


def own_settings(loader: DataLoader[Any]) -> Settings:
    return worker_settings(loader.num_workers, loader.prefetch_factor or 2)


def other_settings(loader: DataLoader[Any]) -> Settings:
    """The loader's own value of each setting that a result lists only if it changes."""
    names = ("pin_memory", "persistent_workers", "in_order", "batch_size")
    return {name: getattr(loader, name) for name in names}


def queued_batches(settings: Settings) -> int:
    """How far a torch DataLoader with these settings works ahead."""
    return int(settings.get("num_workers", 0)) * int(settings.get("prefetch_factor") or 2)


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def is_auto(loader: DataLoader[Any]) -> bool:
    """Whether it is ours, with `num_workers="auto"`. On Ray, so is one with any number."""
    return getattr(loader.num_workers, "tunes_itself", False) or is_on_ray(loader)


def is_on_ray(loader: DataLoader[Any]) -> bool:
    return getattr(loader, "worker_method", None) == "ray"


def can_resize(loader: DataLoader[Any]) -> bool:
    return loader.batch_size is not None and type(loader.batch_sampler) is BatchSampler


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    if loader.batch_sampler is None:
        return loader.sampler.batch_size if isinstance(loader.sampler, BatchSampler) else 1
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def epoch_batches(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def batches_of_keys(loader: DataLoader[Any]) -> Iterator[list[Any]]:
    if loader.batch_sampler is None:
        return ([key] for key in loader.sampler)
    return (list(keys) for keys in loader.batch_sampler)


def name_of(loader: Any) -> str:
    """A short name for reports, such as "ImageFolder of 50,000"."""
    if not isinstance(loader, DataLoader):
        return type(loader).__name__
    name = type(loader.dataset).__name__
    with contextlib.suppress(Exception):
        if not is_stream(loader):  # A stream may count by reading itself.
            return f"{name} of {len(loader.dataset):,}"  # type: ignore[arg-type]
    return name


def worker_parts(loader: DataLoader[Any]) -> dict[str, Any]:
    """The user's objects that each worker gets, by the names of the loader's arguments."""
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}


def unsendable(loader: DataLoader[Any]) -> list[str]:
    """The functions and classes that torch could not send to this loader's workers."""
    if start_method(loader.multiprocessing_context) == "fork":
        return []
    return [name for part in worker_parts(loader).values() for name in unimportable(part)]


@dataclass(frozen=True)
class WorkerThreads:
    """A `worker_init_fn` that sets the threads of torch, BLAS, OpenMP and OpenCV.

    DataLoader has no argument for that. The user's own function, `then`, runs afterwards.
    """

    count: int
    then: Callable[[int], None] | None

    def __post_init__(self) -> None:
        if self.count > 1:
            _make_forks_safe()

    def __call__(self, worker: int) -> None:
        threadpool_limits(self.count)
        torch.set_num_threads(self.count)
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(self.count)
        if self.then:
            self.then(worker)


@functools.cache
def _make_forks_safe() -> None:
    """A forked worker with several threads would otherwise hang, once this process has used any."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=stop_openmp_threads)

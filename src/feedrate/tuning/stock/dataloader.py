"""Reads and changes a torch DataLoader's settings."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from feedrate.errors import InputError
from feedrate.measure.spawning import SendingCode, start_method, unimportable
from feedrate.records.timing import Settings
from feedrate.torch_internals import LoaderIterator
from feedrate.tuning.stock.threads import WorkerThreads


def check_rebuildable(loader: DataLoader[Any]) -> None:
    if getattr(loader.num_workers, "tunes_itself", False):
        raise InputError(
            'this loader has num_workers="auto", and tunes itself as it runs. To find fixed '
            "settings, give it a number."
        )
    for name, value in vars(loader).items():
        if name != "_iterator" and isinstance(value, DataLoader | LoaderIterator):
            raise InputError(
                f"{type(loader).__name__} draws its batches from `{name}`, which new settings "
                "would not reach. Tune the plain DataLoader, or pass a function that builds this "
                'one: tune(build, space={"num_workers": [1, 2, 4]}).'
            )


def check_repeatable(loader: DataLoader[Any]) -> None:
    """For trials in the caller's own process, which would use up what can be read only once."""
    sources = {"the sampler": loader.sampler, "the batch sampler": loader.batch_sampler}
    if is_iterable_style(loader):
        sources |= {f"the data set's `{name}`": each for name, each in vars(loader.dataset).items()}
    for name, source in sources.items():
        if isinstance(source, Iterator):
            raise InputError(
                f"{name} can be read only once, and trials in this process would use it up. "
                "Make or open it in an `__iter__` method instead."
            )


def own_settings(loader: DataLoader[Any]) -> Settings:
    return workers(loader.num_workers, loader.prefetch_factor or 2)


def other_settings(loader: DataLoader[Any]) -> Settings:
    """The loader's own value of each setting that a result lists only if it changes."""
    names = ("pin_memory", "persistent_workers", "in_order", "batch_size")
    return {name: getattr(loader, name) for name in names}


def as_kwargs(loader: DataLoader[Any], settings: Settings) -> Settings:
    """The arguments of DataLoader among some settings. Without workers, it refuses some."""
    kwargs = {name: value for name, value in settings.items() if name != "worker_threads"}
    if not settings["num_workers"]:
        idle = {"timeout": 0, "persistent_workers": False, "multiprocessing_context": None}
        kwargs |= {name: value for name, value in idle.items() if getattr(loader, name)}
    return kwargs


def workers(count: int, prefetch_factor: int = 2) -> Settings:
    return {"num_workers": count, "prefetch_factor": prefetch_factor if count else None}


def is_iterable_style(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def rebuild(loader: DataLoader[Any], settings: Settings) -> DataLoader[Any]:
    """The same loader with other settings.

    It is a copy, not a new call of the constructor, so a subclass and its own arguments carry over.
    """
    rebuilt = copy.copy(loader)
    rebuilt._iterator = None
    vars(rebuilt).update({k: v for k, v in settings.items() if k != "worker_threads"})
    if "batch_size" in settings:
        batches = BatchSampler(loader.sampler, settings["batch_size"], loader.drop_last)
        vars(rebuilt).update(batch_sampler=batches)
    if rebuilt.num_workers == 0:
        vars(rebuilt).update(prefetch_factor=None, timeout=0, persistent_workers=False)
        rebuilt.multiprocessing_context = None
        return rebuilt
    rebuilt.prefetch_factor = rebuilt.prefetch_factor or 2
    if threads := settings.get("worker_threads"):
        rebuilt.worker_init_fn = WorkerThreads(threads, loader.worker_init_fn)
    if unsendable(loader):
        rebuilt.multiprocessing_context = SendingCode(start_method(loader.multiprocessing_context))
    return rebuilt


def unsendable(loader: DataLoader[Any]) -> list[str]:
    """The functions and classes that torch could not send to this loader's workers."""
    if start_method(loader.multiprocessing_context) == "fork":
        return []
    parts = (loader.dataset, loader.collate_fn, loader.worker_init_fn)
    return [name for part in parts for name in unimportable(part)]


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

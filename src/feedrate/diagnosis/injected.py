"""What a DataLoader's methods do under `feedrate run`. `system.injection` says how."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data

from feedrate.diagnosis.observation import AUTO
from feedrate.diagnosis.watcher import Watcher
from feedrate.loader.dataloader import DataLoader
from feedrate.loader.integrations.stock import (
    adopt,
    can_adopt,
    gains_from_workers,
    make_auto,
    why_workers_are_unsafe,
)
from feedrate.measure.call_site import CallSite
from feedrate.measure.torch_loader import name_of
from feedrate.system.injection import is_outermost

_MOST_WATCHERS = 32

_watchers: list[Watcher] = []
_known: "weakref.WeakKeyDictionary[Any, Watcher]" = weakref.WeakKeyDictionary()
_twins: "weakref.WeakKeyDictionary[Any, DataLoader[Any]]" = weakref.WeakKeyDictionary()


def _iterate(loader: Any, original: Callable[[], Any], owner: type) -> Any:
    if _is_left_alone(loader):
        return original()
    watcher = _watcher_of(loader)
    if os.environ.get(AUTO) and can_adopt(loader):
        twin = _twins[loader] = adopt(loader, _twins.get(loader))
        _choose_workers(loader, twin, watcher)
        vars(twin).update(_watcher=watcher, _probe=watcher.probe)
        return watcher.batches(twin, twin.__iter__)
    begin = partial(_with_probe, loader, watcher, original) if owner is DataLoader else original
    if is_outermost(loader, owner, "__iter__"):
        return watcher.batches(loader, begin)
    return watcher.time_sampler(begin())


def _is_left_alone(loader: Any) -> bool:
    return hasattr(loader, "_watcher") or bool(data.get_worker_info()) or not loader.__hash__


def _with_probe(loader: Any, watcher: Watcher, begin: Callable[[], Any]) -> Any:
    vars(loader)["_probe"] = watcher.probe
    try:
        return begin()
    finally:
        del vars(loader)["_probe"]


def _choose_workers(loader: Any, twin: DataLoader[Any], watcher: Watcher) -> None:
    """Switch to "auto" where that is safe. Any other loader gives torch's batches, bit for bit."""
    if loader.num_workers:
        # A stream's worker count decides which samples come, and in what order.
        if not isinstance(loader.dataset, data.IterableDataset):
            make_auto(twin)
    elif gains_from_workers(loader):
        if reason := why_workers_are_unsafe(loader):
            watcher.seen.kept_without_workers = reason
        else:
            make_auto(twin)


def _start_workers(loader: Any, original: Callable[[], Any], owner: type) -> Any:
    if isinstance(loader, DataLoader):  # It takes the probe itself, unless it hands over to torch.
        is_due = owner is data.DataLoader
    else:
        is_due = is_outermost(loader, owner, "_get_iterator")
    if not is_due or _is_left_alone(loader):
        return original()
    return _watcher_of(loader).start_workers(loader, original)


HOOKS = {"__iter__": _iterate, "_get_iterator": _start_workers}


def _watcher_of(loader: Any) -> Watcher:
    """A loader that is built again for each epoch has one watcher for all."""
    if loader not in _known:
        site = CallSite.here()
        name = name_of(loader) + site.place + " (evaluation)" * site.is_evaluation
        held = [(each.dataset, watcher) for each, watcher in _known.items()]
        busy = [watcher for dataset, watcher in held if dataset is not loader.dataset]
        free = [w for w in _watchers if w.seen.loader.name == name and w not in busy]
        if not free and len(_watchers) <= _MOST_WATCHERS:
            crowded = len(_watchers) == _MOST_WATCHERS
            _watchers.append(Watcher("all other loaders") if crowded else Watcher(name, site))
        _known[loader] = free[0] if free else _watchers[-1]
    return _known[loader]


def _forget() -> None:
    """Drop the parent's watchers after a fork, since a forked rank has loaders of its own."""
    for each in (_watchers, _known):
        each.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

"""Keeps our engine under Hugging Face Accelerate, which rebuilds every loader as a stock one."""

import copy
import functools
import os
from pathlib import Path
from typing import Any

import torch

from feedrate.loader.dataloader import Auto, DataLoader
from feedrate.system.ranks import rank, world_size

_REBUILT = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")


def prepare_loader(accelerator: Any, loader: Any) -> Any:
    """Do `accelerator.prepare(loader)`, with a `feedrate.DataLoader` still doing the loading."""
    prepared = accelerator.prepare(loader)
    if isinstance(loader, DataLoader) and prepared is not loader:
        is_saved = prepared.use_stateful_dataloader or isinstance(loader.num_workers, Auto)
        put_under(prepared, copy.copy(loader))
        if is_saved:
            _StateFiles(accelerator, prepared)
    return prepared


def put_under(prepared: Any, loader: DataLoader[Any]) -> None:
    """Put a loader in place of the stock one, with the sharding that Accelerate gave that.

    It also stays under what `skip_first_batches` makes of `prepared`, as when a Trainer resumes.
    """
    _follow_rebuilds()
    vars(loader).update({name: getattr(prepared.base_dataloader, name) for name in _REBUILT})
    prepared.base_dataloader, prepared.dl_state_dict = loader, loader.state_dict()
    prepared.num_workers = trail = _TaggedWorkerCount(loader.num_workers)
    trail.loader = loader
    prepared.set_epoch = functools.partial(_set_epoch, prepared)
    prepared.load_state_dict = functools.partial(_load_state_dict, prepared)
    if hasattr(type(prepared), "_fetch_batches"):
        prepared._fetch_batches = functools.partial(_fetch_step, prepared)
        prepared._update_state_dict = functools.partial(_update_at_the_end, prepared)


class _TaggedWorkerCount(int):
    """A `num_workers` that carries our loader. Accelerate copies it into each derived loader."""

    loader: DataLoader[Any]


class _StateFiles:
    """Has `save_state` and `load_state` include the loader, in a file for each rank.

    Accelerate itself would have all ranks write one file, though each has its own part of a stream.
    """

    def __init__(self, accelerator: Any, prepared: Any) -> None:
        self._prepared, self._number = prepared, len(accelerator._dataloaders) - 1
        prepared.use_stateful_dataloader = False
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def _save(self, _models: Any, _weights: Any, folder: str | os.PathLike[str]) -> None:
        # Where the first rank reads for all, the others have no position.
        if not (rank() and hasattr(type(self._prepared), "_fetch_batches")):
            torch.save(self._prepared.state_dict(), self._path(folder, rank()))

    def _load(self, _models: Any, folder: str | os.PathLike[str]) -> None:
        paths = (self._path(folder, 0), self._path(folder, rank()))
        first, own = (torch.load(p, weights_only=True) if p.exists() else None for p in paths)
        # A folder that is used again may have this rank's file from an earlier save.
        moments = [
            each and (each.get("ranks"), each["epoch"], each["position"]) for each in (first, own)
        ]
        is_current = own and own.get("ranks") == world_size() and moments[0] in (None, moments[1])
        if state := own if is_current else first:
            self._prepared.load_state_dict(state)

    def _path(self, folder: str | os.PathLike[str], of_rank: int) -> Path:
        """Return a rank's file. The first rank's has the name that Accelerate would give it."""
        number = f"_{self._number}" if self._number else ""
        return Path(folder, f"dl_state_dict{number}{f'_rank{of_rank}' if of_rank else ''}.bin")


def _set_epoch(prepared: Any, epoch: int) -> None:
    # Accelerate repeats its own count before each pass, and does not count one that was cut short.
    if epoch != prepared.iteration:
        prepared.base_dataloader.set_epoch(epoch)
    type(prepared).set_epoch(prepared, epoch)


def _load_state_dict(prepared: Any, state: dict[str, Any]) -> None:
    prepared.base_dataloader.load_state_dict(state)
    prepared.iteration, prepared.dl_state_dict = state["epoch"], dict(state)


def _fetch_step(dispatcher: Any, iterator: Any) -> Any:
    """Save a dispatcher's state before it reads the next step's batches, one for each rank.

    Accelerate saves it before the last of them, and corrects that only for torchdata's loader.
    """
    type(dispatcher)._update_state_dict(dispatcher)
    return type(dispatcher)._fetch_batches(dispatcher, iterator)


def _update_at_the_end(dispatcher: Any) -> None:
    if dispatcher.end_of_dataloader:
        type(dispatcher)._update_state_dict(dispatcher)


@functools.cache
def _follow_rebuilds() -> None:
    """Wrap Accelerate's constructor, as `skip_first_batches` has no hook. Other loaders pass."""
    from accelerate.data_loader import DataLoaderAdapter, SkipBatchSampler

    original = DataLoaderAdapter.__init__

    @functools.wraps(original)
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        if isinstance(trail := options.get("num_workers"), _TaggedWorkerCount):
            loader = copy.copy(trail.loader)
            loader._runtime = trail.loader._runtime  # One run of epochs, through either loader.
            for sampler in (options.get("batch_sampler"), options.get("sampler")):
                if isinstance(sampler, SkipBatchSampler):
                    loader._offset += sampler.skip_batches
            put_under(self, loader)

    DataLoaderAdapter.__init__ = construct

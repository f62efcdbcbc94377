"""Keeps our engine under Hugging Face Accelerate, which rebuilds every loader as a stock one."""

import copy
import functools
from typing import Any

from feedrate.loader.dataloader import Auto, DataLoader

_REBUILT = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")


def prepare(accelerator: Any, loader: Any) -> Any:
    """`accelerator.prepare(loader)`, with a `feedrate.DataLoader` still doing the loading.

    That also holds for what `skip_first_batches` makes of the result, as when a Trainer resumes.
    """
    prepared = accelerator.prepare(loader)
    if isinstance(loader, DataLoader) and prepared is not loader:
        _follow_rebuilds()
        _adopt(prepared, copy.copy(loader))
    return prepared


class _Trail(int):
    """A prepared loader's `num_workers`. Accelerate copies it into each loader that it derives."""

    loader: DataLoader[Any]


def _adopt(prepared: Any, loader: DataLoader[Any]) -> None:
    """Put a loader in place of the stock one, with the sharding that Accelerate gave that."""
    vars(loader).update({name: getattr(prepared.base_dataloader, name) for name in _REBUILT})
    prepared.base_dataloader, prepared.dl_state_dict = loader, loader.state_dict()
    prepared.num_workers = trail = _Trail(loader.num_workers)
    trail.loader = loader
    prepared.set_epoch = functools.partial(_set_epoch, prepared)
    prepared.load_state_dict = functools.partial(_load_state_dict, prepared)
    # This has `save_state` and `load_state` include the loader.
    prepared.use_stateful_dataloader |= isinstance(loader.num_workers, Auto)


def _set_epoch(prepared: Any, epoch: int) -> None:
    # Accelerate repeats its own count before each pass, and does not count one that was cut short.
    if epoch != prepared.iteration:
        prepared.base_dataloader.set_epoch(epoch)
    type(prepared).set_epoch(prepared, epoch)


def _load_state_dict(prepared: Any, state: dict[str, Any]) -> None:
    prepared.base_dataloader.load_state_dict(state)
    prepared.iteration, prepared.dl_state_dict = state["epoch"], dict(state)


@functools.cache
def _follow_rebuilds() -> None:
    """`skip_first_batches` has no hook, so wrap the constructor. Other loaders pass untouched."""
    from accelerate.data_loader import DataLoaderAdapter, SkipBatchSampler

    original = DataLoaderAdapter.__init__

    @functools.wraps(original)
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        if isinstance(trail := options.get("num_workers"), _Trail):
            loader = copy.copy(trail.loader)
            loader._history = trail.loader._history  # One run of epochs, through either loader.
            for sampler in (options.get("batch_sampler"), options.get("sampler")):
                if isinstance(sampler, SkipBatchSampler):
                    loader._offset += sampler.skip_batches
            _adopt(self, loader)

    DataLoaderAdapter.__init__ = construct

"""Gives a stock loader's settings to our engine."""

from typing import Any

import numpy as np
import torch
from torch.utils import data

from feedrate.loader.config import FetchSpec, TorchOrder
from feedrate.loader.dataloader import DataLoader
from feedrate.loader.inspection.traits import DatasetTraits
from feedrate.loader.order import samplers
from feedrate.system.spawning import start_method


def can_adopt(loader: data.DataLoader[Any]) -> bool:
    """Return whether a loader is torch's own, with nothing that our engine would leave out."""
    return type(loader) is data.DataLoader and not isinstance(
        loader.dataset, data.IterDataPipe | data.MapDataPipe
    )


def adopt(loader: data.DataLoader[Any], twin: DataLoader[Any] | None = None) -> DataLoader[Any]:
    """Return a `feedrate.DataLoader` with a stock loader's settings.

    A `twin` that was returned before gets the latest settings, and keeps its epoch and workers.
    """
    twin = DataLoader(loader.dataset) if twin is None else twin
    vars(twin).update(vars(loader), _iterator=twin._iterator)
    return twin


def make_auto(adopted: DataLoader[Any], *, seed: int | None = None) -> None:
    """Let an adopted loader choose its workers, and keep the stock order in every epoch."""
    workers = int(adopted.num_workers)
    adopted._torch_order = TorchOrder(
        workers > 0, bool(workers and adopted.persistent_workers), seed
    )
    if workers:  # A sampler that reads the loop's state stays as far ahead of it as it was.
        adopted.sampler_ahead = workers * (adopted.prefetch_factor or 2)
    adopted.num_workers = "auto"  # type: ignore[assignment]


def gains_from_workers(loader: data.DataLoader[Any]) -> bool:
    """Return False if the samples are already in memory, where the loop may well write to them."""
    return not _is_in_memory(loader.dataset)


def why_workers_are_unsafe(loader: data.DataLoader[Any]) -> str | None:
    """Return why workers could change the batches of a loader that has none, or else None."""
    if isinstance(loader.dataset, data.IterableDataset):
        return "its stream would be read from a copy"
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if not samplers.ignores_the_loop(sampler):
        return "its sampler would run ahead of the loop, whose state it may read"
    spec = FetchSpec(
        loader.dataset, loader.collate_fn, loader.worker_init_fn, True, 1, False, False
    )
    if unknown := DatasetTraits.of(spec).unknown:
        return f"{unknown} is not known to be free of side effects"
    if (method := start_method(None)) != "fork":
        return f"workers that start by {method} would miss the settings that the script has made"
    return None


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is data.Subset:
        return _is_in_memory(dataset.dataset)
    if type(dataset) in (data.ConcatDataset, data.StackDataset):
        parts = dataset.datasets
        return any(map(_is_in_memory, parts.values() if isinstance(parts, dict) else parts))
    return type(dataset) in (data.TensorDataset, torch.Tensor, np.ndarray, list, tuple, dict, range)

"""Loaders like the user's, with a collate function that reports on what it is given."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.utils import data

from feedrate.loader.dataloader import DataLoader
from feedrate.loader.order.samplers import layers
from feedrate.measure.torch_loader import is_stream
from feedrate.system.spawning import start_method


def forks_workers(loader: data.DataLoader[Any]) -> bool:
    return has_processes(loader) and start_method(loader.multiprocessing_context) == "fork"


def has_processes(loader: data.DataLoader[Any]) -> bool:
    return loader.num_workers > 0 and getattr(loader, "worker_method", "") != "thread"


def set_epoch(loader: data.DataLoader[Any], epoch: int) -> None:
    """Tell the samplers and the dataset of an epoch, as a careful training loop would."""
    dataset = loader.dataset
    while isinstance(dataset, data.Subset) and not hasattr(dataset, "set_epoch"):
        dataset = dataset.dataset
    for each in (*layers(loader.batch_sampler), *layers(loader.sampler), dataset):
        if callable(tell := getattr(each, "set_epoch", None)):
            tell(epoch)


def with_collate(
    loader: data.DataLoader[Any],
    report: Callable[[Any], Any],
    workers: int,
    timeout: float,
    keys: Any = None,
) -> DataLoader[Any]:
    """Return a loader on our engine with `report` as its collate function.

    That engine seeds and deals out batches as torch does, and also names a sample that fails.
    """
    options: dict[str, Any] = {"batch_size": loader.batch_size or 1}
    if not is_stream(loader):
        options = {"batch_sampler": keys}
    if workers:
        options |= {"multiprocessing_context": loader.multiprocessing_context}
        options |= {
            "timeout": max(round(timeout, 1), 0.1),
            "persistent_workers": loader.persistent_workers,
        }
    warnings.filterwarnings("ignore", "Length of IterableDataset")
    return DataLoader(
        loader.dataset,
        num_workers=workers,
        collate_fn=report,
        worker_init_fn=loader.worker_init_fn,
        generator=loader.generator,
        **options,
    )

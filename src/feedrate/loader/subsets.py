"""Looks through torch's `Subset`, which `random_split` returns too."""

from typing import Any

from torch.utils.data import Subset

from feedrate.protocols.batch_source import loads_like


def unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """Return the dataset under any subsets, and their indices from the outside in."""
    maps = []
    while loads_like(dataset, Subset):
        maps.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, maps

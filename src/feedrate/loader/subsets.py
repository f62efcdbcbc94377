"""Looks through torch's `Subset`."""

from typing import Any

from torch.utils.data import Subset


def unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """The data set under any subsets, and their indices from the outside in."""
    maps = []
    while inherits(dataset, Subset, "__getitem__") and inherits(dataset, Subset, "__getitems__"):
        maps.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, maps


def inherits(dataset: Any, base: type, method: str) -> bool:
    return getattr(type(dataset), method, None) is getattr(base, method)

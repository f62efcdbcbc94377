"""Gives a stock loader's settings to our engine."""

from typing import Any

from torch.utils import data

from feedrate.loader.dataloader import DataLoader


def can_adopt(loader: data.DataLoader[Any]) -> bool:
    """Whether it is torch's own, with nothing that our engine would leave out."""
    return type(loader) is data.DataLoader and not isinstance(
        loader.dataset, data.IterDataPipe | data.MapDataPipe
    )


def adopt(loader: data.DataLoader[Any], twin: DataLoader[Any] | None = None) -> DataLoader[Any]:
    """A `twin` that was made before gets the latest settings, and keeps its epoch and workers."""
    twin = DataLoader(loader.dataset) if twin is None else twin
    vars(twin).update(vars(loader), _iterator=twin._iterator)
    return twin

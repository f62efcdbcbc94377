"""Calls a function on many items through a loader's Ray workers, as `pack` does on a cluster."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch

from feedrate.errors import InputError, RunError
from feedrate.loader.dataloader import DataLoader
from feedrate.loader.iterator import connect_to_ray
from feedrate.loader.scheduler import Stalled

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Calls(torch.utils.data.Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except (InputError, RunError) as error:
            return error  # Its message is whole, and the loader's advice on samples does not fit.


def map_on_ray(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None
) -> Iterator[Result]:
    """Yield each item's result, in order. If a worker is lost, its items are done again.

    Args:
        workers: How many to use. By default, one for each CPU of the cluster that is free.
    """
    pool = connect_to_ray()
    count = workers or max(1, pool.free_cpus())
    count = max(1, min(count, len(items))) if isinstance(items, Sized) else count
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=items,
        num_workers=count,
        collate_fn=_unchanged,
        generator=torch.Generator(),
        worker_method="ray",
        sampler_ahead=3 * count,
    )
    results, end = iter(loader), object()
    while True:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Stalled)  # An item may well take minutes.
            result = next(results, end)
        if result is end:
            return
        if isinstance(result, InputError | RunError):
            raise result
        yield result  # type: ignore[misc]


def _unchanged(result: Any) -> Any:
    return result

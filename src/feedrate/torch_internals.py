"""Every private name of torch that feedrate imports. Tests compare their effects with torch's."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import fetch as _fetch
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
COLLATE_TABLE: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
"""What `default_collate` does with each type. Programs may add to it."""
collate_by_table = _collate.collate
collate_tensors = _collate.collate_tensor_fn
pin_batch: Callable[[Any], Any] = _pin_memory.pin_memory


def collate_table_is_stock() -> bool:
    return all(each.__module__ == _collate.__name__ for each in COLLATE_TABLE.values())


def become_worker(number: int, count: int, base_seed: int, dataset: Any, *, cpu_only: bool) -> None:
    """Seed this process as torch seeds a worker, and make `get_worker_info` describe it.

    Seeding the accelerators too takes 20 ms, in which torch formats a traceback for each.
    """
    seed = base_seed + number
    random.seed(seed)
    (torch.default_generator if cpu_only else torch).manual_seed(seed)
    np.random.seed(_worker._generate_state(base_seed, number))
    _worker._worker_info = _worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def set_worker_seed(seed: int) -> None:
    """Change what `get_worker_info().seed` says, if this process is a worker."""
    if info := _worker._worker_info:
        _worker._worker_info = _worker.WorkerInfo(
            id=info.id, num_workers=info.num_workers, seed=seed, dataset=info.dataset
        )


def forbid_cuda() -> None:
    """Make torch refuse to start CUDA in this process, as it does in a fork of one that uses it."""
    torch.cuda._is_in_bad_fork = lambda: True


def module_children(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes, submodules and hooks, without its many empty tables."""
    found = {name: value for name, value in vars(module).items() if name not in _MODULE_TABLES}
    for table in ("_modules", "_parameters", "_buffers"):
        found |= vars(module).get(table, {})
    hooks = ("_forward_hooks", "_forward_pre_hooks")
    return found | {name: vars(module)[name] for name in hooks if vars(module).get(name)}


_MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}


def shared_floats(shape: tuple[int, ...]) -> torch.Tensor:
    """Allocate in shared memory, as `default_collate` does. `share_memory_` would make a copy."""
    storage = torch.UntypedStorage._new_shared(4 * torch.Size(shape).numel())
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)


def reported_length(loader: Any) -> int | None:
    """What `len` last said of a loader's IterableDataset."""
    length: int | None = loader._IterableDataset_len_called
    return length


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values may lie elsewhere than in its own storage."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def times_changed(tensor: torch.Tensor) -> int:
    """Count the in-place operations on a tensor and on its views."""
    return 0 if tensor.is_inference() else int(tensor._version)


Around = Callable[[Callable[[], Any], Any], Any]
"""A wrapper that is given a function which makes a batch, and its keys. It returns the batch."""


def follow_fetchers(around: Around) -> None:
    """Make every batch through `around`. Call this in one of torch's workers."""

    def followed(fetch: Any) -> Any:
        return lambda self, keys: around(functools.partial(fetch, self, keys), keys)

    for kind in (_fetch._MapDatasetFetcher, _fetch._IterableDatasetFetcher):
        kind.fetch = followed(kind.fetch)  # type: ignore[method-assign]


def follow_fetcher(iterator: Any, around: Around) -> None:
    """Make the batches of an iterator without workers through `around`."""
    if hasattr(iterator, "_dataset_fetcher"):
        iterator._dataset_fetcher = _FollowedFetcher(iterator._dataset_fetcher, around)


class _FollowedFetcher:
    def __init__(self, fetcher: Any, around: Around) -> None:
        self._fetcher, self._around = fetcher, around

    def fetch(self, keys: Any) -> Any:
        return self._around(functools.partial(self._fetcher.fetch, keys), keys)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)


def follow_sampler(iterator: Any, draw: Callable[[Iterator[Any]], Any]) -> None:
    """Have torch's own iterator get each batch's keys through `draw`, unless it already does."""
    if type(iterator).__module__ == LoaderIterator.__module__:
        followed = iter(functools.partial(draw, iterator._sampler_iter), object())
        if type(iterator._sampler_iter) is not type(followed):
            iterator._sampler_iter = followed

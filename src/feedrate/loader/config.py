"""A loader's settings as one epoch finds them. Most can be assigned between epochs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import IterableDataset

from feedrate.protocols.batch_source import BatchSource
from feedrate.torch_internals import Around


@dataclass(frozen=True)
class FetchSpec:
    """Says how to make a batch. Each worker gets a copy."""

    dataset: Any
    collate: Callable[[Any], Any]
    init: Callable[[int], None] | None
    batched: bool
    batch_size: int | None
    drop_last: bool
    skip_errors: bool
    probe: Around | None = None
    """The profiler that wraps each batch, while the loader is watched."""
    compact: bool = False
    """Whether batches may hold a `Compact`, which whoever set this has to expand."""

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def parts(self) -> dict[str, Any]:
        """The user's objects, by the names of the loader's arguments."""
        return {"dataset": self.dataset, "collate_fn": self.collate, "worker_init_fn": self.init}

    @property
    def samples_ahead(self) -> int:
        """How many samples early the dataset wants to be told of its keys."""
        return int(BatchSource.of(self.dataset).samples_ahead)

    def read_ahead(self, keys: Any) -> None:
        """Announce a later job's keys to this process's copy of the dataset."""
        with contextlib.suppress(Exception):  # Making their batch will show what is wrong.
            BatchSource.of(self.dataset).read_ahead(list(keys) if self.batched else [keys])


@dataclass(frozen=True)
class TorchOrder:
    """Makes "auto" draw each epoch's order exactly as the stock loader that it replaces would."""

    has_workers: bool
    persistent: bool
    seed: int | None = None
    """The seed of the draws in batches. By default each epoch draws one, as torch does."""


@dataclass(frozen=True)
class LoaderConfig:
    spec: FetchSpec
    sampler: Any
    """The sampler that gives a batch's keys: the batch sampler, if there is one."""
    generator: torch.Generator | None
    is_stream: bool
    batches: int | None
    offset: int
    """The number of batches that the sampler itself skips at the start."""
    stated_length: int | None
    """The length that a stream has reported to `len`."""
    auto: bool
    workers: int
    """The number that was asked for. Under "auto" it is 0, unless it fixes that of Ray's."""
    prefetch_factor: int
    threads: bool
    ray: bool
    context: BaseContext | None
    persistent: bool
    in_order: bool
    timeout: float
    pin: bool
    device: torch.device | None
    max_workers: int | None
    max_memory: int | None
    max_skipped: int
    sampler_ahead: int
    torch_order: TorchOrder | None

    @property
    def dataset(self) -> Any:
        return self.spec.dataset

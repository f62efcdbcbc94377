"""Loads a whole batch of an in-memory tensor dataset with one gather for each tensor."""

import operator
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from feedrate.loader.config import FetchSpec
from feedrate.loader.subsets import unwrap
from feedrate.loader.transport.buffers import Arena
from feedrate.protocols.batch_source import BatchSource, can_fill, loads_like
from feedrate.torch_internals import collate_table_is_stock


def collates_by_default(spec: FetchSpec) -> bool:
    return spec.batched and spec.collate is default_collate and collate_table_is_stock()


def fills_deterministically(spec: FetchSpec) -> bool:
    """Return whether the dataset fills the batches itself, and is as free of draws as a gather."""
    fills = collates_by_default(spec) and can_fill(spec.dataset)
    return fills and BatchSource.of(spec.dataset).is_deterministic


@dataclass(frozen=True)
class Gather:
    tensors: tuple[torch.Tensor, ...]
    maps: list[Any]
    bare: bool
    """Whether the dataset is a single tensor, whose batch is then a tensor and not a list."""

    @classmethod
    def of(cls, spec: FetchSpec) -> "Gather | None":
        dataset, maps = unwrap(spec.dataset)
        if bare := type(dataset) is torch.Tensor:
            tensors = (dataset,)
        elif loads_like(dataset, TensorDataset):
            tensors = () if getattr(dataset, "__getitems__", None) else tuple(dataset.tensors)
        else:
            return None
        suits = tensors and collates_by_default(spec) and all(map(_can_gather, tensors))
        return cls(tensors, maps, bare) if suits else None

    def is_current(self, dataset: Any) -> bool:
        """Return whether the dataset still has these tensors and indices.

        The loop may swap them.
        """
        inner, maps = unwrap(dataset)
        now = (*maps, *((inner,) if self.bare else getattr(inner, "tensors", ())))
        then = (*self.maps, *self.tensors)
        return len(now) == len(then) and all(map(operator.is_, now, then))

    def load(self, keys: Any, arena: Arena | None) -> Any:
        """Return the batch, or None for keys that only the dataset can judge, such as -1."""
        try:
            for indices in self.maps:
                whole = isinstance(indices, torch.Tensor | np.ndarray) and type(keys) is list
                keys = indices[keys].tolist() if whole else [indices[key] for key in keys]
            if type(keys) is not list or not (
                type(keys[0]) is int or isinstance(keys[0], np.integer)
            ):
                return None
            packed = bytearray(struct.pack(f"{len(keys)}q", *keys))  # The quickest way from a list.
            rows = torch.frombuffer(packed, dtype=torch.int64)
            batch = [_select(tensor, size, rows, arena) for tensor, size in self._columns]
        except (IndexError, TypeError, RuntimeError, struct.error):
            return None
        return batch[0] if self.bare else batch

    @cached_property
    def _columns(self) -> list[tuple[torch.Tensor, int]]:
        """Each tensor, with the bytes of one of its rows."""
        return [(each, each.shape[1:].numel() * each.itemsize) for each in self.tensors]


def _select(
    tensor: torch.Tensor, row_bytes: int, rows: torch.Tensor, arena: Arena | None
) -> torch.Tensor:
    if not tensor.is_cpu:
        if int(rows.min()) < 0 or int(rows.max()) >= len(tensor):
            raise IndexError  # On a GPU it would end the process.
        return tensor.index_select(0, rows.to(tensor.device))
    if arena is None or rows.numel() * row_bytes < arena.smallest:
        return tensor.index_select(0, rows)
    out = arena.empty((rows.numel(), *tensor.shape[1:]), tensor.dtype)
    return torch.index_select(tensor, 0, rows, out=out)


def _can_gather(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    # torch's stack keeps images channels-last, and a gather does not.
    same_layout = tensor.ndim < 4 or tensor.is_contiguous()
    return same_layout and not (tensor.requires_grad or tensor.is_quantized)

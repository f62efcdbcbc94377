"""Collates as torch's `default_collate` does, with large tensors in an arena's blocks."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from feedrate.loader.transport.buffers import Arena
from feedrate.loader.transport.nontemporal_copy import copy_nontemporal
from feedrate.loader.transport.serialization import is_plain
from feedrate.torch_internals import COLLATE_TABLE, collate_by_table, collate_tensors

_SMALLEST_ROW = 32_768  # Below this, one stack at the end is quicker than a copy for each sample.
_PAST_THE_CACHE = 8_000_000
_MAX_DEPTH = 16


@dataclass
class _StackedField:
    whole: torch.Tensor
    rows: list[torch.Tensor] = field(default_factory=list)


class BufferCollator:
    """Collates one batch at a time: call `begin`, `place` for each sample, and `collate`.

    `place` copies a sample's large tensors to their rows of the batch while they are still in the
    processor's cache. Their memory then serves the next sample, and `collate` has nothing to copy.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._columns: dict[tuple[Any, ...], _StackedField] = {}
        self._size = 0
        self._first = True

    def begin(self, size: int) -> None:
        self._columns, self._size, self._first = {}, size, True

    def place(self, sample: Any) -> Any:
        if self._first or self._columns:
            sample = self._place(sample, ())
            self._first = False
        return sample

    def collate(self, samples: Any) -> Any:
        try:
            table = COLLATE_TABLE | {torch.Tensor: self.stack}
            return collate_by_table(samples, collate_fn_map=table)
        finally:
            self._columns = {}

    def stack(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        for column in self._columns.values():
            if len(batch) == len(column.rows) and all(map(operator.is_, batch, column.rows)):
                return column.whole[: len(batch)].detach()
        first = batch[0]
        if not is_plain(first):
            return collate_tensors(batch)
        whole = self._arena.empty((len(batch), *first.shape), first.dtype)
        return torch.stack(tuple(batch), out=whole)

    def _place(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if path in self._columns:
            return self._write(value, path)
        if kind is torch.Tensor or kind is np.ndarray:
            return self._write(value, path) if self._first and _is_large(value) else value
        if len(path) < _MAX_DEPTH and (kind is tuple or kind is list) and len(value) <= 64:
            return kind([self._place(item, (*path, at)) for at, item in enumerate(value)])
        if len(path) < _MAX_DEPTH and kind is dict:
            return {name: self._place(item, (*path, name)) for name, item in value.items()}
        return value

    def _write(self, value: Any, path: tuple[Any, ...]) -> Any:
        """Copy a value to its row. One that does not fit is left for `collate` to judge."""
        try:
            tensor = torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError):
            return value
        if not is_plain(tensor) or tensor.requires_grad:
            return tensor
        if self._first:
            self._columns[path] = _StackedField(
                self._arena.empty((self._size, *tensor.shape), tensor.dtype)
            )
        whole, rows = self._columns[path].whole, self._columns[path].rows
        if tensor.shape != whole.shape[1:] or tensor.dtype != whole.dtype:
            return tensor
        copy = copy_nontemporal if whole.nbytes >= _PAST_THE_CACHE else torch.Tensor.copy_
        rows.append(copy(whole[len(rows)], tensor))
        return rows[-1]


def _is_large(value: Any) -> bool:
    return (type(value) is np.ndarray or is_plain(value)) and value.nbytes >= _SMALLEST_ROW

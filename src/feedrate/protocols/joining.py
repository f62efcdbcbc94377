"""Joins the collated pieces of a batch into what `default_collate` gives for all their samples."""

import copy
import itertools
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.protocols.compact import Allocate as Allocate
from feedrate.protocols.compact import Compact, expand_batch


def allocate_private(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The `Allocate` for a tensor that no other process needs."""
    return torch.empty(shape, dtype=dtype, device="cpu")


class PiecesDiffer(Exception):
    """The pieces have different structures, shapes or dtypes."""


class BatchJoiner:
    """Lends each piece its rows of the whole batch's tensors, so that joining copies nothing."""

    def __init__(self, size: int, allocate: Allocate) -> None:
        self.rows = 0
        """The number of samples in the pieces so far."""
        self._size, self._allocate = size, allocate
        self._pieces: list[Any] = []
        self._tensors: dict[tuple[Any, ...], torch.Tensor] = {}

    def allocator(self, rows: int) -> Allocate:
        """Return the `allocate` for the next piece, which has that many samples."""
        start, calls = self.rows, itertools.count()

        def allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            if not shape or shape[0] != rows:
                return self._allocate(shape, dtype)
            if (field := (next(calls), *shape[1:], dtype)) not in self._tensors:
                self._tensors[field] = self._allocate((self._size, *shape[1:]), dtype)
            return self._tensors[field][start : start + rows]

        return allocate

    def add(self, piece: Any, rows: int) -> None:
        self._pieces.append(piece)
        self.rows += rows

    def join(self) -> Any:
        return _join(self._pieces)


def reordered(batch: Any, rows: NDArray[np.intp], allocate: Allocate) -> Any:
    """Return a batch that `BatchJoiner` has joined, with its samples in the order of `rows`."""
    if isinstance(batch, Compact):
        batch = batch.expand()
    if isinstance(batch, torch.Tensor):
        if not (batch.is_cpu and batch.is_contiguous()):
            return batch[rows]
        # torch would start its threads for this, which takes milliseconds on a busy machine.
        into = allocate(batch.shape, batch.dtype)
        source, out = (t.view(len(rows), -1).view(torch.uint8).numpy() for t in (batch, into))
        source.take(rows, axis=0, out=out, mode="clip")  # The default mode makes one more copy.
        return into
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({name: reordered(each, rows, allocate) for name, each in batch.items()})
        return moved
    if batch and isinstance(batch[0], str | bytes):
        return type(batch)(batch[row] for row in rows)
    fields = [reordered(each, rows, allocate) for each in batch]
    return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)


def _join(pieces: Sequence[Any]) -> Any:
    first = pieces[0]
    are_alike = all(type(each) is type(first) for each in pieces)
    if any(isinstance(each, Compact) for each in pieces):
        compact = first.join(pieces, _join_tensors) if are_alike else None
        return compact or _join(expand_batch(pieces))
    if not are_alike:
        raise PiecesDiffer
    if isinstance(first, torch.Tensor):
        return _join_tensors(pieces)
    if isinstance(first, MutableMapping) and all(each.keys() == first.keys() for each in pieces):
        joined = copy.copy(first)
        joined.update({name: _join([each[name] for each in pieces]) for name in first})
        return joined
    if isinstance(first, list | tuple):
        # `default_collate` leaves strings in a sequence with one item for each sample.
        if all(each and isinstance(each[0], str | bytes) for each in pieces):
            return type(first)(itertools.chain(*pieces))
        if all(len(each) == len(first) for each in pieces):
            fields = [_join(field) for field in zip(*pieces, strict=True)]
            return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    raise PiecesDiffer


def _join_tensors(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    first = pieces[0]
    row_shape = first.shape[1:]
    if any(each.dtype != first.dtype or each.shape[1:] != row_shape for each in pieces):
        raise PiecesDiffer
    if not _are_adjacent(pieces):
        return torch.cat(tuple(pieces))
    return first.as_strided((sum(map(len, pieces)), *row_shape), first.stride()).detach()


def _are_adjacent(pieces: Sequence[torch.Tensor]) -> bool:
    """Return whether the pieces are consecutive rows of one tensor."""
    first = pieces[0]
    if first.layout is not torch.strided or first.requires_grad:
        return False
    storage, strides = first.untyped_storage().data_ptr(), first.stride()
    offset = first.storage_offset()
    for piece in pieces:
        found = piece.untyped_storage().data_ptr(), piece.stride(), piece.storage_offset()
        if found != (storage, strides, offset):
            return False
        offset += len(piece) * strides[0]
    return True

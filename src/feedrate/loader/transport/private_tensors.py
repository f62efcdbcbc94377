"""Gives workers that are not forked copy-on-write tensors, as a fork would have.

torch sends a tensor by sharing its memory. A dataset that edits its samples in place would then
edit the main process's copy, further in every epoch, and the loop's own writes would reach workers
at moments that depend on timing. So the tensors are copied once into a nameless file, which each
worker maps privately. A tensor that is in shared memory already stays shared.
"""

import contextlib
import os
import weakref
from multiprocessing import reduction
from typing import Any

import torch

from feedrate.loader.transport.buffers import Bytes, map_file, nameless_file
from feedrate.loader.transport.channel import PASSES_FILES

_ALIGNMENT = 64


class TensorCopies:
    """The dataset's tensors as they were when each was first sent to a worker of one pool."""

    def __init__(self) -> None:
        self._offsets: dict[int, tuple[int, torch.UntypedStorage]] = {}
        """By the storage's id. Holding the storage keeps that id from being used again."""
        self._descriptor: int | None = None

    def reduce(self, value: Any) -> Any:
        """Act as a pickler's `reducer_override`, for the storages of tensors."""
        is_storage = type(value) is torch.UntypedStorage and value.device.type == "cpu"
        if not is_storage or value.is_shared() or not value.nbytes():
            return NotImplemented
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy()
        if not PASSES_FILES:
            return _storage_in, (data, 0, len(data))
        if id(value) not in self._offsets:
            self._offsets[id(value)] = self._append(data), value
        return _storage_in, (self, self._offsets[id(value)][0], len(data))

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrive as the mapped file. Each pickle holds that once, however many tensors it has."""
        assert self._descriptor is not None
        return _map_privately, (reduction.DupFd(self._descriptor),)

    def _append(self, data: Bytes) -> int:
        if self._descriptor is None:
            stack = contextlib.ExitStack()
            self._descriptor = stack.enter_context(nameless_file(0))
            weakref.finalize(self, stack.close)
        with open(self._descriptor, "r+b", closefd=False) as file:
            offset = file.seek(-(-file.seek(0, os.SEEK_END) // _ALIGNMENT) * _ALIGNMENT)
            file.write(data.data)
        return offset


def _map_privately(file: Any) -> Bytes:
    descriptor = file.detach()
    try:
        return map_file(descriptor, os.fstat(descriptor).st_size, shared=False)
    finally:
        os.close(descriptor)


def _storage_in(data: Bytes, offset: int, size: int) -> torch.UntypedStorage:
    return torch.from_numpy(data[offset : offset + size]).untyped_storage()

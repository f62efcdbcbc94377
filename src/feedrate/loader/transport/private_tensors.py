"""Gives a worker that is not forked copy-on-write tensors, as a fork would have.

torch sends a tensor by moving it into shared memory. A dataset that edits its samples in place
would then edit the main process's copy, further in every epoch. So the worker maps that memory
privately. A tensor that the user has shared on purpose stays shared.
"""

import mmap
import os
import sys
from multiprocessing import reduction
from typing import Any

import torch

from feedrate.torch_internals import shared_descriptor

_SMALLEST_MAPPED = 1 << 16  # Bytes. A smaller storage is copied, and so holds no file descriptor.
_SHARED_BY_US = "_shared_by_feedrate"


def is_shared_on_purpose(storage: torch.UntypedStorage) -> bool:
    return storage.is_shared() and not hasattr(storage, _SHARED_BY_US)


def reduce_privately(value: Any) -> Any:
    """A pickler's `reducer_override` for the storages of tensors."""
    if type(value) is not torch.UntypedStorage or value.device.type != "cpu" or not value.nbytes():
        return NotImplemented
    if is_shared_on_purpose(value):
        return NotImplemented
    if value.nbytes() < _SMALLEST_MAPPED or sys.platform != "linux":
        return _storage_over, (bytearray(torch.empty(0, dtype=torch.uint8).set_(value).numpy()),)
    setattr(value, _SHARED_BY_US, True)
    return _map_privately, (reduction.DupFd(shared_descriptor(value)), value.nbytes())


def _map_privately(file: Any, size: int) -> torch.UntypedStorage:
    descriptor = file.detach()
    try:
        return _storage_over(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY))
    finally:
        os.close(descriptor)


def _storage_over(memory: Any) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()

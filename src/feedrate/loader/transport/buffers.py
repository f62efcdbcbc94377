"""Blocks of memory that batches are written into, again and again.

Fresh memory costs a page fault for every 4 kB, which is several times the cost of the copy. So a
block is lent, through a `Lease` that every view of it keeps alive, and it is free again when its
last lease has gone. A shared block is a file with no name, outside /dev/shm, whose descriptor is
closed once it is mapped: nothing can be left behind, and a kept batch holds no descriptor.
"""

import bisect
import contextlib
import ctypes
import itertools
import math
import os
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# A free block is given up when it has been of no use for this many batches and seconds.
_IDLE_BATCHES, _IDLE_SECONDS = 32, 5.0
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1


class Lease:
    """A loan of the first bytes of a block, which NumPy wraps and keeps alive."""

    def __init__(self, memory: Bytes, size: int) -> None:
        self._memory = memory
        self.__array_interface__ = memory.__array_interface__ | {"shape": (size,)}


class Leases:
    """Lends memory, and tells which loans have ended."""

    def __init__(self) -> None:
        self._open: dict[weakref.ref[Lease], Any] = {}
        self._ended: deque[weakref.ref[Lease]] = deque()

    def lease(self, memory: Bytes, size: int, note: Any) -> Bytes:
        lease = Lease(memory, size)
        # A callback in Python, or a __del__, could swallow a Ctrl-C.
        self._open[weakref.ref(lease, self._ended.append)] = note
        return np.asarray(lease)

    def ended(self) -> Iterator[Any]:
        while self._ended:
            yield self._open.pop(self._ended.popleft())


@dataclass(eq=False)
class Block:
    number: int
    memory: Bytes
    address: int
    holders: int = 0
    last_use: int = 0
    freed_at: float = 0.0
    reusable: bool = True


class Arena:
    """Lends out the blocks of one worker."""

    def __init__(self, make: Callable[[int, int], Bytes], smallest: int) -> None:
        """Get blocks from `make(number, size)`. Under `smallest` bytes, a block does not pay."""
        self.smallest = smallest
        self._make = make
        self._numbers = itertools.count()
        self._blocks: dict[int, Block] = {}
        self._by_address: list[Block] = []
        self._free: list[Block] = []
        self._spent: list[Block] = []
        self._leases = Leases()
        self._batch = 0

    @classmethod
    def private(cls) -> "Arena":
        return cls(
            lambda _, size: torch.empty(size, dtype=torch.uint8, device="cpu").numpy(), 2**20
        )

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < self.smallest:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self.take(size), dtype=dtype).view(shape).detach()

    def take(self, size: int) -> Bytes:
        self._collect()
        # The block that came back last is the likeliest to be in the processor's cache.
        fits = (each for each in reversed(self._free) if size <= len(each.memory) <= 3 * size)
        if block := next(fits, None):
            self._free.remove(block)
        else:
            # With room to spare, for shapes that vary. Pages cost nothing until they are written.
            memory = self._make(number := next(self._numbers), size + size // 4)
            block = self._blocks[number] = Block(number, memory, memory.ctypes.data)
            bisect.insort(self._by_address, block, key=_address)
        block.holders += 1
        return self._leases.lease(block.memory, size, block.number)

    def hold(self, data: Bytes) -> tuple[int, int] | None:
        """Keep the block that `data` lies in until `release`. Return its number and the offset."""
        address = data.ctypes.data
        if index := bisect.bisect(self._by_address, address, key=_address):
            block = self._by_address[index - 1]
            if address + len(data) <= block.address + len(block.memory):
                block.holders += 1
                return block.number, address - block.address
        return None

    def release(self, number: int, reusable: bool = True) -> None:
        block = self._blocks[number]
        block.holders -= 1
        block.reusable &= reusable
        if not block.holders:
            block.last_use, block.freed_at = self._batch, time.monotonic()
            if block.reusable:
                self._free.append(block)
            else:
                self._spent.append(block)

    def end_batch(self) -> list[int]:
        """Give up the blocks that are of no more use, and return their numbers."""
        self._batch += 1
        if not self._blocks:
            return []
        self._collect()
        spent, self._spent = self._spent, []
        while self._free and self._is_idle(self._free[0]):
            spent.append(self._free.pop(0))
        for block in spent:
            self._by_address.remove(self._blocks.pop(block.number))
        return [block.number for block in spent]

    def _is_idle(self, block: Block) -> bool:
        unused = self._batch - block.last_use > _IDLE_BATCHES
        return unused and time.monotonic() - block.freed_at >= _IDLE_SECONDS

    def _collect(self) -> None:
        for number in self._leases.ended():
            self.release(number)


def _address(block: Block) -> int:
    return block.address


def _memory_file() -> int:
    """Call memfd_create through libc, since conda's Python is built without `os.memfd_create`."""
    if sys.platform != "linux" or (made := _LIBC.memfd_create(b"feedrate", _CLOSE_ON_EXEC)) < 0:
        raise OSError("no memfd_create")
    return int(made)


@contextlib.contextmanager
def nameless_file(size: int) -> Iterator[int]:
    try:
        descriptor = _memory_file()
    except (AttributeError, OSError):  # Not Linux, or a sandbox that forbids it.
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
        yield descriptor
    finally:
        os.close(descriptor)


def map_file(descriptor: int, size: int, *, shared: bool = True) -> Bytes:
    """Map a file through torch, because Python's mmap would keep a descriptor open."""
    path = f"/dev/fd/{descriptor}"
    return torch.from_file(path, shared=shared, size=size, dtype=torch.uint8, device="cpu").numpy()

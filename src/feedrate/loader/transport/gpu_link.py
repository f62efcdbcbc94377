"""What a process keeps for copying batches to one GPU: a stream, and the blocks that it has pinned.

A worker's shared block is pinned where it lies, which spares a copy of every batch. torch does not
track such memory, so these invariants are ours to keep:

1. **A block is leased until the copy from it has completed.** Otherwise the worker would write a
   later batch into it while the GPU was still reading.
2. **A block stays mapped until it has been unregistered.** Otherwise CUDA would go on reading the
   old pages for whatever is next mapped at that address.
3. **The training loop gets nothing that lies in a registered block.** Its own non-blocking copy
   from there would outlast the lease.

A thread waits for the copies and unregisters the blocks, so both happen though the loader is gone.
"""

import atexit
import contextlib
import queue
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from feedrate.loader.transport.buffers import Bytes
from feedrate.measure import cuda

_LINKS: dict[torch.device, "GpuLink"] = {}
_MAKING = threading.Lock()
_EXIT_SECONDS = 5  # A GPU that is stuck, as in a collective, never completes its copies.


class _Dropped(weakref.ref[Bytes]):
    """A reference to a block, which the link's thread gets when the block's last user has gone."""

    address: int


@dataclass
class _KnownBlock:
    dropped: _Dropped
    mapping: Any
    """The owner of the block's memory, which keeps it mapped and its address unique."""
    is_registered: bool = False


class GpuLink:
    def __init__(self, device: torch.device) -> None:
        self.stream = cuda.new_stream(device)
        """There is one for good, since torch's allocator keeps a pool of memory for each stream."""
        self._device = device
        self._blocks: dict[int, _KnownBlock] = {}
        self._tasks: queue.SimpleQueue[tuple[cuda.Event, Any] | _Dropped | None]
        self._tasks = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="feedrate copies", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # A thread that is inside CUDA then would abort the process.

    @staticmethod
    def to(device: torch.device) -> "GpuLink":
        with _MAKING:
            if device not in _LINKS:
                _LINKS[device] = GpuLink(device)
            return _LINKS[device]

    def register(self, block: Bytes) -> bool:
        """Pin a block if it is new, and return whether it is pinned."""
        if (address := block.ctypes.data) not in self._blocks:
            self._follow(block).is_registered = cuda.register(address, len(block), self._device)
        return self._blocks[address].is_registered

    def exclude(self, block: Bytes) -> None:
        """Leave a block unpinned from now on, because the training loop will get a part of it."""
        known = self._blocks.get(address := block.ctypes.data) or self._follow(block)
        if known.is_registered:
            known.is_registered = False
            cuda.unregister(address, self._device)

    def hold(self, sources: Any) -> cuda.Event:
        """Keep `sources` until the copies so far have completed, and return the event of that."""
        copied = cuda.record(self.stream)
        self._tasks.put((copied, sources))
        return copied

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join(_EXIT_SECONDS)

    def _follow(self, block: Bytes) -> _KnownBlock:
        dropped = _Dropped(block, self._tasks.put)  # A callback in Python could swallow a Ctrl-C.
        dropped.address = block.ctypes.data
        known = self._blocks[dropped.address] = _KnownBlock(dropped, block.base)
        return known

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            # The training loop will meet a failed device too, and raise there.
            with contextlib.suppress(RuntimeError), cuda.on_device(self._device):
                if isinstance(task, _Dropped):
                    self._forget(task.address)
                else:
                    task[0].synchronize()
            del task

    def _forget(self, address: int) -> None:
        if self._blocks[address].is_registered:
            cuda.unregister(address, self._device)
        del self._blocks[address]

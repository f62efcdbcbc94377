"""A stand-in for CUDA, and a real GPU with the same few methods, for the tests and `gpu.py`.

The stand-in replaces `feedrate.measure.cuda`, `Tensor.to` and `Tensor.pin_memory`. It keeps those
of CUDA's rules that make asynchronous code go wrong:

- Each stream is a thread, which does its copies and kernels late, in order.
- A copy from registered memory reads it when its turn comes, and keeps nothing alive.
- Freed device memory is given out again at once for its own stream, and waits for another stream
  only after `record_stream`.
- A call makes a context on its thread's current device, which begins as GPU 0.
"""

import contextlib
import ctypes
import mmap
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch

from feedrate.loader.transport import gpu_link
from feedrate.loader.transport.buffers import Leases
from feedrate.measure import cuda

_METADATA = {"__get__", "stride", "size", "dim", "numel", "data_ptr", "__len__"}
_to = torch.Tensor.to


class RealGpu:
    def __init__(self) -> None:
        self.device = torch.device("cuda", cuda.device_count() - 1)
        self._cycles_per_second = 1e9
        for _ in range(3):  # Its clock speeds up under load.
            stream = cuda.current_stream(self.device)
            start = cuda.record(stream, timed=True)
            self.work(0.1)
            (end := cuda.record(stream, timed=True)).synchronize()
            self._cycles_per_second *= 100 / start.elapsed_time(end)

    def work(self, seconds: float, stream: Any = None) -> None:
        """Queue a kernel that takes so long."""
        with cuda.on_stream(stream or cuda.current_stream(self.device)):
            torch.cuda._sleep(round(seconds * self._cycles_per_second))

    def read_late(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Queue a kernel that finds a tensor's least and greatest. The function waits for them."""
        return torch.stack(tensor.aminmax()).cpu

    def synchronize(self) -> None:
        cuda.record(cuda.current_stream(self.device)).synchronize()


class StandInEvent:
    def __init__(self, gpu: "StandIn") -> None:
        self._gpu, self.done, self.at = gpu, threading.Event(), 0.0

    def query(self) -> bool:
        self._gpu.touch()
        return self.done.is_set()

    def synchronize(self) -> None:
        self.done.wait()

    def elapsed_time(self, later: "StandInEvent") -> float:
        if not (self.done.is_set() and later.done.is_set()):
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (later.at - self.at)


class StandInStream:
    """Keeps a clock of its own, so that the delays of Python's threads do not show in events."""

    def __init__(self, gpu: "StandIn", device: torch.device) -> None:
        self._gpu, self.device, self._clock = gpu, device, 0.0
        self._tasks: queue.Queue[Any] = queue.Queue(gpu.queue_length)
        threading.Thread(target=self._run, daemon=True).start()

    def launch(self, task: Callable[[], object] = lambda: None, seconds: float = 0) -> None:
        self._tasks.put((time.perf_counter(), seconds, task))

    def record(self) -> StandInEvent:
        def reach() -> None:
            event.at = self._clock
            event.done.set()

        event = StandInEvent(self._gpu)
        self.launch(reach)
        return event

    def wait_event(self, event: StandInEvent) -> None:
        def wait() -> None:
            event.done.wait()
            self._clock = max(self._clock, event.at)

        self.launch(wait)

    def close(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        while launched := self._tasks.get():
            self._clock = max(self._clock, launched[0]) + launched[1]
            if (left := self._clock - time.perf_counter()) > 0:
                time.sleep(left)
            launched[2]()
            del launched


@dataclass(eq=False)
class _Allocation:
    memory: np.ndarray
    stream: StandInStream
    readers: set[StandInStream] = field(default_factory=set)
    last_reads: list[StandInEvent] = field(default_factory=list)


class OnStandIn(torch.Tensor):
    """A tensor on the stand-in. Any operation on it first waits for the current stream alone."""

    is_cpu, is_cuda = False, True
    gpu: "StandIn"
    where: torch.device
    allocation: _Allocation | None = None

    @property
    def device(self) -> torch.device:
        return self.where

    def record_stream(self, stream: StandInStream) -> None:
        self.allocation.readers.add(stream)

    def cpu(self) -> torch.Tensor:
        return self.clone().as_subclass(torch.Tensor)

    def numpy(self) -> None:
        raise TypeError("can't convert a CUDA tensor to numpy.")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        kwargs = kwargs or {}
        first = next(each for each in (*args, *kwargs.values()) if isinstance(each, cls))
        if function.__name__ not in _METADATA:
            first.gpu.current_stream(first.where).record().synchronize()
        result = super().__torch_function__(function, types, args, kwargs)
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, cls):
                each.gpu, each.where = first.gpu, first.where
        return result


class StandIn:
    """Two GPUs, of which the user has the second."""

    name = "the stand-in"
    device = torch.device("cuda", 1)

    def __init__(self) -> None:
        self.copy_seconds, self.can_register = 0.0, True
        self.queue_length = 64  # A launch blocks the host once so many are waiting.
        self.contexts: set[int] = set()
        self.copy_streams: list[StandInStream] = []
        self.registered: dict[int, int] = {}
        self.registrations = self.pinned_copies = self.pageable_copies = self.copied_bytes = 0
        self.faults: list[str] = []
        self._started_in: int | None = None
        self._local = threading.local()
        self._default_streams: dict[torch.device, StandInStream] = {}
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._leases, self._free, self._reserved = Leases(), list[_Allocation](), [0, 0]

    @contextlib.contextmanager
    def installed(self) -> Iterator["StandIn"]:
        calls = {
            name: getattr(self, name)
            for name in vars(cuda)
            if name in vars(StandIn) and name[0] != "_"
        }
        tensors = {
            "to": lambda tensor, *args, **options: self._move(tensor, *args, **options),
            "pin_memory": lambda tensor: self._pin(tensor),
            "is_pinned": lambda tensor: self._is_pinned(tensor),
        }
        with (
            mock.patch.multiple(cuda, **calls),
            mock.patch.multiple(torch.Tensor, **tensors),
            mock.patch.object(gpu_link, "_LINKS", {}) as links,
            mock.patch("feedrate.system.machine.gpu_names", return_value=(self.name,) * 2),
            mock.patch("feedrate.system.jobs.supervisor.has_touched_cuda", self.is_started),
        ):
            try:
                yield self
            finally:
                for each in (*links.values(), *self.copy_streams, *self._default_streams.values()):
                    each.close()

    # What `RealGpu` has too.

    def work(self, seconds: float, stream: StandInStream | None = None) -> None:
        (stream or self.current_stream(self.device)).launch(seconds=seconds)

    def read_late(self, tensor: OnStandIn) -> Callable[[], torch.Tensor]:
        def result() -> torch.Tensor:
            read.synchronize()
            return torch.tensor(found)

        found, dtype = [], torch.empty(0, dtype=tensor.dtype).numpy().dtype
        values = tensor.allocation.memory.view(dtype)  # This does not keep the tensor alive.
        stream = self.current_stream(self.device)
        stream.launch(lambda: found.extend([values.min(), values.max()]))
        read = stream.record()
        return result

    def synchronize(self) -> None:
        self.current_stream(self.device).record().synchronize()

    # `feedrate.measure.cuda`.

    def is_started(self) -> bool:
        return self._started_in == os.getpid()

    def device_count(self) -> int:
        return 2

    def current_device(self) -> torch.device:
        return getattr(self._local, "device", torch.device("cuda", 0))

    def reserved_bytes(self, device: torch.device) -> int:
        return self._reserved[device.index]

    def set_device(self, device: torch.device) -> None:
        self._local.device = device
        self.touch()

    @contextlib.contextmanager
    def on_device(self, device: torch.device) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self._local.device = before

    @contextlib.contextmanager
    def on_stream(self, stream: StandInStream) -> Iterator[None]:
        before, self._local.stream = getattr(self._local, "stream", None), stream
        try:
            with self.on_device(stream.device):
                yield
        finally:
            self._local.stream = before

    def device_name(self, device: torch.device) -> str:
        return self.name

    def new_stream(self, device: torch.device) -> StandInStream:
        self.touch(device)
        self.copy_streams.append(StandInStream(self, device))
        return self.copy_streams[-1]

    def current_stream(self, device: torch.device) -> StandInStream:
        self.touch(device)
        if device not in self._default_streams:
            self._default_streams[device] = StandInStream(self, device)
        return getattr(self._local, "stream", None) or self._default_streams[device]

    def is_capturing(self, device: torch.device) -> bool:
        return False

    def record(self, stream: StandInStream, *, timed: bool = False) -> StandInEvent:
        return stream.record()

    def register(self, address: int, size: int, device: torch.device) -> bool:
        self.touch(device)
        if address in self.registered:
            self.faults.append("memory was registered twice")
        if self.can_register:
            self.registered[address] = size
            self.registrations += 1
        return self.can_register

    def unregister(self, address: int, device: torch.device) -> None:
        self.touch(device)
        page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
        if ctypes.CDLL(None).madvise(*page, mmap.MADV_NORMAL):
            self.faults.append("memory was unmapped while it was registered")
        del self.registered[address]

    # torch's tensors.

    def touch(self, device: torch.device | None = None) -> None:
        if self._started_in not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self._started_in = os.getpid()
        self.contexts.add((device or self.current_device()).index)

    def _is_registered(self, address: int) -> bool:
        return any(0 <= address - start < size for start, size in self.registered.copy().items())

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() in self._pinned or self._is_registered(tensor.data_ptr())

    def _pin(self, tensor: torch.Tensor) -> torch.Tensor:
        self.touch()
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        if not self._is_pinned(tensor):
            tensor = tensor.clone()
            self._pinned[tensor.data_ptr()] = tensor
            self.pinned_copies += 1
        return tensor

    def _move(self, tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        device = args[0] if args else None
        if not (isinstance(device, str | torch.device) and str(device).startswith("cuda")):
            return _to(tensor, *args, **options)
        device = self.current_device() if str(device) == "cuda" else torch.device(device)
        if isinstance(tensor, OnStandIn):
            return tensor
        stream, size = self.current_stream(device), tensor.nbytes
        if not self._is_pinned(tensor):  # The driver takes its bytes before it returns.
            tensor = tensor.clone()
            self.pageable_copies += size > 0
        moved, address = self._allocate(tensor, stream), tensor.data_ptr()
        target, kept = moved.data_ptr(), None if self._is_registered(address) else tensor

        def copy() -> None:
            if kept is None and not self._is_registered(address):
                self.faults.append("memory was unregistered before its copy")
            else:
                ctypes.memmove(target, address, size)

        stream.launch(copy, self.copy_seconds)
        self.copied_bytes += size
        if not options.get("non_blocking"):
            stream.record().synchronize()
        return moved

    def _allocate(self, like: torch.Tensor, stream: StandInStream) -> OnStandIn:
        for ended in self._leases.ended():
            ended.last_reads = [each.record() for each in ended.readers]
            self._free.append(ended)
        size = max(like.nbytes, like.itemsize)
        fits = (each for each in self._free if (len(each.memory), each.stream) == (size, stream))
        unread = (each for each in fits if all(read.done.is_set() for read in each.last_reads))
        if allocation := next(unread, None):
            self._free.remove(allocation)
        else:
            allocation = _Allocation(np.full(size, 0xA5, np.uint8), stream)
            self._reserved[stream.device.index] += size
        allocation.readers = set()
        flat = torch.frombuffer(
            self._leases.lease(allocation.memory, size, allocation), dtype=like.dtype
        )
        moved = flat.as_strided(like.shape, like.stride()).as_subclass(OnStandIn)
        moved.gpu, moved.where, moved.allocation = self, stream.device, allocation
        return moved

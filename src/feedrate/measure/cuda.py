"""Every call that feedrate makes into CUDA. Tests put a stand-in in the place of these functions.

The invariants:

1. **The first group starts nothing.** The rest start CUDA, so they are only for a process in which
   the user has started it or asked for a device, and for feedrate's own processes.
2. **Each call names its device.** CUDA makes a context, of some hundred megabytes, on the calling
   thread's current device, which is GPU 0 unless that thread has chosen another.
3. **Nothing waits for a whole device.** The host waits only for an event.

Call them as `cuda.name(...)`, so that the stand-in is reached.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

Stream = torch.cuda.Stream
"""Of which feedrate uses `device` and `wait_event`."""
Event = torch.cuda.Event
"""Of which feedrate uses `query`, `synchronize` and `elapsed_time`."""

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for all devices.


def is_started() -> bool:
    return bool(torch.cuda.is_initialized())


def device_count() -> int:
    """Count the GPUs through NVML. `torch.cuda.is_available` would initialise the driver."""
    return torch.cuda.device_count()


def current_device() -> torch.device:
    """Return the device that "cuda" stands for in this thread."""
    return torch.device("cuda", torch.cuda.current_device() if is_started() else 0)


def reserved_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if _counts_memory() else 0


def device_in_use() -> torch.device | None:
    """Return the GPU that holds most of this process's tensors, which need not be the current."""
    if not is_started():
        return None
    if not _counts_memory():
        return current_device()
    devices = (torch.device("cuda", index) for index in range(device_count()))
    sizes = {device: size for device in devices if (size := reserved_bytes(device))}
    return max(sizes, key=sizes.__getitem__, default=None)


def _counts_memory() -> bool:
    """An allocator that the user has plugged in, such as RMM's, raises if it is asked."""
    return bool(torch.cuda.get_allocator_backend() != "pluggable")


def generators() -> Sequence[torch.Generator]:
    return torch.cuda.default_generators if is_started() else ()


def free_cached_memory() -> None:
    torch.cuda.empty_cache()


# These start CUDA.


def set_device(device: torch.device) -> None:
    torch.cuda.set_device(device)


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        yield


@contextlib.contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    # Alone, `stream` would end by setting the earlier device, which makes a context there.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def new_stream(device: torch.device) -> Stream:
    return torch.cuda.Stream(device)


def current_stream(device: torch.device) -> Stream:
    return torch.cuda.current_stream(device)


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being captured, during which events must not be used."""
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def record(stream: Stream, *, timed: bool = False) -> Event:
    """Return an event after all that is queued on a stream. Waiting for it takes no CPU."""
    event = torch.cuda.Event(enable_timing=timed, blocking=True)
    event.record(stream)
    return event


def register(address: int, size: int, device: torch.device) -> bool:
    """Pin host memory where it is, and return whether that worked.

    A failure also fails this thread's next kernel launch, and torch has no way to clear it. So call
    this only in a thread that launches none.
    """
    with torch.cuda.device(device):
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0


def unregister(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)

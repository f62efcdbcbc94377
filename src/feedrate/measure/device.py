"""Moves batches to a device, and measures that transfer and the device's use in a timing."""

import copy
import dataclasses
import time
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import DeviceUse


class DeviceTimer:
    """Moves each batch to a CUDA device, and waits for the work that the step queued there.

    Without that wait, the queued work would hold up the next transfer and be charged to the loader.
    """

    def __init__(self, *, pass_moved: bool = True) -> None:
        """With `pass_moved=False`, the step gets the batch unmoved, as a user's own expects."""
        self._device = torch.device("cuda", torch.cuda.current_device())
        self._pass_moved = pass_moved
        self.transfers: list[float] = []
        self._step_seconds: list[float] = []
        self._peak_bytes = 0
        torch.cuda.synchronize(self._device)  # Starts CUDA before any clock does.

    def consumer(self, step: Callable[[Any], object] | None) -> Callable[[Any], None]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream(self._device)

        def consume(batch: Any) -> None:
            if self._pass_moved:
                began = time.perf_counter()
                batch = move_batch(batch, self._device, non_blocking=True)
                torch.cuda.synchronize(self._device)
                self.transfers.append(time.perf_counter() - began)
            if isinstance(step, EmulatedStep):  # It gives the device nothing to do.
                step(batch)
            elif step is not None:
                start.record(stream)
                step(batch)
                end.record(stream)
                torch.cuda.synchronize(self._device)
                self._step_seconds.append(start.elapsed_time(end) / 1000)
            self._peak_bytes = max(self._peak_bytes, torch.cuda.memory_reserved(self._device))

        return consume

    def use(self, wall_seconds: float) -> DeviceUse:
        """`wall_seconds` runs from the end of the first step to the end of the last."""
        return DeviceUse(
            name=torch.cuda.get_device_name(self._device),
            transfer_seconds=sum(self.transfers),
            utilisation=sum(self._step_seconds[1:]) / wall_seconds if wall_seconds > 0 else 0.0,
            peak_memory_bytes=self._peak_bytes,
        )


def move_batch(batch: Any, device: torch.device, *, non_blocking: bool) -> Any:
    """Return the batch with its tensors on `device`, and its containers of the same types.

    Any other object is moved if it has a `to` method.
    """

    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(device, non_blocking=non_blocking)
        if isinstance(item, MutableMapping):
            moved: Any = copy.copy(item)
            moved.update({name: move(each) for name, each in item.items()})
            return moved
        if callable(getattr(item, "to", None)):
            return item.to(device)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            moved = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(moved, field.name, move(getattr(item, field.name)))
            return moved
        if isinstance(item, Mapping):
            return {name: move(each) for name, each in item.items()}
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(move, item))
        return type(item)(map(move, item)) if isinstance(item, list | tuple) else item

    return move(batch)

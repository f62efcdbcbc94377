"""Pins batches, and moves them to a device while the step before is still running."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.protocol import NoBatch, Result
from feedrate.measure.device import move_batch
from feedrate.torch_internals import pin_batch


def can_pin(asked: bool, device: torch.device | None) -> bool:
    if device is not None and device.type == "cuda":
        return True
    if not asked:
        return False
    if not torch.accelerator.is_available():
        why = "no accelerator is found"
    elif torch.backends.mps.is_available():
        why = "MPS does not support it"
    else:
        return True
    warnings.warn(f"'pin_memory' is set, but {why}, so batches are not pinned.", stacklevel=2)
    return False


def pin(result: Result) -> None:
    if result.error is None and type(result.batch) is not NoBatch:
        try:
            result.batch = pin_batch(result.batch)
        except Exception as error:
            result.batch, result.error = None, error


def make_pin_fn(pins: bool, device: torch.device | None) -> Callable[[], Callable[[Result], None]]:
    """Return what sets a receiver thread up, and gives the function that pins each batch there.

    A new thread would otherwise pin for GPU 0.
    """
    libraries = threadlimits.libraries()
    index = device.index if device is not None else None
    if pins and index is None:
        index = torch.accelerator.current_device_index()

    def set_up_thread() -> Callable[[Result], None]:
        threadlimits.limit_thread(libraries)
        if not pins:
            return lambda _: None
        torch.accelerator.set_device_index(index)
        return pin

    return set_up_thread


class PendingCopy(NamedTuple):
    batch: Any
    copied: torch.cuda.Event | None


class DeviceCopier:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, batch: Any) -> PendingCopy:
        if self._stream is None:
            return PendingCopy(move_batch(batch, self._device, non_blocking=False), None)
        # The copy may get the memory of an earlier batch, which queued steps could still read.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            batch = move_batch(batch, self._device, non_blocking=True)
        return PendingCopy(batch, self._stream.record_event())

    def finish(self, moving: PendingCopy) -> Any:
        if moving.copied is not None:
            torch.cuda.current_stream(self._device).wait_event(moving.copied)
        return moving.batch

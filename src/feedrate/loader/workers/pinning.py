"""Pins batches in the threads that receive them, so that the training loop does not wait for it."""

import warnings
from collections.abc import Callable

import torch

from feedrate.loader.jobs import BatchResult, NoBatch
from feedrate.loader.workers import threadlimits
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


def pin(result: BatchResult) -> None:
    if result.error is None and type(result.batch) is not NoBatch:
        try:
            result.batch = pin_batch(result.batch)
        except Exception as error:
            result.batch, result.error = None, error


def make_pin_fn(
    pins: bool, device: torch.device | None
) -> Callable[[], Callable[[BatchResult], None]]:
    """Return a function that sets up a receiver thread, and returns how to pin each batch there.

    A new thread would otherwise pin for GPU 0.
    """
    libraries = threadlimits.libraries()
    index = device.index if device is not None else None
    if pins and index is None:
        index = torch.accelerator.current_device_index()

    def set_up_thread() -> Callable[[BatchResult], None]:
        threadlimits.limit_thread(libraries)
        if not pins:
            return lambda _: None
        torch.accelerator.set_device_index(index)
        return pin

    return set_up_thread

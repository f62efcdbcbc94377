"""Pins batches in the threads that receive them, so that the training loop does not wait for it."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from feedrate.loader.jobs import BatchResult, NoBatch
from feedrate.loader.transport.gpu_link import GpuLink
from feedrate.loader.transport.serialization import is_plain
from feedrate.loader.workers import threadlimits
from feedrate.measure import cuda
from feedrate.measure.batches import map_batch
from feedrate.measure.device import is_movable
from feedrate.torch_internals import pin_batch

Pin = Callable[[BatchResult], None]


def can_pin(asked: bool, device: torch.device | None) -> bool:
    if device is not None and device.type == "cuda":
        return True
    if not asked:
        return False
    if not (cuda.device_count() or torch.accelerator.is_available()):
        why = "no accelerator is found"
    elif torch.backends.mps.is_available():
        why = "MPS does not support it"
    else:
        return True
    warnings.warn(f"'pin_memory' is set, but {why}, so batches are not pinned.", stacklevel=2)
    return False


def choose_pin(pins: bool, device: torch.device | None) -> Pin:
    """Return the function that pins a result in any thread, for the device of the calling one."""
    if not pins:
        return lambda _: None
    if device is not None and device.type == "cuda":
        return partial(_apply, partial(_pin_for_copy, device))
    if cuda.device_count():
        return partial(_apply, partial(_pin_for_gpu, cuda.device_in_use() or cuda.current_device()))
    return partial(_apply, partial(_pin_for_other, torch.accelerator.current_device_index()))


def make_pin_fn(pins: bool, device: torch.device | None) -> Callable[[], Pin]:
    """Return a function that sets up a receiver thread, and returns how to pin each batch there."""
    libraries, pin = threadlimits.libraries(), choose_pin(pins, device)

    def set_up_thread() -> Pin:
        threadlimits.limit_thread(libraries)
        return pin

    return set_up_thread


def _apply(pin: Callable[[BatchResult], Any], result: BatchResult) -> None:
    if result.error is None and type(result.batch) is not NoBatch:
        try:
            result.batch = pin(result)
        except Exception as error:
            result.batch, result.error = None, error


def _pin_for_gpu(device: torch.device, result: BatchResult) -> Any:
    with cuda.on_device(device):
        return pin_batch(result.batch)


def _pin_for_other(index: int, result: BatchResult) -> Any:
    torch.accelerator.set_device_index(index)
    return pin_batch(result.batch)


def _pin_for_copy(device: torch.device, result: BatchResult) -> Any:
    """Pin what the loader will move: in place if it lies in a shared block, or else by a copy."""
    in_place = _register_blocks(device, result) if result.shared else set()

    def pin(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            is_done = not item.is_cpu or (is_plain(item) and item.data_ptr() in in_place)
            return item if is_done else item.pin_memory()
        if hasattr(item, "pin_memory"):
            return item.pin_memory()
        if not hasattr(item, "__dict__"):
            return item
        twin = copy.copy(item)  # Its own `to` will move its tensors.
        vars(twin).update(map_batch(vars(item), pin, lambda each: type(each) is torch.Tensor))
        return twin

    with cuda.on_device(device):
        return map_batch(result.batch, pin, _is_pinned_whole)


def _register_blocks(device: torch.device, result: BatchResult) -> set[int]:
    """Register the blocks that hold only tensors for the copy stream. Return their addresses."""
    link, copied = GpuLink.to(device), set[int]()

    def note(item: Any) -> Any:
        if isinstance(item, torch.Tensor) and is_plain(item):
            copied.add(item.data_ptr())
        return item

    map_batch(result.batch, note, _is_pinned_whole)
    parts = [(block, block.ctypes.data + offset) for block, offset in result.shared]
    for block, address in parts:
        if address not in copied:
            link.exclude(block)
    return {address for block, address in parts if link.register(block)}


def _is_pinned_whole(item: Any) -> bool:
    """A mapping is moved item by item, whatever methods it has."""
    return is_movable(item) or (hasattr(type(item), "pin_memory") and not hasattr(item, "keys"))

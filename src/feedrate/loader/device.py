"""Moves each batch to a device while the step before it is still running."""

from typing import Any, NamedTuple

import torch

from feedrate.loader.transport.gpu_link import GpuLink
from feedrate.loader.transport.serialization import is_plain
from feedrate.measure import cuda
from feedrate.measure.batches import map_batch
from feedrate.measure.device import is_movable, move_batch
from feedrate.protocols.compact import expand_batch


class PendingCopy(NamedTuple):
    batch: Any
    copies: list[torch.Tensor]
    copied: cuda.Event | None


def start_copy(batch: Any, device: torch.device) -> PendingCopy:
    """Queue the copies of a batch's plain tensors, on a stream that waits for no step."""
    if device.type != "cuda":
        return PendingCopy(move_batch(batch, device, non_blocking=False), [], None)
    link, sources, copies = GpuLink.to(device), [], []

    def send(item: Any) -> Any:
        if not (isinstance(item, torch.Tensor) and is_plain(item)):
            return item
        sources.append(item)
        copies.append(item.to(device, non_blocking=True))
        return copies[-1]

    try:
        with cuda.on_stream(link.stream):
            batch = map_batch(batch, send, is_movable)
    finally:
        copied = link.hold(sources)
    return PendingCopy(batch, copies, copied)


def finish_copy(pending: PendingCopy, device: torch.device) -> Any:
    """Return the batch, for use on the caller's stream. The host does not wait for the copy."""
    if pending.copied is None:
        return pending.batch
    stream = cuda.current_stream(device)
    stream.wait_event(pending.copied)
    for tensor in pending.copies:  # Or a later copy could get its memory while a step reads it.
        tensor.record_stream(stream)
    # We cannot see what an object's own `to` allocates, so that is called on the caller's stream.
    return expand_batch(move_batch(pending.batch, device, non_blocking=True))

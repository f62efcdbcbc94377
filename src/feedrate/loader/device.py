"""Moves each batch to a device while the step before it is still running."""

from typing import Any, NamedTuple

import torch

from feedrate.measure.device import move_batch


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

"""Finds how long the GPU stood idle in each wait for data. With work queued, it lost nothing."""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from feedrate.measure import cuda

WaitKind = Literal["start", "wait", "end"]


class Wait(NamedTuple):
    """A time in which the training loop waited for its loader, by the host's clock."""

    kind: WaitKind
    epoch: int
    start: float
    seconds: float


class GpuOverlap:
    """Puts an event on each side of a wait, and reads them once the GPU has passed both."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._looked_at = -math.inf
        self._pending: deque[tuple[Wait, cuda.Event | None, cuda.Event | None]] = deque()

    def mark(self) -> cuda.Event | None:
        """Call this as a wait begins, and give the result to `add`."""
        if not cuda.is_started():
            return None
        # The model may move, and looking takes too long to do at every step.
        if time.monotonic() > self._looked_at + 1:
            self._device, self._looked_at = cuda.device_in_use() or self._device, time.monotonic()
        return self._record()

    def add(self, wait: Wait, asked: cuda.Event | None) -> None:
        self._pending.append((wait, asked, asked and self._record()))

    def settled(self) -> Iterator[tuple[Wait, float]]:
        """Yield each wait once, with the seconds that it cost. It never waits for the GPU."""
        while True:
            try:
                first = wait, asked, received = self._pending.popleft()  # Any thread may call this.
            except IndexError:
                return
            idle = self._between(asked, received) if asked and received else wait.seconds
            if idle is None:
                self._pending.appendleft(first)
                return
            yield wait, idle

    def _record(self) -> cuda.Event | None:
        if self._device is None or cuda.is_capturing(self._device):
            return None
        return cuda.record(cuda.current_stream(self._device), timed=True)

    def _between(self, asked: cuda.Event, received: cuda.Event) -> float | None:
        # A fork has inherited the events, and cannot read them.
        if not (cuda.is_started() and self._device) or cuda.is_capturing(self._device):
            return None
        with cuda.on_device(self._device):
            are_passed = asked.query() and received.query()
            return asked.elapsed_time(received) / 1000 if are_passed else None

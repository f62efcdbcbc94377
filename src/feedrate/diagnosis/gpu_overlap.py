"""Finds the part of a wait for data in which the GPU still had work queued. That is no loss."""

from collections import deque

import torch

_MOST_PENDING = 64


class GpuOverlap:
    """An event on each side of a wait tells how long the GPU stood idle. Nothing synchronises."""

    def __init__(self) -> None:
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event, float]]
        self._pending = deque(maxlen=_MOST_PENDING)
        self._asked: torch.cuda.Event | None = None

    def ask(self) -> None:
        usable = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        self._asked = _mark() if usable else None

    def receive(self, waited_seconds: float) -> float:
        """End a wait, and return the seconds of all waits that have proved to be overlapped."""
        if self._asked is None:
            return 0
        self._pending.append((self._asked, _mark(), waited_seconds))
        overlapped = 0.0
        while self._pending and self._pending[0][1].query():
            asked, received, waited = self._pending.popleft()
            overlapped += max(waited - asked.elapsed_time(received) / 1000, 0)
        return overlapped


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream())
    return event

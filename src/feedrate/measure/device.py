"""Moves batches to a device, and times steps by the GPU's clock."""

import functools
import inspect
import math
import os
import time
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

from feedrate.measure import cuda
from feedrate.measure.batches import map_batch
from feedrate.measure.steps import EmulatedStep, Lockstep, Step
from feedrate.measure.timing import DeviceUse

_MOST_QUEUED_MARKS = 3 * 16
"""16 steps. CUDA queues about a thousand kernels, so a real model is never that far ahead."""


class StepTimes(NamedTuple):
    """When the GPU reached three points of a step, by `time.perf_counter`."""

    arrived: float
    ready: float
    """The batch is on the device, and all ranks have one."""
    ended: float


class DeviceTimer:
    """Times steps with events, so the host runs ahead of the GPU just as it does in training.

    With `moves`, each batch goes to the GPU before its step. Without, the step is the user's own,
    which moves what it needs, and the host's clock serves for as long as it has used no GPU.
    """

    def __init__(self, *, moves: bool, device: torch.device | None = None) -> None:
        """By default the device is the one that this process's tensors are on."""
        self._moves, self._is_real = moves, False
        self._device = device or cuda.device_in_use() or (_start_cuda() if moves else None)
        self._marks = _Marks()
        if self._device:  # Earlier work is no part of this timing.
            cuda.record(cuda.current_stream(self._device)).synchronize()

    def consumer(self, step: Step | None) -> Callable[[Any], None]:
        is_emulated = isinstance(step, EmulatedStep)
        self._is_real = step is not None and not is_emulated

        def consume(batch: Any) -> None:
            self._mark()
            if self._moves and self._device:
                batch = move_batch(batch, self._device, non_blocking=True)
            if isinstance(step, Lockstep):
                step(batch, on_agreed=self._mark)
            else:
                self._mark()
                if is_emulated:  # It stands for kernels, which would begin after the copy.
                    self._marks.wait(most_queued=0)
                if step is not None:
                    step(batch)
            self._mark()
            self._marks.wait(_MOST_QUEUED_MARKS)  # Or a timing could outlast its budget by far.

        return consume

    def finish(self) -> list[StepTimes]:
        """Wait for the queued steps, and return the times of each that was run."""
        for _ in range(2):  # The second mark finds the GPU idle, which aligns the two clocks.
            self._mark()
            self._marks.wait(most_queued=0)
        times = iter(self._marks.times()[:-2])
        return [StepTimes(*each) for each in zip(times, times, times, strict=False)]

    def use(self, steps: list[StepTimes]) -> DeviceUse | None:
        if self._device is None:
            return None
        busy = sum(each.ended - each.ready for each in steps[1:]) if self._is_real else 0
        return DeviceUse(
            name=cuda.device_name(self._device),
            transfer_seconds=sum(each.ready - each.arrived for each in steps) * self._moves,
            utilisation=busy and busy / (steps[-1].ended - steps[0].ended),
            peak_memory_bytes=cuda.reserved_bytes(self._device),
        )

    def _mark(self) -> None:
        if self._device is None and len(self._marks) < 6:  # Looking takes too long for every step.
            self._device = cuda.device_in_use()
        self._marks.add(self._device)


class _Marks:
    """Points in a GPU's queue. Those that were made before any GPU was in use are the host's."""

    def __init__(self) -> None:
        self._made: list[float] = []
        self._reached: list[float] = []
        """For the marks on the GPU that it has reached, the seconds since the first of them."""
        self._queued: deque[cuda.Event] = deque()
        self._latest: cuda.Event | None = None

    def __len__(self) -> int:
        return len(self._made)

    def add(self, device: torch.device | None) -> None:
        self._made.append(time.perf_counter())
        if device:
            self._queued.append(cuda.record(cuda.current_stream(device), timed=True))

    def wait(self, most_queued: int) -> None:
        while len(self._queued) > most_queued:
            (event := self._queued.popleft()).synchronize()
            seconds = self._latest.elapsed_time(event) / 1000 if self._latest else 0.0
            self._reached.append(seconds + (self._reached[-1] if self._reached else 0.0))
            self._latest = event

    def times(self) -> list[float]:
        """Return when each was reached, by the host's clock. That is never before it was made."""
        first = len(self._made) - len(self._reached)
        pairs = zip(self._made[first:], self._reached, strict=True)
        origin = max((made - reached for made, reached in pairs), default=0.0)
        return [*self._made[:first], *(origin + each for each in self._reached)]


def _start_cuda() -> torch.device:
    """Choose the GPU for a process that has no tensor on any. A rank takes its own."""
    if not cuda.is_started():
        index = int(os.environ.get("LOCAL_RANK", 0)) % max(cuda.device_count(), 1)
        cuda.set_device(torch.device("cuda", index))
    return cuda.current_device()


def time_step(step: Step, batch: Any) -> tuple[float, float]:
    """Run the user's step twice. Return its seconds, with its work on the GPU, and its CPU time."""
    timer, cpu_seconds = DeviceTimer(moves=False), math.inf
    consume = timer.consumer(step)
    for _ in range(2):  # The first is mostly a warm-up.
        begun = time.process_time()
        consume(batch)
        cpu_seconds = min(cpu_seconds, time.process_time() - begun)
    return min(each.ended - each.ready for each in timer.finish()), cpu_seconds


def is_movable(item: Any) -> bool:
    """Return whether something in a batch is moved whole, by its own `to`.

    A mapping is not, unless it holds its values to a device, as a TensorDict can.
    """
    if isinstance(item, MutableMapping) and getattr(item, "device", None) is None:
        return False
    return callable(getattr(item, "to", None))


def move_batch(batch: Any, device: torch.device, *, non_blocking: bool) -> Any:
    """Return the batch with its tensors, and whatever else has a `to` method, on `device`."""

    def move(item: Any) -> Any:
        if isinstance(item, torch.Tensor) or (non_blocking and _can_queue(item.__class__)):
            return item.to(device, non_blocking=non_blocking)
        return item.to(device)

    return map_batch(batch, move, is_movable)


@functools.cache
def _can_queue(kind: Any) -> bool:
    try:
        inspect.signature(kind.to).bind(None, None, non_blocking=True)
    except (AttributeError, TypeError, ValueError):
        return False
    return True

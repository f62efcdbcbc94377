"""What a loader's workers may still take of the machine, and which settings would take more."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from feedrate.measure.machine import free_shm_bytes
from feedrate.measure.usage import memory_bytes
from feedrate.measure.watchdog import free_memory_bytes
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings
from feedrate.report.text import format_settings
from feedrate.tuning.request import Request
from feedrate.tuning.search.model import Model
from feedrate.units import format_bytes

_MEMORY_MARGIN = 1.05
_FILES_A_WORKER = 4  # The ends of its queue and of its sentinel.


@dataclass(frozen=True)
class FreeResources:
    memory_bytes: int
    shm_bytes: float
    files: float

    @classmethod
    def of(cls, request: Request) -> "FreeResources":
        """The least that any rank has."""
        machine, limit, shm = request.machine, request.guard.max_memory_bytes, free_shm_bytes()
        held = memory_bytes([psutil.Process()])
        # Training needs memory too, and so does the page cache.
        memory = min(0.8 * free_memory_bytes() / machine.local_ranks, machine.memory_bytes - held)
        opened = psutil.Process().num_fds() if os.name == "posix" else 0
        own = (
            memory if limit is None else min(memory, limit - held),
            float("inf") if shm is None else shm / machine.local_ranks,
            (machine.open_files or float("inf")) - opened - 32,
        )
        memory, shm_bytes, files = map(min, zip(*request.ranks.gather(own), strict=True))
        return cls(max(int(memory), 0), shm_bytes, files)


@dataclass(frozen=True)
class Bounds:
    resources: FreeResources
    model: Model

    def passed_by(self, settings: Settings) -> Callable[[Settings], Notice] | None:
        """The explanation of the first bound that some settings pass, if they pass any."""
        if not settings["num_workers"]:
            return None
        if self._memory(settings) > self.resources.memory_bytes:
            return self.too_much_memory
        if self.model.queued_bytes(settings) > self.resources.shm_bytes:
            return self.too_much_shm
        return self.too_many_files if self._files(settings) > self.resources.files else None

    def too_much_memory(self, settings: Settings) -> Notice:
        need, free = (
            format_bytes(self._memory(settings)),
            format_bytes(self.resources.memory_bytes),
        )
        each = format_bytes(self.model.profile.worker_bytes)
        return Notice(
            "memory",
            f"{format_settings(settings)} was not tried: it needs {need} of memory, at {each} a "
            f"worker, and {free} is left for workers.",
            "Make the workers hold less, or allow more memory.",
        )

    def too_much_shm(self, settings: Settings) -> Notice:
        need, free = self.model.queued_bytes(settings), self.resources.shm_bytes
        return Notice(
            "shm",
            f"{format_settings(settings)} was not tried: its batches need {format_bytes(need)} of "
            f"/dev/shm, which has {format_bytes(free)} free.",
            "In Docker, --shm-size sets its size.",
        )

    def too_many_files(self, settings: Settings) -> Notice:
        return Notice(
            "open-files",
            f"{format_settings(settings)} was not tried: it needs {self._files(settings):,} open "
            f"files, and {self.resources.files:,.0f} are left.",
            "Raise the limit with `ulimit -n`.",
        )

    def _memory(self, settings: Settings) -> float:
        return _MEMORY_MARGIN * self.model.memory_bytes(settings)

    def _files(self, settings: Settings) -> int:
        """Each tensor that has been received holds a descriptor, until it is its turn."""
        tensors = self.model.queued_batches(settings) * self.model.profile.batch_tensors
        return int(_FILES_A_WORKER * settings["num_workers"] + tensors)

"""The records of the timing loop: a `Timing` of one stream, and a `Trial` of one setting."""

import statistics
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from feedrate.errors import FailureCode
from feedrate.measure.costs import wait_share
from feedrate.system.jobs.outcome import Outcome
from feedrate.system.plain_data import from_data

Settings = dict[str, Any]


@dataclass(frozen=True)
class DeviceUse:
    name: str
    transfer_seconds: float
    """The time that all batches took to reach the device."""
    utilisation: float
    """The share of wall time in which the device was working on a step, the first left out."""
    peak_memory_bytes: int


@dataclass(frozen=True)
class Transfer:
    """The traffic between a loader and its store."""

    size_bytes: int
    requests: int
    server_cpu_seconds: float
    """Of the proxy, and of the server if that is ours."""

    def since(self, before: "Transfer") -> "Transfer":
        return Transfer(*(a - b for a, b in zip(astuple(self), astuple(before), strict=True)))


@dataclass(frozen=True)
class Timing:
    """One stream of batches, timed."""

    samples_per_second: float
    """Samples over wall time, past the prefetch queue."""
    setup_seconds: float
    """Building the loader."""
    first_batch_seconds: float
    """From the built loader to its first batch."""
    total_seconds: float
    """From the start of set-up to the end of wrap-up."""
    arrivals: tuple[float, ...]
    """When each batch came, in seconds from the start of set-up."""
    batch_sizes: tuple[int, ...]
    epoch_ends: tuple[int, ...]
    """How many batches had come at the end of each complete epoch."""
    utilisation: float | None
    """The consumer's share of wall time, the first step left out. None without a step."""
    cpu_seconds: float
    """Of the whole process tree, start-up included."""
    cpu_seconds_per_sample: float
    """Of the whole process tree, after the first batch."""
    disk_read_bytes: int | None
    """What the page cache did not serve. None where the system does not tell."""
    later_disk_read_bytes: int | None
    """The part of that which came after the first batch, and so is no library's own code."""
    other_load: float
    """The share of our CPUs that other programs, or the hypervisor, took meanwhile."""
    peak_memory_bytes: int
    """PSS of the process tree, plus its batches in shared memory."""
    device: DeviceUse | None = None
    transfers: tuple[Transfer, ...] = ()
    """In a remote run: during set-up, and then in each epoch."""
    step_seconds: float | None = None
    """The consumer's mean time for a batch, the first left out. None without a step."""

    def __post_init__(self) -> None:
        if self.step_seconds is None and self.utilisation is not None:  # Format 1 may lack it.
            mean_gap = (self.arrivals[-1] - self.arrivals[0]) / max(len(self.arrivals) - 1, 1)
            object.__setattr__(self, "step_seconds", self.utilisation * mean_gap)

    @property
    def batch_size(self) -> float:
        return statistics.fmean(self.batch_sizes)

    @property
    def transfer_seconds(self) -> float:
        """The mean time that a batch took to reach the device, if there was one."""
        return self.device.transfer_seconds / len(self.arrivals) if self.device else 0

    def wait_share(self, samples_per_second: float) -> float | None:
        """The share of its time that the step waits for data at some speed. None without a step."""
        if self.step_seconds is None:
            return None
        period = self.batch_size / samples_per_second
        return wait_share(period - self.step_seconds, self.step_seconds)

    @property
    def epoch_seconds(self) -> list[float]:
        """Until each complete epoch's last batch, from the built loader or the epoch before."""
        ends = (self.arrivals[end - 1] for end in self.epoch_ends)
        return [end - start for start, end in pairwise((self.setup_seconds, *ends))]

    @property
    def epoch_samples(self) -> list[int]:
        """The number of samples in each complete epoch."""
        bounds = zip((0, *self.epoch_ends), self.epoch_ends, strict=False)
        return [sum(self.batch_sizes[start:end]) for start, end in bounds]


def timing_of(outcome: Outcome) -> Timing | None:
    """The result of a job that ran the timing loop, with the peak that the watchdog saw."""
    if not outcome.ok:
        return None
    timing = from_data(outcome.value, Timing)
    peak = max(timing.peak_memory_bytes, outcome.peak_memory_bytes)
    return replace(timing, peak_memory_bytes=peak)


TrialStatus = Literal["ok", "memory", "timeout", "failed"]
_STATUS_OF: dict[FailureCode, TrialStatus] = {
    "time-limit": "timeout",
    "budget": "timeout",
    "memory-limit": "memory",
    "out-of-memory": "memory",
    "device-memory": "memory",
    "shm": "memory",
}


@dataclass(frozen=True)
class Trial:
    """One timing of one setting. A trial that went wrong has a reason in place of a timing."""

    settings: Settings
    status: TrialStatus
    timing: Timing | None = None
    reason: str = ""
    samples_per_second: float | None = None
    """The score. When a DataLoader is tuned, it counts the start of each epoch."""
    stage: Literal["search", "confirm"] = "search"
    code: FailureCode | None = None

    @classmethod
    def failed(cls, settings: Settings, code: FailureCode, reason: str) -> "Trial":
        return cls(settings, _STATUS_OF.get(code, "failed"), reason=reason, code=code)

    @property
    def wait_share(self) -> float | None:
        """The share of its time that the step waits for data. None without a step, or a timing."""
        speed = self.samples_per_second
        return self.timing.wait_share(speed) if self.timing and speed else None


def format_settings(settings: Settings) -> str:
    pairs = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
    return ", ".join(pairs) or "its defaults"


def typical_trials(trials: Iterable[Trial]) -> list[tuple[Trial, int]]:
    """Return one trial for each setting, with their number: a failed one, or else the median."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(format_settings(trial.settings), []).append(trial)
    typical = []
    for group in groups.values():
        group.sort(key=lambda trial: trial.samples_per_second or 0)
        typical.append((group[0 if group[0].reason else len(group) // 2], len(group)))
    return typical

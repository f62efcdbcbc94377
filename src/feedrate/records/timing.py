"""What the timing loop measures."""

from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any, Literal

from feedrate.errors import FailureCode
from feedrate.units import format_bytes, format_seconds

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
class Link:
    """What is put between a loader and its store."""

    latency_seconds: float = 0
    """Of a round trip."""
    bytes_per_second: float | None = None

    def __str__(self) -> str:
        away = f"{format_seconds(self.latency_seconds)} away" if self.latency_seconds else "direct"
        return away + (f" at {format_bytes(rate)}/s" if (rate := self.bytes_per_second) else "")


@dataclass(frozen=True)
class Transfer:
    """What passed a link."""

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

    @property
    def steady_utilisation(self) -> float | None:
        """The consumer's share at the sustained rate, without the waits of the first batches."""
        seconds = self.arrivals[-1] - self.arrivals[0]
        if self.utilisation is None or not seconds:
            return self.utilisation
        overall = sum(self.batch_sizes[1:]) / seconds
        return min(self.utilisation * self.samples_per_second / overall, 1)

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

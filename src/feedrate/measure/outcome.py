"""How a guarded job ended. A crash, a hang and an overflow are outcomes like any other."""

from dataclasses import dataclass, replace
from typing import Any

from feedrate.records.codec import from_data
from feedrate.records.timing import Timing, TrialStatus


@dataclass(frozen=True)
class Guard:
    """The bounds that a job is held to. The machine's own memory is always guarded too."""

    timeout_seconds: float
    max_memory_bytes: int | None = None


@dataclass(frozen=True)
class Outcome:
    status: TrialStatus
    value: Any = None
    """What the job returned, as plain data."""
    reason: str = ""
    peak_memory_bytes: int = 0

    def timing(self) -> Timing | None:
        """The value of a job that ran the timing loop, with the peak that the watchdog saw."""
        if self.status != "ok":
            return None
        timing = from_data(self.value, Timing)
        peak = max(timing.peak_memory_bytes, self.peak_memory_bytes)
        return replace(timing, peak_memory_bytes=peak)

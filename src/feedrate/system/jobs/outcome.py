"""How a guarded job ended. A crash, a hang and running out of memory are ordinary outcomes."""

from dataclasses import dataclass
from typing import Any, Self

from feedrate.errors import FailureCode, failure_code, summarise
from feedrate.units import format_seconds


@dataclass(frozen=True)
class JobLimits:
    """The limits that a job is held to. The machine's own memory is always guarded too."""

    timeout_seconds: float
    max_memory_bytes: int | None = None


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    """What the job returned, as plain data."""
    code: FailureCode | None = None
    """None if the job succeeded."""
    reason: str = ""
    peak_memory_bytes: int = 0

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        return cls(code=failure_code(error), reason=summarise(error))

    @classmethod
    def of_timeout(cls, limits: JobLimits) -> Self:
        limit = format_seconds(limits.timeout_seconds)
        return cls(code="time-limit", reason=f"stopped at the time limit of {limit}")

    @property
    def ok(self) -> bool:
        return self.code is None

"""The network that the remote scenario emulates."""

from dataclasses import dataclass

from feedrate.units import format_bytes, format_seconds


@dataclass(frozen=True)
class Link:
    """The latency and the bandwidth that are put between a loader and its store."""

    latency_seconds: float = 0
    """Of a round trip."""
    bytes_per_second: float | None = None

    def __str__(self) -> str:
        away = f"{format_seconds(self.latency_seconds)} away" if self.latency_seconds else "direct"
        return away + (f" at {format_bytes(rate)}/s" if (rate := self.bytes_per_second) else "")

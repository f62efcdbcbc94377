"""What a data set has asked of its store and of its cache."""

from dataclasses import dataclass

from feedrate.units import format_bytes, format_count


@dataclass(frozen=True)
class Traffic:
    fetched_bytes: int = 0
    requests: int = 0
    """With those for listing, and with the retries."""
    retries: int = 0
    hits: int = 0
    """Samples that came from the cache."""
    misses: int = 0
    """Samples that came from the source."""
    waited_seconds: float = 0
    """For the source and for writing to the cache, summed over the workers."""

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    def __str__(self) -> str:
        asked = f" in {format_count(self.requests, 'request')} ({self.retries:,} repeated)"
        cached = f" {self.hit_rate:.0%} of the samples came from the cache."
        return (
            f"Fetched {format_bytes(self.fetched_bytes)}{asked * bool(self.requests)}."
            f"{cached * bool(self.hits)}"
        )

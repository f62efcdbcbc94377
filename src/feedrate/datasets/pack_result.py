"""What `feedrate.pack` made."""

from dataclasses import dataclass

from feedrate.units import format_bytes, format_count


@dataclass(frozen=True)
class Pack:
    """It can stand for its path."""

    path: str
    samples: int
    tiled: int
    shards: int
    size_bytes: int
    source_bytes: int
    skipped: tuple[str, ...]
    """Each file that was left out, with the cause."""

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        lines = [
            f"{self.path}: {format_count(self.samples, 'sample')} ({self.tiled:,} tiled) in "
            f"{format_count(self.shards, 'shard')}, {format_bytes(self.size_bytes)} from "
            f"{format_bytes(self.source_bytes)}."
        ]
        return "\n".join(lines + [f"Skipped {each}." for each in self.skipped])

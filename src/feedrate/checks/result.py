"""Whether a loader gives the right samples."""

from dataclasses import dataclass
from typing import Literal

from feedrate.report.views import Printable
from feedrate.system.machine import Machine

FindingCode = Literal[
    "duplicates",
    "missing-samples",
    "repeated-randomness",
    "stale-epoch",
    "uneven-ranks",
    "memory-growth",
    "poor-shuffle",
    "bad-sample",
    "unpicklable",
    "shared-handle",
]


@dataclass(frozen=True)
class Finding:
    code: FindingCode
    message: str
    """The evidence."""
    fix: str


@dataclass(frozen=True, repr=False)
class Checked(Printable):
    """What `check` found in a loader."""

    loader: str
    findings: tuple[Finding, ...]
    not_covered: tuple[str, ...]
    """What it had no time for, or no way to see."""
    samples: int
    """How many were loaded."""
    seconds: float
    machine: Machine

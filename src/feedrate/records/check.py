"""Whether a loader gives the right samples."""

from dataclasses import dataclass
from typing import Literal

from feedrate.records.machine import Machine
from feedrate.records.printing import Printable

Code = Literal[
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
    code: Code
    message: str
    """The evidence."""
    fix: str


@dataclass(frozen=True, repr=False)
class Checked(Printable):
    loader: str
    findings: tuple[Finding, ...]
    not_covered: tuple[str, ...]
    samples: int
    """How many were loaded."""
    seconds: float
    machine: Machine

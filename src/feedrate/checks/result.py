"""Whether a loader gives the right samples."""

from dataclasses import dataclass
from typing import Literal

from feedrate.report.views import Printable
from feedrate.system.machine import Machine

FindingCode = Literal[
    "duplicates",
    "missing-samples",
    "early-stop",
    "repeated-randomness",
    "stale-epoch",
    "uneven-ranks",
    "memory-growth",
    "poor-shuffle",
    "constant-labels",
    "class-mismatch",
    "bad-sample",
    "flaky-loading",
    "unpicklable",
    "shared-handle",
]


@dataclass(frozen=True)
class Finding:
    code: FindingCode
    message: str
    """The evidence."""
    fix: str


@dataclass(frozen=True)
class Box:
    """A bounding box, in fractions of its picture's width and height."""

    left: float
    top: float
    width: float
    height: float
    label: str = ""


@dataclass(frozen=True)
class Picture:
    """A thumbnail, with any mask painted over it."""

    jpeg: str
    """In base64."""
    boxes: tuple[Box, ...] = ()


@dataclass(frozen=True)
class Preview:
    """One sample, as the dataset gave it."""

    pictures: tuple[Picture, ...]
    fields: tuple[tuple[str, str], ...]
    """The name of each part of the sample, and its value in words."""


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
    obstacle: str = ""
    """Why it saw too little to pass the loader, if it did."""
    previews: tuple[Preview, ...] = ()

    @property
    def status(self) -> Literal["passed", "faulty", "unchecked"]:
        """Any finding makes it "faulty". With none, it is "unchecked" if it saw too little."""
        if self.findings:
            return "faulty"
        return "unchecked" if self.obstacle or not self.samples else "passed"

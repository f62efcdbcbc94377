"""What a tuning found."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings, Trial

if TYPE_CHECKING:
    from rich.console import RenderableType

OWN_SETTINGS = "your settings"
"""The name of the baseline that the user came with."""


@dataclass(frozen=True)
class Comparison:
    """The chosen settings against a baseline, from fresh trials that were taken in turns."""

    baseline: str
    settings: Settings
    samples_per_second: float
    gain: float
    """How many times as fast the chosen settings are."""
    interval: tuple[float, float]
    tie: bool


@dataclass(frozen=True, repr=False)
class Tuning:
    strategy: str
    settings: Settings
    """All that was chosen."""
    kwargs: Settings
    """Those of the settings that are keyword arguments of torch's DataLoader."""
    samples_per_second: float
    trials: tuple[Trial, ...]
    """All that was measured."""
    comparisons: tuple[Comparison, ...]
    notices: tuple[Notice, ...]
    machine: Machine
    seconds: float
    measured_at: str
    remembered: bool = False
    """Whether this is an earlier result, reused."""

    def __rich__(self) -> "RenderableType":
        from feedrate.report.tuning import show_tuning

        return show_tuning(self)

    def __repr__(self) -> str:
        from feedrate.report.text import as_plain_text

        return as_plain_text(self)

    def _repr_html_(self) -> str:
        from feedrate.report.pages import tuning_fragment

        return tuning_fragment(self)

"""What a tuning found."""

from dataclasses import dataclass

from feedrate.measure.stats import SMALLEST_DIFFERENCE
from feedrate.measure.timing import Settings, Trial
from feedrate.notices import Notice
from feedrate.report.views import Printable
from feedrate.system.machine import Machine
from feedrate.tuning.search.profile import Profile

OWN_SETTINGS = "your settings"
"""The name of the baseline that the user came with."""
_AS_FAST = 0.99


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
    """Whether no difference was shown. The interval says how large a one could be hidden."""
    rounds: int = 0
    """The pairs of trials. An interval takes at least two."""

    @property
    def is_gain(self) -> bool:
        return not self.tie and self.gain > 1

    def justifies(self, chosen: Settings) -> bool:
        """Whether `chosen` proved faster than this baseline, or as fast with fewer workers."""
        saves = chosen.get("num_workers", 0) < self.settings.get("num_workers", 0)
        as_fast = self.gain >= _AS_FAST and self.interval[0] >= 1 / (1 + SMALLEST_DIFFERENCE)
        return self.is_gain or (saves and as_fast)


@dataclass(frozen=True)
class Offer:
    """Faster settings that would change which samples arrive, their order or their batching."""

    option: str
    """The setting that the user would have to allow."""
    settings: Settings
    samples_per_second: float
    gain: float
    """Over the chosen settings, from fresh trials that were taken in turns."""
    interval: tuple[float, float]


@dataclass(frozen=True, repr=False)
class Tuning(Printable):
    """The settings that `tune` chose, and the evidence for them."""

    strategy: str
    settings: Settings
    """All that was chosen."""
    kwargs: Settings
    """Those of the settings that are keyword arguments of torch's DataLoader."""
    samples_per_second: float
    """At those settings, over a whole epoch with its start."""
    trials: tuple[Trial, ...]
    """All that was measured."""
    comparisons: tuple[Comparison, ...]
    """The gain over your own settings and other baselines."""
    notices: tuple[Notice, ...]
    machine: Machine
    seconds: float
    measured_at: str
    remembered: bool = False
    """Whether this is an earlier result, reused."""
    offers: tuple[Offer, ...] = ()
    """Faster settings that need your permission."""
    profile: Profile | None = None
    framework: str = ""
    """Whose names the report gives the settings, such as "transformers"."""

"""How two benchmarks of one workload differ."""

from dataclasses import dataclass
from typing import Literal

from feedrate.notices import Notice

Verdict = Literal["slower", "broken", "faster", "mended", "same", "undecided", "new", "gone"]


@dataclass(frozen=True)
class Change:
    loader: str
    scenario: str
    """With its link, its ranks or its labels."""
    verdict: Verdict
    old: float | None = None
    new: float | None = None
    """Samples a second."""
    ratio: float | None = None
    p_value: float | None = None
    """Corrected for the number of results that were compared."""
    versions: str = ""
    """Those that changed."""


@dataclass(frozen=True)
class Changes:
    changes: tuple[Change, ...]
    threshold: float
    baseline: str | None
    notices: tuple[Notice, ...]

    @property
    def regressions(self) -> list[Change]:
        return [each for each in self.changes if each.verdict in ("slower", "broken")]

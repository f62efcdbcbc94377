"""How long the rest of a benchmark will take: a guess at first, and then from timings."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Literal

from feedrate.bench.result import LoaderResult, PaperRun, Scenario
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.scenarios import paper

Key = tuple[str, Scenario]
Stage = Literal["prepare", "run", "cell", "model"]

_FIRST_GUESS: dict[Stage, float] = {"prepare": 30, "run": 7, "cell": 7, "model": 7}


class Forecast:
    """All times are in seconds."""

    def __init__(self, plan: Plan, entries: Mapping[str, AdapterClient], runs: int) -> None:
        self._plan, self._entries, self._runs = plan, entries, runs
        self._took: dict[Stage, dict[object, float]] = {stage: {} for stage in _FIRST_GUESS}

    def note(self, stage: Stage, key: object, seconds: float) -> None:
        self._took[stage][key] = seconds

    def expected(self, stage: Stage, key: object = None) -> float:
        took, guess = self._took[stage], _FIRST_GUESS[stage]
        if stage == "prepare":
            guess *= (1 + len(self._plan.scenarios)) / 2
        if stage == "model":
            guess += paper.model_seconds(self._plan)
        elif stage != "cell":  # These go through whole epochs.
            guess *= max(1, self._plan.facts.size_bytes / 5e8)
        return took.get(key) or statistics.median(took.values() or [guess])

    def left(
        self,
        results: Mapping[Key, LoaderResult],
        cells: Iterable[PaperRun],
        current: Key | None = None,
    ) -> float:
        """Once these results and cells are there, and with a run of `current` still to come."""
        plan, names = self._plan, [name for name, each in self._entries.items() if each.can_start]
        unprepared = sum(
            self.expected("prepare", name) + self._runs * len(plan.scenarios) * self.expected("run")
            for name in names
            if (name, "local") not in results
        )
        runs = sum(
            max(self._runs - len(result.runs), key == current) * self.expected("run", key)
            for key, result in results.items()
            if result.status == "ok"
        )
        each = paper.most_cells(plan) * self.expected("cell") + self._runs * self.expected("model")
        protocol = len(names) * each - sum(self.expected(stage_of(cell)) for cell in cells)
        return unprepared + runs + max(protocol, 0) * plan.options.paper + self._remote()

    def from_cells(self, due: Iterable[PaperRun]) -> float:
        """When only these cells and the remote experiment are left."""
        return sum(self.expected(stage_of(cell), cell.loader) for cell in due) + self._remote()

    def _remote(self) -> float:
        """A remote run feeds a step, and so takes about three times as long as a local one."""
        able = sum(e.can_start and e.contender.reads_remote for e in self._entries.values())
        links = len(self._plan.options.links)
        runs = 3 * self.expected("run") * self._runs * (links + bool(links))
        return able * (2 * links * _FIRST_GUESS["prepare"] + runs)


def stage_of(cell: PaperRun) -> Stage:
    return "model" if cell.experiment == "model" else "cell"

"""Forecasts how long the rest of a benchmark will take: by a guess at first, then from timings."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Literal

from feedrate.bench.result import PaperRun
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.scenarios import paper
from feedrate.bench.scenarios.journal import Journal, ResultKey

Activity = Literal["prepare", "run", "paper", "paper-model"]

_FIRST_GUESS: dict[Activity, float] = {"prepare": 30, "run": 7, "paper": 7, "paper-model": 7}


class Forecast:
    """All times are in seconds."""

    def __init__(self, plan: Plan, clients: Mapping[str, AdapterClient], runs: int) -> None:
        self._plan, self._clients, self._runs = plan, clients, runs
        self._took: dict[Activity, dict[object, float]] = {each: {} for each in _FIRST_GUESS}

    def record(self, activity: Activity, key: object, seconds: float) -> None:
        self._took[activity][key] = seconds

    def expected(self, activity: Activity, key: object = None) -> float:
        """Return what the activity last took for `key`, or else for others, or else a guess."""
        took, guess = self._took[activity], _FIRST_GUESS[activity]
        if activity == "prepare":
            guess *= (1 + len(self._plan.scenarios)) / 2
        if activity == "paper-model":
            guess += paper.model_seconds(self._plan)
        elif activity != "paper":  # The other two go through whole epochs.
            guess *= max(1, self._plan.facts.size_bytes / 5e8)
        return took.get(key) or statistics.median(took.values() or [guess])

    def seconds_left(self, journal: Journal, current: ResultKey | None = None) -> float:
        """Forecast all that the journal lacks, with at least one more run of `current`."""
        plan = self._plan
        names = [name for name, client in self._clients.items() if client.can_start]
        unprepared = sum(
            self.expected("prepare", name) + self._runs * len(plan.scenarios) * self.expected("run")
            for name in names
            if (name, "local") not in journal.results
        )
        runs = sum(
            max(self._runs - len(result.runs), key == current) * self.expected("run", key)
            for key, result in journal.results.items()
            if result.status == "ok"
        )
        each = paper.most_runs(plan) * self.expected("paper")
        each += self._runs * self.expected("paper-model")
        done = sum(self.expected(activity_of(run)) for run in journal.paper_runs)
        protocol = max(len(names) * each - done, 0) if plan.options.paper else 0
        return unprepared + runs + protocol + self._remote_seconds()

    def seconds_left_in_paper(self, due: Iterable[PaperRun]) -> float:
        """Forecast the rest once only these runs and the remote scenario are left."""
        protocol = sum(self.expected(activity_of(run), run.loader) for run in due)
        return protocol + self._remote_seconds()

    def _remote_seconds(self) -> float:
        able = sum(each.can_start and each.info.reads_remote for each in self._clients.values())
        links = len(self._plan.options.links)
        # A remote run feeds a step, and so takes about three times as long as a local one.
        runs = 3 * self.expected("run") * self._runs * (links + bool(links))
        return able * (2 * links * _FIRST_GUESS["prepare"] + runs)


def activity_of(run: PaperRun) -> Activity:
    return "paper-model" if run.experiment == "model" else "paper"

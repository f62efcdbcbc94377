"""Forecasts how long the rest of a benchmark will take: by a guess at first, then from timings."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from feedrate.bench.result import LoaderResult, PaperRun
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.protocol import LONGEST_RUN
from feedrate.bench.scenarios import paper, remote
from feedrate.bench.scenarios.journal import Journal
from feedrate.bench.scenarios.rounds import Rounds, budget_seconds
from feedrate.measure.stats import FEWEST_LOOKS

Activity = Literal["install", "prepare", "paper", "paper-model"]

# On two CPUs. Peers install in 2 to 70 s, and preparing takes about 30 s on 200 MB of photos.
_FIRST_GUESS: dict[Activity, float] = {"install": 20, "prepare": 12, "paper": 3, "paper-model": 3}
_RUN_GUESS = 3  # In run times.


class Forecast:
    """All times are in seconds."""

    def __init__(self, plan: Plan, clients: Mapping[str, AdapterClient], journal: Journal) -> None:
        self._plan, self._clients, self._journal = plan, clients, journal
        self._took: dict[Activity, dict[str, float]] = {each: {} for each in _FIRST_GUESS}
        self._startable = [name for name, client in clients.items() if client.can_start]
        self._to_install = {name for name, client in clients.items() if client.needs_install}

    def record(self, activity: Activity, name: str, seconds: float) -> None:
        self._took[activity][name] = seconds

    def seconds_spent(self, activity: Activity) -> float:
        return sum(self._took[activity].values())

    def able(self) -> list[str]:
        """Return the loaders that are ranked, or still may be."""
        local = {name: self._journal.results.get((name, "local")) for name in self._startable}
        return [name for name, result in local.items() if not result or result.status == "ok"]

    def is_repeat(self, name: str) -> bool:
        """Whether an earlier loader has the same adapter, so that this one is not prepared."""
        target = self._clients[name].info.target
        return name != next(n for n, each in self._clients.items() if each.info.target == target)

    def expected(self, activity: Activity, name: str = "") -> float:
        """Return what the activity took for a loader, or else a mean of a guess and the others."""
        took, guess = self._took[activity], _FIRST_GUESS[activity]
        if activity == "prepare":
            growth = 1 + math.sqrt((self._plan.facts.size_bytes or 1e8) / 1e8)
            guess *= growth * (1 + len(self._plan.scenarios)) / 2
        elif activity == "paper-model":
            guess += paper.model_seconds(self._plan)
        return took.get(name) or statistics.fmean([guess, *took.values()])

    def seconds_left(self, rounds: Rounds | None = None) -> float:
        """Forecast all that the journal lacks. The rounds count as if they used up their budget."""
        plan, results, names = self._plan, self._journal.results, self.able()
        unprepared = [name for name in names if (name, "local") not in results]
        installs = len(self._to_install.intersection(names) - self._took["install"].keys())
        preparing = sum(self.expected("prepare") for n in unprepared if not self.is_repeat(n))
        runs = {
            (name, scenario): self._run_seconds(results.get((name, scenario)))
            for name in names
            for scenario in plan.scenarios
        }
        timing = rounds.seconds_left(runs) if rounds else self._all_rounds(runs.values(), preparing)
        each = paper.most_runs(plan) * self.expected("paper")
        each += (plan.options.runs or 1) * self.expected("paper-model")
        done = sum(self.expected(activity_of(run)) for run in self._journal.paper_runs)
        protocol = max(len(names) * each - done, 0) if plan.options.paper else 0
        installing = installs * self.expected("install")
        return installing + preparing + timing + protocol + self._remote_seconds()

    def seconds_left_in_paper(self, due: Iterable[PaperRun]) -> float:
        """Forecast the rest once only these runs and the remote scenario are left."""
        protocol = sum(self.expected(activity_of(run), run.loader) for run in due)
        return protocol + self._remote_seconds()

    @property
    def _size(self) -> float:
        """The data's size, as a multiple of the most that the guesses hold for."""
        return max(1, self._plan.facts.size_bytes / 5e8)

    def _all_rounds(self, runs: Collection[float], still_preparing: float) -> float:
        options = self._plan.options
        owed = (options.runs or FEWEST_LOOKS) * sum(runs)
        if options.runs or len(runs) < 2:
            return owed
        preparing = self.seconds_spent("prepare") + still_preparing
        return max(owed, budget_seconds(options, sum(runs), preparing))

    def _run_seconds(self, result: LoaderResult | None) -> float:
        """Forecast a first run from the best trial: its start, and an epoch if that is short."""
        least = self._plan.options.run_seconds
        timings = [trial.timing for trial in result.trials if trial.timing] if result else []
        if not timings:
            return _RUN_GUESS * least * self._size
        best = max(timings, key=lambda timing: timing.samples_per_second)
        epoch = len(self._plan.data) / best.samples_per_second
        covered = epoch if epoch <= LONGEST_RUN * least else best.total_seconds
        start = min(best.arrivals[0], _RUN_GUESS * least)  # A longer one may have been compiling.
        return start + max(least, covered)

    def _remote_seconds(self) -> float:
        options = self._plan.options
        able = sum(self._clients[name].info.reads_remote for name in self.able())
        links, rounds = len(options.links), options.runs or remote.USUAL_RUNS
        # A remote run feeds a step for whole epochs, and takes about four times a local one's time.
        runs = 4 * self._run_seconds(None) * rounds * (links + bool(links))
        return able * (2 * links * self.expected("prepare") + runs)


def activity_of(run: PaperRun) -> Activity:
    return "paper-model" if run.experiment == "model" else "paper"

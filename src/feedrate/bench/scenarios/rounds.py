"""Decides who runs in each round, and for how long, so that time goes where the answer is open.

Every loader has a few rounds. After that, two loaders run on only while one of them may be the
fastest and it is undecided which. The rounds end when no such pair is left, or the budget is spent.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping

from feedrate.bench.epochs import BRIEF_EPOCH, restart_seconds, usual_restart
from feedrate.bench.ranking import Contest, Rules
from feedrate.bench.result import LoaderResult, ResultKey
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.runner.protocol import LONGEST_RUN
from feedrate.measure.experiment import Experiment
from feedrate.measure.loop import TimingSpec
from feedrate.measure.rate import sustained_rate
from feedrate.measure.stats import FEWEST_LOOKS, MOST_ROUNDS, SMALLEST_DIFFERENCE
from feedrate.measure.timing import Timing

_LEAST_SECONDS, _LEAST_ROUNDS = 30, 4
_WITH_PREPARING_SECONDS = 80
_TIGHT_GAIN = 1.15  # The verdict's gain is timed until its interval reaches no further from it.
_SHORT_RUN_ERROR = 0.1


class Rounds:
    """Yields whose turn it is. The caller adds that run to `results`, and calls `record`."""

    def __init__(
        self,
        results: Mapping[ResultKey, LoaderResult],
        options: BenchOptions,
        rules: Rules,
        preparing_seconds: float,
    ) -> None:
        """The rivals of a scenario should be next to each other in `results`."""
        self._results, self._options, self._rules = results, options, rules
        self._preparing_seconds = preparing_seconds
        timed = {key: each for key, each in results.items() if each.status == "ok"}
        self._experiment = Experiment({key: each.speeds for key, each in timed.items()})
        self._took = {
            key: [run.timing.total_seconds for run in each.runs] for key, each in timed.items()
        }

    def __iter__(self) -> Iterator[ResultKey]:
        self._retire_settled()
        for number, turns in self._experiment.rounds(self._options.runs or MOST_ROUNDS):
            is_owed = self._options.runs or number <= FEWEST_LOOKS
            if not is_owed and self._seconds_for(turns) > self.budget - self.seconds_spent:
                return
            yield from turns
            self._retire_settled()

    def record(self, key: ResultKey, seconds: float) -> None:
        self._took[key].append(seconds)
        if (result := self._results[key]).status == "ok":
            self._experiment.record(key, result.speeds[-1])
        else:
            self._experiment.disqualify(key)

    @property
    def seconds_spent(self) -> float:
        return sum(map(sum, self._took.values()))

    @property
    def budget(self) -> float:
        return budget_seconds(
            self._options, _round_seconds(self._took.values()), self._preparing_seconds
        )

    def seconds_left(self, guesses: Mapping[ResultKey, float]) -> float:
        """Forecast the rest, if the open pairs stay open. `guesses` has a first run's time."""
        took = {key: seconds or [guesses[key]] for key, seconds in self._took.items()}
        owed = sum(
            max((self._options.runs or FEWEST_LOOKS) - len(self._took[key]), 0) * took[key][-1]
            for key in self._experiment.running
        )
        if self._options.runs or len(self._experiment.running) < 2:
            return owed
        budget = budget_seconds(
            self._options, _round_seconds(took.values()), self._preparing_seconds
        )
        return max(owed, budget - self.seconds_spent)

    def _seconds_for(self, turns: list[ResultKey]) -> float:
        return sum(self._took[key][-1] for key in turns)

    def _retire_settled(self) -> None:
        if self._options.runs:
            return
        running = {key: self._results[key] for key in self._experiment.running}
        wanted = {key for key, result in running.items() if len(result.runs) < FEWEST_LOOKS}
        for scenario in {scenario for _, scenario in running}:
            rivals = (each for each in self._results.values() if each.scenario == scenario)
            for pair in _open_pairs(Contest(rivals, self._rules)):
                keys = {(name, scenario) for name in pair}
                # In a resumed round one may be a run ahead. Any further, and one was dropped.
                counts = [len(self._results[key].runs) for key in keys]
                if keys <= running.keys() and max(counts) - min(counts) <= 1:
                    wanted |= keys
        for key in running.keys() - wanted:
            self._experiment.retire(key)


def budget_seconds(options: BenchOptions, round_seconds: float, preparing_seconds: float) -> float:
    """Return the time for the rounds. By default, a benchmark that was soon prepared has more."""
    left = _WITH_PREPARING_SECONDS - preparing_seconds
    return options.budget_seconds or max(_LEAST_SECONDS, _LEAST_ROUNDS * round_seconds, left)


def _round_seconds(took: Iterable[list[float]]) -> float:
    """Return the mean time of the rounds that every loader has."""
    return sum(statistics.fmean(each[:FEWEST_LOOKS]) for each in took if each)


def _open_pairs(contest: Contest) -> Iterator[tuple[str, str]]:
    for leader in (leaders := contest.leaders()):
        for rival in (name for name in contest.loaders if name != leader):
            if contest.needs_longer_runs(leader, rival):
                continue
            ratio = contest.ratio(leader, rival)
            is_headline = (leader, rival) == (leaders[0], contest.reference)
            if ratio.is_undecided or (is_headline and ratio.high > _TIGHT_GAIN * ratio.value):
                yield leader, rival


def covers_epoch(
    result: LoaderResult, timed_samples: int, users_samples: int | None, run_seconds: float
) -> bool:
    """Whether a loader's next run should go on into a second epoch, of `timed_samples` each.

    The first does, unless that would take too long. Later ones are short, unless such runs have
    shown that the restart matters to the user's epoch, or that a short run would mislead.
    """
    if users_samples is None:  # The epoch may never end.
        return False
    if not result.runs:
        fastest = max((trial.samples_per_second or 0 for trial in result.trials), default=0)
        return not fastest or timed_samples / fastest <= LONGEST_RUN * run_seconds
    speed = statistics.median(result.speeds)
    if timed_samples / speed <= BRIEF_EPOCH * run_seconds:
        return True
    whole = [run.timing for run in result.runs if restart_seconds(run.timing) is not None]
    if not whole:
        return False
    restart_share = usual_restart(result) * speed / users_samples
    error = statistics.median(_short_run_error(each, result.queue, run_seconds) for each in whole)
    return restart_share > SMALLEST_DIFFERENCE or abs(error) > _SHORT_RUN_ERROR


def _short_run_error(timing: Timing, queue: int, run_seconds: float) -> float:
    """Return how far off, as a log ratio, the rate would be if this run had been a short one."""
    in_time = sum(at < timing.arrivals[0] + run_seconds for at in timing.arrivals) + 1
    count = max(in_time, TimingSpec(run_seconds, queue).enough_batches)
    ends = [end for end in timing.epoch_ends if end < count]
    early = sustained_rate(timing.arrivals[:count], timing.batch_sizes[:count], ends, queue)
    return math.log(early / timing.samples_per_second)

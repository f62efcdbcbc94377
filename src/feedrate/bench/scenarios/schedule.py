"""The order of a benchmark: prepare each loader, then time them all in turns."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from feedrate.bench.ranking import in_doubt, rank
from feedrate.bench.result import Benchmark, LoaderResult, PaperRun, Scenario
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.process import AdapterProcess, ProcessContext, back_to_back
from feedrate.bench.scenarios import paper
from feedrate.bench.scenarios.forecast import Forecast, activity_of
from feedrate.bench.scenarios.journal import Journal, ResultKey
from feedrate.bench.scenarios.remote import run_remote
from feedrate.measure.experiment import Experiment
from feedrate.units import format_count, format_seconds

OnProgress = Callable[[str, float | None], None]
"""Is told what is happening, and the seconds that are probably left."""

_RUNS, _MOST_RUNS = 5, 15
_SETTINGS_FROM: dict[Scenario, Scenario] = {
    "filtered": "local",
    "shuffle": "local",
    "filtered-ranks": "ranks",
}
"""The scenarios that are not tuned, each with the one whose settings it takes."""


class Schedule:
    def __init__(
        self,
        plan: Plan,
        clients: Mapping[str, AdapterClient],
        on_progress: OnProgress,
        on_result: Callable[[Benchmark], None],
    ) -> None:
        self._plan, self._clients, self._on_progress = plan, clients, on_progress
        self._runs = plan.options.runs or _RUNS
        self._journal = Journal(plan, clients, on_result)
        self._results = self._journal.results
        self._forecast = Forecast(plan, clients, self._runs)

    def run(self) -> Benchmark:
        options = self._plan.options
        if not options.fresh:
            self._journal.resume()
        if options.paper:
            left = format_seconds(self._forecast.seconds_left(self._journal))
            self._on_progress(f"the paper's protocol will take roughly {left}", None)
        for name in self._clients:
            self._prepare(name)
        self._run_rounds()
        if options.paper:
            self._run_paper()
        if options.links:
            self._run_remote()
        return self._journal.finish()

    def _prepare(self, name: str) -> None:
        """Prepare a loader for each scenario that it has no result in yet."""
        started = time.monotonic()
        earlier = {key[1]: result for key, result in self._results.items() if key[0] == name}
        done = dict(earlier)

        def on_stage(stage: str) -> None:
            spent = min(time.monotonic() - started, 0.9 * self._forecast.expected("prepare", name))
            left = self._forecast.seconds_left(self._journal) - spent
            self._on_progress(f"{_title((name, scenario))}: {stage}", left)

        for scenario in self._plan.scenarios:
            client = self._client((name, scenario))
            if scenario in earlier:
                pass
            elif same := self._result_of_same_adapter((name, scenario)):
                done[scenario] = replace(same, loader=name)
            elif scenario == "cold":
                done[scenario] = replace(
                    done["local"], scenario="cold", trials=(), batch_trials=(), features=None
                )
            else:
                tuned = done.get(_SETTINGS_FROM.get(scenario, scenario))
                settings = tuned.settings if tuned and tuned.status == "ok" else None
                done[scenario] = client.prepare(on_stage, settings)
            if (local := done["local"]).status != "ok":
                break
            if self._plan.options.features and local.features is None:
                done["local"] = replace(local, features=client.features(on_stage, local.settings))
        if done == earlier:
            return
        self._results |= {(name, scenario): result for scenario, result in done.items()}
        joined = {key for key, result in done.items() if result.status == "ok"} - earlier.keys()
        if "local" in joined:
            self._forecast.record("prepare", name, time.monotonic() - started)
        # When a loader joins a resumed benchmark, its rivals run again so that all take turns.
        again = [key for key in self._running() if key[1] in joined]
        self._results |= {key: replace(self._results[key], runs=()) for key in again}
        self._journal.save()

    def _result_of_same_adapter(self, key: ResultKey) -> LoaderResult | None:
        """Find an earlier entry of the same adapter. Tuning again could make it another loader."""
        target = self._clients[key[0]].info.target
        same = (other for other, each in self._clients.items() if each.info.target == target)
        return next(filter(None, (self._results.get((other, key[1])) for other in same)), None)

    def _run_rounds(self) -> None:
        """Time every result in the usual rounds, and those still in doubt in further ones."""
        # The rivals within a scenario run next to each other.
        keys = sorted(self._running(), key=lambda key: self._plan.scenarios.index(key[1]))
        experiment = Experiment({key: self._results[key].speeds for key in keys})

        def start(key: ResultKey) -> ProcessContext:
            return self._client(key).start_run(self._results[key].settings)

        for number, turns in experiment.rounds(self._plan.options.runs or _MOST_RUNS):
            if number > self._runs:
                doubtful = in_doubt(rank(self._results.values()))
                turns = [key for key in turns if key in doubtful]
                if len(turns) == 1 and all(len(r.runs) < number for r in self._results.values()):
                    break  # No rival is left to pair its run with.
            back_to_back(turns, start, self._run_once)
            for key in turns:
                if (result := self._results[key]).status == "ok":
                    experiment.record(key, result.speeds[-1])
                else:
                    experiment.disqualify(key)

    def _run_once(self, key: ResultKey, process: AdapterProcess, start_seconds: float) -> None:
        result, started = self._results[key], time.monotonic() - start_seconds
        number = len(result.runs) + 1
        why = f" of {self._runs}" if number <= self._runs else ", to settle a close call"
        left = self._forecast.seconds_left(self._journal, key)
        self._on_progress(f"{_title(key)}: run {number}{why}", left)
        self._results[key] = self._client(key).run(result, process)
        self._forecast.record("run", key, time.monotonic() - started)
        self._journal.save()

    def _run_paper(self) -> None:
        planned = paper.planned_runs(self._plan, self._clients, list(self._results.values()))
        done = {replace(run, timing=None, reason="") for run in self._journal.paper_runs}
        due = [run for run in planned if run not in done]

        def start(run: PaperRun) -> ProcessContext:
            local = self._results[run.loader, "local"]
            return paper.start_run(run, self._clients[run.loader], local)

        def finish(run: PaperRun, process: AdapterProcess, start_seconds: float) -> None:
            workers = "" if run.workers is None else f"{format_count(run.workers, 'worker')}, "
            what = f"{run.experiment}, {workers}batches of {run.batch_size}"
            left = self._forecast.seconds_left_in_paper(due[due.index(run) :])
            self._on_progress(f"{_title((run.loader, run.scenario))}: {what}", left)
            started, client = time.monotonic() - start_seconds, self._clients[run.loader]
            self._journal.paper_runs.append(paper.finish_run(run, client, process))
            self._forecast.record(activity_of(run), run.loader, time.monotonic() - started)
            self._journal.save()

        back_to_back(due, start, finish)

    def _run_remote(self) -> None:
        def on_stage(stage: str) -> None:
            self._on_progress(stage, None)

        journal = self._journal
        local, earlier = journal.benchmark(complete=False).ranked(), journal.remote_results
        for so_far in run_remote(self._plan, self._clients, local, earlier, self._runs, on_stage):
            reached = {(each.loader, each.link) for each in so_far}
            waiting = [each for each in earlier if (each.loader, each.link) not in reached]
            journal.remote_results = so_far + waiting
            journal.save()

    def _client(self, key: ResultKey) -> AdapterClient:
        return replace(self._clients[key[0]], scenario=key[1])

    def _running(self) -> list[ResultKey]:
        return [key for key, result in self._results.items() if result.status == "ok"]


def _title(key: ResultKey) -> str:
    return key[0] if key[1] == "local" else f"{key[0]}, {key[1]}"

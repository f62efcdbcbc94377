"""The order of a benchmark: prepare each loader, then time them all in turns."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from feedrate.bench.result import Benchmark, LoaderResult, ResultKey, Scenario
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.launcher import START_SECONDS
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.protocol import RunLength
from feedrate.bench.scenarios import paper
from feedrate.bench.scenarios.forecast import Forecast, activity_of
from feedrate.bench.scenarios.journal import Journal
from feedrate.bench.scenarios.remote import run_remote
from feedrate.bench.scenarios.rounds import Rounds, covers_epoch
from feedrate.units import format_count, format_seconds

OnProgress = Callable[[str, float | None], None]
"""Is told what is happening, and the seconds that are probably left."""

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
        self._journal = Journal(plan, clients, on_result)
        self._results = self._journal.results
        self._forecast = Forecast(plan, clients, self._journal)

    def run(self) -> Benchmark:
        options = self._plan.options
        if options.resumable and not options.fresh:
            self._journal.resume()
        if options.paper:
            left = format_seconds(self._forecast.seconds_left())
            self._on_progress(f"the paper's protocol will take roughly {left}", None)
        with contextlib.closing(self._plan.children):
            for name in self._clients:
                self._admit(name)
            self._warm_up()
            for name in self._clients:
                self._prepare(name)
            self._run_rounds()
            if options.paper:
                self._run_paper()
            if options.links:
                self._run_remote()
        return self._journal.finish()

    def _admit(self, name: str) -> None:
        """Install a loader's library if need be, and record it if it cannot take part."""
        if (name, "local") in self._results:
            return
        client, started = self._clients[name], time.monotonic()
        client.log_file.write_bytes(b"")
        installs = client.needs_install
        result = client.admit(
            lambda stage: self._on_progress(f"{name}: {stage}", self._forecast.seconds_left())
        )
        if result.status != "ok":
            self._results[name, "local"] = result
        elif installs:
            self._forecast.record("install", name, time.monotonic() - started)

    def _warm_up(self) -> None:
        self._on_progress("importing torch", self._forecast.seconds_left())
        able = (self._clients[name] for name in self._forecast.able())
        logs = {client.interpreter(): client.log_file for client in able}
        self._plan.children.warm_up(logs, self._plan.options.timeout_seconds + START_SECONDS)

    def _prepare(self, name: str) -> None:
        """Prepare a loader for each scenario that it has no result in yet."""
        started = time.monotonic()
        earlier = {key[1]: result for key, result in self._results.items() if key[0] == name}
        done = dict(earlier)

        def on_stage(stage: str) -> None:
            spent = min(time.monotonic() - started, 0.9 * self._forecast.expected("prepare", name))
            left = self._forecast.seconds_left() - spent * ("local" not in earlier)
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
        if "local" in joined and not self._forecast.is_repeat(name):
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
        plan, options = self._plan, self._plan.options
        for key in sorted(self._results, key=lambda key: plan.scenarios.index(key[1])):
            self._results[key] = self._results.pop(key)  # A scenario's rivals run side by side.
        rounds = Rounds(self._results, options, plan.rules, self._forecast.seconds_spent("prepare"))
        for key in rounds:
            result, started = self._results[key], time.monotonic()
            number = f"run {len(result.runs) + 1}" + f" of {options.runs}" * bool(options.runs)
            self._on_progress(f"{_title(key)}: {number}", self._forecast.seconds_left(rounds))
            samples = len(plan.data), plan.rules.epoch_samples
            length = RunLength(covers_epoch(result, *samples, options.run_seconds))
            self._results[key] = self._client(key).run(result, length)
            self._journal.save()
            rounds.record(key, time.monotonic() - started)

    def _run_paper(self) -> None:
        planned = paper.planned_runs(self._plan, self._clients, list(self._results.values()))
        done = {replace(run, timing=None, reason="") for run in self._journal.paper_runs}
        due = [run for run in planned if run not in done]
        for place, run in enumerate(due):
            workers = "" if run.workers is None else f"{format_count(run.workers, 'worker')}, "
            what = f"{run.experiment}, {workers}batches of {run.batch_size}"
            left = self._forecast.seconds_left_in_paper(due[place:])
            self._on_progress(f"{_title((run.loader, run.scenario))}: {what}", left)
            started, local = time.monotonic(), self._results[run.loader, "local"]
            self._journal.paper_runs.append(paper.take_run(run, self._clients[run.loader], local))
            self._forecast.record(activity_of(run), run.loader, time.monotonic() - started)
            self._journal.save()

    def _run_remote(self) -> None:
        def on_stage(stage: str) -> None:
            self._on_progress(stage, None)

        journal = self._journal
        local, earlier = journal.benchmark(complete=False).ranked(), journal.remote_results
        for so_far in run_remote(self._plan, self._clients, local, earlier, on_stage):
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

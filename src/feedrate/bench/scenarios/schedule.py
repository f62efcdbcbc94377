"""The order of a benchmark: prepare each contender, run them in turns, and save as results come."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar

from feedrate.bench.advice import cautions, recommend
from feedrate.bench.ranking import in_doubt, rank
from feedrate.bench.result import Benchmark, LoaderResult, PaperRun, Scenario
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.process import AdapterProcess, Starting
from feedrate.bench.scenarios import paper
from feedrate.bench.scenarios.forecast import Forecast, Key, stage_of
from feedrate.bench.scenarios.remote import run_remote
from feedrate.errors import InputError
from feedrate.notices import Notice
from feedrate.report.json_format import from_json, to_json
from feedrate.system.own_folder import cache_folder, digest, write_atomically
from feedrate.system.watchdog import free_memory_bytes
from feedrate.units import format_count, format_seconds

OnProgress = Callable[[str, float | None], None]
"""Told what is happening, and the seconds that are probably left."""
Item = TypeVar("Item")

RUNS, MOST_RUNS = 5, 15
_MEMORY_A_START = 2 * 10**9  # A waiting process holds a fifth of this, and the rest is for the run.
_MOST_STARTS = 24
_TUNED_AS: dict[Scenario, Scenario] = {
    "filtered": "local",
    "shuffle": "local",
    "filtered-ranks": "ranks",
}


class Schedule:
    def __init__(
        self,
        plan: Plan,
        entries: dict[str, AdapterClient],
        on_progress: OnProgress,
        on_result: Callable[[Benchmark], None],
    ) -> None:
        self._plan, self._entries, options = plan, entries, plan.options
        self._on_progress, self._on_result = on_progress, on_result
        self._runs = options.runs or RUNS
        self._results: dict[Key, LoaderResult] = {}
        self._remote: list[LoaderResult] = []
        self._cells: list[PaperRun] = []
        self._notices = list(plan.notices)
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._forecast = Forecast(plan, entries, self._runs)
        # Whatever would change a figure is in the journal's name, so nothing else is resumed.
        who = [(each.contender.name, each.contender.lineage) for each in entries.values()]
        how = (
            plan.batch_sizes,
            options.run_seconds,
            options.epochs,
            options.features,
            options.paper,
        )
        what = (plan.scenarios, plan.where, plan.ranks, bool(plan.bucket))
        name = digest(plan.machine.identity, plan.facts, who, how, what)
        self._journal = cache_folder("bench") / f"unfinished-{name}.json"

    def carry_out(self) -> Benchmark:
        options = self._plan.options
        if not options.fresh:
            self._resume()
        if options.paper:
            self._say(
                f"the paper's protocol will take roughly {format_seconds(self._seconds_left())}"
            )
        for name in self._entries:
            self._prepare(name)
        for number in range(1, (options.runs or MOST_RUNS) + 1):
            # One that sat a round out stays out, so that runs are paired with their own round.
            due = [key for key in self._live() if len(self._results[key].runs) == number - 1]
            if number > self._runs:
                doubtful = in_doubt(rank(self._results.values()))
                due = [key for key in due if key in doubtful]
                if len(due) == 1 and all(len(r.runs) < number for r in self._results.values()):
                    break
            due.sort(key=lambda key: self._plan.scenarios.index(key[1]))  # Rivals run close by.
            # Rounds go there and back, from another start each time, so nobody keeps a place.
            shift = (number - 1) // 2 % max(len(due), 1)
            self._round((due[shift:] + due[:shift])[:: 1 if number % 2 else -1])
        if options.paper:
            self._run_cells()
        if options.links:
            local, earlier = self._so_far(complete=False).ranked(), self._remote
            for so_far in run_remote(
                self._plan, self._entries, local, earlier, self._runs, self._say
            ):
                places = {(each.loader, each.link) for each in so_far}
                self._remote = so_far + [e for e in earlier if (e.loader, e.link) not in places]
                self._save()
        benchmark = self._so_far(complete=True)
        self._on_result(benchmark)
        self._journal.unlink(missing_ok=True)
        return benchmark

    def _say(self, what: str) -> None:
        self._on_progress(what, None)

    def _entry(self, key: Key) -> AdapterClient:
        return replace(self._entries[key[0]], scenario=key[1])

    def _resume(self) -> None:
        try:
            earlier = from_json(self._journal.read_bytes(), Benchmark)
        except (OSError, InputError):
            return
        # What failed or was missing gets another chance.
        sound = [each for each in earlier.results if each.status not in ("failed", "unavailable")]
        local = [each for each in sound if each.scenario == "local"]
        kept = {each.loader for each in local if self._entries[each.loader].can_resume(each)}
        for result in (each for each in sound if each.loader in kept):
            if result.scenario != "remote":
                self._results[result.loader, result.scenario] = result
            elif result.status == "ok" and result.link in self._plan.options.links:
                self._remote.append(result)
        self._cells = [cell for cell in earlier.cells if cell.loader in kept and cell.timing]
        if self._results:
            self._started_at = earlier.started_at
            message = f"Resumed the benchmark that began at {earlier.started_at}."
            self._notices.append(Notice("resumed", message, "--fresh starts again."))

    def _prepare(self, name: str) -> None:
        started = time.monotonic()
        earlier = {key[1]: result for key, result in self._results.items() if key[0] == name}
        done = dict(earlier)

        def report(stage: str) -> None:
            spent = min(time.monotonic() - started, 0.9 * self._forecast.expected("prepare", name))
            self._on_progress(f"{_title((name, scenario))}: {stage}", self._seconds_left() - spent)

        for scenario in self._plan.scenarios:
            entry = self._entry((name, scenario))
            if scenario in earlier:
                pass
            elif twin := self._prepared_twin((name, scenario)):
                done[scenario] = replace(twin, loader=name)
            elif scenario == "cold":
                done[scenario] = replace(
                    done["local"], scenario="cold", trials=(), batch_trials=(), features=None
                )
            else:
                tuned = done.get(_TUNED_AS.get(scenario, scenario))
                settings = tuned.settings if tuned and tuned.status == "ok" else None
                done[scenario] = entry.prepare(report, settings)
            if (local := done["local"]).status != "ok":
                break
            if self._plan.options.features and local.features is None:
                done["local"] = replace(local, features=entry.features(report, local.settings))
        if done == earlier:
            return
        self._results |= {(name, scenario): result for scenario, result in done.items()}
        joined = {key for key, result in done.items() if result.status == "ok"} - earlier.keys()
        if "local" in joined:
            self._forecast.note("prepare", name, time.monotonic() - started)
        # Where it joins a resumed benchmark, the others run again so that all take turns.
        again = [key for key in self._live() if key[1] in joined]
        self._results |= {key: replace(self._results[key], runs=()) for key in again}
        self._save()

    def _prepared_twin(self, key: Key) -> LoaderResult | None:
        """A loader that is entered twice is tuned once: other settings would make it another."""
        target = self._entries[key[0]].contender.target
        same = (other for other, each in self._entries.items() if each.contender.target == target)
        return next(filter(None, (self._results.get((other, key[1])) for other in same)), None)

    def _round(self, keys: list[Key]) -> None:
        def start(key: Key) -> Starting:
            return self._entry(key).start_run(self._results[key].settings)

        _back_to_back(keys, start, self._run)

    def _run(self, key: Key, job: AdapterProcess, starting: float) -> None:
        result, started = self._results[key], time.monotonic() - starting
        number = len(result.runs) + 1
        why = f" of {self._runs}" if number <= self._runs else ", to settle a close call"
        self._on_progress(f"{_title(key)}: run {number}{why}", self._seconds_left(key))
        self._results[key] = self._entry(key).run(result, job)
        self._forecast.note("run", key, time.monotonic() - started)
        self._save()

    def _run_cells(self) -> None:
        cells = paper.cells_of(self._plan, self._entries, list(self._results.values()))
        done = {replace(cell, timing=None, reason="") for cell in self._cells}
        due = [cell for cell in cells if cell not in done]

        def start(cell: PaperRun) -> Starting:
            local = self._results[cell.loader, "local"]
            return paper.start_cell(cell, self._entries[cell.loader], local)

        def run(cell: PaperRun, job: AdapterProcess, starting: float) -> None:
            workers = "" if cell.workers is None else f"{format_count(cell.workers, 'worker')}, "
            what = f"{cell.experiment}, {workers}batches of {cell.batch_size}"
            left = self._forecast.from_cells(due[due.index(cell) :])
            self._on_progress(f"{_title((cell.loader, cell.scenario))}: {what}", left)
            started = time.monotonic() - starting
            self._cells.append(paper.run_cell(cell, self._entries[cell.loader], job))
            self._forecast.note(stage_of(cell), cell.loader, time.monotonic() - started)
            self._save()

        _back_to_back(due, start, run)

    def _live(self) -> list[Key]:
        return [key for key, result in self._results.items() if result.status == "ok"]

    def _seconds_left(self, current: Key | None = None) -> float:
        return self._forecast.left(self._results, self._cells, current)

    def _save(self) -> None:
        benchmark = self._so_far(complete=False)
        write_atomically(self._journal, to_json(benchmark))
        self._on_result(benchmark)

    def _so_far(self, *, complete: bool) -> Benchmark:
        ranked = rank(self._results.values())
        recommended, recommendation = recommend(ranked)
        return Benchmark(
            machine=self._plan.machine,
            workload=self._plan.facts,
            results=(*ranked, *rank(self._remote)),
            recommended=recommended,
            recommendation=recommendation,
            notices=(*self._notices, *cautions(ranked)),
            started_at=self._started_at,
            complete=complete,
            cells=tuple(self._cells),
        )


def _back_to_back(
    items: list[Item],
    start: Callable[[Item], Starting],
    run: Callable[[Item, AdapterProcess, float], None],
) -> None:
    """The processes start together and are timed back to back, once all of them are idle.

    A shared machine's speed wanders within seconds. Runs that are close in time share its mood.
    `run` is also told the seconds that starting took, for each.
    """
    at_once = max(min(free_memory_bytes() // _MEMORY_A_START, _MOST_STARTS), 1)
    for first in range(0, len(items), at_once):
        with contextlib.ExitStack() as stack:
            began, some = time.monotonic(), items[first : first + at_once]
            jobs = [stack.enter_context(start(item)) for item in some]
            for job in jobs:
                job.process.await_ready()
            starting = (time.monotonic() - began) / len(jobs)
            for item, job in zip(some, jobs, strict=True):
                run(item, job, starting)


def _title(key: Key) -> str:
    return key[0] if key[1] == "local" else f"{key[0]}, {key[1]}"

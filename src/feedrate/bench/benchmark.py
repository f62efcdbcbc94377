"""A whole benchmark: prepare each contender, run them in turns, and save as results come."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

import filelock

from feedrate.bench.advice import cautions, recommend
from feedrate.bench.contenders import gather, resolve_names
from feedrate.bench.entry import Entry
from feedrate.bench.plan import Options, Plan, make_plan
from feedrate.bench.ranking import in_doubt, rank
from feedrate.bench.remote.experiment import run_remote
from feedrate.errors import InputError
from feedrate.measure.outcome import Guard
from feedrate.measure.supervisor import Started
from feedrate.measure.watchdog import free_memory_bytes
from feedrate.records.bench import Benchmark, Result
from feedrate.records.codec import from_json, to_json
from feedrate.records.notice import Notice
from feedrate.storage.cache import cache_folder, digest, write_atomically

OnProgress = Callable[[str, float | None], None]
"""Told what is happening, and the seconds that are probably left."""

RUNS, MOST_RUNS = 5, 15
_MEMORY_A_START = 2 * 10**9  # A waiting process holds a fifth of this, and the rest is for the run.
_FIRST_GUESS = {"prepare": 30.0, "run": 7.0}  # Seconds, until one has been timed.


def run_benchmark(
    options: Options,
    on_progress: OnProgress = lambda *_: None,
    on_result: Callable[[Benchmark], None] = lambda _: None,
) -> Benchmark:
    """`on_result` is given the benchmark so far, each time that it grows."""
    targets = resolve_names(options.loaders)
    with _only_benchmark(on_progress):
        on_progress("reading the data", None)
        plan = make_plan(options)
        log = cache_folder("logs") / "adapters.log"
        log.write_bytes(b"")
        contenders = gather(targets, plan.workload_file, Guard(options.timeout_seconds + 30), log)
        entries = {each.name: Entry(each, plan) for each in contenders}
        return _Schedule(plan, entries, on_progress, on_result).carry_out()


@contextlib.contextmanager
def _only_benchmark(on_progress: OnProgress) -> Iterator[None]:
    """Two at once would spoil each other's timings, and fill the same folders."""
    lock = filelock.FileLock(cache_folder("bench") / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        on_progress("waiting for another benchmark to end", None)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class _Schedule:
    def __init__(
        self,
        plan: Plan,
        entries: dict[str, Entry],
        on_progress: OnProgress,
        on_result: Callable[[Benchmark], None],
    ) -> None:
        self._plan, self._entries = plan, entries
        self._on_progress, self._on_result = on_progress, on_result
        self._runs = plan.options.runs or RUNS
        self._results: dict[tuple[str, str], Result] = {}
        self._remote: list[Result] = []
        self._notices = list(plan.notices)
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._took: dict[str, dict[str, float]] = {"prepare": {}, "run": {}}
        # Whatever would change a figure is in the journal's name, so nothing else is resumed.
        who = [(each.contender.name, each.contender.lineage) for each in entries.values()]
        how = (plan.batch_sizes, plan.options.run_seconds, plan.options.cold)
        name = digest(plan.machine.identity, plan.facts, who, how)
        self._journal = cache_folder("bench") / f"unfinished-{name}.json"

    def carry_out(self) -> Benchmark:
        if not self._plan.options.fresh:
            self._resume()
        for name in self._entries:
            if (name, "local") not in self._results:
                self._prepare(name)
        for number in range(1, (self._plan.options.runs or MOST_RUNS) + 1):
            # One that sat a round out stays out, so that runs are paired with their own round.
            due = [key for key in self._live() if len(self._results[key].runs) == number - 1]
            if number > self._runs:
                doubtful = in_doubt(rank(self._results.values()))
                due = [key for key in due if key in doubtful]
                if len(due) == 1 and all(len(r.runs) < number for r in self._results.values()):
                    break
            # Rounds go there and back, from another start each time, so nobody keeps a place.
            shift = (number - 1) // 2 % max(len(due), 1)
            self._round((due[shift:] + due[:shift])[:: 1 if number % 2 else -1])
        if self._plan.options.links:
            local = self._so_far(complete=False).ranked()
            for so_far in run_remote(self._plan, self._entries, local, self._runs, self._say):
                self._remote = so_far
                self._on_result(self._so_far(complete=False))
        benchmark = self._so_far(complete=True)
        self._on_result(benchmark)
        self._journal.unlink(missing_ok=True)
        return benchmark

    def _say(self, what: str) -> None:
        self._on_progress(what, None)

    def _resume(self) -> None:
        try:
            earlier = from_json(self._journal.read_bytes(), Benchmark)
        except (OSError, InputError):
            return
        # What failed or was missing gets another chance.
        retry = {
            each.loader for each in earlier.results if each.status in ("failed", "unavailable")
        }
        for result in earlier.results:
            if result.loader not in retry and self._entries[result.loader].can_resume(result):
                self._results[result.loader, result.scenario] = result
        if self._results:
            self._started_at = earlier.started_at
            message = f"Resumed the benchmark that began at {earlier.started_at}."
            self._notices.append(Notice("resumed", message, "--fresh starts again."))

    def _prepare(self, name: str) -> None:
        started = time.monotonic()

        def report(stage: str) -> None:
            spent = min(time.monotonic() - started, 0.9 * self._expected("prepare", name))
            self._on_progress(f"{name}: {stage}", self._seconds_left() - spent)

        if twin := self._prepared_twin(name):
            result = replace(twin, loader=name)
        elif (result := self._entries[name].prepare(report)).status == "ok":
            self._took["prepare"][name] = time.monotonic() - started
        self._results[name, "local"] = result
        if result.status == "ok":
            # If it joins a resumed benchmark, the others run again so that all take turns.
            self._results.update(
                {key: replace(self._results[key], runs=()) for key in self._live()}
            )
            if self._plan.options.cold:
                self._results[name, "cold"] = replace(
                    result, scenario="cold", trials=(), batch_trials=()
                )
        self._save()

    def _prepared_twin(self, name: str) -> Result | None:
        """A loader that is entered twice is tuned once: other settings would make it another."""
        target = self._entries[name].contender.target
        same = (other for other, each in self._entries.items() if each.contender.target == target)
        return next(filter(None, (self._results.get((other, "local")) for other in same)), None)

    def _round(self, keys: list[tuple[str, str]]) -> None:
        """The processes start together and are timed back to back, once all of them are idle.

        A shared machine's speed wanders within seconds. Runs that are close in time share its mood.
        """
        at_once = max(free_memory_bytes() // _MEMORY_A_START, 1)
        for first in range(0, len(keys), at_once):
            with contextlib.ExitStack() as stack:
                began, started = time.monotonic(), {}
                for key in keys[first : first + at_once]:
                    start = self._entries[key[0]].start_run(self._results[key])
                    started[key] = stack.enter_context(start)
                for each in started.values():
                    each.await_ready()
                starting = (time.monotonic() - began) / len(started)
                for key, each in started.items():
                    self._run(key, each, starting)

    def _run(self, key: tuple[str, str], process: Started, starting: float) -> None:
        result, started = self._results[key], time.monotonic() - starting
        number = len(result.runs) + 1
        which = (
            f"run {number} of {self._runs}"
            if number <= self._runs
            else f"run {number}, to settle a close call"
        )
        self._on_progress(
            f"{result.loader}: {'cold ' * (key[1] == 'cold')}{which}", self._seconds_left(key)
        )
        self._results[key] = self._entries[result.loader].run(result, process)
        self._took["run"][result.loader] = time.monotonic() - started
        self._save()

    def _live(self) -> list[tuple[str, str]]:
        return [key for key, result in self._results.items() if result.status == "ok"]

    def _seconds_left(self, current: tuple[str, str] | None = None) -> float:
        runs_each = self._runs * (2 if self._plan.options.cold else 1)
        unprepared = sum(
            self._expected("prepare", name) + runs_each * self._expected("run", name)
            for name, entry in self._entries.items()
            if (name, "local") not in self._results and entry.can_start
        )
        return unprepared + sum(
            max(self._runs - len(self._results[key].runs), key == current)
            * self._expected("run", key[0])
            for key in self._live()
        )

    def _expected(self, stage: str, name: str) -> float:
        took = self._took[stage]
        return took.get(name) or statistics.median(took.values() or [_FIRST_GUESS[stage]])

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
        )

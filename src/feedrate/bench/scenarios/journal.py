"""The results of a benchmark so far. They are saved as they grow, so that it can be resumed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime

from feedrate.bench.advice import cautions
from feedrate.bench.ranking import rank
from feedrate.bench.result import Benchmark, LoaderResult, PaperRun, ResultKey
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.verdict import recommend
from feedrate.errors import InputError
from feedrate.notices import Notice
from feedrate.report.json_format import from_json, to_json
from feedrate.system.own_folder import cache_folder, digest, write_atomically

_SLOW_SAVE_SECONDS, _SAVING_SHARE = 0.25, 0.05


class Journal:
    """The schedule changes `results`, `remote_results` and `paper_runs`, and then calls `save`."""

    def __init__(
        self,
        plan: Plan,
        clients: Mapping[str, AdapterClient],
        on_result: Callable[[Benchmark], None],
    ) -> None:
        self.results: dict[ResultKey, LoaderResult] = {}
        self.remote_results: list[LoaderResult] = []
        self.paper_runs: list[PaperRun] = []
        self._plan, self._clients, self._on_result = plan, clients, on_result
        self._save_due = 0.0
        self._notices = list(plan.notices)
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        # Whatever would change a figure is in the file's name, so no other benchmark resumes it.
        options = plan.options
        loaders = [(each.info.name, each.info.code_digest) for each in clients.values()]
        method = (options.run_seconds, options.epochs, options.features, options.paper, plan.rules)
        scenarios = (plan.scenarios, plan.batch_sizes, plan.where, plan.ranks, bool(plan.bucket))
        name = digest(plan.machine.identity, plan.facts, loaders, method, scenarios)
        self._file = cache_folder("bench") / f"unfinished-{name}.json"

    def resume(self) -> None:
        """Take over the results of an interrupted benchmark. What failed gets another chance."""
        try:
            earlier = from_json(self._file.read_bytes(), Benchmark)
        except (OSError, InputError):
            return
        sound = [each for each in earlier.results if each.status not in ("failed", "unavailable")]
        local = [each for each in sound if each.scenario == "local"]
        kept = {each.loader for each in local if self._clients[each.loader].can_resume(each)}
        for result in (each for each in sound if each.loader in kept):
            if result.scenario != "remote":
                self.results[result.loader, result.scenario] = result
            elif result.status == "ok" and result.link in self._plan.options.links:
                self.remote_results.append(result)
        self.paper_runs = [run for run in earlier.cells if run.loader in kept and run.timing]
        if self.results:
            self._started_at = earlier.started_at
            message = f"Resumed the benchmark that began at {earlier.started_at}."
            self._notices.append(Notice("resumed", message, "--fresh starts again."))

    def save(self) -> None:
        """Save the results, unless they are so large that saving would take much of the time."""
        if (started := time.monotonic()) < self._save_due:
            return
        benchmark = self.benchmark(complete=False)
        if self._plan.options.resumable:
            write_atomically(self._file, to_json(benchmark))
        self._on_result(benchmark)
        if (took := time.monotonic() - started) > _SLOW_SAVE_SECONDS:
            self._save_due = started + took / _SAVING_SHARE

    def finish(self) -> Benchmark:
        """Hand over the complete benchmark, and remove the file."""
        benchmark = self.benchmark(complete=True)
        self._on_result(benchmark)
        self._file.unlink(missing_ok=True)
        return benchmark

    def benchmark(self, *, complete: bool) -> Benchmark:
        rules = self._plan.rules
        ranked = rank(self.results.values(), rules)
        recommended, recommendation = recommend(ranked, rules, self._plan.facts.tokens_per_sample)
        remote = rank(self.remote_results, replace(rules, repeated_looks=False))
        return Benchmark(
            machine=self._plan.machine,
            workload=self._plan.facts,
            results=(*ranked, *remote),
            recommended=recommended,
            recommendation=recommendation,
            notices=(*self._notices, *cautions(ranked, rules.epoch_samples)),
            started_at=self._started_at,
            complete=complete,
            cells=tuple(self.paper_runs),
            baseline=self._plan.options.baseline,
        )

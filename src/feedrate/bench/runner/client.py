"""One contender as the benchmark sees it: from outside, with every failure turned into a result."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from feedrate.bench.result import (
    FILTERED,
    WITH_RANKS,
    Fault,
    Features,
    LoaderResult,
    Run,
    Scenario,
    Status,
)
from feedrate.bench.runner.adapter_info import AdapterInfo
from feedrate.bench.runner.environments import INSTALL_SECONDS, Environment
from feedrate.bench.runner.page_cache import page_cache_in, set_page_cache
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.process import AdapterProcess, Report, Starting, invocation
from feedrate.bench.runner.protocol import Consumer, JobSpec, Preparation, RankGroup, RemoteSpec
from feedrate.bench.workloads.images.workload import Workload
from feedrate.bench.workloads.verification import count_faults
from feedrate.errors import FailureCode, RunError
from feedrate.measure.timing import Settings, timing_of
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.jobs.supervisor import start_command
from feedrate.system.own_folder import cache_folder, digest, is_complete, mark_used
from feedrate.system.plain_data import from_data, to_data
from feedrate.version import __version__

_START_SECONDS = 30  # Allowed on top of a time limit, for importing torch.


@dataclass(frozen=True)
class AdapterClient:
    """A contender in one scenario."""

    contender: AdapterInfo
    plan: Plan
    scenario: Scenario = "local"
    faraway: RemoteSpec | None = None
    consumer: Consumer | None = None
    batch_size: int | None = None
    """These two are the plan's by default."""

    @property
    def can_start(self) -> bool:
        return not (self.contender.broken or self.contender.unsupported) and (
            self.plan.options.install or self._environment.python is not None
        )

    @property
    def versions(self) -> dict[str, str]:
        ours = {"feedrate": __version__} if self.contender.is_ours else {}
        return ours | self._environment.versions() if self._environment.python else {}

    @property
    def folders(self) -> tuple[Path, Path]:
        """Of the converted data, and of its marked twin."""
        assignment = self._assignment()
        return Path(assignment.folder), Path(assignment.marked_folder)

    def can_resume(self, result: LoaderResult) -> bool:
        """Whether an earlier result still has its library and its converted data."""
        same = self.can_start and result.versions == self.versions
        return same and is_complete(self.folders[0])

    def prepare(self, report: Report, settings: Settings | None = None) -> LoaderResult:
        """Install, convert, tune unless there are settings, and verify. It has yet to be run."""
        contender, data = self.contender, self._data
        result = LoaderResult(contender.name, "ok", self.scenario, decoder=contender.decoder)
        result = replace(result, ranks=data.ranks, where=tuple(data.where_labels))
        if self.scenario == "local":
            result = replace(result, code=contender.code, system_packages=contender.system_packages)
        if refusal := self._refusal(report):
            return replace(result, status=refusal[0], reason=refusal[1], remedy=refusal[2])
        done = self._prepared(report, settings)
        if self.scenario in WITH_RANKS and not done.reason:
            report("verifying")
            done = self._verified_on_ranks(done)
        result = replace(
            result,
            versions=self.versions,
            installation=self._environment.installation(),
            samples=len(data.kept()),
            conversion=done.conversion,
            settings=done.settings,
            space=done.space,
            trials=done.trials,
            batch_trials=done.batch_trials,
            shuffle=done.shuffle,
        )
        if done.faults:
            return _wrong(result, done.faults)
        return self._failed(result, done.reason, done.code) if done.reason else result

    def features(self, report: Report, settings: Settings) -> Features:
        seconds = 3 * self.plan.options.timeout_seconds
        outcome = self._do("features", {"settings": settings}, seconds, report)
        return from_data(outcome.value, Features) if outcome.value else Features(*["failed"] * 3)

    def start_run(self, settings: Settings, *, epochs: int = 0, batches: int = 0) -> Starting:
        """A fresh process, which imports what it needs and then waits for `run`.

        It takes that many whole epochs or batches. By default, the scenario says for how long.
        """
        epochs = epochs or 2 * (self.scenario in FILTERED and not batches)
        assignment = self._assignment()
        each = assignment.pass_seconds + 10 * assignment.consumer.rough_seconds(self._data)
        seconds = epochs * each or self.plan.options.timeout_seconds
        length = {"epochs": epochs or int(self.scenario == "cold"), "batches": batches}
        arguments = {"settings": settings, **length, "whole": bool(epochs or batches)}
        return self._start({"job": "run", "arguments": arguments}, seconds)

    def run(self, result: LoaderResult, job: AdapterProcess) -> LoaderResult:
        """The result with one more run."""
        cold = self.scenario == "cold"
        try:
            size = self._set_page_cache()
        except OSError as error:
            return self._failed(result, f"cannot read {error.filename}: {error.strerror}")
        outcome = job.finish()
        if (timing := timing_of(outcome)) is None:
            return self._failed(
                result, f"in run {len(result.runs) + 1}: {outcome.reason}", outcome.code
            )
        state = page_cache_in(timing, size, len(self._data), evicted=cold)
        if self.scenario in FILTERED and timing.epoch_ends:  # Much of a filter's cost is set-up.
            speed = timing.epoch_samples[0] / (timing.setup_seconds + timing.epoch_seconds[0])
            timing = replace(timing, samples_per_second=speed)
        result = replace(result, runs=(*result.runs, Run(timing, state)))
        faults = count_faults(timing.epoch_samples, self._data)
        return _wrong(result, tuple(faults)) if faults else result

    def follow(self, request: dict[str, Any], seconds: float, group: RankGroup) -> str:
        """Another node's part in a job of the leader's. It gives what went wrong, if anything."""
        if request["job"] == "prepare":
            refusal = self._refusal(lambda _: None)
            return refusal[1] if refusal else self._prepared(lambda _: None, {}).reason
        self._set_page_cache()
        with self._start(request, seconds, group) as job:
            return job.process.finish().reason

    @cached_property
    def _environment(self) -> Environment:
        return Environment(self.contender.requires)

    @property
    def _log(self) -> Path:
        return self.plan.log(_slug(self.contender.name))

    @cached_property
    def _data(self) -> Workload:
        plan = self.plan
        return replace(
            plan.data,
            batch_size=self.batch_size or plan.data.batch_size,
            where=plan.where if self.scenario in FILTERED else (),
            ranks=plan.ranks if self.scenario in WITH_RANKS else 1,
        )

    def _prepared(self, report: Report, settings: Settings | None) -> Preparation:
        try:
            outcome = self._do(
                "prepare", {"settings": settings}, self._assignment().pass_seconds, report
            )
        finally:
            for folder in self.folders:
                if not is_complete(folder):
                    shutil.rmtree(folder, ignore_errors=True)
        return (
            from_data(outcome.value, Preparation)
            if outcome.value
            else Preparation(reason=outcome.reason, code=outcome.code)
        )

    def _verified_on_ranks(self, done: Preparation) -> Preparation:
        seconds = 2 * self._assignment().pass_seconds
        if nodes := self.plan.nodes:
            self._order({"job": "prepare"}, seconds, nodes.group())
            if complaint := nodes.complaint(INSTALL_SECONDS + 2 * seconds):
                return replace(done, reason=complaint)
        outcome = self._do("verify", {"settings": done.settings}, seconds)
        if not outcome.ok:
            return replace(done, reason=f"while verifying: {outcome.reason}", code=outcome.code)
        return replace(done, faults=from_data(outcome.value, tuple[Fault, ...]))

    def _set_page_cache(self) -> int:
        return set_page_cache(self._data, self.folders[0] / "data", cold=self.scenario == "cold")

    def _refusal(self, report: Report) -> tuple[Status, str, str] | None:
        contender = self.contender
        if contender.broken and contender.broken.startswith("ModuleNotFoundError"):
            remedy = "Import the library inside the adapter's methods, and list it in `requires`."
            return "unavailable", contender.broken, remedy
        if contender.broken:
            return "failed", f"while importing its file: {contender.broken}", "Mend the file."
        if reason := contender.unsupported or contender.lacks(self.scenario):
            return "unsupported", reason, ""
        if self.scenario == "local":
            self._log.write_bytes(b"")
        if self._environment.python:
            return None
        if not self.plan.options.install:
            return "unavailable", "it is not installed", "Pass --install."
        report("installing")
        try:
            self._environment.install(self._log)
        except (RunError, OSError) as error:
            return "unavailable", str(error), f"{contender.install_hint} {self._see_log()}".strip()
        return None

    def _failed(
        self, result: LoaderResult, reason: str, code: FailureCode | None = None
    ) -> LoaderResult:
        advice = "Raise --timeout if it is only slow. " if code == "time-limit" else ""
        return replace(result, status="failed", reason=reason, remedy=advice + self._see_log())

    def _see_log(self) -> str:
        return f"Its output is in {self._log}"

    def _assignment(self, group: RankGroup | None = None) -> JobSpec:
        plan, contender, is_sorted = self.plan, self.contender, self.scenario == "shuffle"
        options, data = plan.options, plan.data
        how = (contender.lineage, contender.target.rpartition(":")[2], self.versions, __version__)
        common = (how, data.recipe, data.task, data.shard_count, data.batch_size)
        stem = cache_folder("converted") / _slug(contender.target.rpartition(":")[2])
        return JobSpec(
            target=contender.target,
            workload=str(plan.sorted_file if is_sorted else plan.workload_file),
            folder=f"{stem}-{digest(common, plan.facts.content, is_sorted)}",
            marked_workload=str(plan.marked_file),
            marked_folder=f"{stem}-{digest(common, 'marked')}",
            consumer=self.consumer or options.consumer,
            batch_sizes=plan.batch_sizes if self.scenario == "local" else (),
            run_seconds=options.run_seconds,
            timeout_seconds=options.timeout_seconds,
            pass_seconds=options.timeout_seconds
            * max(1, len(data) / 2000, plan.facts.size_bytes / 5e8),
            batch_size=self._data.batch_size,
            faraway=self.faraway,
            where=self._data.where,
            group=group,
            sorted_by_class=is_sorted,
        )

    def _do(
        self, job: str, arguments: dict[str, Any], seconds: float, report: Report = lambda _: None
    ) -> Outcome:
        with self._start({"job": job, "arguments": arguments}, seconds) as started:
            return started.finish(report)

    @contextlib.contextmanager
    def _start(
        self, request: dict[str, Any], seconds: float, group: RankGroup | None = None
    ) -> Iterator[AdapterProcess]:
        group = group or (self.plan.group() if self.scenario in WITH_RANKS else None)
        joint = group is not None and group.nodes > 1 and request["job"] != "prepare"
        bucket, python = self.plan.bucket if self.faraway else None, self._environment.python or ""
        assignment = self._assignment(group)
        for folder in (assignment.folder, assignment.marked_folder):
            mark_used(Path(folder))
        command, environ = invocation(self.contender, python, self._data.cpus, bucket, joint=joint)
        with start_command(
            command,
            {**request, "assignment": to_data(assignment)},
            JobLimits(seconds + _START_SECONDS),
            log=self._log,
            environ=environ,
        ) as process:
            if joint and (nodes := self.plan.nodes):
                hear = partial(nodes.complaint, 2 * (seconds + _START_SECONDS))
                yield AdapterProcess(process, partial(self._order, request, seconds, group), hear)
            else:
                yield AdapterProcess(process)

    def _order(self, request: dict[str, Any], seconds: float, group: RankGroup | None) -> None:
        plan = self.plan
        assert plan.nodes
        order: dict[str, object] = {
            "machine": plan.machine,
            "content": plan.facts.content,
            "group": group,
        }
        order |= {"target": self.contender.target, "scenario": self.scenario}
        order |= {"consumer": self._assignment().consumer, "batch_size": self.batch_size}
        plan.nodes.order(to_data({**order, "request": request, "seconds": seconds}))


def _slug(name: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:40]


def _wrong(result: LoaderResult, faults: tuple[Fault, ...]) -> LoaderResult:
    reason = "; ".join(fault.message for fault in faults)
    remedy = "Mend the adapter. A loader that does other work is not ranked."
    return replace(result, status="wrong", faults=faults, reason=reason, remedy=remedy)

"""One adapter as the supervising process sees it. Every failure of a child becomes a result."""

import shutil
from dataclasses import replace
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
from feedrate.bench.runner.adapter_info import BUILT_IN_PACKAGE
from feedrate.bench.runner.environments import INSTALL_SECONDS
from feedrate.bench.runner.launcher import JobLauncher, NodeJob
from feedrate.bench.runner.page_cache import judge_page_cache, set_page_cache
from feedrate.bench.runner.protocol import OnStage, Preparation, RunLength
from feedrate.bench.workloads.verification import count_faults
from feedrate.errors import FailureCode, RunError
from feedrate.measure.timing import Settings, timing_of
from feedrate.system.jobs.outcome import Outcome
from feedrate.system.own_folder import is_complete
from feedrate.system.plain_data import from_data, to_data

_SCENARIO_LENGTHS: dict[Scenario, RunLength] = {
    "cold": RunLength(epochs=1),
    **dict.fromkeys(FILTERED, RunLength(epochs=2, whole=True)),
}


class AdapterClient(JobLauncher):
    """Prepares and times one adapter in one scenario. `dataclasses.replace` gives it another."""

    @property
    def can_start(self) -> bool:
        installable = self.plan.options.install or self.environment.python is not None
        return installable and not (self.info.broken or self.info.unsupported)

    @property
    def needs_install(self) -> bool:
        return self.can_start and self.environment.python is None

    def can_resume(self, result: LoaderResult) -> bool:
        """Whether an earlier result still has its library and its converted data."""
        same = self.can_start and result.versions == self.versions
        return same and is_complete(Path(self.job_data()["real"].folder))

    def admit(self, on_stage: OnStage) -> LoaderResult:
        """Install the library if need be. The result says whether the loader can be prepared."""
        info, data = self.info, self.data
        result = LoaderResult(info.name, "ok", self.scenario, decoder=info.decoder)
        result = replace(result, ranks=data.ranks, where=tuple(data.where_labels))
        if self.scenario == "local":
            result = replace(result, code=info.code, system_packages=info.system_packages)
        if obstacle := self._make_available(on_stage):
            return replace(result, status=obstacle[0], reason=obstacle[1], remedy=obstacle[2])
        return result

    def prepare(self, on_stage: OnStage, settings: Settings | None = None) -> LoaderResult:
        """Admit, convert, tune unless `settings` are given, and verify. It times no run."""
        if (result := self.admit(on_stage)).status != "ok":
            return result
        done = self._prepare_in_child(on_stage, settings)
        if self.scenario in WITH_RANKS and not done.reason:
            on_stage("verifying")
            done = self._verify_on_ranks(done)
        result = replace(
            result,
            versions=self.versions,
            installation=self.environment.installation(),
            samples=self.data.kept_count,
            conversion=done.conversion,
            settings=done.settings,
            space=done.space,
            snippet=done.snippet,
            queue=done.queue,
            trials=done.trials,
            batch_trials=done.batch_trials,
            shuffle=done.shuffle,
        )
        if done.faults:
            return self._wrong(result, done.faults)
        return self._failed(result, done.reason, done.code) if done.reason else result

    def features(self, on_stage: OnStage, settings: Settings) -> Features:
        seconds = 3 * self.plan.options.timeout_seconds
        outcome = self._do("features", {"settings": settings}, seconds, on_stage)
        return from_data(outcome.value, Features) if outcome.value else Features(*["failed"] * 3)

    def run(self, result: LoaderResult, length: RunLength) -> LoaderResult:
        """Time a run in a fresh process, and return the result with that run added.

        The filtered and the cold scenario have lengths of their own, unless this one is `whole`.
        """
        if not length.whole:
            length = _SCENARIO_LENGTHS.get(self.scenario, length)
        step_seconds = (self.consumer or self.plan.consumer).rough_seconds(self.data)
        seconds = length.whole * length.epochs * (self.pass_seconds + 10 * step_seconds)
        try:
            size = self._set_page_cache()
        except OSError as error:
            return self._failed(result, f"cannot read {error.filename}: {error.strerror}")
        arguments = {"settings": result.settings, "length": to_data(length)}
        outcome = self._do("run", arguments, seconds or self.plan.options.timeout_seconds)
        if (timing := timing_of(outcome)) is None:
            reason = f"in run {len(result.runs) + 1}: {outcome.reason}"
            return self._failed(result, reason, outcome.code)
        state = judge_page_cache(timing, size, len(self.data), evicted=self.scenario == "cold")
        if self.scenario in FILTERED and timing.epoch_ends:  # Much of a filter's cost is set-up.
            speed = timing.epoch_samples[0] / (timing.setup_seconds + timing.epoch_seconds[0])
            timing = replace(timing, samples_per_second=speed)
        result = replace(result, runs=(*result.runs, Run(timing, state)))
        faults = count_faults(timing.epoch_samples, self.data)
        return self._wrong(result, tuple(faults)) if faults else result

    def follow(self, job: NodeJob) -> str:
        """Do this node's part of the first node's job. Return what went wrong, if anything did."""
        if job.request["job"] == "prepare":
            obstacle = self._make_available(lambda _: None)
            return obstacle[1] if obstacle else self._prepare_in_child(lambda _: None, {}).reason
        self._set_page_cache()
        return self.launch_here(job.request, job.seconds, job.group).reason

    def _make_available(self, on_stage: OnStage) -> tuple[Status, str, str] | None:
        """Install the library if need be. If it cannot run, return a status, reason and remedy."""
        info = self.info
        if info.broken and info.lacks_module:
            remedy = "Import the library inside the adapter's methods, and list it in `requires`."
            return "unavailable", info.broken, remedy
        if info.broken:
            return "failed", f"while importing its file: {info.broken}", "Mend the file."
        if reason := info.why_unsupported(self.scenario):
            return "unsupported", reason, ""
        if self.environment.python:
            return None
        if not self.plan.options.install:
            return "unavailable", "it is not installed", "Pass --install."
        on_stage("installing")
        try:
            self.environment.install(self.log_file)
        except (RunError, OSError) as error:
            return "unavailable", str(error), f"{info.install_hint} {self._see_log()}".strip()
        return None

    def _prepare_in_child(self, on_stage: OnStage, settings: Settings | None) -> Preparation:
        try:
            outcome = self._do("prepare", {"settings": settings}, self.pass_seconds, on_stage)
        finally:
            for each in self.job_data().values():  # A killed child leaves half a conversion.
                if not is_complete(Path(each.folder)):
                    shutil.rmtree(each.folder, ignore_errors=True)
        if not outcome.value:
            return Preparation(reason=outcome.reason, code=outcome.code)
        return from_data(outcome.value, Preparation)

    def _verify_on_ranks(self, done: Preparation) -> Preparation:
        seconds = 2 * self.pass_seconds
        if nodes := self.plan.nodes:
            self.send_to_other_nodes({"job": "prepare"}, seconds, nodes.group())
            if failure := nodes.await_answers(INSTALL_SECONDS + 2 * seconds):
                return replace(done, reason=failure)
        outcome = self._do("verify", {"settings": done.settings}, seconds)
        if not outcome.ok:
            return replace(done, reason=f"while verifying: {outcome.reason}", code=outcome.code)
        return replace(done, faults=from_data(outcome.value, tuple[Fault, ...]))

    def _do(
        self,
        job: str,
        arguments: dict[str, Any],
        seconds: float,
        on_stage: OnStage = lambda _: None,
    ) -> Outcome:
        return self.launch({"job": job, "arguments": arguments}, seconds, on_stage)

    def _set_page_cache(self) -> int:
        converted = self.job_data()["real"].converted
        return set_page_cache(self.data, converted, cold=self.scenario == "cold")

    def _failed(
        self, result: LoaderResult, reason: str, code: FailureCode | None = None
    ) -> LoaderResult:
        advice = "Raise --timeout if it is only slow. " if code == "time-limit" else ""
        return replace(result, status="failed", reason=reason, remedy=advice + self._see_log())

    def _wrong(self, result: LoaderResult, faults: tuple[Fault, ...]) -> LoaderResult:
        reason = "; ".join(fault.message for fault in faults)
        mend = "" if self.info.target.startswith(BUILT_IN_PACKAGE) else "Mend the adapter. "
        remedy = f"{mend}A loader that does other work is not ranked."
        return replace(result, status="wrong", faults=faults, reason=reason, remedy=remedy)

    def _see_log(self) -> str:
        return f"Its output is in {self.log_file}"

"""Converts, tunes, verifies and times one adapter, inside that adapter's environment.

While it prepares, this process never imports the library itself. Each stage and each trial runs in
a fork of it, so that it starts with fresh memory and can crash alone.
"""

import contextlib
import importlib
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from feedrate.bench.result import Conversion, Fault, Features, ShuffleScore
from feedrate.bench.runner.adapter_info import load_adapter
from feedrate.bench.runner.features import FeatureTester
from feedrate.bench.runner.protocol import (
    LONGEST_RUN,
    DataRole,
    JobSpec,
    OnStage,
    Preparation,
    RunLength,
)
from feedrate.bench.runner.ranks import combine_timings, run_on_ranks
from feedrate.bench.runner.s3.session import RemoteSession
from feedrate.bench.runner.shuffling import grade_shuffle
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import RunError
from feedrate.measure.loop import TimingSpec, repeatable
from feedrate.measure.steps import EmulatedStep, Step
from feedrate.measure.timing import Settings, Timing, Trial
from feedrate.measure.trials import LoaderUnderTest, TrialRunner
from feedrate.report.json_format import from_json, to_json
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.machine import allowed_cpus
from feedrate.system.own_folder import files_in, filling, is_complete
from feedrate.system.plain_data import from_data
from feedrate.tuning.auto import run_race
from feedrate.tuning.search.race import Race
from feedrate.tuning.search.space import points_of
from feedrate.tuning.trials import BudgetedTrials

Value = TypeVar("Value")


class AdapterRunner:
    """Does the jobs that an `AdapterClient` asks for."""

    def __init__(self, spec: JobSpec, remote: RemoteSession | None = None) -> None:
        self._spec, self._remote = spec, remote
        self._workloads = {role: self._load(role) for role in spec.data}
        self._data = self._workloads["real"]
        _import_all(self._data.modules)
        self._adapter = load_adapter(spec.target)
        longest = min(spec.timeout_seconds / 4, LONGEST_RUN * spec.run_seconds)
        self._run_length = TimingSpec(spec.run_seconds, max_seconds=longest)
        self._trial_length = TimingSpec(0.8 * spec.run_seconds, max_seconds=2 * longest / 3)

    def import_library(self) -> None:
        _import_all(self._adapter.modules)

    def prepare(self, on_stage: OnStage, settings: Settings | None = None) -> Preparation:
        """Convert, tune unless `settings` are given, and verify.

        A scenario with several ranks is left to `verify_on_ranks`, in which all nodes take part.
        """
        done = Preparation()
        try:
            on_stage("converting")
            done = replace(done, conversion=self._convert())
            if settings is None:
                on_stage("tuning")
                space = points_of(self._adapter.space(self._data))
                settings, trials = self._tune(space, on_stage)
                done = replace(done, trials=trials, space=tuple(space))
            if settings is None:
                worst = min(done.trials, key=lambda trial: trial.status == "memory")
                raise RunError(worst.reason, code=worst.code or "exception")
            done = replace(
                done,
                settings=settings,
                snippet=self._adapter.snippet(self._data, settings),
                queue=self._adapter.queue(self._data, settings),
            )
            if self._spec.group:
                return done
            if self._spec.sorted_by_class:
                on_stage("verifying")
                faults, score = self._grade_shuffle(settings)
                return replace(done, faults=faults, shuffle=score)
            for role, data in self._workloads.items():
                on_stage("verifying")
                verify = partial(self._find_faults, role, settings, data)
                if found := self._one_pass("verifying", verify):
                    return replace(done, faults=from_data(found, tuple[Fault, ...]))
            return replace(done, batch_trials=self._sweep_batch_sizes(settings, on_stage))
        except RunError as error:
            return replace(done, reason=str(error), code=error.code)

    def verify_on_ranks(self, settings: Settings) -> list[Fault]:
        """Verify each workload on new ranks, since some libraries allow a process one dataset."""
        for role in self._workloads:
            if faults := self._on_ranks(role, partial(self._find_faults, role, settings))[0]:
                return faults
        return []

    def features(self, on_stage: OnStage, settings: Settings) -> Features:
        data, seconds = self._workloads.get("marked", self._data), self._spec.timeout_seconds
        return FeatureTester(self._adapter, data, settings, self._guarded, seconds).run(on_stage)

    def run(self, settings: Settings, length: RunLength, *, forked: bool = False) -> Timing:
        """Time one run. A `forked` process has its parent's memory counted with its own."""
        queue = self._adapter.queue(self._data, settings)
        spec = replace(self._run_length, queue=queue, min_epochs=int(length.covers_epoch))
        if length.epochs or length.batches:
            spec = replace(spec, seconds=math.inf, max_epochs=length.epochs or math.inf)
        if length.whole:
            spec = replace(spec, max_seconds=math.inf, max_batches=length.batches or 10**9)

        def run_on_rank(data: Workload) -> Timing:
            in_step = replace(spec, agree=data.all_ranks.all_agree)
            return self._trials(data).time(settings, in_step)

        if group := self._spec.group:
            return combine_timings(self._on_ranks("real", run_on_rank), group.per_node)
        trials = self._trials(self._data)
        if (remote := self._remote) is None:
            return trials.time(settings, spec, forked=forked)
        build = trials.loader.build
        counted = replace(trials.loader, build=lambda each: remote.counted(partial(build, each)))
        timing = replace(trials, loader=counted).time(settings, spec, forked=forked)
        return remote.with_transfers(timing)

    def _load(self, role: DataRole) -> Workload:
        spec = self._spec
        data = Workload.load(spec.data[role].file)
        return replace(
            data,
            batch_size=spec.batch_size,
            cpus=max(data.cpus // spec.group.per_node, 1) if spec.group else data.cpus,
            where=spec.data[role].where,
            remote=self._remote.location(role) if self._remote else None,
        )

    def _convert(self) -> Conversion | None:
        """Convert what is not cached yet, and return the cost for the real data.

        The marked data goes first, so that a library's first-time costs are not in that figure.
        """
        folders = {role: Path(each.folder) for role, each in self._spec.data.items()}
        due = [role for role, folder in folders.items() if not is_complete(folder)]

        def convert() -> None:
            self.import_library()
            for role in due:
                started = time.perf_counter()
                (converted := self._spec.data[role].converted).mkdir()
                self._adapter.convert(replace(self._workloads[role], where=()), converted)
                seconds = time.perf_counter() - started
                # A link to one of the workload's own files is no conversion.
                size = sum(p.stat().st_size for p in files_in(converted) if not p.is_symlink())
                (folders[role] / "conversion.json").write_text(to_json(Conversion(seconds, size)))

        if due:
            with contextlib.ExitStack() as stack:
                for role in due:
                    stack.enter_context(filling(folders[role]))
                self._one_pass("converting", convert)
        conversion = from_json((folders["real"] / "conversion.json").read_text(), Conversion)
        return conversion if conversion.size_bytes else None

    def _tune(
        self, space: list[Settings], on_stage: OnStage
    ) -> tuple[Settings | None, tuple[Trial, ...]]:
        if self._spec.group and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(allowed_cpus())[: self._data.cpus])  # One rank's share.
        trials = BudgetedTrials(
            self._trials(self._data),
            lambda _: self._trial_length,
            on_trial=lambda *_: on_stage("tuning"),
        )

        def always_hangs() -> bool:
            return not trials.has_result and any(t.status == "timeout" for t in trials.taken)

        run_race(trials, race := Race(space), give_up=always_hangs)
        return race.winner(), tuple(trials.taken)

    def _sweep_batch_sizes(self, settings: Settings, on_stage: OnStage) -> tuple[Trial, ...]:
        """Time other batch sizes. They are only charted, so slow ones are cut short sooner."""
        trials = []
        spec = replace(self._trial_length, max_seconds=2 * self._spec.run_seconds)
        for size in self._spec.other_batch_sizes:
            on_stage(f"batch size {size}")
            data = replace(self._data, batch_size=size)
            trial = self._trials(data).run(settings, spec)
            trials.append(replace(trial, settings={**settings, "batch_size": size}))
        return tuple(trials)

    def _find_faults(self, role: DataRole, settings: Settings, data: Workload) -> list[Fault]:
        data = data.for_verification()
        torch.set_num_threads(1)  # Or the checks' idle threads spin on the workers' CPUs.
        return find_faults(repeatable(partial(self._build, role, data, settings)), data)

    def _grade_shuffle(self, settings: Settings) -> tuple[tuple[Fault, ...], ShuffleScore | None]:
        build = partial(self._build, "real", self._data, settings)
        found = self._one_pass("verifying", lambda: grade_shuffle(repeatable(build), self._data))
        return from_data(found, tuple[tuple[Fault, ...], ShuffleScore | None])

    def _build(self, role: DataRole, data: Workload, settings: Settings) -> Iterable[Any]:
        return self._adapter.build(data, self._spec.data[role].converted, **settings)

    def _on_ranks(self, role: DataRole, job: Callable[[Workload], Value]) -> list[Value]:
        """Run a job on every rank, each with its own copy of a workload."""
        group = self._spec.group
        assert group

        def on_rank(rank: int) -> Value:
            self.import_library()
            data = replace(self._workloads[role], rank=rank, ranks=group.size)
            data.all_ranks.all_agree(True)  # The ranks' clocks start together.
            return job(data)

        return run_on_ranks(replace(group, name=group.name + role), on_rank, gpu=self._data.gpu)

    def _one_pass(self, doing: str, job: Callable[[], object]) -> Any:
        """Run a pass over the data in a fork, and raise if it fails."""
        outcome = self._guarded(job, self._spec.pass_seconds)
        if outcome.code:
            raise RunError(f"while {doing}: {outcome.reason}", code=outcome.code)
        return outcome.value

    def _guarded(self, job: Callable[[], object], seconds: float) -> Outcome:
        return replace(self._trials(self._data), limits=JobLimits(seconds)).guarded(job)

    def _trials(self, data: Workload) -> TrialRunner:
        adapter = self._adapter

        def shm_bytes(settings: Settings) -> int:
            held = adapter.queue(data, settings) + 1
            return held * data.batch_bytes if adapter.uses_processes(settings) else 0

        loader = LoaderUnderTest(
            build=partial(self._build, "real", data),
            queue=partial(adapter.queue, data),
            shm_bytes=shm_bytes,
            count=data.batch_length,
        )
        limits = JobLimits(self._spec.timeout_seconds)
        return TrialRunner(loader, limits, partial(self._make_step, data), gpu=data.gpu)

    def _make_step(self, data: Workload) -> Step | None:
        consumer = self._spec.consumer
        if consumer.model is None:
            return EmulatedStep(consumer.step_seconds) if consumer.step_seconds else None
        step = data.training_step("cuda" if data.gpu else "cpu")
        if data.ranks > 1:
            step.model = DistributedDataParallel(step.model)
            data.all_ranks.all_agree(True)
        return step


def _import_all(modules: Iterable[str]) -> None:
    for module in modules:
        importlib.import_module(module)

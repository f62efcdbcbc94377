"""One contender at work, inside its own environment: converting, tuning, verifying and running.

While it prepares, this process never imports the library itself. Each stage and each trial runs in
a fork of it, so it starts with fresh memory and may crash alone.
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
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from feedrate.bench.result import Conversion, Fault, Features, ShuffleScore
from feedrate.bench.runner.adapter_info import load_adapter
from feedrate.bench.runner.features import FeatureTester
from feedrate.bench.runner.protocol import JobSpec, Preparation
from feedrate.bench.runner.ranks import joined, on_all_ranks
from feedrate.bench.runner.s3.session import RemoteSession
from feedrate.bench.workloads.images import marked, transforms  # noqa: F401  # Imported before any clock starts.
from feedrate.bench.workloads.images.models import FasterRCNNStep, ResNet18Step
from feedrate.bench.workloads.images.verification import grade_shuffle, verify_marked, verify_real
from feedrate.bench.workloads.images.workload import Workload
from feedrate.errors import RunError
from feedrate.measure.loop import Step, TimingSpec, repeatable
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import Settings, Timing, Trial
from feedrate.measure.trials import LoaderUnderTest, TrialRunner
from feedrate.report.json_format import from_json, to_json
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.machine import allowed_cpus
from feedrate.system.own_folder import files_in, filling, is_complete
from feedrate.system.plain_data import from_data
from feedrate.system.ranks import process_group_ranks
from feedrate.tuning.auto import run_race
from feedrate.tuning.search.race import Race
from feedrate.tuning.search.space import points_of
from feedrate.tuning.trials import BudgetedTrials

Report = Callable[[str], None]


class AdapterRunner:
    def __init__(self, assignment: JobSpec, visit: RemoteSession | None = None) -> None:
        self._assignment, self._visit = assignment, visit
        self._adapter = load_adapter(assignment.target)
        self._data = replace(self._load(assignment.workload, "real"), where=assignment.where)
        self._marked = self._load(assignment.marked_workload, "marked")
        self._marked = replace(self._marked, where=marked.WHERE if assignment.where else ())
        self._folder, self._marked_folder = Path(assignment.folder), Path(assignment.marked_folder)
        patience = min(assignment.timeout_seconds / 4, 10 * assignment.run_seconds)
        self._run_span = TimingSpec(assignment.run_seconds, min_epochs=1, max_seconds=patience)
        self._trial_span = TimingSpec(0.4 * assignment.run_seconds, max_seconds=patience / 3)

    def import_library(self) -> None:
        """Ranks do it for themselves, as a library may start threads that no fork would have."""
        if not self._assignment.group:
            self._import()

    def run(
        self, settings: Settings, epochs: int = 0, batches: int = 0, whole: bool = False
    ) -> Timing:
        """By time, or else by `epochs` or `batches`. Unless `whole`, a slow run is cut short."""
        span = replace(self._run_span, queue=self._adapter.queue(self._data, settings))
        if epochs:
            span = replace(span, seconds=math.inf, max_epochs=epochs)
        if whole:
            span = replace(
                span, seconds=math.inf, max_seconds=math.inf, max_batches=batches or 10**9
            )
        if group := self._assignment.group:
            span = replace(span, agree=lambda enough: process_group_ranks().all_agree(enough))
            timings = self._on_ranks(lambda own: self._trials(own(self._data)).time(settings, span))
            return joined(timings, group.per_node)
        subject, trials = self._subject(self._data), self._trials(self._data)
        if (visit := self._visit) is None:
            return trials.time(settings, span)
        counted = replace(subject, build=lambda each: visit.counted(partial(subject.build, each)))
        return visit.completed(replace(trials, loader=counted).time(settings, span))

    def prepare(self, report: Report, settings: Settings | None = None) -> Preparation:
        """Given settings, it does not tune. Ranks are verified apart, since all nodes take part."""
        done = Preparation()
        try:
            report("converting")
            done = replace(done, conversion=self._convert())
            if settings is None:
                report("tuning")
                settings, trials = self._tune(lambda: report("tuning"))
                done = replace(
                    done, trials=trials, space=tuple(points_of(self._adapter.space(self._data)))
                )
            if settings is None:
                worst = min(done.trials, key=lambda trial: trial.status == "memory")
                raise RunError(worst.reason, code=worst.code or "exception")
            done = replace(done, settings=settings)
            if self._assignment.group:
                return done
            report("verifying")
            if self._assignment.sorted_by_class:
                found = self._one_pass(
                    "verifying", self._check(grade_shuffle, self._data, settings)
                )
                faults, shuffle = from_data(found, tuple[tuple[Fault, ...], ShuffleScore | None])
                return replace(done, faults=faults, shuffle=shuffle)
            for check, data in ((verify_marked, self._marked), (verify_real, self._data)):
                report("verifying")
                if found := self._one_pass("verifying", self._check(check, data, settings)):
                    return replace(done, faults=from_data(found, tuple[Fault, ...]))
            return replace(done, batch_trials=self._sweep(settings, report))
        except RunError as error:
            return replace(done, reason=str(error), code=error.code)

    def verify_ranks(self, settings: Settings) -> list[Fault]:
        """Each check has ranks of its own, since some libraries allow a process one data set."""
        for check, data in ((verify_marked, self._marked), (verify_real, self._data)):
            job = partial(self._check_own, check, data, settings)
            if faults := self._on_ranks(job, check.__name__)[0]:
                return list(faults)
        return []

    def features(self, report: Report, settings: Settings) -> Features:
        seconds = self._assignment.timeout_seconds
        return FeatureTester(
            self._adapter, self._marked, settings, self._guarded, seconds, report
        ).features()

    def _import(self) -> None:
        for module in self._adapter.modules:
            importlib.import_module(module)

    def _on_ranks(
        self, job: Callable[[Callable[[Workload], Workload]], Any], name: str = ""
    ) -> Any:
        """The job is given a function that makes a workload its rank's own."""
        group = self._assignment.group
        assert group

        def on_rank(rank: int) -> Any:
            self._import()
            process_group_ranks().all_agree(True)  # Their clocks start together.
            return job(partial(replace, rank=rank, ranks=group.size))

        return on_all_ranks(replace(group, name=group.name + name), on_rank, gpu=self._data.gpu)

    def _check_own(
        self,
        check: Callable[[Iterable[Any], Workload], object],
        data: Workload,
        settings: Settings,
        own: Callable[[Workload], Workload],
    ) -> object:
        return self._check(check, own(data), settings)()

    def _load(self, file: str, name: str) -> Workload:
        data, group = Workload.load(file), self._assignment.group
        cpus = max(data.cpus // group.per_node, 1) if group else data.cpus
        data = replace(data, batch_size=self._assignment.batch_size, cpus=cpus)
        return self._visit.workload(data, name) if self._visit else data

    def _convert(self) -> Conversion | None:
        # The marked set goes first, so that a library's first-time costs are not in the real one's.
        jobs = [(self._marked, self._marked_folder), (self._data, self._folder)]
        jobs = [(data, folder) for data, folder in jobs if not is_complete(folder)]

        def convert() -> None:
            self._import()
            for data, folder in jobs:
                started = time.perf_counter()
                (folder / "data").mkdir()
                self._adapter.convert(replace(data, where=()), folder / "data")
                seconds = time.perf_counter() - started
                size = sum(path.stat().st_size for path in files_in(folder / "data"))
                (folder / "conversion.json").write_text(to_json(Conversion(seconds, size)))

        if jobs:
            with contextlib.ExitStack() as stack:
                for _, folder in jobs:
                    stack.enter_context(filling(folder))
                self._one_pass("converting", convert)
        conversion = from_json((self._folder / "conversion.json").read_text(), Conversion)
        return conversion if conversion.size_bytes else None

    def _tune(self, report: Callable[[], None]) -> tuple[Settings | None, tuple[Trial, ...]]:
        if self._assignment.group and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(allowed_cpus())[: self._data.cpus])  # One rank's share.
        trials, span = self._trials(self._data), self._trial_span
        session = BudgetedTrials(trials, lambda _: span, on_trial=lambda *_: report())
        race = Race(points_of(self._adapter.space(self._data)))

        def always_hangs() -> bool:
            return not session.has_result and any(t.status == "timeout" for t in session.taken)

        run_race(session, race, give_up=always_hangs)
        return race.winner(), tuple(session.taken)

    def _check(
        self, check: Callable[[Iterable[Any], Workload], object], data: Workload, settings: Settings
    ) -> Callable[[], object]:
        folder = self._folder if data.samples is self._data.samples else self._marked_folder
        build = partial(self._adapter.build, data, folder / "data", **settings)
        return lambda: check(repeatable(build), data)

    def _sweep(self, settings: Settings, report: Callable[[str], None]) -> tuple[Trial, ...]:
        trials = []
        for size in self._assignment.batch_sizes:
            if size != self._data.batch_size:
                report(f"batch size {size}")
                data = replace(self._data, batch_size=size)
                trial = self._trials(data).run(settings, self._trial_span)
                trials.append(replace(trial, settings={**settings, "batch_size": size}))
        return tuple(trials)

    def _one_pass(self, doing: str, job: Callable[[], object]) -> Any:
        outcome = self._guarded(job, self._assignment.pass_seconds)
        if outcome.code:
            raise RunError(f"while {doing}: {outcome.reason}", code=outcome.code)
        return outcome.value

    def _guarded(self, job: Callable[[], object], seconds: float) -> Outcome:
        return replace(self._trials(self._data), limits=JobLimits(seconds)).guarded(job)

    def _trials(self, data: Workload) -> TrialRunner:
        limits = JobLimits(self._assignment.timeout_seconds)
        return TrialRunner(
            self._subject(data), limits, partial(self._make_step, data), gpu=data.gpu
        )

    def _subject(self, data: Workload) -> LoaderUnderTest:
        adapter = self._adapter

        def shm_bytes(settings: Settings) -> int:
            held = adapter.queue(data, settings) + 1
            return held * data.batch_bytes if adapter.uses_processes(settings) else 0

        return LoaderUnderTest(
            build=lambda settings: adapter.build(data, self._folder / "data", **settings),
            queue=lambda settings: adapter.queue(data, settings),
            shm_bytes=shm_bytes,
            count=lambda batch: len(batch[0] if isinstance(batch, tuple | list) else batch),
        )

    def _make_step(self, data: Workload) -> Step | None:
        consumer = self._assignment.consumer
        classes, device = len(data.samples.classes), "cuda" if data.gpu else "cpu"
        if consumer.model is None:
            return EmulatedStep(consumer.step_seconds) if consumer.step_seconds else None
        step: ResNet18Step | FasterRCNNStep
        if consumer.model == "resnet18":
            step = ResNet18Step(classes, device)
        else:
            step = FasterRCNNStep(classes, data.recipe.size, device)
        if data.ranks > 1:
            step.model = DistributedDataParallel(step.model)
            process_group_ranks().all_agree(True)
        return step

"""One contender at work, inside its own environment: converting, tuning, verifying and running.

While it prepares, this process never imports the library itself. Each stage and each trial runs in
a fork of it, so it starts with fresh memory and may crash alone.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench import transforms  # noqa: F401  # Imported once, before any clock starts.
from feedrate.bench.assignment import Assignment, Prepared
from feedrate.bench.contenders import load_adapter
from feedrate.bench.remote.visit import Visit
from feedrate.bench.verify import verify_marked, verify_real
from feedrate.bench.workload import Workload
from feedrate.errors import RunError
from feedrate.measure.loop import Span, Step, repeatable
from feedrate.measure.models import FasterRCNNStep, ResNet18Step
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.records.bench import Conversion, Fault
from feedrate.records.codec import from_data, from_json, to_json
from feedrate.records.timing import Settings, Timing, Trial
from feedrate.storage.cache import files_in, filling, is_complete
from feedrate.tuning.auto import run_race
from feedrate.tuning.search.race import Race
from feedrate.tuning.search.space import points_of
from feedrate.tuning.session import Session
from feedrate.tuning.subject import Subject
from feedrate.tuning.trials import Trials


class Entrant:
    def __init__(self, assignment: Assignment, visit: Visit | None = None) -> None:
        self._assignment, self._visit = assignment, visit
        self._adapter = load_adapter(assignment.target)
        self._data = self._load(assignment.workload, "real")
        self._folder = Path(assignment.folder)
        patience = min(assignment.timeout_seconds / 4, 10 * assignment.run_seconds)
        self._run_span = Span(assignment.run_seconds, min_epochs=1, max_seconds=patience)
        self._trial_span = Span(0.4 * assignment.run_seconds, max_seconds=patience / 3)

    def run(self, settings: Settings, epochs: int, *, whole: bool) -> Timing:
        """With no `epochs` it goes by time. Unless they must be `whole`, slow ones are cut."""
        subject, trials = self._subject(self._data), self._trials(self._data)
        span = replace(self._run_span, queue=subject.queue(settings))
        if epochs:
            span = replace(span, seconds=math.inf, max_epochs=epochs)
        if whole:
            span = replace(span, max_seconds=math.inf, max_batches=10**9)
        if (visit := self._visit) is None:
            return trials.time(settings, span)
        counted = replace(subject, build=lambda each: visit.counted(partial(subject.build, each)))
        return visit.completed(replace(trials, subject=counted).time(settings, span))

    def prepare(self, report: Callable[[str], None]) -> Prepared:
        done = Prepared()
        marked = self._load(self._assignment.marked_workload, "marked")
        marked_folder = Path(self._assignment.marked_folder)
        try:
            report("converting")
            done = replace(done, conversion=self._convert(marked, marked_folder))
            report("tuning")
            settings, trials = self._tune(lambda: report("tuning"))
            done = replace(done, trials=trials)
            if settings is None:
                worst = min(trials, key=lambda trial: trial.status == "memory")
                raise RunError(worst.reason)
            done = replace(done, settings=settings)
            for check, data, folder in (
                (verify_marked, marked, marked_folder),
                (verify_real, self._data, self._folder),
            ):
                report("verifying")
                if faults := self._verify(check, data, folder, settings):
                    return replace(done, faults=faults)
            return replace(done, batch_trials=self._sweep(settings, report))
        except RunError as error:
            return replace(done, reason=str(error))

    def _load(self, file: str, name: str) -> Workload:
        data = Workload.load(file)
        return self._visit.workload(data, name) if self._visit else data

    def _convert(self, marked: Workload, marked_folder: Path) -> Conversion | None:
        # The marked set goes first, so that importing the library is not in the real set's time.
        jobs = [(marked, marked_folder), (self._data, self._folder)]
        while jobs and is_complete(jobs[-1][1]):
            jobs.pop()

        def convert() -> None:
            for data, folder in jobs:
                started = time.perf_counter()
                (folder / "data").mkdir()
                self._adapter.convert(data, folder / "data")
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
        trials, span = self._trials(self._data), self._trial_span
        session = Session(trials, lambda _: span, on_trial=lambda *_: report())
        race = Race(points_of(self._adapter.space(self._data)))

        def always_hangs() -> bool:
            return not session.has_result and any(t.status == "timeout" for t in session.taken)

        run_race(session, race, give_up=always_hangs)
        return race.winner(), tuple(session.taken)

    def _verify(
        self,
        check: Callable[[Iterable[Any], Workload], list[Fault]],
        data: Workload,
        folder: Path,
        settings: Settings,
    ) -> tuple[Fault, ...]:
        def build() -> Iterable[Any]:
            return self._adapter.build(data, folder / "data", **settings)

        found = self._one_pass("verifying", lambda: check(repeatable(build), data))
        return from_data(found, tuple[Fault, ...])

    def _sweep(self, settings: Settings, report: Callable[[str], None]) -> tuple[Trial, ...]:
        trials = []
        for size in self._assignment.batch_sizes:
            if size != self._data.batch_size:
                report(f"batch size {size}")
                data = replace(self._data, batch_size=size)
                if trial := self._trials(data).run(settings, self._trial_span):
                    trials.append(replace(trial, settings={**settings, "batch_size": size}))
        return tuple(trials)

    def _one_pass(self, doing: str, job: Callable[[], object]) -> Any:
        trials = replace(self._trials(self._data), guard=Guard(self._assignment.pass_seconds))
        outcome = trials.guarded(job)
        if outcome.status != "ok":
            raise RunError(f"while {doing}: {outcome.reason}")
        return outcome.value

    def _trials(self, data: Workload) -> Trials:
        guard = Guard(self._assignment.timeout_seconds)
        return Trials(self._subject(data), guard, self._make_step, gpu=data.gpu)

    def _subject(self, data: Workload) -> Subject:
        adapter = self._adapter

        def shm_bytes(settings: Settings) -> int:
            held = adapter.queue(data, settings) + 1
            return held * data.batch_bytes if adapter.uses_processes(settings) else 0

        return Subject(
            build=lambda settings: adapter.build(data, self._folder / "data", **settings),
            queue=lambda settings: adapter.queue(data, settings),
            shm_bytes=shm_bytes,
            count=lambda batch: len(batch[0] if isinstance(batch, tuple | list) else batch),
        )

    def _make_step(self) -> Step | None:
        consumer, data = self._assignment.consumer, self._data
        classes, device = len(data.catalog.classes), "cuda" if data.gpu else "cpu"
        if consumer.model == "resnet18":
            return ResNet18Step(classes, device)
        if consumer.model == "fasterrcnn":
            return FasterRCNNStep(classes, data.recipe.size, device)
        return EmulatedStep(consumer.step_seconds) if consumer.step_seconds else None

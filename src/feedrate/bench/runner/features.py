"""`--features`: tries a loader with structured targets, across a restart, and on a bad sample."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from feedrate.bench.result import Features
from feedrate.bench.runner.base_adapter import Adapter
from feedrate.bench.runner.protocol import OnStage
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.verification import batch_ids, find_faults, joined_ids
from feedrate.errors import RunError
from feedrate.measure.loop import repeatable
from feedrate.measure.timing import Settings
from feedrate.system.jobs.outcome import Outcome
from feedrate.tuning.search.space import points_of

_BATCH_SIZE = 16
_NOT_TRIED = "-"


@dataclass(frozen=True)
class FeatureTester:
    """Each test converts the data afresh, and answers in a few words."""

    adapter: Adapter[Any]
    data: Workload
    """A workload that can `identify` its samples."""
    settings: Settings
    guarded: Callable[[Callable[[], object], float], Outcome]
    """Runs a job in a process of its own, for so many seconds at most."""
    seconds: float

    def run(self, on_stage: OnStage) -> Features:
        data = replace(self.data, batch_size=_BATCH_SIZE)
        on_stage("trying structured targets")
        targets = self._try_structured_targets(data)
        on_stage("trying to resume")
        started = time.monotonic()
        resume = self._try_resuming(data)
        on_stage("trying a bad file")
        # Some loaders hang on a bad file, so allow little more than the last test took.
        seconds = min(2 * (time.monotonic() - started) + 15, self.seconds)
        return Features(targets, resume, self._try_bad_sample(data, seconds))

    def _try_structured_targets(self, plain: Workload) -> str:
        if (data := plain.with_structured_targets()) is None:
            return _NOT_TRIED
        if self.adapter.unsupported(data):
            return "no"
        points = points_of(self.adapter.space(data))
        settings = self.settings if self.settings in points else points[-1]
        with tempfile.TemporaryDirectory() as name:
            build = partial(self.adapter.build, data, Path(name), **settings)
            outcome = self._convert(data, Path(name), self.seconds)
            if outcome.ok:
                outcome = self.guarded(lambda: find_faults(repeatable(build), data), self.seconds)
        return "failed" if not outcome.ok else "wrong" if outcome.value else "yes"

    def _try_resuming(self, data: Workload) -> str:
        """Save the state in the middle of the second epoch, and go on from it in a new process."""
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, "data")).mkdir()
            state, steps = Path(name, "state"), len(data) // data.batch_size // 2

            def build() -> Any:
                return self.adapter.build_resumable(data, folder, **self.settings)

            def save_midway() -> list[list[int]] | None:
                _read_ids(loader := build(), data)
                if not hasattr(loader, "state_dict"):
                    return None
                # Some libraries' iterators rewind when `iter` is called on them.
                batches = iter(partial(next, iter(loader), None), None)
                before = _read_ids(itertools.islice(batches, steps), data)
                state.write_bytes(cloudpickle.dumps(loader.state_dict()))
                return [before, _read_ids(batches, data)]

            def resume() -> list[int]:
                (loader := build()).load_state_dict(cloudpickle.loads(state.read_bytes()))
                return _read_ids(loader, data)

            try:
                _value(self._convert(data, folder, self.seconds))
                if (uninterrupted := _value(self.guarded(save_midway, self.seconds))) is None:
                    return "no"
                resumed = _value(self.guarded(resume, self.seconds))
            except RunError:
                return "failed"
        before, after = uninterrupted
        if resumed == after:
            return "exact"
        if sorted(resumed) == sorted(after):
            return "same samples, other order"
        return "repeats samples" if set(before) & set(resumed) else "loses samples"

    def _try_bad_sample(self, good: Workload, seconds: float) -> str:
        with tempfile.TemporaryDirectory() as name:
            if (damaged := good.with_bad_sample(Path(name, "files"))) is None:
                return _NOT_TRIED
            data, bad_name = damaged
            (folder := Path(name, "data")).mkdir()
            doing, outcome = "converting", self._convert(data, folder, seconds)
            if outcome.ok:
                build = partial(self.adapter.build, data, folder, **self.settings)
                doing, outcome = "loading", self.guarded(lambda: _read_ids(build(), data), seconds)
        if outcome.ok:
            return "skips it" if len(outcome.value) < len(data) else "gives other pixels"
        if outcome.code == "time-limit":
            return f"hangs {doing}"
        if outcome.code == "crash":
            return f"crashes {doing}"
        # The library's message is the very thing that is tested here.
        return f"raises {doing}" + ", names it" * (bad_name in outcome.reason)

    def _convert(self, data: Workload, folder: Path, seconds: float) -> Outcome:
        return self.guarded(lambda: self.adapter.convert(data, folder), seconds)


def _read_ids(batches: Iterable[Any], data: Workload) -> list[int]:
    return list(joined_ids(batch_ids(batches, data)).tolist())


def _value(outcome: Outcome) -> Any:
    if not outcome.ok:
        raise RunError(outcome.reason)
    return outcome.value

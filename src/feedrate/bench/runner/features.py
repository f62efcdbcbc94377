"""Tries a loader on marked images: with boxes, stopped and resumed, and with a bad file."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from feedrate.bench.adapter import Adapter
from feedrate.bench.result import Features
from feedrate.bench.workloads.images import marked, recipe
from feedrate.bench.workloads.images.verification import read_epoch, verify_marked
from feedrate.bench.workloads.images.workload import Workload
from feedrate.errors import RunError
from feedrate.measure.loop import repeatable
from feedrate.measure.timing import Settings
from feedrate.storage.local import LocalStorage
from feedrate.system.jobs.outcome import Outcome
from feedrate.tuning.search.space import points_of

Guarded = Callable[[Callable[[], object], float], Outcome]
"""Runs a job apart, for so many seconds at most."""

_BAD_SAMPLE = 123
_BATCH_SIZE = 16


@dataclass(frozen=True)
class FeatureTester:
    adapter: Adapter
    data: Workload
    """The marked twin."""
    settings: Settings
    guarded: Guarded
    seconds: float
    report: Callable[[str], None]

    def features(self) -> Features:
        data = replace(self.data, batch_size=_BATCH_SIZE)
        self.report("trying boxes")
        boxes = self._boxes(marked.marked_twin(replace(data, recipe=recipe.for_coco(None))))
        self.report("trying to resume")
        started = time.monotonic()
        resume = self._resume(data)
        self.report("trying a bad file")
        patience = min(2 * (time.monotonic() - started) + 15, self.seconds)
        return Features(boxes, resume, self._bad_file(data, patience))

    def _boxes(self, data: Workload) -> str:
        if self.adapter.unsupported(data):
            return "no"
        points = points_of(self.adapter.space(data))
        settings = self.settings if self.settings in points else points[-1]
        with tempfile.TemporaryDirectory() as name:
            build = partial(self.adapter.build, data, Path(name), **settings)
            outcome = self._convert(data, Path(name), self.seconds)
            if outcome.ok:
                outcome = self.guarded(lambda: verify_marked(repeatable(build), data), self.seconds)
        return "failed" if not outcome.ok else "wrong" if outcome.value else "yes"

    def _resume(self, data: Workload) -> str:
        """It stops in the second epoch, and a new process goes on from the saved state."""
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, "data")).mkdir()
            state, steps = Path(name, "state"), len(data) // data.batch_size // 2

            def build() -> Any:
                return self.adapter.build_resumable(data, folder, **self.settings)

            def stop() -> list[list[int]] | None:
                _epoch(loader := build(), data)
                if not hasattr(loader, "state_dict"):
                    return None
                batches = iter(partial(next, iter(loader), None), None)  # `iter` may rewind theirs.
                before = _epoch(itertools.islice(batches, steps), data)
                state.write_bytes(cloudpickle.dumps(loader.state_dict()))
                return [before, _epoch(batches, data)]

            def go_on() -> list[int]:
                (loader := build()).load_state_dict(cloudpickle.loads(state.read_bytes()))
                return _epoch(loader, data)

            try:
                _value(self._convert(data, folder, self.seconds))
                if (unbroken := _value(self.guarded(stop, self.seconds))) is None:
                    return "no"
                resumed = _value(self.guarded(go_on, self.seconds))
            except RunError:
                return "failed"
        before, after = unbroken
        if resumed == after:
            return "exact"
        if sorted(resumed) == sorted(after):
            return "same samples, other order"
        return "repeats samples" if set(before) & set(resumed) else "loses samples"

    def _bad_file(self, good: Workload, seconds: float) -> str:
        """A JPEG is cut off inside its header, so that no decoder can make an image of it."""
        with tempfile.TemporaryDirectory() as name:
            files, folder = Path(name, "files"), Path(name, "data")
            shutil.copytree(good.samples.storage.locate(""), files)
            os.truncate(files / good.samples.keys[_BAD_SAMPLE], 100)
            folder.mkdir()
            data = replace(good, samples=replace(good.samples, storage=LocalStorage(str(files))))
            doing, outcome = "converting", self._convert(data, folder, seconds)
            if outcome.ok:
                build = partial(self.adapter.build, data, folder, **self.settings)
                doing, outcome = "loading", self.guarded(lambda: _epoch(build(), data), seconds)
        if outcome.ok:
            return "skips it" if len(outcome.value) < len(data) else "gives other pixels"
        if outcome.code == "time-limit":
            return f"hangs {doing}"
        if outcome.code == "crash":
            return f"crashes {doing}"
        named = good.samples.keys[_BAD_SAMPLE] in outcome.reason
        return f"raises {doing}" + ", names it" * named

    def _convert(self, data: Workload, folder: Path, seconds: float) -> Outcome:
        return self.guarded(lambda: self.adapter.convert(data, folder), seconds)


def _epoch(batches: Iterable[Any], data: Workload) -> list[int]:
    ids: list[int] = read_epoch(batches, data).ids.tolist()
    return ids


def _value(outcome: Outcome) -> Any:
    if not outcome.ok:
        raise RunError(outcome.reason)
    return outcome.value

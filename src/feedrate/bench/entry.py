"""One contender as the benchmark sees it: from outside, with every failure turned into a result."""

import os
import shutil
import site
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from feedrate import __version__
from feedrate.bench.assignment import Assignment, Consumer, Faraway, Prepared
from feedrate.bench.contenders import Contender
from feedrate.bench.counts import count_faults
from feedrate.bench.environments import Environment, child_command, offline_prefix
from feedrate.bench.plan import Plan
from feedrate.errors import RunError
from feedrate.measure import pagecache
from feedrate.measure.outcome import Guard
from feedrate.measure.supervisor import Started, start_command
from feedrate.records.bench import Fault, PageCache, Result, Run, Status
from feedrate.records.codec import from_data, to_data
from feedrate.records.timing import Timing
from feedrate.storage.cache import cache_folder, digest, files_in, is_complete

_START_SECONDS = 30  # Allowed on top of a time limit, for importing torch.
_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Entry:
    def __init__(self, contender: Contender, plan: Plan, faraway: Faraway | None = None) -> None:
        self.contender = contender
        self._plan, self._faraway = plan, faraway
        self._environment = Environment(contender.requires)
        self._log = cache_folder("logs") / f"{_slug(contender.name)}.log"

    @property
    def can_start(self) -> bool:
        return not (self.contender.broken or self.contender.unsupported) and (
            self._plan.options.install or self._environment.python is not None
        )

    @property
    def versions(self) -> dict[str, str]:
        return self._environment.versions() if self._environment.python else {}

    @property
    def folders(self) -> tuple[Path, Path]:
        """Of the converted data, and of its marked twin."""
        assignment = self._assignment()
        return Path(assignment.folder), Path(assignment.marked_folder)

    @property
    def consumer(self) -> Consumer:
        return self._plan.options.consumer

    def varied(self, consumer: Consumer, faraway: Faraway | None) -> "Entry":
        options = replace(self._plan.options, consumer=consumer)
        return Entry(self.contender, replace(self._plan, options=options, batch_sizes=()), faraway)

    def can_resume(self, result: Result) -> bool:
        """Whether an earlier result still has its library and its converted data."""
        same = self.can_start and result.versions == self.versions
        return same and is_complete(Path(self._assignment().folder))

    def prepare(self, report: Callable[[str], None]) -> Result:
        """Install, convert, tune and verify. A result that is "ok" has yet to be run."""
        contender = self.contender
        result = Result(contender.name, "ok", decoder=contender.decoder, code=contender.code)
        if refusal := self._refusal(report):
            return replace(result, status=refusal[0], reason=refusal[1], remedy=refusal[2])
        assignment = self._assignment()
        try:
            with self._start({"job": "prepare"}, assignment.pass_seconds) as started:
                outcome = started.finish(report)
        finally:
            for folder in self.folders:
                if not is_complete(folder):
                    shutil.rmtree(folder, ignore_errors=True)
        done = (
            from_data(outcome.value, Prepared) if outcome.value else Prepared(reason=outcome.reason)
        )
        result = replace(
            result,
            versions=self.versions,
            conversion=done.conversion,
            settings=done.settings,
            trials=done.trials,
            batch_trials=done.batch_trials,
        )
        if done.faults:
            return _wrong(result, done.faults)
        return self._failed(result, done.reason) if done.reason else result

    def start_run(
        self, result: Result, *, whole_epochs: bool = False
    ) -> AbstractContextManager[Started]:
        """A fresh process, which imports what it needs and then waits for `run`."""
        epochs, seconds = int(result.scenario == "cold"), self._plan.options.timeout_seconds
        if whole_epochs:
            epochs = self._plan.options.epochs
            seconds = epochs * self._assignment().pass_seconds
        request = {"job": "run", "settings": result.settings, "epochs": epochs}
        return self._start(request | {"whole": whole_epochs}, seconds)

    def run(self, result: Result, started: Started) -> Result:
        """The result with one more run."""
        cold, data = result.scenario == "cold", self._plan.data
        files = files_in(Path(self._assignment().folder, "data")) or list(
            {Path(data.path(index)) for index in range(len(data))}
        )
        try:
            size = sum(path.stat().st_size for path in files)
            (pagecache.evict if cold else pagecache.warm)(files)
        except OSError as error:
            return self._failed(result, f"cannot read {error.filename}: {error.strerror}")
        outcome = started.finish()
        if (timing := outcome.timing()) is None:
            return self._failed(result, f"in run {len(result.runs) + 1}: {outcome.reason}")
        state = _page_cache(timing, size, len(data), evicted=cold)
        result = replace(result, runs=(*result.runs, Run(timing, state)))
        faults = count_faults(timing.epoch_samples, len(data))
        return _wrong(result, tuple(faults)) if faults else result

    def _refusal(self, report: Callable[[str], None]) -> tuple[Status, str, str] | None:
        contender = self.contender
        if contender.broken and contender.broken.startswith("ModuleNotFoundError"):
            remedy = "Import the library inside the adapter's methods, and list it in `requires`."
            return "unavailable", contender.broken, remedy
        if contender.broken:
            return "failed", f"while importing its file: {contender.broken}", "Mend the file."
        if contender.unsupported:
            return "unsupported", contender.unsupported, ""
        if not self._faraway:
            self._log.write_bytes(b"")
        if self._environment.python:
            return None
        if not self._plan.options.install:
            return "unavailable", "it is not installed", "Pass --install."
        report("installing")
        try:
            self._environment.install(self._log)
        except (RunError, OSError) as error:
            return "unavailable", str(error), f"{contender.install_hint} {self._see_log()}".strip()
        return None

    def _failed(self, result: Result, reason: str) -> Result:
        advice = "Raise --timeout if it is only slow. " if "time limit" in reason else ""
        return replace(result, status="failed", reason=reason, remedy=advice + self._see_log())

    def _see_log(self) -> str:
        return f"Its output is in {self._log}"

    def _assignment(self) -> Assignment:
        plan, contender = self._plan, self.contender
        options, data = plan.options, plan.data
        how = (contender.lineage, contender.target.rpartition(":")[2], self.versions, __version__)
        common = (how, data.recipe, data.task, data.cpus, data.batch_size)
        stem = cache_folder("converted") / _slug(contender.target.rpartition(":")[2])
        return Assignment(
            target=contender.target,
            workload=str(plan.workload_file),
            folder=f"{stem}-{digest(common, plan.facts.content)}",
            marked_workload=str(plan.marked_file),
            marked_folder=f"{stem}-{digest(common, 'marked')}",
            consumer=options.consumer,
            batch_sizes=plan.batch_sizes,
            run_seconds=options.run_seconds,
            timeout_seconds=options.timeout_seconds,
            pass_seconds=options.timeout_seconds
            * max(1, len(data) / 2000, plan.facts.size_bytes / 5e8),
            faraway=self._faraway,
        )

    def _start(self, request: dict[str, Any], seconds: float) -> AbstractContextManager[Started]:
        command = child_command(self._environment.python or "")
        # torch would otherwise start a thread for each CPU of the host, whatever we are granted.
        environ = {"OMP_NUM_THREADS": str(self._plan.data.cpus), **os.environ, **_QUIET}
        bucket = self._plan.bucket if self._faraway else None
        environ |= bucket.environ() if bucket else {}
        if self.contender.is_peer:  # No network, and no files in the user's home.
            command = command if bucket else [*offline_prefix(), *command]
            environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(cache_folder("home"))}
        return start_command(
            command,
            {**request, "assignment": to_data(self._assignment())},
            Guard(seconds + _START_SECONDS),
            log=self._log,
            environ=environ | self.contender.environ,
        )


def _slug(name: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:40]


def _wrong(result: Result, faults: tuple[Fault, ...]) -> Result:
    reason = "; ".join(fault.message for fault in faults)
    remedy = "Mend the adapter. A loader that does other work is not ranked."
    return replace(result, status="wrong", faults=faults, reason=reason, remedy=remedy)


def _page_cache(timing: Timing, size_bytes: int, samples: int, *, evicted: bool) -> PageCache:
    if timing.disk_read_bytes is None or timing.later_disk_read_bytes is None:
        return "unknown"
    touched = max(size_bytes * min(1, sum(timing.batch_sizes) / samples), 1)
    total, timed = timing.disk_read_bytes / touched, timing.later_disk_read_bytes / touched
    # What was read before the first batch is not in the speed, so it does not make a run cold.
    if total > 0.5 and timed > 0.25:
        return "cold"
    return "warm" if (total if evicted else timed) < 0.1 else "mixed"

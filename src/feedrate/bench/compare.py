"""Finds the changes between two benchmarks that are both significant and large."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from feedrate.bench.result import Benchmark, LoaderResult
from feedrate.errors import InputError
from feedrate.measure.stats import holm, welch
from feedrate.notices import Notice

_FALSE_ALARMS = 0.05
_BROKEN = ("wrong", "failed", "unavailable")
_SAME_WORK = ("content", "transform", "batch_size", "consumer")

ChangeVerdict = Literal["slower", "broken", "faster", "mended", "same", "undecided", "new", "gone"]


@dataclass(frozen=True)
class Change:
    loader: str
    scenario: str
    """The scenario, with its link, its ranks or its labels."""
    verdict: ChangeVerdict
    old: float | None = None
    new: float | None = None
    """The two speeds, in samples a second."""
    ratio: float | None = None
    p_value: float | None = None
    """Corrected for the number of results that were compared."""
    versions: str = ""
    """The versions of libraries that changed."""


@dataclass(frozen=True)
class Changes:
    """The result of `feedrate compare`."""

    changes: tuple[Change, ...]
    threshold: float
    baseline: str | None
    notices: tuple[Notice, ...]

    @property
    def regressions(self) -> list[Change]:
        return [each for each in self.changes if each.verdict in ("slower", "broken")]


def compare(old: Benchmark, new: Benchmark, threshold: float, baseline: str | None) -> Changes:
    """Compare two benchmarks. With a `baseline`, each speed is divided by that loader's."""
    if old.workload.samples != new.workload.samples:
        counts = f"{old.workload.samples:,} and {new.workload.samples:,}"
        raise InputError(f"the benchmarks have {counts} samples. Give both the same --samples.")
    for name in _SAME_WORK:
        if (before := getattr(old.workload, name)) != (after := getattr(new.workload, name)):
            values = f"{name.replace('_', ' ')}: {before}, then {after}"
            what = "samples" if name == "content" else values
            raise InputError(f"the benchmarks differ in their {what}. Run both the same way.")
    if baseline and not all((r := each.result(baseline)) and r.rank for each in (old, new)):
        raise InputError(f"--baseline {baseline} is not ranked in both benchmarks.")
    olds, news = ({(r.loader, r.conditions): r for r in each.results} for each in (old, new))
    changes = []
    for key in olds | news:
        pair = olds.get(key), news.get(key)
        references: list[LoaderResult | None] = [None, None]
        if baseline:
            references = [each.get((baseline, key[1])) for each in (olds, news)]
            if not all(reference and reference.rank for reference in references):
                references = [old.result(baseline), new.result(baseline)]
        logs = list(map(_log_speeds, pair, references))
        if key[0] != baseline or not all(logs):
            changes += _change(key, *pair, *logs)
    if not any(each.verdict not in ("new", "gone") for each in changes):
        raise InputError("the benchmarks have no result in common.")
    corrected = iter(holm([each.p_value for each in changes if each.p_value is not None]))
    changes = [c if c.p_value is None else replace(c, p_value=next(corrected)) for c in changes]
    judged = tuple(replace(each, verdict=_verdict(each, threshold)) for each in changes)
    return Changes(judged, threshold, baseline, tuple(_notices(old, new, baseline, judged)))


def _log_speeds(result: LoaderResult | None, reference: LoaderResult | None) -> list[float]:
    """Return the logarithm of each run's speed, over the reference's in the same round."""
    if result is None or result.status != "ok":
        return []
    if result.scenario == "remote":  # Each benchmark chooses its own step, so use the disk's runs.
        reference = replace(result, runs=result.local_runs)
    if reference is None:
        return [math.log(speed) for speed in result.speeds]
    return [math.log(a / b) for a, b in zip(result.speeds, reference.speeds, strict=False)]


def _change(
    key: tuple[str, str],
    old: LoaderResult | None,
    new: LoaderResult | None,
    before: list[float],
    after: list[float],
) -> list[Change]:
    was, now = (each.samples_per_second if each else None for each in (old, new))
    change = Change(*key, "same", was, now)
    if old and new:
        changed = [name for name, v in new.versions.items() if old.versions.get(name, v) != v]
        versions = ", ".join(f"{n} {old.versions[n]} to {new.versions[n]}" for n in changed)
        change = replace(change, versions=versions)
    if before and after:
        ratio = math.exp(statistics.fmean(after) - statistics.fmean(before))
        p_value = welch(before, after) if min(len(before), len(after)) > 1 else None
        return [replace(change, ratio=ratio, p_value=p_value)]
    if before:
        return [replace(change, verdict="broken" if new and new.status in _BROKEN else "gone")]
    if after:
        return [replace(change, verdict="mended" if old and old.status in _BROKEN else "new")]
    return []


def _verdict(change: Change, threshold: float) -> ChangeVerdict:
    if change.ratio is None or abs(change.ratio - 1) < threshold:
        return change.verdict
    if change.p_value is None or change.p_value > _FALSE_ALARMS:
        return "undecided"
    return "slower" if change.ratio < 1 else "faster"


def _notices(
    old: Benchmark, new: Benchmark, baseline: str | None, changes: tuple[Change, ...]
) -> Iterator[Notice]:
    hardware = [
        (each.machine.processor, each.machine.cpus, each.machine.gpus) for each in (old, new)
    ]
    if hardware[0] != hardware[1] and not baseline:
        remedy = "--baseline torch compares each loader's speed over torch's."
        yield Notice("machines", "The benchmarks are from different machines.", remedy)
    if not (old.complete and new.complete):
        yield Notice("incomplete", "One of the benchmarks was interrupted.")
    if any(each.verdict == "undecided" for each in changes):
        yield Notice(
            "undecided",
            "Some changes are large, but may be noise.",
            "Run both with --runs 10 or more.",
        )

"""Says what is to blame when loading fails: a sample, the code, or what the workers share."""

from collections.abc import Sequence

from feedrate.checks.passes import MOST_ERRORS, Failure, SamplePass
from feedrate.checks.result import Finding
from feedrate.units import format_count

_FEWEST_TO_BLAME_CODE = 4


def explain(done: SamplePass, shared: Sequence[str]) -> list[Finding]:
    """Turn a pass's failures into findings. `shared` names the handles that the workers share."""
    stops = [each for each in done.failures if each.stops_epoch]
    bad = list(dict.fromkeys(each.reason for each in done.failures if not each.stops_epoch))
    findings = []
    if stops:
        more = f" {len(stops) - 1:,} more do the same." * (len(stops) > 1)
        message = f"torch's loader takes this for the end of the epoch: {stops[0].reason}{more}"
        fix = "Give that next() a default, or raise another error in its place."
        findings.append(Finding("early-stop", message, fix))
    if len(bad) >= max(_FEWEST_TO_BLAME_CODE, min(done.tried, MOST_ERRORS)) and not done.samples:
        message = f"None of the {done.tried:,} samples tried can be loaded. The first: {bad[0]}"
        fix = "The fault is likely in the code or in a path, and not in the samples."
        findings.append(Finding("bad-sample", message, fix))
    else:
        fix = "Mend or replace the sample, or the code that reads it."
        findings += [Finding("bad-sample", reason, fix) for reason in bad[:MOST_ERRORS]]
    if shared:
        findings.append(_shared_handle(shared, done.flaky))
    elif done.flaky:
        fix = "Keep the samples. Look for a random step that can fail, or what the workers share."
        findings.append(Finding("flaky-loading", _flaky(done.flaky), fix))
    return findings


def _shared_handle(names: Sequence[str], flaky: Sequence[Failure]) -> Finding:
    what = f"`{names[0]}` is" if len(names) == 1 else f"`{names[0]}` and {len(names) - 1} more are"
    harm = f" {_flaky(flaky)}" if flaky else ""
    return Finding(
        "shared-handle",
        f"{what} open when the workers are forked, so they all use the same connection or file "
        f"position.{harm}",
        "Keep the path, and open it in the worker: at its first use, or in worker_init_fn.",
    )


def _flaky(failures: Sequence[Failure]) -> str:
    return (
        f"Loading failed {format_count(len(failures), 'time')}, yet a single worker then loaded "
        f"the same samples. The first error: {failures[0].reason}"
    )

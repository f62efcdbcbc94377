"""`feedrate.check`."""

import os
import time
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from feedrate.diagnosis.checks import copies, samples
from feedrate.diagnosis.checks.inspection import Inspection, inspect
from feedrate.diagnosis.subjects import plain_loader, session
from feedrate.diagnosis.watcher import name_of
from feedrate.errors import RunError
from feedrate.measure.forking import unshare_file_positions
from feedrate.records.check import Checked, Finding
from feedrate.records.codec import from_data
from feedrate.tuning.state import private_copy
from feedrate.tuning.stock.subject import as_subject


def check(loader: DataLoader[Any], *, budget: float | str = 30, progress: bool = True) -> Checked:
    """Find the faults in a loader that spoil training without an error.

    Under torchrun, call it on every rank: the ranks are then compared, and all get one result.

    Args:
        loader: A DataLoader, which is left as it is.
        budget: The longest that it may take. The result says what there was no time for.
        progress: Whether to say on standard error what is being done.
    """
    loader, caller = plain_loader(loader, "check"), os.getpid()
    with session(loader, None, budget, progress=progress) as request:
        ranks, left = request.ranks, request.seconds_left
        seconds = max(0.9 * left - 2.5, left / 2)  # A worker that hangs takes 2 s to end.

        def job() -> Inspection:
            if os.getpid() == caller:
                return inspect(private_copy(loader), seconds, ranks.size)
            unshare_file_positions()
            return inspect(loader, seconds, ranks.size)

        request.progress.update("Loading the samples", left)
        outcome = request.trials(as_subject(loader, 0)).guarded(job, left)
        if outcome.code not in (None, "budget", "time-limit", "memory-limit"):
            raise RunError(f"the loader could not be checked: {outcome.reason}")
        own = Inspection(not_covered=[f"Everything: it was {outcome.reason}."])
        everyone = ranks.gather(from_data(outcome.value, Inspection) if outcome.value else own)

    findings = _of_each_rank(everyone)
    gaps = [gap for each in everyone for gap in each.not_covered]
    if ranks.size > 1:
        findings += _between(everyone, is_stream=copies.is_stream(loader))
    else:
        gaps.append("Differences between ranks. For those, run this under torchrun.")
    return Checked(
        name_of(loader),
        tuple(findings),
        tuple(dict.fromkeys(gaps)),
        sum(each.loaded for each in everyone),
        time.monotonic() - request.started,
        request.machine,
    )


def _of_each_rank(everyone: list[Inspection]) -> list[Finding]:
    findings: dict[Finding, list[int]] = {}
    for rank, each in enumerate(everyone):
        for finding in each.findings:
            findings.setdefault(finding, []).append(rank)
    return [
        finding
        if len(ranks) == len(everyone)
        else replace(finding, message=f"On rank {ranks[0]}: {finding.message}")
        for finding, ranks in findings.items()
    ]


def _between(everyone: list[Inspection], *, is_stream: bool) -> list[Finding]:
    findings = list(samples.between_ranks([each.share for each in everyone], is_stream=is_stream))
    counts = [each.share.samples for each in everyone if each.share.samples is not None]
    if len(counts) == len(everyone) and sum(counts) < (stated := everyone[0].stated or 0):
        message = f"All ranks together get {sum(counts):,} samples, but its length is {stated:,}."
        findings.append(
            Finding("missing-samples", message, "Shard without dropping the remainder.")
        )
    return findings

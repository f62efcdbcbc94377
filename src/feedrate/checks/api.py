"""`feedrate.check`."""

import os
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from feedrate.checks import samples
from feedrate.checks.on_rank import RankFindings, check_on_rank
from feedrate.checks.result import Checked, Finding
from feedrate.errors import RunError
from feedrate.measure.isolation import isolate
from feedrate.measure.session import open_inspection
from feedrate.measure.torch_loader import (
    check_repeatable,
    is_stream,
    name_of,
)
from feedrate.measure.torch_trials import under_test
from feedrate.measure.user_loader import plain_loader
from feedrate.system.plain_data import from_data


def check(loader: DataLoader[Any], *, budget: float | str = 30, progress: bool = True) -> Checked:
    """Find the faults in a loader that spoil training without an error.

    Under torchrun, call it on every rank: the ranks are then compared, and all get one result.

    Args:
        loader: A DataLoader, which is left as it is.
        budget: The longest that it may take. The result says what there was no time for.
        progress: Whether to say on standard error what is being done.

    Returns:
        The findings, each with a code, its evidence and a fix. It prints as a report.

    Example:
        ```python
        checked = feedrate.check(loader)
        assert not checked.findings, checked
        ```
    """
    loader, caller = plain_loader(loader, "check"), os.getpid()
    with open_inspection(None, budget, progress=progress) as session:
        runner = session.runner(under_test(loader))
        if not runner.forks:
            check_repeatable(loader)
        ranks, left = session.ranks, session.seconds_left
        seconds = max(0.9 * left - 2.5, left / 2)  # A worker that hangs takes 2 s to end.
        session.progress.update("Loading the samples", left)
        outcome = runner.guarded(
            lambda: check_on_rank(isolate(loader, caller), seconds, ranks.size), left
        )
        if outcome.code not in (None, "budget", "time-limit", "memory-limit"):
            raise RunError(f"the loader could not be checked: {outcome.reason}")
        own = RankFindings(not_covered=[f"Everything: it was {outcome.reason}."])
        everyone = ranks.gather(from_data(outcome.value, RankFindings) if outcome.value else own)

    findings = _of_each_rank(everyone)
    gaps = [gap for each in everyone for gap in each.not_covered]
    if ranks.size > 1:
        findings += _between(everyone, loader)
    else:
        gaps.append("Differences between ranks. For those, run this under torchrun.")
    return Checked(
        name_of(loader),
        tuple(findings),
        tuple(dict.fromkeys(gaps)),
        sum(each.loaded for each in everyone),
        session.seconds_spent,
        session.machine,
    )


def _of_each_rank(everyone: list[RankFindings]) -> list[Finding]:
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


def _between(everyone: list[RankFindings], loader: DataLoader[Any]) -> list[Finding]:
    findings = list(
        samples.between_ranks([each.share for each in everyone], is_stream=is_stream(loader))
    )
    counts = [each.share.samples for each in everyone if each.share.samples is not None]
    if len(counts) == len(everyone) and sum(counts) < (stated := everyone[0].stated or 0):
        message = f"All ranks together get {sum(counts):,} samples, but its length is {stated:,}."
        findings.append(
            Finding("missing-samples", message, "Shard without dropping the remainder.")
        )
    return findings

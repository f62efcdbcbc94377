"""`feedrate.check`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from torch.utils.data import DataLoader, Dataset

from feedrate.checks import labels, samples
from feedrate.checks.on_rank import RankFindings, check_on_rank
from feedrate.checks.result import Checked, Finding, FindingCode
from feedrate.errors import InputError
from feedrate.measure.isolation import isolate
from feedrate.measure.session import open_inspection
from feedrate.measure.torch_loader import (
    check_repeatable,
    is_stream,
    name_of,
)
from feedrate.measure.torch_trials import under_test
from feedrate.measure.user_loader import builds_loader, find_loader, plain_loader
from feedrate.system.plain_data import from_data

_MOST_PREVIEWS = 256


def check(
    loader: DataLoader[Any],
    *,
    val: Any = None,
    ignore: Iterable[str] = (),
    previews: int = 0,
    budget: float | str = 30,
    progress: bool = True,
) -> Checked:
    """Find the faults in a loader that spoil training without an error.

    Under torchrun, call it on every rank: the ranks are then compared, and all get one result.

    Args:
        loader: A DataLoader, which is left as it is.
        val: The validation loader or dataset, which has to number its classes in the same way.
        ignore: The codes of findings that are intended, such as "constant-labels".
        previews: How many samples to keep thumbnails of, for the result's page or a notebook.
        budget: The longest that it may take. The result says what there was no time for.
        progress: Whether to say on standard error what is being done.

    Returns:
        The findings, each with a code, its evidence and a fix. It prints as a report. Its `status`
        is "passed", "faulty", or "unchecked" if too little could be loaded to tell.

    Example:
        ```python
        checked = feedrate.check(loader)
        assert checked.status == "passed", checked
        ```
    """
    ignored = _parse_codes(ignore)
    if type(previews) is not int or not 0 <= previews <= _MOST_PREVIEWS:
        raise InputError(f"previews must be a count from 0 to {_MOST_PREVIEWS}: {previews!r}")
    loader, caller = plain_loader(loader, "check"), os.getpid()
    if builds_loader(val):
        raise InputError("val takes a loader or a dataset. Pass the module's val_dataloader().")
    if val is not None and not isinstance(val, Dataset) and (found := find_loader(val)):
        val = found.loader.dataset
    with open_inspection(None, budget, progress=progress) as session:
        runner = session.runner(under_test(loader))
        if not runner.forks:
            check_repeatable(loader)
        mismatches, gaps = labels.mismatches(loader.dataset, val)
        ranks, left = session.ranks, session.seconds_left
        seconds = max(0.9 * left - 2.5, left / 2)  # A worker that hangs takes 2 s to end.
        session.progress.update("Loading the samples", left)
        outcome = runner.guarded(
            lambda: check_on_rank(
                isolate(loader, caller),
                seconds,
                ranks.size,
                previews if ranks.rank == 0 else 0,
                is_private=os.getpid() != caller,
            ),
            left,
        )
        if outcome.value:
            own = from_data(outcome.value, RankFindings)
        elif outcome.code in ("budget", "time-limit"):
            own = RankFindings(obstacle="Loading did not end in time. Raise the budget.")
        else:
            own = RankFindings(obstacle=f"The check failed: {outcome.reason}")
        everyone = ranks.gather(own)

    findings = _of_each_rank(everyone) + mismatches
    gaps = [gap for each in everyone for gap in each.not_covered] + gaps
    if ranks.size > 1:
        findings += _between(everyone, loader)
    else:
        gaps.append("Differences between ranks. For those, run this under torchrun.")
    gaps += [f"Ignored, as asked: {each.code}." for each in findings if each.code in ignored]
    return Checked(
        name_of(loader),
        tuple(each for each in findings if each.code not in ignored),
        tuple(dict.fromkeys(gaps)),
        sum(each.loaded for each in everyone),
        session.seconds_spent,
        session.machine,
        next((each.obstacle for each in everyone if each.obstacle), ""),
        tuple(everyone[0].previews),
    )


def _parse_codes(codes: Iterable[str]) -> set[str]:
    chosen, known = {codes} if isinstance(codes, str) else set(codes), get_args(FindingCode)
    if unknown := chosen.difference(known):
        raise InputError(
            f"cannot ignore {min(unknown, key=str)!r}. The codes are {', '.join(known)}."
        )
    return chosen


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
            Finding("missing-samples", message, "Give the remainder to some rank, or pad.")
        )
    return findings

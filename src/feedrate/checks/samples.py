"""Faults in which samples come, and in what order."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from feedrate.checks.digests import SampleDigest
from feedrate.checks.passes import SamplePass
from feedrate.checks.result import Finding
from feedrate.units import format_count

MANY_MORE = 1.5
"""Workers that each read all give twice as much or more. A mixture's length varies by less."""

_WINDOW = 32
_FEWEST_TOLD_APART = 8  # Fewer may differ by chance.
_MOST_RUNS = 1_000_000
# Taking every nth sample of the finished stream would lose data, if the workers shuffle
# differently or if it is split already. So no fix says to.
_SPLIT = (
    "In __iter__, split the files or rows before any shuffling or packing: with info = "
    "get_worker_info(), take source[info.id :: info.num_workers]. If the stream splits itself "
    "already, mend that split and add no other."
)
_KEEP_ALL = (
    "Mend the stream's own split, so that every file and row goes to one worker, the remainder "
    "too. Add no second split: that would lose more."
)


class RankSamples(NamedTuple):
    """What one rank's epoch holds."""

    identities: list[int]
    """A hash of each of its first keys, or of a stream's samples."""
    batches: int | None = None
    """None if the epoch did not end in time."""
    samples: int | None = None


def duplicates(many: SamplePass, one: SamplePass) -> list[Finding]:
    """Find the samples that a stream repeats under its own workers, but not under a single one."""
    first, second = (many.samples.get(worker, []) for worker in (0, 1))
    ours, alone = many.all, one.all
    gave = f"{len(ours):,}" if many.complete else f"more than {len(ours) - 1:,}"
    counts = f"With one worker an epoch has {len(alone):,} samples, and with all it has {gave}."
    is_longer = one.complete and len(ours) >= MANY_MORE * len(alone) > 0
    # Workers that each make up samples of their own give more too, but repeat no value.
    if is_longer and _repeats_a_field(ours, alone):
        evidence = counts
    elif one.complete and (twice := _twice(ours, alone)):
        evidence = f"{twice:,} samples come again under its workers, and none under one alone."
    elif not (one.complete and many.complete) and (common := _common(first, second, alone)):
        evidence = f"Two workers gave the same {common:,} samples, which one alone gives once."
    elif share := _common_runs(first, second, alone, is_whole=one.complete):
        evidence = (
            f"Two workers gave the same content, cut up differently: {share:.0%} of the passages "
            f"that were compared. One alone gives each once.{f' {counts}' * is_longer}"
        )
    else:
        return []
    return [Finding("duplicates", evidence, _SPLIT)]


def missing(many: SamplePass, expected: int, source: str) -> list[Finding]:
    if not many.complete or many.tried >= expected:
        return []
    message = f"An epoch has {format_count(many.tried, 'sample')}, but {source} {expected:,}."
    return [Finding("missing-samples", message, _KEEP_ALL)]


def is_loss(many: SamplePass, one: SamplePass) -> bool:
    """Whether the workers' shorter epoch is more than what mixing or packing would explain.

    A mixture ends when a source does, which is a matter of chance in each worker, and each worker
    that packs drops its own unfinished row. Both also change the order or the rows. A faulty split
    drops much, or leaves the rest just as one worker gives it.
    """
    lost = one.tried - many.tried
    if lost > max(min(10 * math.sqrt(one.tried), 0.3 * one.tried), _WINDOW):
        return True
    for part, (theirs, own) in enumerate(_columns(many.all, one.all)):
        is_telling = 2 * len(set(own)) > len(own) and not Counter(theirs) - Counter(own)
        orders = ([each.fields[part] for each in given] for given in many.samples.values())
        if is_telling and (lost > 0.3 * one.tried or all(_is_within(o, own) for o in orders)):
            return True
    return False


def _is_within(some: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether leaving values out of `whole` gives `some`."""
    rest = iter(whole)
    return all(each in rest for each in some)


def between_ranks(shares: Sequence[RankSamples], *, is_stream: bool) -> Iterator[Finding]:
    counts = [share.batches for share in shares]
    if None not in counts and len(set(counts)) > 1:
        listed = ", ".join(f"{count:,}" for count in counts)
        yield Finding(
            "uneven-ranks",
            f"The ranks get {listed} batches. One that has more waits for ever in an all-reduce.",
            "Pad the shorter ones by repeating samples, or use DDP's join().",
        )
    first, second = (set(share.identities) for share in shares[:2])
    varied = len(first) > 1 and len(first) > 0.9 * len(shares[0].identities)
    if varied and len(first & second) > 0.9 * len(first):
        fix = (
            "Split the stream's files or rows by rank, before any shuffling."
            if is_stream
            else "Pass sampler=DistributedSampler(dataset)."
        )
        message = f"Ranks 0 and 1 both get {len(first & second):,} of the same samples."
        yield Finding("duplicates", message, f"{fix} Pay no heed if each is meant to see all.")


def poor_shuffle(orders: Sequence[Sequence[Any]], size: int, least: float) -> list[Finding] | None:
    """Judge the shuffle by each worker's labels, or return None if they cannot tell.

    Data that comes sorted by class is taken to be unshuffled on purpose.
    """
    labels, size = [label for order in orders for label in order], max(size, _WINDOW)
    classes = len(set(labels))
    windows = [o[at : at + size] for o in orders for at in range(0, len(o) - size + 1, size)]
    if None in labels or not 1 < classes <= len(labels) / 10 or len(windows) < 4:
        return None
    if all(sum(1 for _ in groupby(order)) <= 2 * len(set(order)) for order in orders):
        return []
    mixing = statistics.fmean(map(_unlike, windows)) / _unlike(labels)
    if mixing >= least:
        return []
    usual = statistics.median_low(len(set(window)) for window in windows)
    message = (
        f"{size} samples in a row hold {usual} of the {classes:,} classes seen. That is "
        f"{mixing:.0%} of the mixing of a full shuffle."
    )
    fix = "Shuffle the data once on disk, or the shards too, or enlarge the buffer."
    return [Finding("poor-shuffle", message, fix)]


def _unlike(labels: Sequence[Any]) -> float:
    """The chance that two labels, drawn at random, differ."""
    pairs = sum(count * (count - 1) for count in Counter(labels).values())
    return 1 - pairs / (len(labels) * (len(labels) - 1))


def _columns(ours: list[SampleDigest], alone: list[SampleDigest]) -> Iterator[tuple[Any, ...]]:
    """For each part of a sample, its values in the two passes."""
    parts = (zip(*(each.fields for each in samples), strict=False) for samples in (ours, alone))
    return zip(*parts, strict=False)


def _twice(ours: list[SampleDigest], alone: list[SampleDigest]) -> int:
    """The repeats in a part of the samples that tells them all apart under one worker."""
    repeats = (
        len(theirs) - len(set(theirs))
        for theirs, own in _columns(ours, alone)
        if len(set(own)) == len(own) > _FEWEST_TOLD_APART and set(theirs) <= set(own)
    )
    return max(repeats, default=0)


def _repeats_a_field(ours: list[SampleDigest], alone: list[SampleDigest]) -> bool:
    """Whether some part of the samples has no value beyond those that one worker gives.

    That is no evidence if another part, which no augmentation changes, tells them all apart.
    """
    if any(
        len(set(theirs)) == len(theirs) and 4 * len(set(theirs) & set(own)) > len(own)
        for theirs, own in _columns(ours, alone)
    ):
        return False
    return any(
        set(theirs) <= set(own)
        and (len(set(own)) > 1 or len(alone[0].fields) == 1)
        and not Counter(theirs) - Counter(own * -(-len(ours) // len(alone)))
        for theirs, own in _columns(ours, alone)
    )


def _common(
    first: list[SampleDigest], second: list[SampleDigest], alone: list[SampleDigest]
) -> int:
    """Equal values are no fault if one worker alone repeats them too."""
    once = {sample for sample, count in Counter(alone).items() if count == 1}
    common = len(set(first) & set(second) & once)
    varied = len(once) > 0.9 * len(alone)
    return common if varied and common > max(min(len(first), len(second), len(once)) / 2, 4) else 0


def _common_runs(
    first: list[SampleDigest],
    second: list[SampleDigest],
    alone: list[SampleDigest],
    *,
    is_whole: bool,
) -> float:
    """The share of runs of tokens that come once under one worker, and in each of two workers.

    It is 0 unless that is most of them. Workers that draw independently reach about a quarter.
    """
    if not is_whole:  # Past what one worker has read, the data may repeat itself by design.
        first, second = first[: len(alone) // 2], second[: len(alone) // 2]
    runs = [
        np.frombuffer(b"".join(each.runs for each in samples), np.uint64)
        for samples in (first, second, alone)
    ]
    step = np.uint64(max(map(len, runs)) // _MOST_RUNS + 1)
    ours, theirs, own = (each[(each >> np.uint64(16)) % step == 0] for each in runs)
    own, counts = np.unique(own, return_counts=True)
    in_first, in_second = np.isin(own, ours), np.isin(own, theirs)
    common, seen = (in_first & in_second & (counts == 1)).sum(), (in_first | in_second).sum()
    return float(common / seen) if common > max(seen / 2, 2 * _FEWEST_TOLD_APART) else 0.0

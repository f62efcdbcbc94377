"""Faults in which samples come, and in what order."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from feedrate.checks.passes import MOST_ERRORS, SampleDigest, SamplePass
from feedrate.checks.result import Finding
from feedrate.units import format_count

_WINDOW = 32
_FEWEST_TOLD_APART = 8  # Fewer may differ by chance.
_SHARD = (
    "In __iter__, take every get_worker_info().num_workers-th sample, from get_worker_info().id on."
)


class RankSamples(NamedTuple):
    """What one rank's epoch holds."""

    identities: list[int]
    """A hash of each of its first keys, or of a stream's samples."""
    batches: int | None = None
    """None if the epoch did not end in time."""
    samples: int | None = None


def bad_samples(done: SamplePass) -> list[Finding]:
    fix = 'Mend or remove it, or use feedrate.DataLoader with on_error="skip".'
    reasons = [reason.replace(' Mend it, or pass on_error="skip".', "") for reason in done.errors]
    return [Finding("bad-sample", reason, fix) for reason in dict.fromkeys(reasons)][:MOST_ERRORS]


def duplicates(many: SamplePass, one: SamplePass) -> list[Finding]:
    """Find the samples that a stream repeats under its own workers, but not under a single one."""
    first, second = (many.samples.get(worker, []) for worker in (0, 1))
    ours, alone = many.all, one.all
    if one.complete and len(ours) > len(alone):
        # Workers that each make up samples of their own give more too, but repeat no value.
        if not _repeats_a_field(ours, alone):
            return []
        gave = f"{len(ours):,}" if many.complete else f"more than {len(ours) - 1:,}"
        evidence = (
            f"With one worker an epoch has {len(alone):,} samples, and with all it has {gave}."
        )
    elif one.complete and (twice := _twice(ours, alone)):
        evidence = f"{twice:,} samples come again under its workers, and none under one alone."
        return [Finding("duplicates", evidence, f"Shuffle alike in every worker. {_SHARD}")]
    elif not (one.complete and many.complete) and (common := _common(first, second, alone)):
        evidence = f"Two workers gave the same {common:,} samples, which one alone gives once."
    else:
        return []
    return [Finding("duplicates", evidence, _SHARD)]


def missing(many: SamplePass, expected: int, source: str) -> list[Finding]:
    if not many.complete or many.tried >= expected:
        return []
    message = f"An epoch has {format_count(many.tried, 'sample')}, but {source} {expected:,}."
    return [Finding("missing-samples", message, f"Shard without dropping the remainder. {_SHARD}")]


def between_ranks(shares: Sequence[RankSamples], *, is_stream: bool) -> Iterator[Finding]:
    counts = [share.batches for share in shares]
    if None not in counts and len(set(counts)) > 1:
        listed = ", ".join(f"{count:,}" for count in counts)
        yield Finding(
            "uneven-ranks",
            f"The ranks get {listed} batches. One that has more waits for ever in an all-reduce.",
            "Give each the same number, by cutting or padding, or use DDP's join().",
        )
    first, second = (set(share.identities) for share in shares[:2])
    varied = len(first) > 1 and len(first) > 0.9 * len(shares[0].identities)
    if varied and len(first & second) > 0.9 * len(first):
        fix = (
            "Shard the stream by rank."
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


def is_part_of(ours: list[SampleDigest], alone: list[SampleDigest]) -> bool:
    """Whether some telling part of the samples has only values that one worker gives too."""
    return any(
        2 * len(set(own)) > len(own) and not Counter(theirs) - Counter(own)
        for theirs, own in _columns(ours, alone)
    )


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
    """Whether some part of the samples has no value beyond those that one worker gives."""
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

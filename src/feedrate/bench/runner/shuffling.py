"""`--shuffle`: scores how well a loader mixes samples that are stored class by class."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.result import Fault, ShuffleScore
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.verification import BadBatchError, batch_ids, count_faults

EpochBatches = Sequence[NDArray[np.int64]]
"""The stored positions of the samples in each batch of an epoch."""

_PERFECT_ROUNDS = 5


def grade_shuffle(loader: Iterable[Any], data: Workload) -> tuple[list[Fault], ShuffleScore | None]:
    """Verify and score two epochs of a workload from `Workload.sorted_by_class`."""
    try:
        epochs = [batch_ids(loader, data) for _ in range(2)]
    except BadBatchError as error:
        return [error.fault], None
    if faults := count_faults([sum(map(len, epoch)) for epoch in epochs], data):
        return faults, None
    if any((np.sort(np.concatenate(epoch)) != np.arange(len(data))).any() for epoch in epochs):
        return [Fault("duplicates", "some samples come twice an epoch, and others not")], None
    return [], score(epochs[0], epochs[1], data.labels())


def score(first: EpochBatches, second: EpochBatches, labels: NDArray[np.int64]) -> ShuffleScore:
    """Score two epochs against perfect shuffles of equal size, since few samples bias entropy."""
    cuts, rng = np.cumsum([len(batch) for batch in first])[:-1], np.random.default_rng(0)
    perfect = [np.split(rng.permutation(len(labels)), cuts) for _ in range(_PERFECT_ROUNDS)]
    gaps = np.mean([_gap_entropy(epoch) for epoch in (first, second)])
    mixing = np.mean([_label_entropy(epoch, labels) for epoch in (first, second)])
    return ShuffleScore(
        gap_entropy=_share(gaps, np.mean([_gap_entropy(epoch) for epoch in perfect])),
        label_mixing=_share(mixing, np.mean([_label_entropy(epoch, labels) for epoch in perfect])),
        overlap=_overlap(first, second),
        perfect_overlap=_pairs([len(batch) for batch in second]) / max(_pairs([len(labels)]), 1),
    )


def _gap_entropy(epoch: EpochBatches) -> float:
    return _entropy(np.diff(np.concatenate(epoch)).astype(np.int64))


def _label_entropy(epoch: EpochBatches, labels: NDArray[np.int64]) -> float:
    entropies = [_entropy(labels[batch]) for batch in epoch]
    return float(np.average(entropies, weights=[len(batch) for batch in epoch]))


def _overlap(first: EpochBatches, second: EpochBatches) -> float:
    sizes = [len(batch) for batch in second]
    later_batch = np.repeat(np.arange(len(second)), sizes)[np.concatenate(second).argsort()]
    again = sum(_pairs(np.bincount(later_batch[batch]).tolist()) for batch in first)
    return again / max(_pairs([len(batch) for batch in first]), 1)


def _pairs(sizes: Sequence[int]) -> int:
    return sum(size * (size - 1) // 2 for size in sizes)


def _entropy(values: NDArray[np.int64]) -> float:
    shares = np.unique(values, return_counts=True)[1] / max(len(values), 1)
    return float(np.sum(shares * np.log2(1 / shares)))


def _share(value: np.floating, perfect: np.floating) -> float:
    return float(value / perfect) if perfect else 1.0

"""Scores a shuffle, on samples that are stored class by class and labelled with their position."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedrate.bench.result import ShuffleScore
from feedrate.bench.workloads.images.files import BoxTable
from feedrate.bench.workloads.images.workload import Workload
from feedrate.catalog.texts import Integers

Epoch = Sequence[Integers]
"""The positions in each batch."""

_PERFECT_ROUNDS = 5


def sorted_twin(data: Workload) -> Workload:
    """The same images, sorted by class. A label is now a position, and its name the true class."""
    labels = data.samples.targets
    assert not isinstance(labels, BoxTable)
    order = np.argsort(labels, kind="stable")
    names = tuple(f"{labels[index]}/{position}" for position, index in enumerate(order))
    keys, positions = data.samples.keys.take(order), np.arange(len(order))
    return replace(data, samples=replace(data.samples, keys=keys, classes=names, targets=positions))


def true_labels(twin: Workload) -> Integers:
    return np.array([int(name.partition("/")[0]) for name in twin.samples.classes])


def score(first: Epoch, second: Epoch, labels: Integers) -> ShuffleScore:
    """A perfect shuffle is measured too, on the same batches, since few samples bias an entropy."""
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


def _gap_entropy(epoch: Epoch) -> float:
    return _entropy(np.diff(np.concatenate(epoch)).astype(np.int64))


def _label_entropy(epoch: Epoch, labels: Integers) -> float:
    entropies = [_entropy(labels[batch]) for batch in epoch]
    return float(np.average(entropies, weights=[len(batch) for batch in epoch]))


def _overlap(first: Epoch, second: Epoch) -> float:
    sizes = [len(batch) for batch in second]
    later_batch = np.repeat(np.arange(len(second)), sizes)[np.concatenate(second).argsort()]
    again = sum(_pairs(np.bincount(later_batch[batch]).tolist()) for batch in first)
    return again / max(_pairs([len(batch) for batch in first]), 1)


def _pairs(sizes: Sequence[int]) -> int:
    return sum(size * (size - 1) // 2 for size in sizes)


def _entropy(values: Integers) -> float:
    shares = np.unique(values, return_counts=True)[1] / max(len(values), 1)
    return float(np.sum(shares * np.log2(1 / shares)))


def _share(value: np.floating, perfect: np.floating) -> float:
    return float(value / perfect) if perfect else 1.0

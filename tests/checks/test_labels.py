"""Targets that are all alike, and classes that have two numbers."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import feedrate
from feedrate.checks import labels
from feedrate.checks.digests import digest
from support import write_classes


def constant(make, count=20, is_whole=True, is_shuffled=False):
    samples = [digest(make(index), with_contents=False) for index in range(count)]
    return labels.constant(samples, is_whole=is_whole, is_shuffled=is_shuffled)


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (lambda i: (i, torch.tensor(3)), "is 3"),
        (lambda i: {"label": "cat"}, "is 'cat'"),
        (lambda i: (i, np.float32(0.5)), "is 0.5"),
        (lambda i: {"labels": [-100] * (i + 1)}, "is filled with -100"),
        (lambda i: {"mask": np.zeros((8 + i, 8), np.uint8)}, "is filled with 0"),
        (lambda i: (i, torch.tensor([0.0, 1.0])), "is the same"),
        (lambda i: (i, {"boxes": torch.zeros(0, 4)}), "is the same"),
    ],
)
def test_targets_of_every_kind_that_are_all_alike(make, what):
    (finding,) = constant(make)
    assert finding.message == f"The target of all 20 samples {what}."


@pytest.mark.parametrize(
    "make",
    [
        lambda i: (i, int(i == 7)),
        lambda i: (i, -1),
        lambda i: (torch.zeros(5), 16_000),
        lambda i: (torch.arange(5), torch.ones(5)),
        lambda i: (torch.arange(5), 5, i % 2),
        lambda i: {"boxes": torch.full((1, 4), i), "labels": torch.zeros(1)},
        lambda i: {"text": "no target"},
    ],
)
def test_what_only_looks_like_a_constant_target(make):
    assert constant(make) == []


def test_part_of_an_epoch_tells_only_if_it_is_large_and_shuffled():
    assert constant(lambda i: (i, 0), 3000, is_whole=False) is None
    assert constant(lambda i: (i, 0), 100, is_whole=False, is_shuffled=True) is None
    assert constant(lambda i: (i, 0), 3000, is_whole=False, is_shuffled=True)


@pytest.fixture
def splits(tmp_path):
    classes = {"train": ["cat", "dog", "eel"], "val": ["cat", "eel"]}
    return [
        ImageFolder(write_classes(tmp_path / split, names, each=1), ToTensor())
        for split, names in classes.items()
    ]


def test_a_class_that_val_lacks_moves_the_others(splits):
    train, val = splits
    loader = DataLoader(Subset(train, [0, 1]))
    (finding,) = feedrate.check(loader, val=DataLoader(val), progress=False).findings
    assert finding.code == "class-mismatch"
    assert "'eel' is class 2 in `dataset.dataset`, and 1 in `val`" in finding.message
    assert "has 'dog'" in finding.message


def test_both_fixes_for_class_numbers_work(splits):
    train, val = splits
    assert labels.mismatches(train, feedrate.ImageDataset(val.root))[0]
    ours = feedrate.ImageDataset(val.root, classes=train.classes)
    val.target_transform = lambda number: train.class_to_idx[val.classes[number]]
    assert labels.mismatches(train, ours) == labels.mismatches(train, val) == ([], [])


def test_parts_that_are_concatenated_are_compared_too(splits):
    (finding,), _ = labels.mismatches(ConcatDataset(splits), None)
    assert "`dataset.datasets[1]`" in finding.message


def test_what_could_not_be_compared_is_said(splits):
    findings, (gap,) = labels.mismatches(splits[0], None)
    assert (findings, f"{splits[1].root}" in gap) == ([], True)
    assert "does not list its classes" in labels.mismatches(splits[0], range(3))[1][0]

"""Faults in the targets: all are alike, or one class has two numbers."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from torch.utils.data import Dataset

from feedrate.checks.digests import LABEL_NAMES, SampleDigest
from feedrate.checks.result import Finding

Numbering = dict[str, int]
"""Each class's number, by its name."""

_FEWEST_IN_ALL, _FEWEST_AT_RANDOM = 8, 2000  # A rare class may be missing from fewer.
_WRAPPED = ("dataset", "datasets", "subset", "ds", "reader")
_MOST_DEPTH, _MOST_PARTS = 6, 50
_SPLITS = ("val", "valid", "validation", "test")
_ONE_LIST = (
    "Number all from one list of names: pass classes=train.classes to feedrate's datasets, or a "
    "target_transform that looks each name up in train.class_to_idx."
)


def constant(
    samples: Sequence[SampleDigest], *, is_whole: bool, is_shuffled: bool
) -> list[Finding] | None:
    """Return None if the targets are alike so far, in too little of the epoch to tell."""
    targets = {each.target for each in samples}
    if len(targets) != 1 or None in targets or len(samples) < _FEWEST_IN_ALL:
        return []
    if not is_whole and not (is_shuffled and len(samples) >= _FEWEST_AT_RANDOM):
        return None
    (target,) = targets
    what = f"is {target}" if isinstance(target, str) else "is the same"
    fix = (
        "Look at the folder, the column or the masking that the targets come from: a folder of "
        "classes needs a subfolder for each. If training uses none, ignore constant-labels."
    )
    return [Finding("constant-labels", f"The target of all {len(samples):,} samples {what}.", fix)]


def mismatches(train: Any, val: Any | None) -> tuple[list[Finding], list[str]]:
    """Compare the class numbers of a dataset's parts, and of `val`. Also return what is left."""
    ours = dict(_numberings(train, "dataset"))
    theirs = {} if val is None else dict(_numberings(val, "val"))
    findings = [
        Finding("class-mismatch", message, _ONE_LIST)
        for pair in combinations((ours | theirs).items(), 2)
        if (message := _difference(*pair))
    ]
    if val is not None:
        gap = "Whether val numbers its classes alike: one of the two does not list its classes."
        return findings[:1], [] if ours and theirs else [gap]
    if not ours:
        return [], []
    other = _odd_split(train)
    hint = f" {other!r} has other class folders, which would be numbered otherwise." * bool(other)
    gap = f"Whether the validation set numbers its classes alike.{hint} Pass --val, or val=."
    return findings[:1], [gap]


def class_names(dataset: Any) -> dict[int, str]:
    found = [numbering for _, numbering in _numberings(dataset, "dataset")]
    names = {number: name for numbering in found for name, number in numbering.items()}
    is_agreed = all(names[number] == name for each in found for name, number in each.items())
    return names if is_agreed else {}


def _difference(first: tuple[str, Numbering], second: tuple[str, Numbering]) -> str:
    """A class that only one has is no fault, as long as it moves no other."""
    (one, ours), (other, theirs) = first, second
    shared = [name for name in ours if name in theirs]
    if not (moved := [name for name in shared if ours[name] != theirs[name]]):
        return ""
    lone = [(name, one) for name in ours if name not in theirs]
    lone += [(name, other) for name in theirs if name not in ours]
    cause = f" Only `{lone[0][1]}` has {lone[0][0]!r}." if lone else ""
    return (
        f"{moved[0]!r} is class {ours[moved[0]]} in `{one}`, and {theirs[moved[0]]} in `{other}`. "
        f"The numbers differ for {len(moved):,} of the {len(shared):,} classes in both.{cause}"
    )


def _numberings(dataset: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Numbering]]:
    """Yield a dataset's own numbering, or else those of the datasets that it wraps."""
    try:
        numbering = _stated(dataset)
        if numbering and callable(remap := getattr(dataset, "target_transform", None)):
            numbering = {each: int(remap(number)) for each, number in numbering.items()}
    except Exception:  # Such as a transform to one-hot vectors.
        return
    if numbering:
        yield name, numbering
        return
    for attribute, inner in getattr(dataset, "__dict__", {}).items() if depth < _MOST_DEPTH else ():
        if attribute == "datasets" and isinstance(inner, list | tuple):
            for at, part in enumerate(inner[:_MOST_PARTS]):
                yield from _numberings(part, f"{name}.datasets[{at}]", depth + 1)
        elif attribute in _WRAPPED or isinstance(inner, Dataset):
            yield from _numberings(inner, f"{name}.{attribute}", depth + 1)


def _stated(dataset: Any) -> Numbering:
    for attribute in ("class_to_idx", "label2id"):
        if isinstance(numbers := getattr(dataset, attribute, None), Mapping):
            return {str(name): int(number) for name, number in numbers.items()}
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face's.
        listed = (getattr(features.get(column), "names", None) for column in LABEL_NAMES)
        names = next(filter(None, listed), None)
    is_listed = isinstance(names, list | tuple)
    return {str(name): at for at, name in enumerate(names or ())} if is_listed else {}


def _odd_split(dataset: Any) -> str:
    """Find a folder such as `val` beside a folder of classes, with other subfolders than it."""
    with contextlib.suppress(Exception):
        root = os.path.abspath(dataset.root)
        for split in _SPLITS:
            other = os.path.join(os.path.dirname(root), split)
            if os.path.isdir(other):
                ours, theirs = (("", _number_folders(each)) for each in (root, other))
                if _difference(ours, theirs):
                    return other
    return ""


def _number_folders(root: str) -> Numbering:
    with os.scandir(root) as entries:
        names = sorted(each.name for each in entries if each.is_dir())
    return {name: number for number, name in enumerate(names)}

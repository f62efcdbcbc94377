"""Checks that a loader delivers what was asked for, before its speed counts for anything."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.bench.result import Fault, ShuffleScore
from feedrate.bench.runner import shuffling
from feedrate.bench.workloads.images import marked
from feedrate.bench.workloads.images.batch_checks import BadBatchError, checked_epoch
from feedrate.bench.workloads.images.workload import Workload
from feedrate.bench.workloads.verification import count_faults, slack
from feedrate.system.ranks import process_group_ranks

_LEVEL_ERROR = 4  # Of 255. Lossy encoding moves a flat colour by less.
_BOX_ERROR = 8


def verify_real(loader: Iterable[Any], data: Workload) -> list[Fault]:
    """One epoch of the real data: counts, labels, shape, type and range."""
    seen: Counter[object] = Counter()
    steps = 0
    try:
        for _, targets in checked_epoch(loader, data):
            seen.update(_label(target) for target in targets)
            steps += 1
    except BadBatchError as error:
        return error.faults(data)
    seen = sum(process_group_ranks().gather(seen), Counter[object]())
    if faults := _step_faults(steps) or count_faults([seen.total()], data):
        return faults
    targets = [data.target(index) for index in data.kept()]
    wanted = Counter[object](
        t if isinstance(t, int) else tuple(int(row[4]) for row in t) for t in targets
    )
    if (wrong := (seen - wanted).total()) > slack(data)[1]:
        return [Fault("labels", f"at least {wrong:,} labels are not those of the data set")]
    return []


def verify_marked(loader: Iterable[Any], data: Workload) -> list[Fault]:
    """Two epochs of marked images: each one's identity and label, the order, and augmentation."""
    try:
        own = [read_epoch(loader, data) for _ in range(2)]
    except BadBatchError as error:
        return error.faults(data)
    if faults := _step_faults(own[0].steps) or _step_faults(own[1].steps):
        return faults
    epochs = [_joined(process_group_ranks().gather(epoch)) for epoch in own]
    if not all(len(epoch.ids) for epoch in epochs):
        return [Fault("missing", "an epoch has no samples")]
    # Ids mean nothing if the values are off, and order means nothing if ids repeat.
    return (
        list(_value_faults(epochs[0], data))
        or list({fault.code: fault for e in epochs for fault in _identity_faults(e, data)}.values())
        or [*_order_faults(*epochs), *_augmentation_faults(epochs[0], epochs[1], data)]
    )


def grade_shuffle(loader: Iterable[Any], data: Workload) -> tuple[list[Fault], ShuffleScore | None]:
    """Two epochs of a `sorted_twin`, whose labels say which sample each is."""
    try:
        epochs = [[np.array(t, np.int64) for _, t in checked_epoch(loader, data)] for _ in range(2)]
    except BadBatchError as error:
        return error.faults(data), None
    if faults := count_faults([sum(map(len, epoch)) for epoch in epochs], data):
        return faults, None
    if any((np.sort(np.concatenate(epoch)) != np.arange(len(data))).any() for epoch in epochs):
        return [Fault("duplicates", "some samples come twice an epoch, and others not")], None
    return [], shuffling.score(epochs[0], epochs[1], shuffling.true_labels(data))


@dataclass(frozen=True)
class _Epoch:
    """What the pixels of each sample say, in the order of delivery. Colours run from 0 to 255."""

    ids: NDArray[np.int64]
    red: NDArray[np.float32]
    blue: NDArray[np.float32]
    """At the left edge and at the right edge."""
    cut_out: NDArray[np.bool_]
    targets: list[Any]
    steps: int

    @property
    def flipped(self) -> NDArray[np.bool_]:
        return self.blue[:, 0] > self.blue[:, 1]


def read_epoch(loader: Iterable[Any], data: Workload) -> _Epoch:
    recipe = data.recipe
    mean, std = torch.tensor(recipe.mean)[:, None], torch.tensor(recipe.std)[:, None]
    # A cutout covers too few of these rows to move a median.
    rows = torch.linspace(0, recipe.size - 1, 9).long()
    lines, cut_out, targets = (
        [torch.empty(0, 3, recipe.size)],
        [torch.empty(0, dtype=torch.bool)],
        [],
    )
    for images, batch_targets in checked_epoch(loader, data):
        lines.append(255 * (images[:, :, rows].median(2).values * std + mean))
        cut_out.append((images[:, :, ::4, ::4].abs().amax(1) < 0.03).flatten(1).any(1))
        targets += batch_targets
    line = torch.cat(lines).numpy()
    red, green = np.median(line[:, 0], 1), np.median(line[:, 1], 1)
    ids = marked.read_ids(red, green)
    blue = line[:, 2][:, [0, -1]]
    return _Epoch(ids, red, blue, torch.cat(cut_out).numpy(), targets, len(lines) - 1)


def _joined(parts: list[_Epoch]) -> _Epoch:
    arrays = (np.concatenate([getattr(p, each.name) for p in parts]) for each in fields(_Epoch)[:4])
    ids, red, blue, cut_out = arrays
    return _Epoch(ids, red, blue, cut_out, [t for p in parts for t in p.targets], parts[0].steps)


def _step_faults(own: int) -> list[Fault]:
    """A rank with a step more would wait in its all-reduce for ever."""
    if len(set(steps := process_group_ranks().gather(own))) == 1:
        return []
    return [Fault("uneven-ranks", f"ranks take from {min(steps)} to {max(steps)} steps an epoch")]


def _value_faults(epoch: _Epoch, data: Workload) -> Iterator[Fault]:
    off = np.abs(epoch.red[:, None] - marked.LEVELS).min(1)
    spans_ramp = (
        np.abs([epoch.blue.min(), epoch.blue.max()] - _widest_ramp(data)).max() < 4 * _LEVEL_ERROR
    )
    if not spans_ramp or off.mean() > _LEVEL_ERROR / 2:
        yield Fault("range", "values are not the images' own, normalised as asked")


def _widest_ramp(data: Workload) -> NDArray[np.float64]:
    """The blue at the two edges of the widest crop that the recipe can make."""
    recipe = data.recipe
    kept = recipe.size / recipe.shorter_side if recipe.crop == "centre" else 1
    return np.asarray(np.interp([(1 - kept) / 2, (1 + kept) / 2], (0, 1), marked.RAMP))


def _identity_faults(epoch: _Epoch, data: Workload) -> Iterator[Fault]:
    times = np.bincount(epoch.ids, minlength=marked.COUNT)[: marked.COUNT]
    kept, (fewer, more) = data.kept(), slack(data)
    if (repeated := int((times > 1).sum())) > more:
        yield Fault("duplicates", f"{repeated} of {len(kept)} samples come more than once an epoch")
    if (missing := int((times[kept] == 0).sum())) > fewer:
        yield Fault("missing", f"{missing} of {len(kept)} samples do not come in an epoch")
    if unwanted := np.count_nonzero(np.delete(times, kept)):
        yield Fault("filter", f"{unwanted} samples come that the filter leaves out")
    labels = marked.label_of(epoch.ids).tolist()
    wanted = [(label,) for label in labels] if data.task == "detection" else labels
    if wrong := sum(_label(t) != label for t, label in zip(epoch.targets, wanted, strict=True)):
        yield Fault("labels", f"{wrong} of {len(wanted)} labels are not their image's")
    elif data.task == "detection" and (astray := _boxes_astray(epoch, data.recipe.size)):
        yield Fault("boxes", f"{astray} of {len(wanted)} boxes do not follow their image")


def _boxes_astray(epoch: _Epoch, size: int) -> int:
    """The blue under a box's edges must be the blue that lay there before the crop and the flip."""
    edges = np.array([target["boxes"][0, [0, 2]].tolist() for target in epoch.targets]) / size
    left, right = epoch.blue[:, :1], epoch.blue[:, 1:]
    under = np.sort(left + (right - left) * edges, axis=1)
    wanted = np.interp(marked.BOX[::2], (0, 1), marked.RAMP)
    return int((np.abs(under - wanted).max(1) > _BOX_ERROR).sum())


def _order_faults(first: _Epoch, second: _Epoch) -> Iterator[Fault]:
    steps = Counter(np.diff(first.ids.argsort().argsort()).tolist())  # A filter leaves gaps.
    if max(steps.values()) > len(first.ids) / 2:
        yield Fault("shuffle", "most samples come in their stored order")
    elif len(set(pairwise(first.ids)) & set(pairwise(second.ids))) > len(first.ids) / 2:
        yield Fault("shuffle", "the second epoch repeats the order of the first")


def _augmentation_faults(first: _Epoch, second: _Epoch, data: Workload) -> Iterator[Fault]:
    if data.recipe.crop == "centre":
        if np.abs(first.blue - _widest_ramp(data)).max() > _BOX_ERROR:
            yield Fault("augmentation", "the images are not their own centres, unflipped")
        return
    both, *places = np.intersect1d(first.ids, second.ids, return_indices=True)
    # A fair coin strays this far from a half less than once in a billion times.
    stray = 3.3 / np.sqrt(max(len(both), 1))
    if abs((share := first.flipped.mean()) - 0.5) > stray:
        yield Fault("augmentation", f"{share:.0%} of the images are flipped, not half")
    elif (first.flipped[places[0]] != second.flipped[places[1]]).mean() < 0.5 - stray:
        yield Fault("augmentation", "each image is flipped the same way in every epoch")
    widths = np.abs(first.blue[:, 1] - first.blue[:, 0]) / (marked.RAMP[1] - marked.RAMP[0])
    if data.recipe.crop in ("random-resized", "around-boxes") and widths.std() < 0.05:
        yield Fault("augmentation", "the images are not cropped at random")
    if data.recipe.cutout and first.cut_out.mean() < 0.9:
        yield Fault("augmentation", "the images have no cutout")


def _label(target: Any) -> object:
    return target if isinstance(target, int) else tuple(target["labels"].tolist())

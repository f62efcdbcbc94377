"""Checks delivered images: their form and range, their targets, and the augmentation.

Real images cannot show which sample they are or how they were cropped, so they get the checks of
`verify_real` alone. `verify_marked` reads the rest from the pixels of marked images, and
`view_verification` does so for the recipes that change colours.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.images import marked
from feedrate.bench.workloads.images.recipe import Recipe
from feedrate.bench.workloads.verification import (
    BadBatchError,
    SampleIds,
    allowed_miscount,
    check_tensor,
    checked_epoch,
    count_faults,
    describe_value,
    distinct,
    identity_faults,
    order_faults,
    step_faults,
    verify_two_epochs,
)

_ROUNDING = 0.02  # As a share of the range from black to white.
_LEVEL_ERROR = 4  # Out of 255. Lossy encoding moves a flat colour by less.
_BOX_ERROR = 8


def check_batch(batch: Any, data: Workload) -> None:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise BadBatchError("shape", f"a batch is {describe_value(batch)}, not (images, targets)")
    images, targets = batch
    recipe: Recipe = data.recipe
    views = images if recipe.has_several_views else [images]
    if not isinstance(views, tuple | list):
        raise BadBatchError(
            "shape", f"the views are {describe_value(views)}, not a list of tensors"
        )
    if len(views) != len(recipe.sizes):
        raise BadBatchError("shape", f"a batch has {len(views)} of {len(recipe.sizes)} views")
    for view, size in zip(views, recipe.sizes, strict=True):
        _check_images(view, size, recipe, data.batch_size)
        if data.task == "detection":
            _check_boxes(targets, len(view), size)
        elif data.task == "segmentation":
            check_tensor(targets, "masks", "uint8", (len(view), size, size))
        else:
            check_tensor(targets, "labels", "int64", (len(view),))


def verify_real(loader: Iterable[Any], data: Workload, targets: Iterable[Any]) -> list[Fault]:
    """Check one epoch's length, and that its labels are those of the kept samples' `targets`."""
    own: Counter[object] = Counter()
    steps = 0
    for batch in checked_epoch(loader, data):
        own.update(map(_label, _targets_in(batch)))
        steps += 1
    seen = sum(data.all_ranks.gather(own), Counter[object]())
    if faults := step_faults([steps], data) or count_faults([seen.total()], data):
        return faults
    wanted = Counter[object](
        each if isinstance(each, int) else tuple(int(row[4]) for row in each) for each in targets
    )
    if (wrong := (seen - wanted).total()) > allowed_miscount(data)[1]:
        return [Fault("labels", f"at least {wrong:,} labels are not those of the dataset")]
    return []


def verify_real_masks(loader: Iterable[Any], data: Workload, paths: Iterable[str]) -> list[Fault]:
    """Check one epoch's length, and that its masks have no class that the stored ones lack."""
    pixels, lengths = torch.zeros(256, dtype=torch.int64), []
    for _, masks in checked_epoch(loader, data):
        pixels += torch.bincount(masks.cpu().flatten(), minlength=256)
        lengths.append(len(masks))
    count = sum(data.all_ranks.gather(sum(lengths)))
    if faults := step_faults([len(lengths)], data) or count_faults([count], data):
        return faults
    stored = np.zeros(256, np.int64)
    for path in set(paths):
        with Image.open(path) as mask:
            stored += mask.histogram()
    if np.sum(data.all_ranks.gather(pixels.tolist()), axis=0)[stored == 0].any():
        return [Fault("masks", "the masks have classes that the dataset's lack, as blending makes")]
    return []


def verify_marked(loader: Iterable[Any], data: Workload) -> list[Fault]:
    """Check over two epochs each image's identity and target, the order, and the augmentation."""
    read = partial(read_marks, recipe=data.recipe)
    return verify_two_epochs(loader, data, read, _joined, partial(_judge_marks, data))


def _judge_marks(data: Workload, first: "Marks", second: "Marks") -> list[Fault]:
    recipe: Recipe = data.recipe
    identity = (
        fault
        for epoch in (first, second)
        for fault in (*identity_faults(epoch.ids, data), *_target_faults(epoch, data))
    )
    # Ids mean nothing if the values are off, and the order means nothing if ids repeat.
    return (
        list(_value_faults(first, recipe))
        or distinct(identity)
        or [*order_faults(first.ids, second.ids), *_augmentation_faults(first, second, recipe)]
    )


@dataclass(frozen=True)
class Marks:
    """What the pixels of marked images say, in the order of delivery. Colours run up to 255."""

    ids: SampleIds
    red: NDArray[np.float32]
    blue: NDArray[np.float32]
    """The level at the left edge and at the right edge."""
    cut_out: NDArray[np.bool_]
    targets: list[Any]

    @property
    def flipped(self) -> NDArray[np.bool_]:
        return self.blue[:, 0] > self.blue[:, 1]


def read_marks(batch: Any, recipe: Recipe) -> Marks:
    images = batch[0].cpu()
    mean, std = torch.tensor(recipe.mean)[:, None], torch.tensor(recipe.std)[:, None]
    # A cutout covers too few of these rows to move a median.
    rows = torch.linspace(0, recipe.size - 1, 9).long()
    line = (255 * (images[:, :, rows].median(2).values * std + mean)).numpy()
    cut_out = (images[:, :, ::4, ::4].abs().amax(1) < 0.03).flatten(1).any(1).numpy()
    red, green, blue = np.median(line[:, 0], 1), np.median(line[:, 1], 1), line[:, 2][:, [0, -1]]
    if recipe.has_masks:
        blues = (255 * (images[:, 2] * std[2] + mean[2])).numpy()
        targets: list[Any] = list(map(_judge_mask, batch[1].cpu().numpy(), blues))
    else:
        targets = _targets_in(batch)
    return Marks(marked.read_ids(red, green), red, blue, cut_out, targets)


class _MaskMarks(NamedTuple):
    label: int
    is_blended: bool
    is_misplaced: bool


def _judge_mask(mask: NDArray[np.uint8], blue: NDArray[np.float32]) -> _MaskMarks:
    """Compare each pixel's class with the blue under it, except near a bar's edge."""
    labels, bands = marked.read_mask(mask)
    distance = np.abs(blue - (bands + 0.5) * marked.BAND_LEVELS) - marked.BAND_LEVELS / 2
    # Without antialiasing, a bar may be one row, and the nearest mask has it in the next.
    rows_around = np.lib.stride_tricks.sliding_window_view(blue, 5, axis=0)
    is_flat = (np.abs(rows_around - blue[2:-2, :, None]) < 2).all(2)
    misplaced = (distance[2:-2] > _BOX_ERROR)[is_flat]
    label = int(labels[0, 0]) if labels.min() == labels.max() else -1
    return _MaskMarks(label, bool((mask % 2).any()), misplaced.sum() > 0.02 * mask.size)


def _joined(parts: Sequence[Marks]) -> Marks:
    arrays = zip(*((each.ids, each.red, each.blue, each.cut_out) for each in parts), strict=True)
    ids, red, blue, cut_out = map(np.concatenate, arrays)
    return Marks(ids, red, blue, cut_out, [target for each in parts for target in each.targets])


def _targets_in(batch: Any) -> list[Any]:
    return list(batch[1].tolist() if isinstance(batch[1], torch.Tensor) else batch[1])


def _label(target: Any) -> object:
    return target if isinstance(target, int) else tuple(target["labels"].tolist())


def _check_images(images: Any, size: int, recipe: Recipe, batch_size: int) -> None:
    if not isinstance(images, torch.Tensor) or images.dtype != torch.float32:
        raise BadBatchError("type", f"images are {describe_value(images)}, not a float32 tensor")
    wanted = (batch_size, 3, size, size)
    if images.shape[1:] != wanted[1:] or not 0 < len(images) <= batch_size:
        raise BadBatchError("shape", f"images have the shape {tuple(images.shape)}, not {wanted}")
    for channel, (mean, std) in enumerate(zip(recipe.mean, recipe.std, strict=True)):
        low, high = images[:, channel].amin().item(), images[:, channel].amax().item()
        if not (low * std + mean >= -_ROUNDING and high * std + mean <= 1 + _ROUNDING):
            raise BadBatchError(
                "range",
                f"values run from {low:.3g} to {high:.3g}, and normalised ones lie between "
                f"{-mean / std:.3g} and {(1 - mean) / std:.3g}",
            )


def _check_boxes(targets: Any, count: int, size: int) -> None:
    is_list = isinstance(targets, list | tuple) and len(targets) == count
    if not (is_list and all(map(_has_boxes, targets))):
        raise BadBatchError("type", 'targets are not a list of {"boxes", "labels"}, one an image')
    if not all(((each["boxes"] > -0.5) & (each["boxes"] < size + 0.5)).all() for each in targets):
        raise BadBatchError("boxes", "boxes lie outside their images")


def _has_boxes(target: Any) -> bool:
    if not isinstance(target, Mapping):
        return False
    boxes, labels = target.get("boxes"), target.get("labels")
    if not (isinstance(boxes, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    return labels.ndim == 1 and boxes.shape == (len(labels), 4) and labels.dtype == torch.int64


def _value_faults(epoch: Marks, recipe: Recipe) -> Iterator[Fault]:
    red_error = np.abs(epoch.red[:, None] - marked.LEVELS).min(1).mean()
    blue_error = np.abs([epoch.blue.min(), epoch.blue.max()] - _widest_ramp(recipe)).max()
    if blue_error >= 4 * _LEVEL_ERROR or red_error > _LEVEL_ERROR / 2:
        yield Fault("range", "values are not the images' own, normalised as asked")


def _widest_ramp(recipe: Recipe) -> NDArray[np.float64]:
    """Return the blue at the two edges of the widest crop that the recipe can make."""
    kept = recipe.size / recipe.shorter_side if recipe.crop == "centre" else 1
    return np.asarray(np.interp([(1 - kept) / 2, (1 + kept) / 2], (0, 1), marked.RAMP))


def _target_faults(epoch: Marks, data: Workload) -> Iterator[Fault]:
    labels, has_boxes = marked.label_of(epoch.ids).tolist(), data.task == "detection"
    wanted = [(label,) for label in labels] if has_boxes else labels
    if data.task == "segmentation":
        yield from _mask_faults(epoch.targets, labels)
    elif wrong := sum(_label(t) != label for t, label in zip(epoch.targets, wanted, strict=True)):
        yield Fault("labels", f"{wrong} of {len(wanted)} labels are not their image's")
    elif has_boxes and (misplaced := _misplaced_boxes(epoch, data.recipe.size)):
        yield Fault("boxes", f"{misplaced} of {len(wanted)} boxes do not follow their image")


def _mask_faults(masks: Sequence[_MaskMarks], labels: Sequence[int]) -> Iterator[Fault]:
    if wrong := sum(each.is_blended for each in masks):
        yield Fault("masks", f"{wrong} of {len(masks)} masks have blended classes")
    elif wrong := sum(each.label != label for each, label in zip(masks, labels, strict=True)):
        yield Fault("masks", f"{wrong} of {len(masks)} masks are not their image's")
    elif wrong := sum(each.is_misplaced for each in masks):
        yield Fault("masks", f"{wrong} of {len(masks)} masks do not follow their image")


def _misplaced_boxes(epoch: Marks, size: int) -> int:
    """Count the boxes whose edges lie on another blue than they did before the crop and flip."""
    edges = np.array([target["boxes"][0, [0, 2]].tolist() for target in epoch.targets]) / size
    left, right = epoch.blue[:, :1], epoch.blue[:, 1:]
    under = np.sort(left + (right - left) * edges, axis=1)
    wanted = np.interp(marked.BOX[::2], (0, 1), marked.RAMP)
    return int((np.abs(under - wanted).max(1) > _BOX_ERROR).sum())


def _augmentation_faults(first: Marks, second: Marks, recipe: Recipe) -> Iterator[Fault]:
    if recipe.crop == "centre":
        if np.abs(first.blue - _widest_ramp(recipe)).max() > _BOX_ERROR:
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
    if recipe.crop in ("random-resized", "around-boxes") and widths.std() < 0.05:
        yield Fault("augmentation", "the images are not cropped at random")
    if recipe.cutout and first.cut_out.mean() < 0.9:
        yield Fault("augmentation", "the images have no cutout")

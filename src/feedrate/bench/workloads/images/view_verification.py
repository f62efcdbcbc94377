"""Checks from striped images that each view of a recipe had its own crop, and all of its steps.

A step is drawn at random, and a weak draw leaves no trace. So each check counts the views that
show a step's trace, and compares that share with the step's probability. Libraries round, order
and filter in their own ways, so no pixel is compared with a reference.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.images import striped
from feedrate.bench.workloads.images.recipe import Recipe, View
from feedrate.bench.workloads.verification import (
    SampleIds,
    distinct,
    identity_faults,
    order_faults,
    verify_two_epochs,
)

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

_LOG_CHANCE = -21  # An honest loader fails a count less than once in a billion times.
_FFT_LENGTH = 4096


@dataclass(frozen=True)
class Traces:
    """What one view of each sample shows. A factor is 1 where the view is as stored."""

    ids: SampleIds
    width: Floats
    """The crop's width, as a share of the image's."""
    flipped: Flags
    brightness: Floats
    gain: Floats
    """The factor on the difference between the light and the dark stripes."""
    chroma: Floats
    """The factor on the tint."""
    hue_shift: Floats
    """The distance from the sample's own hue, in turns."""
    steepness: Floats
    """The largest step between two pixels, as a share of the step from light to dark."""
    inverted: Flags
    """Whether some stripes have the opposite tint of others."""
    has_black: Flags
    has_white: Flags
    erased: Flags

    @classmethod
    def joined(cls, parts: Sequence["Traces"]) -> "Traces":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


def verify_views(loader: Iterable[Any], data: Workload) -> list[Fault]:
    """Check over two epochs each sample's identity, the order, and the steps of each view."""
    read = partial(_read_views, recipe=data.recipe)
    return verify_two_epochs(loader, data, read, _by_view, partial(_judge_views, data))


def _judge_views(data: Workload, first: list[Traces], second: list[Traces]) -> list[Fault]:
    recipe: Recipe = data.recipe
    views = list(zip(recipe.views, _by_view([first, second]), strict=True))
    epochs = (first[0].ids, second[0].ids)
    # The other traces mean nothing if the values are off, or if the views are not their label's.
    return (
        distinct(fault for _, traces in views for fault in _value_faults(traces))
        or distinct(fault for view, traces in views for fault in _label_faults(traces, view))
        or distinct(fault for ids in epochs for fault in identity_faults(ids, data))
        or [*order_faults(*epochs), *_augmentation_faults(views, first, second)[:1]]
    )


def read_traces(images: torch.Tensor, labels: torch.Tensor, recipe: Recipe) -> Traces:
    images, ids = images.cpu(), labels.cpu().numpy().copy()
    mean, std = (torch.tensor(each)[:, None, None] for each in (recipe.mean, recipe.std))
    coarse = images[:, :, ::4, ::4]
    highest = (255 * (coarse * std + mean)).amax(1).flatten(1).numpy()
    lowest = (255 * (coarse * std + mean)).amin(1).flatten(1).numpy()
    rows = torch.linspace(0, images.shape[2] - 1, 9).long()
    line = (255 * (images[:, :, rows] * std + mean)).median(2).values.numpy()

    level, tint = (line.max(1) + line.min(1)) / 2, line - line.mean(1, keepdims=True)
    dark, light = np.quantile(level, (0.12, 0.88), axis=1)
    steps = np.diff(level)
    spectrum = np.abs(np.fft.rfft(level - level.mean(1, keepdims=True), _FFT_LENGTH))
    periods = spectrum.argmax(1) * level.shape[1] / _FFT_LENGTH
    red, green, blue = usual_tint = np.median(tint, 2).T
    return Traces(
        ids=ids,
        width=periods / striped.PERIODS,
        flipped=(steps**3).sum(1) > 0,  # As stored, two small steps go up and a large one down.
        brightness=(dark + light) / (striped.LEVELS[0] + striped.LEVELS[2]),
        gain=(light - dark) / (striped.LEVELS[2] - striped.LEVELS[0]),
        chroma=np.ptp(usual_tint, axis=0) / striped.CHROMA,
        hue_shift=np.abs((_hue(red, green, blue) - striped.hue_of(ids) + 0.5) % 1 - 0.5),
        steepness=np.abs(steps).max(1) / np.maximum(np.ptp(level, axis=1), 1),
        inverted=(tint.transpose(0, 2, 1) @ tint).min((1, 2)) < -100,
        has_black=highest.min(1) < 8,
        has_white=lowest.max(1) > 235,
        erased=(coarse.abs().amax(1) < 0.03).flatten(1).float().mean(1).numpy() > 0.01,
    )


def _read_views(batch: Any, recipe: Recipe) -> list[Traces]:
    views = batch[0] if recipe.has_several_views else [batch[0]]
    return [read_traces(images, batch[1], recipe) for images in views]


def _by_view(parts: Iterable[Sequence[Traces]]) -> list[Traces]:
    return [Traces.joined(view) for view in zip(*parts, strict=True)]


def _hue(red: Floats, green: Floats, blue: Floats) -> Floats:
    """Return the hue in turns, to within 0.004 of HSV's."""
    return np.asarray(np.arctan2(3**0.5 * (green - blue), 2 * red - green - blue) / (2 * np.pi))


def _value_faults(traces: Traces) -> Iterator[Fault]:
    if abs(np.median(traces.brightness) - 1) > 0.15 or not 0.6 < np.median(traces.gain) < 1.4:
        yield Fault("range", "values are not the images' own, normalised as asked")


def _label_faults(traces: Traces, view: View) -> Iterator[Fault]:
    # A rotation in another colour space than HSV may move a hue by half as much again.
    wrong = traces.hue_shift[traces.chroma > 0.4] > 1.5 * view.strengths[3] + 0.04
    excused = 0.01 + view.solarise + 0.15 * view.rand_augment  # These can change any hue.
    if _is_too_rare(~wrong, 1 - excused):
        yield Fault("labels", f"{wrong.mean():.0%} of the images do not have their label's hue")


def _augmentation_faults(
    views: Sequence[tuple[View, Traces]], first: Sequence[Traces], second: Sequence[Traces]
) -> list[Fault]:
    found = [
        f"in view {number}, {problem}" if len(views) > 1 else problem
        for number, (view, traces) in enumerate(views, 1)
        for problem in (*_geometry_problems(traces, view), *_step_problems(traces, view))
    ]
    if any(_share_draws(*pair) for pair in combinations(first, 2)):
        found.append("the views of an image have the same crop or the same flip")
    if any(_share_draws(*pair) for pair in zip(first, second, strict=True)):
        found.append("each image has the same crop or the same flip in every epoch")
    return [Fault("augmentation", problem) for problem in found]


def _geometry_problems(traces: Traces, view: View) -> Iterator[str]:
    narrow, middle, wide = np.quantile(traces.width, (0.25, 0.5, 0.75))
    if wide - narrow < 0.05:
        yield "the images are not cropped at random"
    elif abs(middle - _median_width(view)) > 0.04 + 1.5 / math.sqrt(len(traces.width)):
        yield f"the crops do not cover {view.scale[0]:.0%} to {view.scale[1]:.0%} of an image"
    if _is_too_rare(traces.flipped, 0.47) or _is_too_rare(~traces.flipped, 0.47):
        yield f"{traces.flipped.mean():.0%} of the images are flipped, not half"


def _median_width(view: View) -> float:
    """Return that of `RandomResizedCrop` on a square, which draws again if a crop does not fit."""
    areas, ratios = np.meshgrid(np.linspace(*view.scale), np.geomspace(3 / 4, 4 / 3))
    widths, heights = np.sqrt(areas * ratios), np.sqrt(areas / ratios)
    return float(np.median(widths[(widths <= 1) & (heights <= 1)]))


def _step_problems(traces: Traces, view: View) -> Iterator[str]:
    """Each rate is a step's probability times the least share of its draws that leave the trace."""
    is_grey, gain = traces.chroma < 0.02, np.maximum(traces.gain, 0.01)
    stretched, moved = traces.has_white, traces.has_black & ~traces.has_white
    checks: list[tuple[str, Flags, float]] = [
        ("grey", is_grey, 0.95 * view.grey),
        ("colour", ~is_grey, 0.95 * (1 - view.grey) - 0.3 * view.rand_augment),
        ("blur", traces.steepness < 0.36, 0.38 * view.blur),
        ("wide blur", traces.steepness < 0.27, 0.2 * view.blur),
        ("solarising", traces.inverted, 0.55 * view.solarise),
        ("erasing", traces.erased, 0.95 * view.erase),
        ("shift, shear or rotation from RandAugment", moved, 0.4 * view.rand_augment),
        ("autocontrast or equalising from RandAugment", stretched, 0.2 * view.rand_augment),
    ]
    changes = {
        "brightness": np.abs(traces.brightness - 1),
        "contrast": np.abs(gain / np.maximum(traces.brightness, 0.01) - 1),
        "saturation": np.abs(traces.chroma / gain - 1)[~is_grey],
        "hue": traces.hue_shift[~is_grey],
    }
    for (name, change), strength in zip(changes.items(), view.strengths, strict=True):
        if strength:
            checks.append((f"change of {name}", change > strength / 2, 0.42 * view.jitter))
    for name, found, rate in checks:
        if _is_too_rare(found, rate):
            yield f"too few images show any {name}"


def _share_draws(one: Traces, other: Traces) -> bool:
    """Whether most samples have the same crop in both, or the same flip."""
    _, here, there = np.intersect1d(one.ids, other.ids, return_indices=True)
    other_crop = np.abs(one.width[here] - other.width[there]) > 0.02
    other_flip = one.flipped[here] != other.flipped[there]
    return _is_too_rare(other_crop, 0.75) or _is_too_rare(other_flip, 0.47)


def _is_too_rare(found: Flags, rate: float) -> bool:
    """Whether independent events of that rate would hardly ever be so few, by Chernoff's bound."""
    if not len(found) or (share := float(found.mean())) >= rate:
        return False
    pairs = ((share, rate), (1 - share, 1 - rate))
    return (
        len(found) * sum(seen * math.log(due / seen) for seen, due in pairs if seen) < _LOG_CHANCE
    )

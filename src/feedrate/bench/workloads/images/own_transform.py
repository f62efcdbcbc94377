"""The user's own transform as a recipe: what it returns, and how a loader is verified on it.

Nothing is known of its steps. So it runs twice over generated images, here and under each loader,
and a few figures of each output are compared. A loader that runs the same steps is as likely to lie
above a figure as below it, whatever their random draws.
"""

import functools
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.images import ramps
from feedrate.bench.workloads.images.recipe import Output
from feedrate.bench.workloads.own import snapshot, store
from feedrate.bench.workloads.verification import (
    BadBatchError,
    SampleIds,
    distinct,
    identity_faults,
    order_faults,
    verify_two_epochs,
)
from feedrate.errors import InputError

Figures = NDArray[np.float32]
"""By sample, view and figure."""
Reading = tuple[SampleIds, Figures]

_FIGURES = ("level", "contrast", "slope from left to right", "slope from top to bottom", "detail")
_CHANNELS = 3
_ROUNDING = 0.01  # As a share of the range of the values.
_LOG_CHANCE = -24  # An honest loader fails one of a view's tests less than once in 10^8 times.
_REFERENCE = "reference"


class OwnTransform:
    """Takes a Pillow image, or a uint8 tensor from another decoder, and its label."""

    def __init__(self, address: str) -> None:
        self.steps = snapshot.restore(address)

    def __call__(self, image: Any, target: Any) -> tuple[Any, int]:
        if isinstance(image, torch.Tensor):
            image = Image.fromarray(image.permute(1, 2, 0).numpy())
        steps = self.steps
        made = [each(image) for each in steps] if isinstance(steps, list) else steps(image)
        if isinstance(made, list | tuple) and len(made) > 1:
            return [_plain(each) for each in made], int(target)
        return _plain(made), int(target)


def _plain(made: Any) -> torch.Tensor:
    if not isinstance(made, torch.Tensor):
        raise InputError(
            f"it returns a {type(made).__name__}, and has to return a tensor or a list of several. "
            "For anything else, benchmark your Dataset: feedrate bench train.py:dataset"
        )
    return made.as_subclass(torch.Tensor)


def probe_outputs(address: str, paths: list[str]) -> tuple[list[Output], list[Output], int]:
    """Return its outputs for real images and for the generated ones, and the side of those."""
    transform = OwnTransform(address)
    real = [Image.open(path).convert("RGB") for path in paths]
    outputs = [_outputs(transform(image, 0)[0]) for image in real]
    if any(each != outputs[0] for each in outputs):
        raise InputError(
            "its outputs differ in shape, so they make no batch. Add a crop or a resize"
        )
    side = math.ceil(max(max(each.shape[-2:]) for each in outputs[0]) * 8 / 7)
    side = min(side, max(real[0].size))
    try:
        transform(Image.new("RGB", (side, side)), 0)
    except Exception:  # It crops more than it returns.
        side = max(real[0].size)
    files = ramps.ramp_files(side)
    images = [Image.open(files.storage.locate(key)).convert("RGB") for key in files.keys]
    passes, low, high = [], math.inf, -math.inf
    for _ in range(2):
        figures = []
        for image in images:
            views = _views(made := transform(image, 0)[0])
            figures.append(_figures([view[None] for view in views]))
            low, high = min(low, float(views[0].min())), max(high, float(views[0].max()))
        passes.append(np.concatenate(figures))
    store.put(address, _REFERENCE, pickle.dumps((np.stack(passes).tolist(), high - low)))
    return outputs[0], _outputs(made), side


def check_batch(batch: Any, outputs: Sequence[Output]) -> None:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise BadBatchError("shape", "a batch is not (images, labels)")
    views, labels = _views(batch[0]), batch[1]
    if not all(isinstance(each, torch.Tensor) for each in (*views, labels)):
        raise BadBatchError("type", "the images and the labels are not all tensors")
    if labels.dtype != torch.int64 or any(labels.shape != view.shape[:1] for view in views):
        raise BadBatchError("type", "the labels are not int64, one for each image")
    if (got := tuple(Output(str(v.dtype), tuple(v.shape[1:])) for v in views)) != tuple(outputs):
        given, wanted = (", ".join(map(str, each)) for each in (got, outputs))
        raise BadBatchError("shape", f"an image is {given}, and your transform gives {wanted}")


def verify(loader: Iterable[Any], data: Workload, address: str) -> list[Fault]:
    """Check over two epochs of generated images each one's identity, the order and the figures."""

    def judge(first: Reading, second: Reading) -> list[Fault]:
        return (
            distinct(fault for ids, _ in (first, second) for fault in identity_faults(ids, data))
            or [*order_faults(first[0], second[0]), *_figure_faults(first, second, address)][:2]
        )

    return verify_two_epochs(loader, data, _read, _joined, judge)


def _views(made: Any) -> list[Any]:
    return list(made) if isinstance(made, list | tuple) else [made]


def _outputs(made: Any) -> list[Output]:
    return [Output(str(each.dtype), tuple(each.shape)) for each in _views(made)]


def _read(batch: Any) -> Reading:
    return batch[1].cpu().numpy().copy(), _figures(_views(batch[0]))


def _joined(parts: Sequence[Reading]) -> Reading:
    ids, figures = zip(*parts, strict=True)
    return np.concatenate(ids), np.concatenate(figures)


def _figures(views: Sequence[torch.Tensor]) -> Figures:
    return np.stack([_figures_of_view(each) for each in views], 1)


def _figures_of_view(images: torch.Tensor) -> Figures:
    """Return `_FIGURES` for each of three planes, from every third row."""
    rows = images.shape[-2] if images.ndim > 2 else 1
    planes = images.reshape(len(images), -1, rows, images.shape[-1])[:, :, ::3].cpu().float()
    values = planes.numpy()[:, np.arange(_CHANNELS) % planes.shape[1]]
    down, across = (np.linspace(-1, 1, side, dtype=np.float32) for side in values.shape[2:])
    figures = (
        values.mean((2, 3)),
        values.std((2, 3)),
        (values.mean(2) * across).mean(2) * 3,
        (values.mean(3) * down).mean(2) * 3,
        np.abs(np.diff(values, append=values[..., -1:])).mean((2, 3)) * 4,
    )
    return np.concatenate(figures, 1)


def _figure_faults(first: Reading, second: Reading, address: str) -> Iterator[Fault]:
    reference, extent = _reference(address)
    ids, here, there = np.intersect1d(first[0], second[0], return_indices=True)
    one, other = first[1][here], second[1][there]
    own, own_again = reference[:, ids]
    usual_change = np.abs(own - own_again)
    tests = (
        ((one + other - own - own_again) / 2, "range", "the images' {} is not your transform's"),
        (np.abs(one - other) - usual_change, "augmentation", "the {} varies {} than it should"),
        (np.abs(one - own) - usual_change, "labels", "the images do not have their own label's {}"),
    )
    for excess, code, problem in tests:
        above, below = ((sign * excess > _ROUNDING * extent).sum(0) for sign in (1, -1))
        surprise = (above - below) ** 2 / (2 * np.maximum(above + below, 1))  # Hoeffding's bound.
        if surprise.max() > -_LOG_CHANCE:
            worst = np.unravel_index(surprise.argmax(), surprise.shape)
            how = "more" if above[worst] > below[worst] else "less"
            yield Fault(code, problem.format(_FIGURES[worst[1] // _CHANNELS], how))
            return


@functools.cache
def _reference(address: str) -> tuple[Figures, float]:
    figures, extent = pickle.loads(store.get(address, _REFERENCE))
    return np.array(figures, np.float32), extent

"""Reads one epoch from a loader, and holds each batch to the form that was asked for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from feedrate.bench.result import Fault
from feedrate.bench.workloads.images.workload import Workload
from feedrate.errors import RunError

_ROUNDING = 0.02  # Of the range from black to white.


class BadBatchError(Exception):
    """A batch that nothing more can be learnt from."""

    def __init__(self, code: str, message: str) -> None:
        self.fault = Fault(code, message)

    def faults(self, data: Workload) -> list[Fault]:
        """Other ranks may be waiting for this one's next step, so there it has to end the job."""
        if data.ranks > 1:
            raise RunError(self.fault.message)
        return [self.fault]


def checked_epoch(
    loader: Iterable[Any], data: Workload
) -> Iterator[tuple[torch.Tensor, list[Any]]]:
    """Each batch's images and a list of its targets. A library may overwrite them at the next."""
    samples = short = 0
    for batch in loader:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise BadBatchError("shape", f"a batch is {_describe(batch)}, not (images, targets)")
        images, targets = batch
        _check_images(images, data)
        yield images.cpu(), _checked_targets(targets, len(images), data)
        samples += len(images)
        short += len(images) < data.batch_size
        # Each worker, or each shard, may end on a short batch.
        if short > max(len(data.shards()), data.cpus) + 1:
            raise BadBatchError("shape", f"most batches hold fewer than {data.batch_size} samples")
        if samples > 4 * len(data):
            return  # It may never end.


def _check_images(images: Any, data: Workload) -> None:
    recipe = data.recipe
    if not isinstance(images, torch.Tensor) or images.dtype != torch.float32:
        raise BadBatchError("type", f"images are {_describe(images)}, not a float32 tensor")
    wanted = (data.batch_size, 3, recipe.size, recipe.size)
    if images.shape[1:] != wanted[1:] or not 0 < len(images) <= data.batch_size:
        raise BadBatchError("shape", f"images have the shape {tuple(images.shape)}, not {wanted}")
    for channel, (mean, std) in enumerate(zip(recipe.mean, recipe.std, strict=True)):
        low, high = images[:, channel].amin().item(), images[:, channel].amax().item()
        if not (low * std + mean >= -_ROUNDING and high * std + mean <= 1 + _ROUNDING):
            raise BadBatchError(
                "range",
                f"values run from {low:.3g} to {high:.3g}, and normalised ones lie between "
                f"{-mean / std:.3g} and {(1 - mean) / std:.3g}",
            )


def _checked_targets(targets: Any, count: int, data: Workload) -> list[Any]:
    if data.task == "classification":
        if not isinstance(targets, torch.Tensor) or targets.dtype != torch.int64:
            raise BadBatchError("type", f"labels are {_describe(targets)}, not an int64 tensor")
        if targets.shape != (count,):
            raise BadBatchError(
                "shape", f"labels have the shape {tuple(targets.shape)}, not ({count},)"
            )
        return list(targets.tolist())
    if not (
        isinstance(targets, list | tuple)
        and len(targets) == count
        and all(map(_has_boxes, targets))
    ):
        raise BadBatchError("type", 'targets are not a list of {"boxes", "labels"}, one an image')
    size = data.recipe.size
    if not all(((each["boxes"] > -0.5) & (each["boxes"] < size + 0.5)).all() for each in targets):
        raise BadBatchError("boxes", "boxes lie outside their images")
    return list(targets)


def _has_boxes(target: Any) -> bool:
    if not isinstance(target, Mapping):
        return False
    boxes, labels = target.get("boxes"), target.get("labels")
    if not (isinstance(boxes, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    return labels.ndim == 1 and boxes.shape == (len(labels), 4) and labels.dtype == torch.int64


def _describe(value: Any) -> str:
    dtype = getattr(value, "dtype", None)
    return f"a {type(value).__name__}" + (f" of {dtype}" if dtype is not None else "")

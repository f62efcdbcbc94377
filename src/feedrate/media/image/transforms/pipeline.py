"""Runs one image through its steps. Fused steps are deferred, and the others get real pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torchvision.tv_tensors import BoundingBoxes

from feedrate.media.image.lazy import LazyImage, LossyOptions
from feedrate.media.image.transforms.batch_writer import BatchWriter
from feedrate.media.image.transforms.pending import DeferredPillowImage, Form, PendingImage
from feedrate.media.image.transforms.steps import TransformStep

_PASSED_THROUGH = (int, float, str, bool, torch.Tensor)  # v2 leaves such targets unchanged.


@dataclass(frozen=True)
class Pipeline:
    """The steps of a dataset's transforms, with the options for running them."""

    steps: Sequence[TransformStep]
    lossy: LossyOptions
    channels_last: bool

    def run(self, source: Any, target: Any, batch: BatchWriter | None = None) -> tuple[Any, Any]:
        """Transform an image and its target. The image is written into `batch` if it fits there.

        `source` is a `LazyImage`, or whatever a user's own `loader` returned.
        """
        pending = PendingImage(source, self.lossy) if isinstance(source, LazyImage) else None
        image: Any = None if pending else source
        for original, forms, apply, joint, _, _ in self.steps:
            if forms and (not joint or _can_transform_target(target)):
                pending = pending or PendingImage.of(image, self.lossy)
                if pending and (form := forms.get(pending.form)):
                    params, pending.form = apply(pending), form
                    if joint and params is not None:
                        target = _transform_target(original, target, params)
                    continue
            if pending and pending.form == "pillow" and pending.source.is_encoded:
                image, pending = DeferredPillowImage.of(pending), None
            elif pending:
                # Steps on floats mostly work in place, so they can work in the batch.
                row = batch.write(pending) if batch and pending.dtype is torch.float32 else None
                image = (
                    pending.materialize(self.channels_last) if row is None else pending.wrap(row)
                )
                pending = None
            if joint:
                image, target = original(image, target)
            else:
                image = original(image)
        if pending:
            row = batch.write(pending) if batch and pending.form != "pillow" else None
            image = pending.materialize(self.channels_last) if row is None else row
        elif isinstance(image, DeferredPillowImage):  # Decode now, in the worker.
            image = image.copy()
        return image, target

    def describe(self) -> list[str]:
        """List the fused and unfused stages, assuming that unfused steps keep the kind of image."""
        form: Form = "pillow"
        stages = [(True, "decode")]
        for step in self.steps:
            name = getattr(step.original, "__name__", type(step.original).__name__)
            stages.append((form in step.forms, name))
            form = step.forms.get(form, "normalised" if form == "float32" else form)
        return [
            f"{'fused' if fused else 'as it is'}: {', '.join(name for _, name in stage)}"
            for fused, stage in groupby(stages, key=lambda stage: stage[0])
        ]


def _can_transform_target(target: Any) -> bool:
    values = target.values() if type(target) is dict else [target]
    return all(type(each) in _PASSED_THROUGH or type(each) is BoundingBoxes for each in values)


def _transform_target(transform: Any, target: Any, params: dict[str, Any]) -> Any:
    if type(target) is dict:
        return {name: _transform_target(transform, each, params) for name, each in target.items()}
    return transform.transform(target, params) if type(target) is BoundingBoxes else target

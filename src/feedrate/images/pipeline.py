"""Runs an image through its steps. Fused ones only change a view, and others get real pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torchvision.tv_tensors import BoundingBoxes

from feedrate.images.batch import Batch
from feedrate.images.deferred import Deferred
from feedrate.images.sources import Shortcuts, Source
from feedrate.images.steps import Step
from feedrate.images.view import Form, View

_LEFT_ALONE = (int, float, str, bool, torch.Tensor)  # By v2, in the target of an image.


@dataclass(frozen=True)
class Pipeline:
    steps: Sequence[Step]
    shortcuts: Shortcuts
    channels_last: bool

    def run(self, source: Any, target: Any, batch: Batch | None = None) -> tuple[Any, Any]:
        """`source` is a `Source`, or whatever a user's own loader returned."""
        view = View(source, self.shortcuts) if isinstance(source, Source) else None
        image: Any = None if view else source
        for original, forms, act, joint, _, _ in self.steps:
            if forms and (not joint or _can_follow(target)):
                view = view or View.of(image, self.shortcuts)
                if view and (form := forms.get(view.form)):
                    drawn, view.form = act(view), form
                    if joint and drawn is not None:
                        target = _follow(original, target, drawn)
                    continue
            if view and view.form == "pillow" and view.source.is_encoded:
                image, view = Deferred.of(view), None
            elif view:
                # Steps on floats mostly work in place, so the batch is the place for those too.
                row = batch.write(view) if batch and view.dtype is torch.float32 else None
                image = view.value(self.channels_last) if row is None else view.wrap(row)
                view = None
            if joint:
                image, target = original(image, target)
            else:
                image = original(image)
        if view:
            row = batch.write(view) if batch and view.form != "pillow" else None
            image = view.value(self.channels_last) if row is None else row
        elif isinstance(image, Deferred):  # Decoding is the worker's job, and so are its errors.
            image = image.copy()
        return image, target

    def describe(self) -> list[str]:
        """A line for each stage, supposing that other steps return the kind of image they get."""
        form: Form = "pillow"
        stages = [(True, "decode")]
        for step in self.steps:
            name = getattr(step.original, "__name__", type(step.original).__name__)
            stages.append((form in step.forms, name))
            form = step.forms.get(form, "normalised" if form == "floats" else form)
        return [
            f"{'fused' if fused else 'as it is'}: {', '.join(name for _, name in stage)}"
            for fused, stage in groupby(stages, key=lambda stage: stage[0])
        ]


def _can_follow(target: Any) -> bool:
    values = target.values() if type(target) is dict else [target]
    return all(type(each) in _LEFT_ALONE or type(each) is BoundingBoxes for each in values)


def _follow(transform: Any, target: Any, drawn: dict[str, Any]) -> Any:
    if type(target) is dict:
        return {name: _follow(transform, each, drawn) for name, each in target.items()}
    return transform.transform(target, drawn) if type(target) is BoundingBoxes else target

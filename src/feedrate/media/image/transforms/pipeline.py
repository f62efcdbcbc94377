"""Runs one image through its transforms. Fused steps are deferred, and others run at once."""

import contextlib
import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from feedrate.media.image.lazy import CachedImage, LazyImage, LossyOptions
from feedrate.media.image.transforms import albumentations, unfused
from feedrate.media.image.transforms.batch_writer import BatchWriter
from feedrate.media.image.transforms.deferred import DeferredPillowImage, to_pending
from feedrate.media.image.transforms.pending import PendingImage
from feedrate.media.image.transforms.steps import registry
from feedrate.media.image.transforms.steps.base import Container, FusedStep
from feedrate.media.image.transforms.structure import MAX_DEPTH, find_step, name_of, views_of
from feedrate.media.image.transforms.targets import can_follow, flattened, moved


@dataclass(frozen=True)
class Pipeline:
    """A dataset's transforms, with the options for running them."""

    transform: Any
    """Gets the image, or is a list of transforms that each make a view of it."""
    joint: Any = None
    """Gets the image and the targets, before `transform` does."""
    lossy: LossyOptions = field(default_factory=LossyOptions)
    channels_last: bool = False
    number: int | None = None
    """The number under which `unfused` times the steps, if it is to."""
    _found: dict[tuple[int, bool], tuple[Any, FusedStep | Container | None]] = field(
        default_factory=dict, init=False
    )

    def find(self, transform: Any, joint: bool) -> FusedStep | Container | None:
        """Return a step's fused form. A pipeline serves one batch, so the answer may be kept."""
        key = id(transform), joint
        if key not in self._found:  # Holding the step keeps its id from being reused.
            self._found[key] = transform, find_step(transform, joint=joint)
        return self._found[key][1]

    def run(
        self, source: Any, *targets: Any, batches: Sequence[BatchWriter] = ()
    ) -> tuple[Any, ...]:
        """Return the transformed image, followed by the targets.

        `source` is a `LazyImage`, a `PendingImage`, or an image that a transform can take. Each
        view is written into its one of `batches` if it fits there.
        """
        started, views = time.perf_counter(), views_of(self.transform)
        sample = _Sample(self, source, targets, None if views or not batches else batches[0])
        if self.joint is not None:
            sample.apply(self.joint, joint=True)
        if self.transform is not None and not views:
            sample.apply(self.transform, joint=albumentations.is_albumentations(self.transform))
        image = sample.finish_views(views, batches) if views else sample.finish()
        if self.number is not None and unfused.is_timed(self.number):
            unfused.record(self.number, time.perf_counter() - started, sample.unfused_seconds)
        return image, *sample.targets


class _Sample:
    """An image on its way through the steps.

    `value` is what the last step returned, if that step was not fused. `pending` is there unless
    `value` has real pixels.
    """

    def __init__(
        self, pipeline: Pipeline, source: Any, targets: tuple[Any, ...], batch: BatchWriter | None
    ) -> None:
        self._pipeline, self.targets, self._batch = pipeline, targets, batch
        self.unfused_seconds: list[tuple[str, float]] = []
        self.pending: PendingImage | None = None
        self.value: Any = source
        if isinstance(source, LazyImage):
            self.pending, self.value = PendingImage(CachedImage(source), pipeline.lossy), None
        elif isinstance(source, PendingImage):
            self.pending, self.value = source, None

    def apply(self, transform: Any, *, joint: bool, depth: int = 0) -> None:
        step = self._pipeline.find(transform, joint) if depth < MAX_DEPTH else None
        if isinstance(step, Container):
            for each in (step.choose or step.steps)(transform):
                self.apply(each, joint=joint, depth=depth + 1)
        elif not (step and self._fuse(step, transform, joint)):
            self._run_unfused(transform, joint)

    def finish(self) -> Any:
        if not (pending := self.pending):
            return self.value
        batch = self._batch if pending.form != "pillow" else None
        row = batch.write_finished(pending) if batch else None
        return pending.materialize(self._pipeline.channels_last) if row is None else row

    def finish_views(self, views: Sequence[Any], batches: Sequence[BatchWriter]) -> list[Any]:
        """Draw all views before making any, so that one decode covers them and no more."""
        shared = self.pending or to_pending(self.value, self._pipeline.lossy)
        samples, images = [copy.copy(self) for _ in views], {}
        with shared.source.reserved(shared.box) if shared else contextlib.nullcontext():
            for at, (view, sample) in enumerate(zip(views, samples, strict=True)):
                sample.pending, sample._batch = (
                    shared and shared.copy(),
                    batches[at] if batches else None,
                )
                sample.value = None if shared else self.value
                unfused_before = len(self.unfused_seconds)
                sample.apply(view, joint=False)
                if sample.pending and len(self.unfused_seconds) == unfused_before:
                    sample.pending.source.expect(sample.pending.box)
                else:  # An unfused step may reuse the image that it returned, for the next view.
                    images[at] = sample.finish()
        return [images[at] if at in images else each.finish() for at, each in enumerate(samples)]

    def _fuse(self, step: FusedStep, transform: Any, joint: bool) -> bool:
        """Apply a step's fused form. Return False, with nothing drawn, if it does not fit."""
        pending = self.pending or to_pending(self.value, self._pipeline.lossy)
        if not (pending and (form := step.form_after(transform, pending.form))):
            return False
        if not (self.pending or step.kernels or _is_interleaved(self.value)):
            return False  # Rearranging a tensor's planes would cost more than such a step does.
        if joint and not can_follow(self.targets, step, pending):
            return False
        if (params := step.apply(transform, pending)) is NotImplemented:
            return False
        self.pending, self.value, pending.form = pending, None, form
        if joint and params is not None:
            self.targets = moved(self.targets, transform, step, params, pending)
        return True

    def _run_unfused(self, transform: Any, joint: bool) -> None:
        pending, started = self.pending, unfused.step_clock()
        with pending.source.reserved(pending.box) if pending else contextlib.nullcontext():
            if albumentations.is_albumentations(transform):
                self._run_albumentations(transform, joint)
            elif joint and self.targets:
                self.value, *targets = transform(self._real_value(), *self.targets)
                self.targets = tuple(targets)
            else:
                self.value = transform(self._real_value())
            self.unfused_seconds.append((name_of(transform), unfused.step_clock() - started))
            is_deferred = isinstance(self.value, DeferredPillowImage)
            self.pending = self.value.pending.copy() if is_deferred else None
            if pending and isinstance(self.value, list | tuple | dict):
                for each in flattened(self.value):  # Decode now, where an error names the sample.
                    if isinstance(each, DeferredPillowImage):
                        each.load()

    def _run_albumentations(self, transform: Any, joint: bool) -> None:
        image = np.array(self._real_value())
        if joint and self.targets:
            self.value, *targets = albumentations.call(transform, image, *self.targets)
            self.targets = tuple(targets)
        else:
            self.value = transform(image=image)["image"]

    def _real_value(self) -> Any:
        """Return the image as an unfused step is to get it."""
        if not (pending := self.pending) or self.value is not None:
            return self.value
        if pending.form == "pillow" and registry.can_fuse():
            return DeferredPillowImage.of(pending)
        with unfused.not_counted():
            # Steps on floats mostly work in place, so they can work in the batch.
            is_float = pending.dtype is torch.float32
            row = self._batch.write(pending) if self._batch and is_float else None
            channels_last = self._pipeline.channels_last
            return pending.materialize(channels_last) if row is None else pending.wrap(row)


def _is_interleaved(image: Any) -> bool:
    """Return whether each pixel's channels lie side by side, as the kernels want them."""
    return not isinstance(image, torch.Tensor) or image.stride(0) == 1

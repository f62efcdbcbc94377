"""Albumentations under PyTorch's DataLoader: OpenCV decodes the files in place, and transforms."""

# mypy: disable-error-code="import-untyped, import-not-found"
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from feedrate.bench.adapter import BLUR_SIGMAS, Adapter, ImageWorkload, Recipe, Space, View


def geometry(recipe: Recipe, view: View) -> list[Any]:
    """The crop and the flip. Its resizes are left as its users have them, without antialiasing."""
    import albumentations as alb
    import cv2

    def crop(interpolation: int) -> list[Any]:
        size, how = (view.size, view.size), {"interpolation": interpolation}
        return {
            "none": [],
            "resize": [alb.Resize(*size, **how)],
            "random-resized": [alb.RandomResizedCrop(size, view.scale, **how)],
            "centre": [alb.SmallestMaxSize(recipe.shorter_side, **how), alb.CenterCrop(*size)],
            "around-boxes": [alb.RandomSizedBBoxSafeCrop(*size, **how)],
        }[recipe.crop]

    flags = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    crops = [crop(flags[name]) for name in recipe.filters]
    steps = crops[0] if len(crops) == 1 else [alb.OneOf([step for (step,) in crops], p=1)]
    return steps + [alb.HorizontalFlip()] * recipe.flips


def rand_augment_round(size: int) -> Any:
    """One of torchvision's 14 operations at magnitude 9. It has no RandAugment of its own."""
    import albumentations as alb
    import cv2

    def affine(**changes: Any) -> Any:
        return alb.Affine(**changes, interpolation=cv2.INTER_NEAREST, p=0.5)

    def enhance(name: str, factor: float) -> Any:
        unchanged = dict.fromkeys(("brightness", "contrast", "saturation"), (1, 1))
        return alb.ColorJitter(**unchanged | {name: (factor, factor)}, hue=(0, 0), p=0.5)

    # `p` is a weight here. An operation that has a sign comes twice, at half the weight.
    operations = [
        alb.NoOp(p=1),
        alb.Sharpen((0.27, 0.27), (1, 1), p=1),
        alb.Posterize(7, p=1),
        alb.Solarize((0.7, 0.7), p=1),
        alb.AutoContrast(method="pil", p=1),
        alb.Equalize(p=1),
    ]
    for sign in (-1, 1):
        operations += [affine(rotate=(9 * sign,) * 2)]
        for axis, other in ("xy", "yx"):
            shift = round(0.136 * size) * sign
            operations += [affine(shear={axis: (5.14 * sign,) * 2, other: (0, 0)})]
            operations += [affine(translate_px={axis: (shift, shift), other: (0, 0)})]
        for name in ("brightness", "contrast", "saturation"):
            operations += [enhance(name, 1 + 0.27 * sign)]
    return alb.OneOf(operations, p=1)


def pipeline(data: ImageWorkload, view: View) -> Any:
    import albumentations as alb

    recipe, steps = data.recipe, geometry(data.recipe, view)
    if view.rand_augment:
        steps += [rand_augment_round(view.size) for _ in range(2)]
    if view.jitter:
        steps.append(alb.ColorJitter(*view.strengths, p=view.jitter))
    if view.grey:
        steps.append(alb.ToGray(p=view.grey))
    if view.blur:
        steps.append(alb.GaussianBlur(0, BLUR_SIGMAS, p=view.blur))  # The kernel fits each sigma.
    if view.solarise:
        steps.append(alb.Solarize(p=view.solarise))
    # Filling with the mean colour now is quicker than with zeros after normalising.
    fill = tuple(round(255 * each) for each in recipe.mean)
    if view.erase:
        steps.append(alb.Erasing(fill=fill, p=view.erase))
    if side := recipe.cutout:
        steps.append(alb.CoarseDropout((1, 1), (side, side), (side, side), fill=fill, p=1))
    steps.append(alb.Normalize(recipe.mean, recipe.std))
    boxes = alb.BboxParams("pascal_voc") if data.task == "detection" else None
    return alb.Compose(steps, boxes, is_check_shapes=False)


@dataclass
class AugmentedImages:
    data: ImageWorkload

    def __len__(self) -> int:
        return len(self.data)

    @cached_property
    def pipelines(self) -> list[Any]:
        """Made in each worker. A copy of the parent's would draw what the other workers draw."""
        import cv2

        cv2.setNumThreads(0)  # As its docs advise under a DataLoader.
        recipe = self.data.recipe
        return [pipeline(self.data, view) for view in recipe.views or [View(recipe.size)]]

    def __getitem__(self, index: int) -> Any:
        import cv2

        data, pipelines = self.data, self.pipelines
        file = data.read(index)
        as_stored = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        if (image := cv2.imdecode(np.frombuffer(file, np.uint8), as_stored)) is None:
            image = np.asarray(data.decode(file))  # A format that it lacks, or a broken file.
        if data.task == "detection":
            return self._with_boxes(image, data.target(index))
        if data.task == "segmentation":
            mask = cv2.imread(data.mask_path(index), cv2.IMREAD_GRAYSCALE)
            done = pipelines[0](image=image, mask=mask)
            return done["image"], done["mask"]
        views = [each(image=image)["image"] for each in pipelines]
        return views if data.recipe.has_several_views else views[0], data.target(index)

    def _with_boxes(self, image: Any, target: Any) -> Any:
        import torch

        # It refuses a box that leaves the image, and drops one with no area in the crop.
        rows, far = np.array(target, np.float32).reshape(-1, 5), np.array(image.shape[1::-1])
        rows[:, :2] = rows[:, :2].clip(0, (far - 2).clip(0))
        rows[:, 2:4] = rows[:, 2:4].clip(rows[:, :2] + 2, far)
        done = self.pipelines[0](image=image, bboxes=rows)
        moved = torch.tensor(done["bboxes"], dtype=torch.float32).reshape(-1, 5)
        return done["image"], {"boxes": moved[:, :4].clone(), "labels": moved[:, 4].long()}


def collate(data: ImageWorkload, samples: list[Any]) -> Any:
    """Leave the channels last in memory, which saves the copy that `ToTensorV2` would make."""
    images, targets = data.collate(samples)
    if data.recipe.has_several_views:
        return [view.permute(0, 3, 1, 2) for view in images], targets
    return images.permute(0, 3, 1, 2), targets


class Albumentations(Adapter[ImageWorkload]):
    name = "albumentations"
    requires = ("albumentations>=2.0.8,<3", "opencv-python-headless>=4.11")
    modules = ("albumentations",)
    environ: ClassVar[Mapping[str, str]] = {"NO_ALBUMENTATIONS_UPDATE": "1"}
    decoder = "OpenCV"
    filters = splits_ranks = True

    def unsupported(self, data: ImageWorkload) -> str | None:
        return "it is a set of transforms, which yours replaces" if data.recipe.is_own else None

    def space(self, data: ImageWorkload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        import albumentations  # noqa: F401  Or each worker would import it.
        from torch.utils.data import DataLoader

        images: Any = AugmentedImages(data)
        return DataLoader(
            images,
            batch_size=data.batch_size,
            sampler=data.sampler(),
            collate_fn=partial(collate, data),
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )

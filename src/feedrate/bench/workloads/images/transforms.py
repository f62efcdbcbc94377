"""A recipe in torchvision's terms. Every library that takes a Python transform gets this one."""

import base64
import io
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from feedrate.bench.workloads.images.recipe import Recipe
from feedrate.bench.workloads.images.reference import reference_transform, torchvision_transform


class RecipeTransform:
    """Takes a Pillow image or a uint8 tensor of channels, rows and columns, and its target."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._size = [recipe.size, recipe.size]
        self._random_crop = v2.RandomResizedCrop(recipe.size)

    def __call__(self, image: Any, target: Any) -> tuple[torch.Tensor, Any]:
        recipe = self._recipe
        flip = recipe.flips and bool(torch.rand(()) < 0.5)
        if recipe.crop == "around-boxes":
            image, target = self._crop_around_boxes(image, target, flip)
        elif recipe.crop == "random-resized":
            image = self._random_crop(image)
        elif recipe.crop == "centre":
            image = functional.resize(image, [recipe.shorter_side])
            image = functional.center_crop(image, self._size)
        elif recipe.crop == "resize":
            image = functional.resize(image, self._size)
        if flip:
            image = functional.horizontal_flip(image)
        if not isinstance(image, torch.Tensor):
            image = functional.pil_to_tensor(image)
        image = functional.to_dtype(image.contiguous(), torch.float32, scale=True)
        image = functional.normalize(image, recipe.mean, recipe.std, inplace=True)
        if recipe.cutout:
            top, left = torch.randint(recipe.size - recipe.cutout + 1, (2,)).tolist()
            image[:, top : top + recipe.cutout, left : left + recipe.cutout] = 0
        return image, target if recipe.crop == "around-boxes" else int(target)

    def _crop_around_boxes(
        self, image: Any, rows: Any, flip: bool
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Each edge of the crop falls at random between the boxes and the image's own edge."""
        height, width = functional.get_size(image)
        objects = torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)
        far = torch.tensor([width, height], dtype=torch.float32)
        corners = objects[:, :4].reshape(-1, 2, 2).clamp(min=0).minimum(far)
        inner = corners.reshape(-1, 2) if len(corners) else torch.stack([far / 4, far * 3 / 4])
        start = (inner.amin(0) * torch.rand(2)).floor().minimum(far - 1)
        end = (far - (far - inner.amax(0)) * torch.rand(2)).ceil().maximum(start + 1)

        (left, top), (across, down) = start.int().tolist(), (end - start).int().tolist()
        image = functional.resized_crop(image, top, left, down, across, self._size)
        boxes = ((corners - start) * (self._recipe.size / (end - start))).reshape(-1, 4)
        if flip:
            boxes[:, [0, 2]] = self._recipe.size - boxes[:, [2, 0]]
        # A lone label would keep the stride of its row, which LitData cannot send.
        labels = objects[:, 4].long().clone(memory_format=torch.contiguous_format)
        return image, {"boxes": boxes, "labels": labels}


class PublishedTransform:
    """The same for a recipe that has a `reference_transform`. A mask may be decoded already."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._for_pillow = reference_transform(recipe)
        self._for_tensors = torchvision_transform(recipe)

    def __call__(self, image: Any, target: Any) -> tuple[Any, Any]:
        steps = self._for_tensors if isinstance(image, torch.Tensor) else self._for_pillow
        if self._recipe.has_masks:
            if isinstance(target, str):
                target = functional.pil_to_tensor(Image.open(io.BytesIO(base64.b64decode(target))))
            image, mask = steps(image, tv_tensors.Mask(target[0]))
            return _plain(image), _plain(mask)
        if self._recipe.has_several_views:
            return [_plain(view(image)) for view in steps], int(target)
        return _plain(steps(image)), int(target)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Some libraries cannot send torchvision's subclasses between processes."""
    return tensor.as_subclass(torch.Tensor)


def collate(samples: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    images, targets = zip(*samples, strict=True)
    # In a worker, torch's own collate stacks straight into shared memory.
    stacked = default_collate(list(images))
    if isinstance(targets[0], dict):
        return stacked, list(targets)
    if getattr(targets[0], "ndim", 0) == 2:  # Masks.
        return stacked, default_collate(list(targets))
    return stacked, torch.tensor([int(target) for target in targets])

"""A recipe in torchvision's terms. Every library that takes a Python transform gets this one."""

from typing import Any

import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from feedrate.bench.workloads.images.recipe import Recipe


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


def collate(samples: list[tuple[torch.Tensor, Any]]) -> tuple[torch.Tensor, Any]:
    images, targets = zip(*samples, strict=True)
    # In a worker, torch's own collate stacks straight into shared memory.
    stacked = torch.utils.data.default_collate(list(images))
    if isinstance(targets[0], dict):
        return stacked, list(targets)
    return stacked, torch.tensor([int(target) for target in targets])

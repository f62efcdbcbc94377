"""The published recipes as their users write them, with torchvision's or timm's own transforms."""

from importlib import import_module
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2

from feedrate.bench.workloads.images.recipe import BLUR_SIGMAS, Recipe, View, named


def reference_transform(recipe: Recipe | str) -> Any:
    """Return the transform that defines a recipe of `--recipe`, given as itself or by its name.

    It takes an RGB Pillow image. A recipe of several views gives a list, with a transform for each.
    The transform for segmentation takes an image and its `tv_tensors.Mask`.
    """
    recipe = named(recipe) if isinstance(recipe, str) else recipe
    if not recipe.needs_timm:
        return torchvision_transform(recipe)
    # The defaults of timm's train.py, with --no-prefetcher: its prefetcher normalises on a GPU.
    arguments: dict[str, Any] = (
        {"is_training": True, "interpolation": "random", "color_jitter": 0.4}
        if recipe.flips
        else {"interpolation": "bicubic", "crop_pct": 0.875}
    )
    create_transform = import_module("timm.data").create_transform
    return create_transform(recipe.size, mean=recipe.mean, std=recipe.std, **arguments)


def torchvision_transform(recipe: Recipe) -> Any:
    """Return the same steps in torchvision's v2 alone. Unlike timm's, they also take tensors."""
    if recipe.crop == "centre":
        resize = v2.Resize(recipe.shorter_side, InterpolationMode(recipe.filters[0]))
        return v2.Compose([resize, v2.CenterCrop(recipe.size), *_normalising(recipe)])
    views = [_view(view, recipe) for view in recipe.views or [View(recipe.size)]]
    return views if recipe.has_several_views else views[0]


def _view(view: View, recipe: Recipe) -> v2.Compose:
    crops = [
        v2.RandomResizedCrop(view.size, view.scale, interpolation=InterpolationMode(each))
        for each in recipe.filters
    ]
    steps = [v2.RandomChoice(crops) if len(crops) > 1 else crops[0], v2.RandomHorizontalFlip()]
    if view.rand_augment:
        steps.append(v2.RandAugment(num_ops=2, magnitude=9))
    if view.jitter:
        strengths = [strength or None for strength in view.strengths]
        steps.append(_sometimes(v2.ColorJitter(*strengths), view.jitter))
    if view.grey:
        steps.append(v2.RandomGrayscale(view.grey))
    if view.blur:
        kernel = max(view.size // 10 | 1, 3)  # SimCLR's: a tenth of the side.
        steps.append(_sometimes(v2.GaussianBlur(kernel, BLUR_SIGMAS), view.blur))
    if view.solarise:
        steps.append(v2.RandomSolarize(128, view.solarise))
    steps += _normalising(recipe)
    if view.erase:
        steps.append(v2.RandomErasing(view.erase))
    return v2.Compose(steps)


def _sometimes(step: v2.Transform, probability: float) -> v2.Transform:
    return step if probability == 1 else v2.RandomApply([step], probability)


def _normalising(recipe: Recipe) -> list[v2.Transform]:
    to_float = v2.ToDtype(torch.float32, scale=True)
    return [v2.ToImage(), to_float, v2.Normalize(recipe.mean, recipe.std)]

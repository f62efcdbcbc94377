"""The transform that every contender applies, as a description that any library can follow."""

from dataclasses import dataclass
from typing import Literal

Colour = tuple[float, float, float]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Recipe:
    """In order: a crop to `size` pixels square, a random flip, normalising, and a cutout."""

    crop: Literal["none", "resize", "random-resized", "around-boxes"]
    size: int
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    cutout: int = 0
    """The side of a square that is set to the mean colour."""

    def __str__(self) -> str:
        crop = {
            "none": f"{self.size} px as stored",
            "resize": f"resize to {self.size} px",
            "random-resized": f"random resized crop to {self.size} px",
            "around-boxes": f"a crop that keeps the boxes, to {self.size} px",
        }[self.crop]
        return f"{crop}, flip, normalise" + (f", {self.cutout} px cutout" if self.cutout else "")


def for_random(size: int | None) -> Recipe:
    return Recipe("none", size or 256, (0.5, 0.5, 0.5), (0.2, 0.2, 0.2), cutout=8)


def for_cifar10(size: int | None) -> Recipe:
    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    return Recipe("none" if size in (None, 32) else "resize", size or 32, mean, std, cutout=8)


def for_coco(size: int | None) -> Recipe:
    return Recipe("around-boxes", size or 64)


def for_photos(size: int | None) -> Recipe:
    return Recipe("random-resized", size or 224)

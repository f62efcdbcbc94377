"""The transform that every loader applies, as a description that any library can follow."""

from dataclasses import dataclass
from typing import Literal

Colour = tuple[float, float, float]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Recipe:
    """The steps, in order: a crop to `size` pixels square, a random flip, normalising, a cutout."""

    crop: Literal["none", "resize", "random-resized", "centre", "around-boxes"]
    size: int
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    cutout: int = 0
    """The side of a square that is set to the mean colour."""

    @property
    def flips(self) -> bool:
        return self.crop != "centre"

    @property
    def shorter_side(self) -> int:
        """The side that an image is resized to before a centre crop: 256 pixels for 224."""
        return round(self.size * 8 / 7)

    def __str__(self) -> str:
        crop = {
            "none": f"{self.size} px as stored",
            "resize": f"resize to {self.size} px",
            "random-resized": f"random resized crop to {self.size} px",
            "centre": f"resize to {self.shorter_side} px, centre crop to {self.size} px",
            "around-boxes": f"a crop that keeps the boxes, to {self.size} px",
        }[self.crop]
        cutout = f", {self.cutout} px cutout" if self.cutout else ""
        return f"{crop}{', flip' * self.flips}, normalise{cutout}"


def for_random(size: int | None) -> Recipe:
    return Recipe("none", size or 256, (0.5, 0.5, 0.5), (0.2, 0.2, 0.2), cutout=8)


def for_cifar10(size: int | None) -> Recipe:
    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    return Recipe("none" if size in (None, 32) else "resize", size or 32, mean, std, cutout=8)


def for_coco(size: int | None) -> Recipe:
    return Recipe("around-boxes", size or 64)


def for_photos(size: int | None) -> Recipe:
    return Recipe("random-resized", size or 224)


def for_validation(size: int | None) -> Recipe:
    return Recipe("centre", size or 224)

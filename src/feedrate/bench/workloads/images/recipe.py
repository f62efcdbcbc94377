"""The transform that every loader applies, as a description that any library can follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Colour = tuple[float, float, float]
Filter = Literal["bilinear", "bicubic"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BLUR_SIGMAS = (0.1, 2.0)


@dataclass(frozen=True)
class View:
    """One augmented copy of an image: a random resized crop, a flip, and these steps in order.

    Each float is the probability of its step. The steps are torchvision's.
    """

    size: int
    scale: tuple[float, float] = (0.08, 1.0)
    """The least and the most of the image's area that the crop covers."""
    rand_augment: bool = False
    """`RandAugment(num_ops=2, magnitude=9)`."""
    jitter: float = 0
    strengths: tuple[float, float, float, float] = (0, 0, 0, 0)
    """`ColorJitter`'s brightness, contrast, saturation and hue."""
    grey: float = 0
    blur: float = 0
    """A Gaussian blur, whose sigma in pixels is uniform in `BLUR_SIGMAS`."""
    solarise: float = 0
    """Inverts the levels from 128 up."""
    erase: float = 0
    """`RandomErasing`, after normalising."""


@dataclass(frozen=True)
class Output:
    """One view of an image, as the user's own transform returns it."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@dataclass(frozen=True)
class Recipe:
    """The steps, in order: a crop to `size` pixels square, a random flip, normalising, a cutout.

    A recipe with `views` augments further, and with several it makes a list of images from each.
    """

    crop: Literal["none", "resize", "random-resized", "centre", "around-boxes"]
    size: int
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    cutout: int = 0
    """The side of a square that is set to the mean colour."""
    name: str = ""
    """Its name in `--recipe`, if it is a published recipe that the fields above do not describe."""
    filters: tuple[Filter, ...] = ("bilinear",)
    """Each resize takes one of these at random, with antialiasing."""
    views: tuple[View, ...] = ()

    @property
    def flips(self) -> bool:
        return self.crop != "centre"

    @property
    def shorter_side(self) -> int:
        """The side that an image is resized to before a centre crop: 256 pixels for 224."""
        return self.size * 8 // 7 if self.needs_timm else round(self.size * 8 / 7)

    @property
    def sizes(self) -> list[int]:
        """The side of each image that is made from a sample."""
        return [view.size for view in self.views] or [self.size]

    @property
    def has_several_views(self) -> bool:
        return len(self.views) > 1

    @property
    def has_masks(self) -> bool:
        return self.name == "segmentation"

    @property
    def is_own(self) -> bool:
        """Whether it is the user's own transform. Of that, only the number of `views` is known."""
        return self.name == "own"

    @property
    def needs_timm(self) -> bool:
        return self.name in ("timm", "timm-eval")

    def __str__(self) -> str:
        if self.is_own:
            return "your own"
        crop = {
            "none": f"{self.size} px as stored",
            "resize": f"resize to {self.size} px",
            "random-resized": f"random resized crop to {self.size} px",
            "centre": f"resize to {self.shorter_side} px, centre crop to {self.size} px",
            "around-boxes": f"a crop that keeps the boxes, to {self.size} px",
        }[self.crop]
        if self.has_several_views:
            counts = (
                f"{self.sizes.count(size)} of {size} px" for size in dict.fromkeys(self.sizes)
            )
            crop = f"random resized crops, {' and '.join(counts)}"
        used = [
            step for field, step in _STEPS.items() if any(getattr(v, field) for v in self.views)
        ]
        steps = [
            crop if self.filters == ("bilinear",) else f"{' or '.join(self.filters)} {crop}",
            *["flip"] * self.flips,
            *used,
            "normalise",
            *["erasing"] * any(view.erase for view in self.views),
            *[f"{self.cutout} px cutout"] * bool(self.cutout),
            *["with a mask"] * self.has_masks,
        ]
        return f"{self.name}: " * bool(self.name) + ", ".join(steps)


_STEPS = {
    "rand_augment": "RandAugment",
    "jitter": "colour jitter",
    "grey": "grey",
    "blur": "blur",
    "solarise": "solarise",
}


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


def for_own_transform(side: int = 0, outputs: Sequence[Output] = ()) -> Recipe:
    """`side` is that of the generated images that it is verified on."""
    return Recipe("none", side, name="own", views=tuple(View(each.shape[-1]) for each in outputs))


def _deit(size: int) -> Recipe:
    view = View(size, rand_augment=True, erase=0.25)
    return Recipe("random-resized", size, name="deit", filters=("bicubic",), views=(view,))


def _timm(size: int) -> Recipe:
    """What `transforms.reference_transform` gets from timm, for libraries that cannot call it."""
    view = View(size, jitter=1, strengths=(0.4, 0.4, 0.4, 0))
    filters: tuple[Filter, ...] = ("bilinear", "bicubic")
    return Recipe("random-resized", size, name="timm", filters=filters, views=(view,))


def _simclr(size: int) -> Recipe:
    view = View(size, jitter=0.8, strengths=(0.8, 0.8, 0.8, 0.2), grey=0.2, blur=0.5)
    return Recipe("random-resized", size, name="simclr", views=(view, view))


def _dino(size: int) -> Recipe:
    first = View(size, (0.4, 1.0), jitter=0.8, strengths=(0.4, 0.4, 0.2, 0.1), grey=0.2, blur=1)
    second = replace(first, blur=0.1, solarise=0.2)
    small = replace(first, size=round(size * 96 / 224), scale=(0.05, 0.4), blur=0.5)
    views = (first, second, *[small] * 8)
    return Recipe("random-resized", size, name="dino", filters=("bicubic",), views=views)


NAMED: dict[str, Callable[[int], Recipe]] = {
    "imagenet": for_photos,
    "validation": for_validation,
    "deit": _deit,
    "timm": _timm,
    "timm-eval": lambda size: Recipe("centre", size, name="timm-eval", filters=("bicubic",)),
    "simclr": _simclr,
    "dino": _dino,
    "segmentation": lambda size: Recipe("random-resized", size, name="segmentation"),
}
"""The values of `--recipe`."""


def named(name: str, size: int | None = None) -> Recipe:
    return NAMED[name](size or 224)

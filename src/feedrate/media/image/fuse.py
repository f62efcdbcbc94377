"""`feedrate.fuse`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, JpegImagePlugin

from feedrate.errors import InputError
from feedrate.media import jit
from feedrate.media.image import pillow
from feedrate.media.image.decoding import JPEG_KERNELS, open_image
from feedrate.media.image.lazy import LazyImage, LossyOptions, PillowImage
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.media.image.transforms import albumentations, structure, unfused
from feedrate.media.image.transforms.deferred import DeferredPillowImage
from feedrate.media.image.transforms.pipeline import Pipeline

Transform = Callable[..., Any]


class BadImageFile(InputError, OSError):
    """An image cannot be decoded. Code that was written for Pillow expects an `OSError`."""


def fuse(
    transform: Transform | Sequence[Transform],
    *,
    channels_last: bool = False,
    exif_transpose: bool = False,
    scaled_decoding: bool = False,
    antialias: bool = True,
) -> "FusedTransform":
    """Return a function that decodes an image and transforms it, with the common steps fused.

    It gives what `transform(Image.open(file).convert("RGB"))` gives, and makes the same random
    draws. It takes a path, a file's bytes, an open binary file or a Pillow image. A Pillow image
    gains most if it comes straight from `Image.open`, with nothing decoded yet.

    Further arguments, such as a mask or boxes, go to the transform along with the image, as v2's
    steps take them. An albumentations pipeline can also be called in its own way, with `image=`
    and its other keywords.

    Args:
        transform: A transform of torchvision, timm, lightly or albumentations, or any callable. A
            list of them gives a list of views, from one decode.
        channels_last: Whether to lay the tensor out in memory with its channels last.
        exif_transpose: Whether to turn the image as its EXIF orientation says.
        scaled_decoding: Whether to decode a JPEG at a half, a quarter or an eighth of its size
            where a fused resize shrinks it that much. That is faster, and gives other pixels.
        antialias: False makes fused bilinear resizes faster, and gives other pixels.

    Returns:
        The function. It can be pickled if the transform can, and prints which steps are fused.

    Example:
        ```python
        class Birds(torch.utils.data.Dataset):
            def __init__(self, paths, labels, transform):
                self.paths, self.labels = paths, labels
                self.load = feedrate.fuse(transform)

            def __len__(self):
                return len(self.paths)

            def __getitem__(self, index):
                return self.load(self.paths[index]), self.labels[index]
        ```
    """
    lossy = LossyOptions(scaled_decoding, antialias)
    if not isinstance(transform, FusedTransform):
        return FusedTransform(transform, lossy, channels_last, exif_transpose)
    if channels_last or exif_transpose or lossy != LossyOptions():
        raise InputError("the transform is fused already. Give the options where it first was.")
    return transform


class FusedTransform:
    """What `fuse` returns.

    Attributes:
        transform: The transform that it was given. A change to it takes effect at the next call.
    """

    def __init__(
        self, transform: Any, lossy: LossyOptions, channels_last: bool, exif_transpose: bool
    ) -> None:
        structure.check_transform(transform)
        self.transform = transform
        self._lossy, self._channels_last, self._exif_transpose = (
            lossy,
            channels_last,
            exif_transpose,
        )
        self._number = unfused.new_number()
        jit.load(*JPEG_KERNELS, *structure.kernels_of(transform))

    def __call__(self, source: Any = None, /, *targets: Any, **named: Any) -> Any:
        if named and not (albumentations.is_albumentations(self.transform) and source is None):
            raise InputError("only an albumentations pipeline takes keywords, with image= as one.")
        if targets and structure.views_of(self.transform):
            raise InputError(
                "a list of views takes only the image, since each would move a target."
            )
        source = named.get("image") if named else source
        try:
            image = self._open(source)
            if named:
                return self.transform(**named | {"image": _to_array(image)})
            alone, joint = (None, self.transform) if targets else (self.transform, None)
            pipeline = Pipeline(alone, joint, self._lossy, self._channels_last, self._number)
            with unfused.not_counted():  # It may be a step of another pipeline.
                result = pipeline.run(image, *targets)
        except ImageDecodeError as cause:
            raise BadImageFile(f"cannot decode {_name_of(source)}: {cause}.") from None
        return result if targets else result[0]

    def __repr__(self) -> str:
        return "\n  ".join(["FusedTransform:", *structure.describe(None, self.transform)])

    def _open(self, source: Any) -> Any:
        """Return a lazy image, or the source itself if a transform can take it as it is."""
        if isinstance(source, str | os.PathLike):
            file = Path(source).read_bytes()
        elif isinstance(source, bytes | bytearray | memoryview):
            file = bytes(source)
        elif isinstance(source, Image.Image):
            if not (file := _undecoded_jpeg(source)):
                return self._from_pillow(source)
        elif isinstance(source, torch.Tensor | np.ndarray):
            return source
        elif hasattr(source, "read"):
            file = _read_all(source)
        else:
            raise InputError(
                "the image must be a path, a file's bytes, an open file or a Pillow image, "
                f"not a {type(source).__name__}."
            )
        return open_image(file, upright=self._exif_transpose)

    def _from_pillow(self, image: Image.Image) -> Any:
        if isinstance(image, DeferredPillowImage) and not self._exif_transpose:
            return image.copy()
        pillow.check_size(image.height, image.width)
        try:
            rgb = pillow.to_rgb(image)
        except (OSError, ValueError) as error:
            raise ImageDecodeError(str(error).rstrip(".")) from None
        return PillowImage(ImageOps.exif_transpose(rgb) if self._exif_transpose else rgb)


def _undecoded_jpeg(image: Image.Image) -> bytes:
    """Return the file of a JPEG that was only opened, and otherwise nothing."""
    is_untouched = type(image) is JpegImagePlugin.JpegImageFile and image.tile and image.fp
    return _read_all(image.fp) if is_untouched and not image.decoderconfig else b""  # type: ignore[attr-defined]


def _read_all(file: Any) -> bytes:
    """Read from the start, as Pillow does."""
    if file.seekable():
        file.seek(0)
    if not isinstance(data := file.read(), bytes):
        raise InputError(f'{_name_of(file)} is open as text. Open it with "rb".')
    return data


def _to_array(image: Any) -> Any:
    if not isinstance(image, LazyImage):
        return np.asarray(image)
    pixels, _, _ = image.patch(0, 0, image.height, image.width)
    return np.array(pixels)


def _name_of(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        source = getattr(source, "filename", None) or getattr(source, "name", None)
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the image"

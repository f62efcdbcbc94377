"""Masks for the segmentation recipe: the dataset's own, or else generated ones.

Either kind is stored as an 8-bit grey PNG of class numbers, which every library can decode.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from feedrate.bench.workloads.images.files import MaskFiles
from feedrate.catalog.targets import Size
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError
from feedrate.media.image import pillow
from feedrate.system.own_folder import cache_folder, filling, is_complete

_CLASSES = (3, 8, 12, 15, 20)  # With gaps, so that a blend of two classes is no class.
_REGIONS = 3


def read_own(reader: SampleReader, row: int, size: Size) -> NDArray[np.uint8]:
    """Return the dataset's own mask for an image of that size, as the bytes of a grey PNG."""
    place = reader.catalog.locate(row)
    try:
        (stored_file,) = reader.read([row])
        with pillow.opened(stored_file) as image:
            levels = np.asarray(image.convert("L") if image.mode == "1" else image)
    except OSError as error:
        raise InputError(f"cannot read the mask {place}: {error.strerror}.") from None
    except pillow.ImageDecodeError as cause:
        raise InputError(f"cannot decode the mask {place}: {cause}.") from None
    if levels.dtype != np.uint8 or levels.shape != size[::-1]:
        raise InputError(
            f"the mask {place} is not one 8-bit channel of {size[0]} x {size[1]} pixels, "
            "which is its image's size."
        )
    Image.fromarray(levels).save(file := io.BytesIO(), "PNG")
    return np.frombuffer(file.getvalue(), np.uint8)


def stored(masks: Sequence[NDArray[Any]], count: int, content: str, *, own: bool) -> MaskFiles:
    """Write the masks into the cache, and repeat them for an epoch of `count` samples.

    Each of `masks` is from `read_own`, or else is the size of an image to generate a mask for.
    """
    folder = cache_folder("data") / f"masks-{content}"
    files = MaskFiles(str(folder), np.resize(np.arange(len(masks)), count))
    if not is_complete(folder):
        with filling(folder):
            for number, mask in enumerate(masks):
                if own:
                    mask.tofile(files.path(number))
                else:
                    _generate(number, *mask.tolist()).save(files.path(number))
    return files


def _generate(number: int, width: int, height: int) -> Image.Image:
    """Draw a few blobs of different classes, with uneven outlines, on a background of class 0."""
    random, size = np.random.default_rng(number), np.array([width, height])
    mask = Image.new("L", (width, height))
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    for level in random.choice(_CLASSES, _REGIONS, replace=False).tolist():
        radii = random.uniform(0.1, 0.3) * random.uniform(0.7, 1.3, (len(angles), 1))
        outline = (random.uniform(0.2, 0.8, 2) + radii * circle) * size
        ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), fill=level)
    return mask

"""A generated dataset whose pixels show which steps made a view, even after changes of colour.

Upright stripes repeat in the order dark, middle, light. Their number shows the width of a crop,
their order a flip, their levels the brightness and the contrast, and their edges a blur. One tint
lies over all of an image, and shows the saturation and the hue.

No level survives colour jitter, so each image has its index as its label. Its hue follows from
that index, and ties the label to the pixels.
"""

import colorsys

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from feedrate.bench.workloads.images.files import ImageFiles
from feedrate.catalog.texts import Texts
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import cache_folder, filling, is_complete

COUNT = 251  # A prime, so that a dropped last batch shows at any batch size.
LEVELS = (75, 120, 165)
"""Halfway between each stripe's highest and lowest channel."""
CHROMA = 36
"""The difference between those two channels."""
PERIODS = 6
_STRIPE_PIXELS = 24  # Whole blocks of a JPEG, so that it keeps the edges sharp.


def striped_files() -> ImageFiles:
    folder = cache_folder("data") / "striped"
    keys = [f"{sample:03}.jpg" for sample in range(COUNT)]
    if not is_complete(folder):
        with filling(folder):
            for sample, key in enumerate(keys):
                _draw(sample).save(folder / key, quality=98, subsampling=0)
    classes = tuple(map(str, range(COUNT)))
    return ImageFiles(LocalStorage(str(folder)), Texts.of(keys), classes, np.arange(COUNT))


def hue_of(samples: ArrayLike) -> NDArray[np.float64]:
    """Return each sample's hue, in turns. The golden ratio keeps neighbours far apart."""
    return np.asarray(np.multiply(samples, 0.618034) % 1, np.float64)


def _draw(sample: int) -> Image.Image:
    tint = CHROMA * (np.array(colorsys.hsv_to_rgb(float(hue_of(sample)), 1, 1)) - 0.5)
    row = np.tile(np.repeat(LEVELS, _STRIPE_PIXELS), PERIODS)[:, None] + tint
    return Image.fromarray(np.tile(row.round().astype(np.uint8), (len(row), 1, 1)))

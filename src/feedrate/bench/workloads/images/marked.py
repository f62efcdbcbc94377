"""A generated dataset whose pixels say which sample they are, whatever the transform does.

Red and green are flat, and their two levels spell the sample's id, which also gives its label. Blue
rises from left to right, so it shows a flip, a crop, and where a box belongs. All three survive
resizing and being encoded as a JPEG again.

For segmentation, two level bars without blue cross the image. A mask's classes are the bars, and
the upright bands that the ramp is cut into. So each pixel's blue says which class belongs there.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedrate.bench.workloads.images.files import BoxTable, ImageFiles, MaskFiles
from feedrate.bench.workloads.images.recipe import Recipe
from feedrate.catalog.texts import Texts
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import cache_folder, filling, is_complete

COUNT = 499  # A prime, so that a dropped last batch shows at any batch size.
CLASSES = 11
WHERE = (0, 1, 3, 4, 7, 8, 9)
"""The classes that a filter is verified with."""
LEVELS = 20 + 9 * np.arange(24)
RAMP = (16, 240)
BOX = (0.3, 0.25, 0.55, 0.7)
"""Left, top, right and bottom, as shares of the image. Off centre, so that a flip moves it."""
BAND_LEVELS = 32
"""How many levels of blue make one class of a mask."""
_BANDS = 256 // BAND_LEVELS
_BAR_ROWS = [*range(36, 42), *range(76, 82)]


def marked_files(recipe: Recipe) -> ImageFiles:
    """Return marked images of a size that suits the recipe, with the targets that it needs."""
    side = {"none": recipe.size, "resize": 32}.get(recipe.crop, 128)
    folder = cache_folder("data") / (f"marked-{side}" + "-masks" * recipe.has_masks)
    keys = [f"{sample:03}.jpg" for sample in range(COUNT)]
    masks = MaskFiles(str(folder), np.arange(COUNT))
    if not is_complete(folder):
        with filling(folder):
            for sample, key in enumerate(keys):
                pixels = _draw(sample, side)
                if recipe.has_masks:
                    pixels[_BAR_ROWS, :, 2] = 0
                    Image.fromarray(_mask_of(sample, pixels[..., 2])).save(masks.path(sample))
                Image.fromarray(pixels).save(folder / key, quality=98, subsampling=0)
    if recipe.has_masks:
        return ImageFiles(LocalStorage(str(folder)), Texts.of(keys), (), masks)
    labels = label_of(np.arange(COUNT, dtype=np.int64))
    box = [share * side for share in BOX]
    has_boxes = recipe.crop == "around-boxes"
    targets = BoxTable.of([*box, label] for label in labels) if has_boxes else labels
    classes = tuple(map(str, range(CLASSES)))
    return ImageFiles(LocalStorage(str(folder)), Texts.of(keys), classes, targets)


def label_of(samples: NDArray[np.int64]) -> NDArray[np.int64]:
    return samples % CLASSES


def read_ids(red: NDArray[np.floating], green: NDArray[np.floating]) -> NDArray[np.int64]:
    low, high = (np.abs(levels[:, None] - LEVELS).argmin(1) for levels in (red, green))
    return np.asarray(high * len(LEVELS) + low, np.int64)


def read_mask(mask: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return for each pixel its sample's label, and the band of blue that it belongs on."""
    label, band = np.divmod(mask // 2, _BANDS)
    return label, band


def _mask_of(sample: int, blue: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """All classes are even, so that blending two neighbours leaves odd ones."""
    return np.asarray(2 * (sample % CLASSES * _BANDS + blue // BAND_LEVELS), np.uint8)


def _draw(sample: int, side: int) -> NDArray[np.uint8]:
    high, low = divmod(sample, len(LEVELS))
    pixels = np.empty((side, side, 3), np.uint8)
    pixels[..., 0], pixels[..., 1] = LEVELS[low], LEVELS[high]
    pixels[..., 2] = np.linspace(*RAMP, side).round()
    return pixels

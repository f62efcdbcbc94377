"""A generated dataset for verifying an unknown transform. Each image has its index as its label.

Red is flat, at a level of the image's own. Green rises downwards and blue to the right, so crops
and flips show in both. A fine check lies over them, and shows the scale and any blur.
"""

import numpy as np
from PIL import Image

from feedrate.bench.workloads.images.files import ImageFiles
from feedrate.bench.workloads.images.striped import COUNT
from feedrate.catalog.texts import Texts
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import cache_folder, filling, is_complete


def ramp_files(side: int) -> ImageFiles:
    folder = cache_folder("data") / f"ramps-{side}"
    keys = [f"{sample:03}.jpg" for sample in range(COUNT)]
    if not is_complete(folder):
        with filling(folder):
            for sample, key in enumerate(keys):
                _draw(sample, side).save(folder / key, quality=95, subsampling=0)
    classes = tuple(map(str, range(COUNT)))
    return ImageFiles(LocalStorage(str(folder)), Texts.of(keys), classes, np.arange(COUNT))


def _draw(sample: int, side: int) -> Image.Image:
    ramp, squares = np.linspace(40, 215, side), np.arange(side) // 4
    pixels = np.empty((side, side, 3))
    pixels[..., 0] = 30 + 195 * (sample * 0.618034 % 1)  # Neighbours lie far apart.
    pixels[..., 1], pixels[..., 2] = ramp[:, None], ramp
    pixels[..., 1:] += np.where((squares[:, None] + squares) % 2, 20, -20)[..., None]
    return Image.fromarray(pixels.round().astype(np.uint8))

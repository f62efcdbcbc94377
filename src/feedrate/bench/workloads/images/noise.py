"""The benchmark paper's RANDOM dataset: JPEGs of uniform noise, in twenty classes."""

import numpy as np
from PIL import Image

from feedrate.bench.workloads.images.files import ImageFiles
from feedrate.catalog.texts import Texts
from feedrate.storage.local import LocalStorage
from feedrate.system.own_folder import cache_folder, filling, is_complete

PAPER_SAMPLES = 45_000
_CLASSES = 20
_SEED = 220913705


def noise_images(count: int, size: int) -> ImageFiles:
    """Generate the images, or find them in the cache. Image `i` does not depend on `count`."""
    folder = cache_folder("data") / f"random-{count}x{size}"
    keys = [f"{index:06}.jpg" for index in range(count)]
    if not is_complete(folder):
        with filling(folder):
            for index, key in enumerate(keys):
                noise = np.random.default_rng([_SEED, index])
                Image.fromarray(noise.integers(256, size=(size, size, 3), dtype=np.uint8)).save(
                    folder / key
                )
    classes = tuple(str(label) for label in range(_CLASSES))
    labels = np.arange(count, dtype=np.int64) % _CLASSES
    return ImageFiles(LocalStorage(str(folder)), Texts.of(keys), classes, labels)

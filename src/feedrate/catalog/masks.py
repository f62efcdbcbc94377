"""Pairs each image with its mask in a folder of masks."""

from dataclasses import replace

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.layouts import MASK_SUFFIXES
from feedrate.catalog.names import IMAGES, is_litter
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from feedrate.storage.base import Storage


def with_masks(catalog: Catalog, folder: Storage) -> Catalog:
    """A mask has its image's name, with any extension and perhaps a suffix such as `_mask`.

    Folders count as far as the masks have them, so `images/val/7.jpg` goes with `val/7.png`.
    """
    by_stem: dict[str, list[str]] = {}
    for key in folder.walk("", lambda name: not is_litter(name)):
        if IMAGES.names(key) and not is_litter(key):
            by_stem.setdefault(key.rpartition(".")[0], []).append(key)

    def masks_of(row: int, key: str) -> list[str]:
        stem = key.rpartition(".")[0] or key
        while stem:
            for suffix in ("", *MASK_SUFFIXES):
                candidates = by_stem.get(stem + suffix, ())
                if found := [m for m in candidates if folder.locate(m) != catalog.locate(row)]:
                    return found
            stem = stem.partition("/")[2]
        return []

    found = [masks_of(row, key) for row, key in enumerate(catalog.keys)]
    rows = _images_among(catalog, folder, found)
    owners: dict[str, int] = {}
    for row in rows:
        if len(found[row]) != 1:
            which = " and ".join(sorted(found[row])) or "nothing"
            raise InputError(
                f"{catalog.locate(row)} needs one mask of its name, and {folder.locate('')} has "
                f"{which} for it."
            )
        if catalog.keys[first := owners.setdefault(found[row][0], row)] != catalog.keys[row]:
            raise InputError(
                f"{catalog.keys[first]} and {catalog.keys[row]} would both have the mask "
                f"{folder.locate(found[row][0])}. Give the masks the same folders as the images."
            )
    masks = Catalog(folder, Texts.of(found[row][0] for row in rows), source=folder.locate(""))
    return replace(catalog.take(np.array(rows, np.int64)), masks=masks)


def _images_among(catalog: Catalog, folder: Storage, found: list[list[str]]) -> list[int]:
    """Masks that lie among the images are no samples."""
    suffixed = {
        folder.locate(mask)
        for masks in found
        for mask in masks
        if mask.rpartition(".")[0].endswith(MASK_SUFFIXES)
    }
    return [row for row in range(len(catalog)) if catalog.locate(row) not in suffixed]

"""Pairs each image with its mask, in a folder of masks or by a function of the caller's."""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.layouts import IMAGE_SUFFIX, MASK_SUFFIXES
from feedrate.catalog.names import IMAGES, is_junk
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from feedrate.storage.base import Storage

_OR_FUNCTION = "For another naming, pass masks= a function from an image's path to its mask's."


def with_masks_in(catalog: Catalog, folder: Storage) -> Catalog:
    """Find each image's mask by its name, with any extension and perhaps a suffix like `_mask`.

    Folders count as far as the masks have them, so `images/val/7.jpg` goes with `val/7.png`.
    """
    by_stem: dict[str, list[str]] = {}
    for key in folder.walk("", lambda name: not is_junk(name)):
        if IMAGES.names(key) and not is_junk(key):
            by_stem.setdefault(key.rpartition(".")[0], []).append(key)

    def masks_of(row: int, key: str) -> list[str]:
        stem = IMAGE_SUFFIX.sub("", whole := key.rpartition(".")[0] or key)
        while stem:
            for name in (whole, *(stem + suffix for suffix in MASK_SUFFIXES)):
                others = [
                    m for m in by_stem.get(name, ()) if folder.locate(m) != catalog.locate(row)
                ]
                if others:
                    return others
            stem, whole = stem.partition("/")[2], whole.partition("/")[2]
        return []

    found = [masks_of(row, key) for row, key in enumerate(catalog.keys)]
    taken = {folder.locate(mask) for masks in found for mask in masks}
    pairs = {}
    for row, masks in enumerate(found):
        if (image := catalog.locate(row)) in taken and not masks:
            continue  # It is a mask that lies among the images.
        if image in taken:
            raise InputError(
                f"{image} and {masks[0]} could each be the other's mask. Choose the images with "
                f"is_valid_file=. {_OR_FUNCTION}"
            )
        if len(masks) != 1:
            which = " and ".join(sorted(masks)) or "nothing"
            raise InputError(
                f"{image} needs one mask of its name, and {folder.locate('')} has {which} for it. "
                + _OR_FUNCTION
            )
        pairs[row] = masks[0]
    return _paired(catalog, folder, pairs)


def with_masks_by(catalog: Catalog, mask_of: Callable[[str], object]) -> Catalog:
    """Find each image's mask with a function. A file that maps to None or to itself is dropped."""
    if catalog.spans:
        raise InputError("a function for masks= gets a path, and samples in shards have none.")
    storage, pairs = catalog.storage, dict[int, str]()
    for row in range(len(catalog)):
        mask = mask_of(image := catalog.locate(row))
        if not isinstance(mask, str | os.PathLike | None):
            raise InputError(f"masks= must give a path or None, and gave {mask!r:.60} for {image}.")
        if mask is not None and os.fspath(mask) != image:
            pairs[row] = os.fspath(mask).removeprefix(storage.locate(""))
    storage.prefetch_sizes(pairs.values())
    for row, key in pairs.items():
        if storage.size(key) is None:
            raise InputError(
                f"the mask of {catalog.locate(row)}, {storage.locate(key)}, is missing."
            )
    return _paired(catalog, storage, pairs)


def _paired(catalog: Catalog, storage: Storage, masks: dict[int, str]) -> Catalog:
    if not masks:
        raise InputError(f"masks= leaves none of the files in {catalog.name} as a sample.")
    owners: dict[str, str] = {}
    for row, mask in masks.items():
        if (first := owners.setdefault(mask, key := catalog.keys[row])) != key:
            raise InputError(
                f"{first} and {key} would both have the mask {storage.locate(mask)}. Give the "
                "masks the same folders as the images."
            )
    files = Catalog(storage, Texts.of(masks.values()), source=storage.locate(""))
    return replace(catalog.take(np.fromiter(masks, np.int64)), masks=files)

"""Finds whether a source holds images, recordings or videos, for callers that take any of them."""

import os
from collections import Counter
from dataclasses import replace

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.names import AUDIO, IMAGES, VIDEOS, SampleFileTypes
from feedrate.catalog.opening import Location
from feedrate.catalog.request import Request
from feedrate.catalog.sources import open_catalog
from feedrate.errors import InputError
from feedrate.storage.base import AccessDeniedError
from feedrate.storage.location import StorageOptions

_BY_SUFFIX = {suffix: each.medium for each in (AUDIO, VIDEOS) for suffix in each.suffixes}


def with_medium(
    source: Location | Catalog, request: Request, storage_options: StorageOptions | None
) -> tuple[Location | Catalog, str]:
    """Return a source and its medium, which is "image" if it has any.

    A source of images has been opened by then, so its catalog is returned in its place.
    """
    if isinstance(source, Catalog):
        return source, _medium_of(source)
    if not (isinstance(source, str | os.PathLike) and os.fspath(source)):
        return source, "image"  # Opening it gives the error.
    try:
        catalog = open_catalog(source, request, storage_options=storage_options)
    except AccessDeniedError:
        raise
    except InputError as error:
        request = replace(request, wanted=SampleFileTypes("media file", tuple(_BY_SUFFIX)))
        try:
            catalog = open_catalog(source, request, storage_options=storage_options)
        except InputError:
            raise error from None
        if (medium := _medium_of(catalog)) == "image":
            raise
        return source, medium
    medium = _medium_of(catalog)
    return catalog if medium == "image" else source, medium


def _medium_of(catalog: Catalog) -> str:
    """Return the medium that a pack states, or most extensions, or the name of the column."""
    if catalog.packed_medium or any(map(IMAGES.names, catalog.keys)):
        return catalog.packed_medium or "image"
    counts = Counter(_BY_SUFFIX.get(f".{key.rpartition('.')[2].lower()}") for key in catalog.keys)
    column = (catalog.origin.path_column or "").lower()
    return counts.most_common(1)[0][0] or (column if column in _BY_SUFFIX.values() else "image")

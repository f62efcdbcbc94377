"""Works out what a call of `pack` is to write: the medium, the samples and their records."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.names import IMAGES, SampleFileTypes, quoted
from feedrate.catalog.opening import Location, open_samples
from feedrate.catalog.request import Request
from feedrate.catalog.sources import open_catalog
from feedrate.catalog.texts import Integers
from feedrate.datasets.shards import PackJob, SampleConverter
from feedrate.errors import InputError
from feedrate.media import mediums
from feedrate.media.image.encoding import ImagePacker
from feedrate.media.packer import Packer
from feedrate.storage.base import AccessDeniedError
from feedrate.storage.location import StorageOptions

if TYPE_CHECKING:
    from feedrate.media.mediums.base import Medium

_IMAGE_OPTIONS = frozenset(each.name for each in fields(ImagePacker))


def plan_job(
    source: Location | Catalog,
    request: Request,
    where: Where | None,
    storage_options: StorageOptions | None,
    *,
    medium: str | None,
    conversion: Mapping[str, Any],
    shuffle: bool,
    shard_bytes: int,
) -> PackJob:
    """Open a source for packing. `conversion` has the options for a packer that were given."""
    if medium is None and (own := conversion.keys() - _IMAGE_OPTIONS):
        medium = next(name for name, each in _others().items() if min(own) in each.pack_options)
    elif medium is None:
        source, medium = _with_medium(source, request, storage_options)
    packer: Packer
    if medium == "image":
        _check_options(medium, conversion, _IMAGE_OPTIONS)
        packer, wanted, index_version = ImagePacker(**conversion), IMAGES, 0
    elif found := _others().get(medium):
        _check_options(medium, conversion, frozenset(found.pack_options))
        packer, wanted = found.packer(conversion), found.file_types
        index_version = found.index_version
    else:
        raise InputError(f"medium must be one of {quoted(['image', *_others()])}: {medium!r}")
    request = replace(request, wanted=wanted)
    targets, samples = open_samples(source, request, where, storage_options=storage_options)
    firsts = np.arange(len(samples))
    if medium != "image":
        firsts = _first_with_each_file(targets.catalog, samples)
    stored = np.unique(firsts)
    stored = np.random.default_rng(0).permutation(stored) if shuffle else stored
    places = np.empty_like(firsts)
    places[stored] = np.arange(len(stored))
    return PackJob(
        *(targets, samples, samples[stored], places[firsts]),
        *(medium, index_version, SampleConverter(packer), shard_bytes),
    )


def _others() -> dict[str, "Medium"]:
    """Return the mediums other than images. They import torch, which packing images does not."""
    return {name: each for name, each in mediums.discover().items() if name != "image"}


def _check_options(medium: str, conversion: Mapping[str, Any], known: frozenset[str]) -> None:
    for name in sorted(conversion.keys() - known):
        raise InputError(f"{name} does not apply to {medium} files.")


def _with_medium(
    source: Location | Catalog, request: Request, storage_options: StorageOptions | None
) -> tuple[Location | Catalog, str]:
    """Find a source's medium. Its catalog is returned in its place, if that is the one to pack."""
    if isinstance(source, Catalog):
        return source, _medium_of(source)
    if not (isinstance(source, str | os.PathLike) and os.fspath(source)):
        return source, "image"  # Opening it gives the error.
    try:
        catalog = open_catalog(source, request, storage_options=storage_options)
    except AccessDeniedError:
        raise
    except InputError as error:
        suffixes = tuple(suffix for each in _others().values() for suffix in each.suffixes)
        request = replace(request, wanted=SampleFileTypes("media file", suffixes))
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
    """Return the medium that a catalog states, or that most of its files' extensions do."""
    if catalog.packed_medium or any(map(IMAGES.names, catalog.keys)):
        return catalog.packed_medium or "image"
    others, column = _others(), (catalog.origin.path_column or "").lower()
    names = {suffix: name for name, each in others.items() for suffix in each.suffixes}
    counts = Counter(names.get(f".{key.rpartition('.')[2].lower()}") for key in catalog.keys)
    return counts.most_common(1)[0][0] or (column if column in others else "image")


def _first_with_each_file(catalog: Catalog, rows: Integers) -> Integers:
    """For each of some rows, return the place of the first of them that has the same file."""
    files = map(catalog.spans.of if catalog.spans else catalog.keys.__getitem__, rows.tolist())
    firsts: dict[object, int] = {}
    return np.fromiter((firsts.setdefault(file, at) for at, file in enumerate(files)), np.int64)

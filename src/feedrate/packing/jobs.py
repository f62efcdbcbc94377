"""Works out what a call of `pack` is to write: the medium, the samples and their records."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.mediums import with_medium
from feedrate.catalog.names import IMAGES, quoted
from feedrate.catalog.opening import Location, open_samples
from feedrate.catalog.request import Request
from feedrate.errors import InputError
from feedrate.media.image.encoding import ImagePacker
from feedrate.media.packer import Packer
from feedrate.packing.shards import PackJob, SampleConverter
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
        source, medium = with_medium(source, request, storage_options)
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
        firsts = targets.catalog.first_with_same_file(samples)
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
    from feedrate.media import mediums

    return {name: each for name, each in mediums.discover().items() if name != "image"}


def _check_options(medium: str, conversion: Mapping[str, Any], known: frozenset[str]) -> None:
    for name in sorted(conversion.keys() - known):
        raise InputError(f"{name} does not apply to {medium} files.")

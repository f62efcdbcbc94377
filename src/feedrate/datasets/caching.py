"""Opens the cache that a dataset's `cache_dir` and `cache_size` ask for."""

import logging
import math
import os
import uuid

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.errors import InputError
from feedrate.storage.cache import CacheDirectory, SampleCache, SampleVersions
from feedrate.storage.inventory import NO_VERSION, hash_text
from feedrate.storage.location import is_url, unpinned
from feedrate.system.own_folder import digest
from feedrate.units import format_bytes, parse_bytes

_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # Odd, so different offsets stay different.


def open_cache(
    catalog: Catalog, cache_dir: str | os.PathLike[str] | None, cache_size: int | str | None
) -> SampleCache | None:
    """Return the cache, or None if none is asked for or there is no room for one."""
    if cache_dir is None and cache_size is None:
        return None
    if cache_dir is not None and not _is_folder_name(cache_dir):
        raise InputError(f"cache_dir must be a folder on this machine: {cache_dir!r}")
    limit = math.inf if cache_size is None else parse_bytes(cache_size, "cache_size")
    directory = CacheDirectory.at(cache_dir)
    source = unpinned(catalog.source or catalog.storage.locate(""))
    try:
        cache = SampleCache(
            directory, digest(source, catalog.kind), source, sample_versions(catalog), limit
        )
        if cache.is_usable:
            return cache
        why = f"its limit of {format_bytes(limit)} leaves no room. See `feedrate cache`"
    except (NotADirectoryError, FileExistsError, PermissionError) as error:
        raise InputError(
            f"cannot keep a cache in {directory.folder.parent}: {error.strerror}. "
            "Give another cache_dir."
        ) from None
    except OSError as error:
        why = str(error.strerror)
    logging.getLogger("feedrate").warning("Not using the cache in %s: %s.", directory.folder, why)
    return None


def _is_folder_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value)) and not is_url(value)


def sample_versions(catalog: Catalog) -> SampleVersions:
    """Identify each sample by its key and its object's version, so that a stale copy misses."""
    spans = catalog.spans
    keys = spans.shards if spans else catalog.keys
    identities, sizes = np.empty(len(keys), np.uint64), np.empty(len(keys), np.int64)
    opening = uuid.uuid4()  # What has no version cannot be trusted by a later job.
    for place, key in enumerate(keys):
        stamp = catalog.storage.stamp(key)
        version = opening if stamp.version == NO_VERSION else tuple(stamp)
        identities[place], sizes[place] = hash_text(f"{key}{version}"), stamp.size
    if not spans:
        return SampleVersions(identities, sizes)
    shards, offsets, sizes = spans.rows.T
    return SampleVersions(identities[shards] + offsets.astype(np.uint64) * _SPREAD, sizes.copy())

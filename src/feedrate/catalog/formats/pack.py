"""A pack, as `feedrate.pack` writes it. docs/explanation/formats.md has the format."""

from typing import Any

import numpy as np

from feedrate.catalog import stored
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.formats.base import Format, SourceFiles
from feedrate.catalog.names import IMAGES
from feedrate.errors import InputError, Outage, RunError
from feedrate.storage.base import Storage, storage_error
from feedrate.storage.bundle import BundleError

INDEX = "index.feedrate"
_REMEDY = "Copy the pack again, or make it anew."


def shard_name(number: int) -> str:
    return f"shard-{number:05}.bin"


def is_pack(storage: Storage, *, of_images: bool = False) -> bool:
    """Whether a folder is a pack. Among images, a shard with no index is a pack that lost it."""
    names = (INDEX, shard_name(0)) if of_images else (INDEX,)
    return any(storage.size(name) is not None for name in names)


def read(source: SourceFiles) -> Catalog | None:
    of_images = source.request.wanted == IMAGES
    if source.key == INDEX or (not source.key and is_pack(source.storage, of_images=of_images)):
        catalog = read_pack(source.storage)[0]
        if source.request.wanted.medium not in ("", held := catalog.packed_medium):
            raise InputError(
                f"{source.storage.locate('')} is a pack of {held} files. Open it with "
                f"feedrate.{str(held).title()}Dataset."
            )
        return catalog
    return None


def read_pack(storage: Storage) -> tuple[Catalog, dict[str, Any]]:
    try:
        catalog, facts = stored.load(storage, storage.read(INDEX))
        spans = catalog.spans
        if not spans or spans.checksums is None:
            raise BundleError("lists no shards")
        if spans.shards != tuple(map(shard_name, range(len(spans.shards)))):
            raise BundleError("lists other files than shards")
    except Outage as error:
        raise RunError(f"cannot read {storage.locate(INDEX)}: {error.strerror}.") from None
    except OSError as error:
        message = f"cannot read {storage.locate(INDEX)}: {error.strerror}. {_REMEDY}"
        raise storage_error(message, error) from None
    except BundleError as error:
        raise InputError(f"{storage.locate(INDEX)} {error}. {_REMEDY}") from None
    ends = np.zeros(len(spans.shards), np.int64)
    for each in (spans, catalog.masks and catalog.masks.spans):
        if each:
            np.maximum.at(ends, each.rows[:, 0], each.rows[:, 1] + each.rows[:, 2])
    storage.prefetch_sizes(spans.shards)
    for name, end in zip(spans.shards, ends.tolist(), strict=True):
        if (size := storage.size(name)) != end:
            fault = "is missing" if size is None else f"has {size:,} bytes, not {end:,}"
            raise InputError(f"{storage.locate(name)} {fault}. {_REMEDY}")
    return catalog, facts


FORMAT = Format("pack", read, priority=100, options=("keypoints",))

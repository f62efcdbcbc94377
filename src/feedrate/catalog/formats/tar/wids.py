"""The index of a `wids` dataset. It lists shards, and says nothing of where their members lie."""

import msgspec

from feedrate.catalog.formats.base import SourceFiles
from feedrate.catalog.textfiles import read_text
from feedrate.errors import InputError

_HEAD_BYTES = 65_536  # A description may come before the list.


class _Shard(msgspec.Struct):
    url: str
    filesize: int | None = None


class _Index(msgspec.Struct):
    shardlist: list[_Shard]
    datasets: list[object] = []


def listed_shards(source: SourceFiles) -> list[str]:
    """Return the shards that the source's file lists, or none if it is no such index."""
    storage, place = source.storage, source.storage.locate(source.key)
    if not source.key.lower().endswith(".json"):
        return []
    if not all(map(source.head(_HEAD_BYTES).__contains__, (b'"shardlist"', b'"url"'))):
        return []
    text, _ = read_text(storage, source.key)
    try:
        index = msgspec.json.decode(text, type=_Index, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{place} is no wids index: {error}.") from None
    if index.datasets:
        raise InputError(f"{place} includes other indexes. Open each, and join the datasets.")
    folder = storage.locate("")
    shards = [each.url.removeprefix(folder).removeprefix("./") for each in index.shardlist]
    if outside := next((name for name in shards if "://" in name or name.startswith("/")), None):
        raise InputError(f"{place} lists {outside}, which is not under {folder}.")
    storage.prefetch_sizes(shards)
    for name, each in zip(shards, index.shardlist, strict=True):
        size = storage.size(name)
        if size is not None and each.filesize not in (None, size):
            raise InputError(
                f"{storage.locate(name)} has {size:,} bytes, but {place} says {each.filesize:,}."
            )
    return shards

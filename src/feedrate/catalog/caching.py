"""Caches the catalog of a large source, but only where a change to the source would show.

Adding, removing or renaming a file changes its folder's mtime, so validating takes one `stat` for
each folder, annotation file and shard, and none for a sample. Mounted object stores and FAT do not
update that mtime, so a folder on them is listed at every opening.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from feedrate.catalog import stored
from feedrate.catalog.catalog import Catalog
from feedrate.errors import InputError
from feedrate.storage.base import ByteRange, Stamp, Storage
from feedrate.storage.bundle import BundleError
from feedrate.storage.inventory import NO_VERSION
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import unpinned
from feedrate.system.own_folder import (
    cache_folder,
    cache_root,
    digest,
    mark_used,
    trim,
    write_atomically,
)
from feedrate.version import __version__

MIN_SAMPLES = 1000

_RELIABLE_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"),
    *("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "apfs", "hfs"),
}
_RELEASE = f"{__version__}/{stored.VERSION}"


@dataclass(frozen=True)
class _RecordingStorage(LocalStorage):
    """Records the full path of every folder and file that a format looks at."""

    folders: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        self.folders.add(self.locate(prefix))
        return super().entries(prefix)

    def size(self, key: str) -> int | None:
        self.folders.add(os.path.dirname(self.locate(key)))
        return super().size(key)

    def read(self, key: str) -> bytes:
        self.files.add(self.locate(key))
        return super().read(key)

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        ranges = list(ranges)
        self.files.update(self.locate(key) for key, _, _ in ranges)
        return super().read_ranges(ranges)


def cached_catalog(
    storage: LocalStorage,
    files: LocalStorage | None,
    request: object,
    read: Callable[[Storage, Storage | None], Catalog],
    *,
    rescan: bool,
) -> Catalog:
    """Return the cached catalog if it is still valid, or else `read` one and cache it.

    `files` is where the samples lie, if not in `storage`. `request` is everything else that the
    catalog depends on, and its repr is part of the cache's key.
    """
    holder = files or storage
    name = digest(storage.root, os.path.realpath(storage.root), holder.root, request)
    if not rescan and (found := _load(name, holder)):
        catalog, stamps = found
        if all(list(storage.stamp(path)) == was for path, was in stamps.items()):
            return catalog
    recording, started = _RecordingStorage(storage.root), time.time_ns()
    catalog = read(recording, files and replace(recording, root=files.root))
    masks = catalog.masks and replace(catalog.masks, storage=holder)
    catalog = replace(catalog, storage=holder, masks=masks)
    if len(catalog) >= MIN_SAMPLES and not catalog.spans:  # Shards are cached separately.
        stamps = {path: storage.stamp(path) for path in recording.folders | recording.files}
        existing = {
            path: stamp
            for path, stamp in stamps.items()
            if stamp != Stamp() or os.path.exists(path)
        }
        are_settled = all(_is_settled(stamp, started) for stamp in existing.values())
        if are_settled and _have_reliable_mtimes(recording.folders & existing.keys()):
            _save(name, catalog, stamps)
            return catalog
    with contextlib.suppress(OSError):
        _file(name).unlink()
    return catalog


def cached_shard_catalog(
    storage: Storage,
    shards: Sequence[str],
    request: object,
    read: Callable[[], Catalog],
    *,
    rescan: bool,
) -> Catalog:
    """Cache the catalog of tar shards, whose headers take long to read."""
    started = time.time_ns()
    storage.prefetch_sizes(shards)
    name = digest(unpinned(storage.locate("")), shards, request)
    stamps = {shard: storage.stamp(shard) for shard in shards}
    found = None if rescan else _load(name, storage)
    if found and found[1] == {shard: list(stamp) for shard, stamp in stamps.items()}:
        return found[0]
    catalog = read()
    if isinstance(storage, LocalStorage):
        is_large = len(catalog) >= MIN_SAMPLES
        shows_changes = is_large and all(_is_settled(each, started) for each in stamps.values())
    else:
        shows_changes = all(each.version != NO_VERSION for each in stamps.values())
    if shows_changes:
        _save(name, catalog, stamps)
    return catalog


def _file(name: str) -> Path:
    return cache_root() / "catalogs" / name


def _load(name: str, storage: Storage) -> tuple[Catalog, dict[str, Any]] | None:
    with contextlib.suppress(OSError, BundleError, KeyError):
        catalog, facts = stored.load(storage, _file(name).read_bytes())
        if facts["release"] == _RELEASE:
            mark_used(_file(name))
            return catalog, facts["stamps"]
    return None


def _save(name: str, catalog: Catalog, stamps: Mapping[str, Stamp]) -> None:
    try:
        file = stored.dump(catalog, {"stamps": stamps, "release": _RELEASE})
        write_atomically(cache_folder("catalogs") / name, file)
    except (OSError, InputError):  # Caching only saves time.
        return
    trim("catalogs")


def _is_settled(stamp: Stamp, started_ns: int) -> bool:
    """Whether the last change is over a clock tick old, so that a further one would show."""
    tick = 0.05 if stamp.changed_ns % 10**9 else 2.0
    return stamp.changed_ns > 0 and stamp.changed_ns + tick * 1e9 < started_ns


def _have_reliable_mtimes(folders: Iterable[str]) -> bool:
    """Whether all the folders lie on file systems that are known to update a folder's mtime."""
    mounts = {each.mountpoint: each.fstype.lower() for each in psutil.disk_partitions(all=True)}

    def file_system(folder: str) -> str:
        path = Path(os.path.realpath(folder))
        return next((mounts[str(at)] for at in (path, *path.parents) if str(at) in mounts), "")

    return all(file_system(folder) in _RELIABLE_FILE_SYSTEMS for folder in folders)

"""Keeps the catalog of a large source, for as long as nothing that it was read from changes.

Adding, removing or renaming a file changes its folder's times, so there is one `stat` for each
folder, manifest and shard, and none for a sample.
"""

import contextlib
import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from feedrate import __version__
from feedrate.catalog import stored
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.folders import Wanted
from feedrate.catalog.tars import read_tars
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.storage.bundle import Unreadable
from feedrate.storage.cache import cache_folder, cache_root, digest, write_atomically
from feedrate.storage.local import LocalStorage

FEWEST_SAMPLES = 1000


@dataclass(frozen=True)
class _Watching(LocalStorage):
    used: set[str] = field(default_factory=set)

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        if not prefix.startswith(("../", "/")) and prefix != "..":  # Only searched, and often busy.
            self.used.add(prefix)
        return super().entries(prefix)

    def read(self, key: str) -> bytes:
        self.used.add(key)
        return super().read(key)

    def read_ranges(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
        ranges = list(ranges)
        self.used.update(key for key, _, _ in ranges)
        return super().read_ranges(ranges)

    def size(self, key: str) -> int | None:
        if (size := super().size(key)) is not None:
            self.used.add(posixpath.dirname(key))
        return size


def remembered(
    storage: LocalStorage, request: object, read: Callable[[Storage], Catalog], *, rescan: bool
) -> Catalog:
    """`request` is all besides the storage that the catalog depends on."""
    name = digest(os.path.realpath(storage.root), request)
    with contextlib.suppress(OSError, Unreadable, KeyError):
        if not rescan:
            catalog, facts = stored.load(storage, (cache_root() / "catalogs" / name).read_bytes())
            unchanged = (list(storage.stamp(key)) == was for key, was in facts["stamps"].items())
            if facts["release"] == __version__ and all(unchanged):
                return catalog
    watching, started = _Watching(storage.root), time.time_ns()
    catalog = replace(read(watching), storage=storage)
    stamps = {key: storage.stamp(key) for key in watching.used}
    settled = all(_is_before(stamp.changed_ns, started) for stamp in stamps.values())
    with contextlib.suppress(OSError, InputError):  # It only saves time.
        if len(catalog) >= FEWEST_SAMPLES and settled:
            file = stored.dump(catalog, {"stamps": stamps, "release": __version__})
            write_atomically(cache_folder("catalogs") / name, file)
        else:
            (cache_root() / "catalogs" / name).unlink()
    return catalog


def remembered_shards(
    storage: Storage, shards: Sequence[str], wanted: Wanted, *, rescan: bool
) -> Catalog:
    """A tar file has no index, so listing one in an object store means fetching all of it."""
    storage.look_up(shards)
    name = digest(storage.locate(""), shards, wanted)
    stamps = digest([tuple(storage.stamp(shard)) for shard in shards], __version__)
    with contextlib.suppress(OSError, Unreadable, KeyError):
        if not rescan:
            catalog, facts = stored.load(storage, (cache_root() / "catalogs" / name).read_bytes())
            if facts["stamps"] == stamps:
                return catalog
    catalog = read_tars(storage, shards, wanted)
    with contextlib.suppress(OSError, InputError):
        write_atomically(cache_folder("catalogs") / name, stored.dump(catalog, {"stamps": stamps}))
    return catalog


def _is_before(changed_ns: int, started_ns: int) -> bool:
    """A second change within one tick of the file system's clock would go unnoticed."""
    tick = 0.05 if changed_ns % 10**9 else 2.0
    return changed_ns + tick * 1e9 < started_ns

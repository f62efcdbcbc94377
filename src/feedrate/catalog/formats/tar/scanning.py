"""Finds the members of a source's shards, on a disk or in a store.

A store's shards are scanned side by side, and each one's members are saved as soon as they are
known. So an opening that was interrupted goes on where it was, and ranks that share feedrate's
folder divide the shards among themselves.
"""

import contextlib
import logging
import tarfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, cast

import filelock
import numpy as np

from feedrate.catalog.formats.tar import dali
from feedrate.catalog.formats.tar.archive import BLOCK, Archive, is_tar, read_archive
from feedrate.catalog.formats.tar.headers import HeaderReader
from feedrate.errors import InputError, Outage, RunError
from feedrate.storage import bundle
from feedrate.storage.base import Storage, storage_error
from feedrate.storage.inventory import NO_VERSION
from feedrate.storage.location import unpinned
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.request_pool import RequestPool
from feedrate.system.own_folder import cache_folder, cache_root, digest, mark_used, write_atomically
from feedrate.version import __version__

_SHARDS_AT_ONCE = 32
_REPORT_SECONDS = 30
_logger = logging.getLogger("feedrate")


def archives_of(
    storage: Storage, shards: Sequence[str], sidecars: tuple[str, ...], *, rescan: bool
) -> Iterator[Archive]:
    """Yield each shard's members, with the contents of those whose extension is in `sidecars`."""
    if missing := next((shard for shard in shards if storage.size(shard) is None), None):
        raise InputError(f"there is no shard {storage.locate(missing)}.")
    if isinstance(storage, RemoteStorage):
        yield from _RemoteScan(storage, shards, sidecars, rescan).archives()
        return
    for shard in shards:
        with _explaining_failures(storage, shard), storage.open(shard) as file:
            archive = _read(file, shard, sidecars, dali.NO_INDEX)
        yield archive


class _RemoteScan:
    def __init__(
        self, storage: RemoteStorage, shards: Sequence[str], sidecars: tuple[str, ...], rescan: bool
    ) -> None:
        self._storage, self._shards, self._sidecars = storage, shards, sidecars
        self._rescan, self._stop = rescan, threading.Event()
        self._naming = dali.naming_of(storage, shards[0])
        self._found: dict[str, Archive] = {}
        self._report_at = time.monotonic() + _REPORT_SECONDS

    def archives(self) -> Iterator[Archive]:
        # These threads wait for the storage's own, so they cannot be among those.
        threads = RequestPool(self._storage.counters, _SHARDS_AT_ONCE, 0, 0)
        try:
            threads.map(lambda shard: self._find(shard, wait=False), self._shards)
            left = [shard for shard in self._shards if shard not in self._found]
            threads.map(lambda shard: self._find(shard, wait=True), left)
        finally:
            self._stop.set()
        return (self._found.pop(shard) for shard in self._shards)

    def _find(self, shard: str, *, wait: bool) -> None:
        """Load or scan a shard. Without `wait`, leave one that another process is scanning."""
        stamp = self._storage.stamp(shard)
        name = digest(unpinned(self._storage.locate(shard)), stamp, self._sidecars, __version__)
        if stamp.version == NO_VERSION:
            self._found[shard] = self._scan(shard)
        elif saved := not self._rescan and _load(name):
            self._found[shard] = saved
        else:
            with _claim(name, lambda: not wait or self._stop.is_set()) as is_ours:
                if is_ours and (saved := not self._rescan and _load(name)):
                    self._found[shard] = saved
                elif is_ours:
                    self._found[shard] = self._scan(shard)
                    _save(name, self._found[shard])
        if time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            done, place = f"{len(self._found):,} of {len(self._shards):,}", self._storage.locate("")
            _logger.warning("Listed the members of %s shards under %s.", done, place)

    def _scan(self, shard: str) -> Archive:
        storage, sidecars, index = self._storage, self._sidecars, dali.NO_INDEX
        with _explaining_failures(storage, shard):
            if self._naming is not None:
                name = dali.index_name(shard, appended=self._naming)
                index = dali.read_index(storage, shard, name, sidecars)
            file = HeaderReader(storage, shard, sidecars, index.needed, self._stop)
            return _read(cast(IO[bytes], file), shard, sidecars, index)


def _read(
    file: IO[bytes], shard: str, sidecars: tuple[str, ...], index: dali.ShardIndex
) -> Archive:
    if not is_tar(shard, file.read(BLOCK)):
        raise tarfile.ReadError("it is no tar file")
    return read_archive(file, sidecars, index.known)


@contextlib.contextmanager
def _explaining_failures(storage: Storage, shard: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Outage as error:
        raise RunError(f"cannot read {storage.locate(shard)}: {error.strerror}.") from None
    except (tarfile.TarError, OSError, ValueError, RecursionError) as error:
        raise storage_error(
            f"cannot read {storage.locate(shard)}: {str(error).rstrip('.')}. A shard must be "
            "whole, and not compressed.",
            error,
        ) from None


@contextlib.contextmanager
def _claim(name: str, gives_up: Callable[[], bool]) -> Iterator[bool]:
    """Lock a shard against other processes, and say whether to go on. Without locks, all do."""
    with contextlib.ExitStack() as stack:
        is_ours = True
        with contextlib.suppress(OSError, InputError, NotImplementedError):
            path = cache_folder("catalogs") / f".{name}.lock"
            while not (is_ours := _try_lock(stack, filelock.FileLock(path))) and not gives_up():
                time.sleep(0.05)
            if is_ours:
                stack.callback(path.unlink, missing_ok=True)
        yield is_ours


def _try_lock(stack: contextlib.ExitStack, lock: filelock.BaseFileLock) -> bool:
    with contextlib.suppress(filelock.Timeout):
        stack.enter_context(lock.acquire(blocking=False))
    return lock.is_locked


def _save(name: str, archive: Archive) -> None:
    facts = {
        "files": list(archive.files),
        "folders": sorted(archive.folders),
        "texts": {member: len(text) for member, text in archive.texts.items()},
        "passed_over": archive.passed_over,
    }
    spans = np.array(list(archive.files.values()), np.int64).reshape(-1, 2)
    texts = np.frombuffer(b"".join(archive.texts.values()), np.uint8)
    with contextlib.suppress(OSError, InputError):  # Saving only spares time.
        parts = bundle.to_parts(facts, {"spans": spans, "texts": texts}, 1)
        write_atomically(cache_folder("catalogs") / name, parts)


def _load(name: str) -> Archive | None:
    path = cache_root() / "catalogs" / name
    try:
        facts, arrays = bundle.from_bytes(path.read_bytes())
    except (OSError, bundle.BundleError):
        return None
    mark_used(path)
    spans, data, texts = map(tuple, arrays["spans"].tolist()), arrays["texts"].tobytes(), {}
    start = 0
    for member, size in facts["texts"].items():
        texts[member], start = data[start : start + size], start + size
    files = dict(zip(facts["files"], spans, strict=True))
    return Archive(files, set(facts["folders"]), texts, facts["passed_over"])

"""A private temporary folder, in which the processes of one machine leave bytes for each other.

Workers and ranks that read the same source find the same folder. It only ever saves a request:
after any failure of the disk, an entry counts as missing.

- An entry is written under another name and then renamed, so readers take no lock.
- Each process that opened the source holds a shared lock on the folder. The last to leave removes
  it, and the next to come removes any that `kill -9` left behind.
"""

import contextlib
import multiprocessing.util
import os
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from feedrate.system.own_folder import cache_root, digest, write_atomically

if sys.platform != "win32":
    import fcntl

_PREFIX = "feedrate-shared-"
_ENTRIES = "[0-9a-f]" * 16
_SHARE_OF_DISK = 0.25  # Of the space that is free without this folder.
_LEFT_AFTER_EVICTION = 0.75  # Finding the oldest entries takes a `stat` of each, so it is rare.

_leases: "weakref.WeakValueDictionary[Path, _Lease]" = weakref.WeakValueDictionary()


class SharedFolder:
    """The entries of `source`, up to `limit` bytes. An entry's name is any value with a repr."""

    def __init__(self, source: object, limit: int) -> None:
        self.limit = limit
        self._path = Path(tempfile.gettempdir(), _PREFIX + digest(source, str(cache_root())))
        self._lease = _lease(self._path) if limit and sys.platform != "win32" else None
        self.is_usable = self._lease is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lease": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker relies on its parent's lease, since it may be ended without cleaning up."""
        vars(self).update(state)
        if self.is_usable and (self._path in _leases or not _is_private(self._path)):
            self._lease = _lease(self._path)
            self.is_usable = self._lease is not None

    def read(self, name: object, offset: int = 0, size: int = -1) -> bytes | None:
        """Return an entry or a part of it, or None if there is none."""
        if self.is_usable:
            with contextlib.suppress(OSError), open(f"{self._path}/{digest(name)}", "rb") as file:
                file.seek(offset)
                return file.read(size)
        return None

    def write(self, name: object, data: bytes, *, evict: bool) -> bool:
        """Store an entry and return whether it fits. With `evict`, the oldest ones make room."""
        with contextlib.suppress(OSError):
            if self.is_usable and self._reserve(len(data), evict):
                write_atomically(self._path / digest(name), data)
                return True
        return False

    def once(self, name: object, make: Callable[[], bytes], *, stale: bytes | None = None) -> bytes:
        """Return an entry, unless it is missing or is `stale`. Then one caller makes it for all."""
        if (found := self.read(name)) is not None and found != stale:
            return found
        lock = self._path / f"{digest(name)}.lock"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self.is_usable:
                    stack.enter_context(_locked(lock))
                    stack.callback(_remove_quietly, lock)
            if (found := self.read(name)) is not None and found != stale:
                return found
            self.write(name, made := make(), evict=True)
            return made

    def _reserve(self, size: int, evict: bool) -> bool:
        with _locked(self._path / "used") as ledger:
            used = int.from_bytes(os.pread(ledger, 8, 0), "little")
            limit = min(self.limit, (shutil.disk_usage(self._path).free + used) * _SHARE_OF_DISK)
            if used + size > limit:
                if not evict or size > limit:
                    return False
                used = self._evict(min(limit * _LEFT_AFTER_EVICTION, limit - size))
            os.pwrite(ledger, (used + size).to_bytes(8, "little"), 0)
            return True

    def _evict(self, target: float) -> int:
        """Remove the oldest entries until `target` bytes are left, and return how many are."""
        entries = [(path.stat(), path) for path in self._path.glob(_ENTRIES)]
        used = sum(status.st_size for status, _ in entries)
        for status, path in sorted(entries, key=lambda each: each[0].st_mtime_ns):
            if used <= target:
                break
            path.unlink()
            used -= status.st_size
        return used


class _Lease:
    """Keeps a folder in being, until this object is collected or its process ends."""

    def __init__(self, path: Path, descriptor: int) -> None:
        # Unlike `atexit`, this also runs at the end of a rank that `multiprocessing` started.
        multiprocessing.util.Finalize(self, _leave, (path, descriptor), exitpriority=0)


def _lease(path: Path) -> _Lease | None:
    """Join a folder, or return None if it cannot be made or is somebody else's."""
    if lease := _leases.get(path):
        return lease
    for each in path.parent.glob(f"{_PREFIX}{_ENTRIES}"):
        _remove_if_unused(each)
    for _ in range(3):  # Its last user may be removing it just now.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            path.mkdir(0o700, exist_ok=True)
            if not _is_private(path):
                continue
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), path.lstat()):
                stack.pop_all()
                lease = _leases[path] = _Lease(path, descriptor)
                return lease
    return None


def _leave(path: Path, descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a fork has a copy.
    os.close(descriptor)
    _remove_if_unused(path)


def _remove_if_unused(path: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if _is_private(path):
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            if os.path.samestat(os.fstat(descriptor), path.lstat()):
                # Renamed first, since a thread or a worker may still be adding to it.
                shutil.rmtree(path.rename(path.with_name(_PREFIX + secrets.token_hex(8))))


def _is_private(path: Path) -> bool:
    """Whether a folder is this user's alone. Its name is no secret, so another might take it."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _remove_quietly(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    """Lock a file against other threads and processes. `filelock` would poll, where this sleeps."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

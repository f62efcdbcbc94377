"""Builds a folder once, however many ranks and jobs ask for it at the same time."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from feedrate.errors import InputError, Outage
from feedrate.report.progress import Progress
from feedrate.storage.cache import CacheDirectory
from feedrate.system import own_folder

KIND = "tokens"
CacheDir = str | os.PathLike[str] | None


def cached_folder(cache_dir: CacheDir, name: str, build: Callable[[Path], None]) -> Path:
    """Return a folder in the cache. Unless it is complete, `build` fills it or goes on with it."""
    if cache_dir is None:
        parent = own_folder.cache_folder(KIND)
    else:
        with writing(parent := CacheDirectory.at(cache_dir).folder / KIND):
            own_folder.make_private(parent.parent)
    folder = parent / name
    if not own_folder.is_complete(folder):
        with writing(folder), locked(folder, lambda: own_folder.is_complete(folder)):
            if not own_folder.is_complete(folder):
                folder.mkdir(exist_ok=True)
                build(folder)
                own_folder.mark_complete(folder)
                own_folder.trim(KIND)
    own_folder.mark_used(folder)
    return folder


@contextlib.contextmanager
def locked(folder: Path, is_done: Callable[[], bool]) -> Iterator[None]:
    """Wait for whoever is writing the folder. The lock of a process that dies is released."""
    path = folder.with_name(f".{folder.name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        with Progress() as progress:
            progress.update(f"Waiting for another process, which is writing {folder}")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
        if is_done():  # Whoever takes a lock from now on finds nothing to do.
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Outage:
        raise
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}.") from None

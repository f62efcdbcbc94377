"""A temporary folder for one supervised job."""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = "fr-"  # Short: multiprocessing puts sockets in here, and their paths may not be long.
_LONGEST_PARENT = 31  # A socket's path has 107 bytes, of which Ray takes 64 and this folder 12.
_LOCK = "feedrate.lock"
_inherited: list[object] = []


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    usual = tempfile.gettempdir()
    parent = "/tmp" if len(usual) > _LONGEST_PARENT and os.access("/tmp", os.W_OK) else usual
    _sweep(parent)
    folder, owner = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)), os.getpid()
    lock = filelock.FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire()
        yield folder
    finally:
        if os.getpid() == owner:
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)
        else:  # A fork is collecting what it inherited.
            _inherited.append(lock)


@functools.cache
def _sweep(parent: str) -> None:
    """Remove the folders that `kill -9` left behind. Nobody holds their locks."""
    for lock in Path(parent).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            if time.time() - lock.parent.stat().st_mtime > 5:
                with filelock.FileLock(lock, timeout=0):
                    pass
                shutil.rmtree(lock.parent)

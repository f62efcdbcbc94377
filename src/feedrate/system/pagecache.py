"""Putting files into the page cache and taking them out of it, without root."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

CAN_EVICT = hasattr(os, "posix_fadvise")


def warm(paths: Iterable[Path]) -> None:
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Iterable[Path]) -> None:
    """Ask the kernel to drop some files from the cache. Only later disk reads prove that it did."""
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            with contextlib.suppress(OSError):  # A read-only file system may refuse.
                os.fsync(file.fileno())  # Pages that are not yet written would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

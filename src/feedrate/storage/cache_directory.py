"""The hidden folder that holds the cached samples of any number of sources, under one limit."""

import contextlib
import os
import re
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray

from feedrate.system.own_folder import SAMPLES_FOLDER, cache_root, make_private, make_root

MARK, FORMAT = b"FRSAMPLE", 1
HEADER = struct.Struct("<8s5Q")
_OURS = re.compile(r"[0-9a-f]{16}\.(index|data)")
_UNUSED_SECONDS = 24 * 3600


class Header(NamedTuple):
    """The start of an index. A slot for each sample follows, and then the source's address."""

    mark: bytes
    format: int
    fingerprint: int
    samples: int
    position: int
    """Where the next entry goes."""
    lap: int
    """How often writing has gone back to the start."""

    @classmethod
    def read(cls, index: BinaryIO) -> "Header | None":
        length = index.seek(0, os.SEEK_END)
        index.seek(0)
        header = cls(*HEADER.unpack(index.read(HEADER.size).ljust(HEADER.size, b"\0")))
        fits = HEADER.size + 8 * header.samples <= length and header.position < 2**47
        return header if header[:2] == (MARK, FORMAT) and fits and header.lap < 2**16 else None

    def pack(self) -> bytes:
        return HEADER.pack(*self)

    def slots(self, index: BinaryIO) -> NDArray[np.uint64]:
        index.seek(HEADER.size)
        content = index.read(8 * self.samples)
        return np.frombuffer(content, "<u8", len(content) // 8)


class CachedSource(NamedTuple):
    path: Path
    """Of its index."""
    source: str
    size_bytes: int
    used_at: float


@dataclass(frozen=True)
class CacheDirectory:
    folder: Path

    @classmethod
    def at(cls, cache_dir: str | os.PathLike[str] | None) -> "CacheDirectory":
        """It is hidden, so that it is no class of a data set in the same folder.

        A scratch disk has many users, and all but the first get a folder with their id in its name.
        """
        above = cache_root() if cache_dir is None else Path(cache_dir).expanduser().absolute()
        usual = above / SAMPLES_FOLDER
        if not hasattr(os, "geteuid"):
            return cls(usual)
        with_id = usual.with_name(f"{usual.name}-{os.geteuid()}")
        is_taken = os.path.lexists(usual) and usual.lstat().st_uid != os.geteuid()
        return cls(with_id if is_taken or os.path.exists(with_id) else usual)

    def create(self) -> None:
        if self.folder.parent == cache_root():
            make_root()
        make_private(self.folder)

    def lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / "lock", thread_local=False)

    def files_of(self, name: str) -> tuple[Path, Path]:
        return self.folder / f"{name}.index", self.folder / f"{name}.data"

    def used_bytes(self) -> int:
        with os.scandir(self.folder) as found:
            return sum(each.stat().st_size for each in found if _OURS.fullmatch(each.name))

    def sources(self) -> list[CachedSource]:
        """The least recently used first."""
        found = []
        for path in self.folder.glob("*.index"):
            with contextlib.suppress(OSError), open(path, "rb") as index:
                if _OURS.fullmatch(path.name):
                    header, status = Header.read(index), path.stat()
                    index.seek(HEADER.size + 8 * header.samples if header else status.st_size)
                    source = index.read(4096).decode("utf-8", "replace") or "(unfinished)"
                    size = status.st_size + path.with_suffix(".data").stat().st_size
                    found.append(CachedSource(path, source, size, status.st_mtime))
        return sorted(found, key=lambda each: each.used_at)

    def make_room(self, most_bytes: float, *, keep: Path) -> bool:
        """Under the lock. Only a source that no job has used for a day makes way."""
        if self.used_bytes() <= most_bytes:
            return True
        for each in self.sources():
            if each.path != keep and each.used_at < time.time() - _UNUSED_SECONDS:
                self.remove(each.path)
                if self.used_bytes() <= most_bytes:
                    return True
        return False

    def remove(self, index: Path) -> None:
        index.with_suffix(".data").unlink(missing_ok=True)
        index.unlink(missing_ok=True)

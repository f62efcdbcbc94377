"""Files on a disk."""

import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from feedrate.errors import InputError
from feedrate.storage.base import ByteRange, Stamp

MAX_DEPTH = 64
_MAX_OPEN_FILES = 16
_TINY_BYTES = 8192
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


_read_at = getattr(os, "pread", _seek_and_read)


@dataclass(frozen=True)
class LocalStorage:
    """A `Storage` for the files under the folder `root`."""

    root: str

    def walk(
        self, prefix: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[str]:
        pending: list[tuple[str, tuple[str, ...]]] = [(prefix, ())]
        while pending:
            folder, above = pending.pop()
            real = os.path.realpath(self.locate(folder))
            if real in above:  # A link to a folder that we are inside already.
                continue
            if len(above) > MAX_DEPTH:
                raise InputError(f"folders nest more than {MAX_DEPTH} deep under {self.root}.")
            folders, files = self.entries(folder)
            lead = f"{folder}/" if folder else ""
            yield from (lead + name for name in files)
            pending += [(lead + name, (*above, real)) for name in folders if enter(lead + name)]

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        folders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(self.locate(prefix)) as found:
                for entry in found:
                    (folders if entry.is_dir() else files).append(entry.name)
        except OSError as error:
            raise InputError(f"cannot list {self.locate(prefix)}: {error.strerror}.") from None
        return folders, files

    def prefetch_sizes(self, keys: Iterable[str]) -> None:
        """Do nothing, since a `stat` is cheap."""

    def open(self, key: str, *, keep: bool = False) -> BinaryIO:
        return open(self.locate(key), "rb")

    def read(self, key: str) -> bytes:
        """Read a whole file. A tiny one needs no file object, which would double its cost."""
        descriptor = os.open(self.locate(key), _READ_FLAGS)
        try:
            data = os.read(descriptor, _TINY_BYTES)
            if len(data) < _TINY_BYTES and not os.read(descriptor, 1):
                return data
            with io.FileIO(descriptor, closefd=False) as file:
                file.seek(0)
                return file.readall()
        except OSError as error:
            error.filename = self.locate(key)
            raise
        finally:
            os.close(descriptor)

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        """Read ranges, and close every file afterwards, so that a fork inherits none."""
        files: dict[str, io.FileIO] = {}
        try:
            for key, offset, size in ranges:
                if key not in files:
                    if len(files) == _MAX_OPEN_FILES:
                        files.popitem()[1].close()
                    files[key] = io.FileIO(self.locate(key))
                number = files[key].fileno()
                data = _read_at(number, size, offset)
                while len(data) < size and (
                    more := _read_at(number, size - len(data), offset + len(data))
                ):
                    data += more
                yield data
        finally:
            for file in files.values():
                file.close()

    def stamp(self, key: str) -> Stamp:
        try:
            status = os.stat(self.locate(key))
        except (OSError, ValueError):
            return Stamp()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def size(self, key: str) -> int | None:
        try:
            status = os.stat(self.locate(key))
        except (OSError, ValueError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def locate(self, key: str) -> str:
        return os.path.join(self.root, key)

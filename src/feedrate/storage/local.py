"""Files on a disk."""

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from feedrate.errors import InputError

MAX_DEPTH = 64


@dataclass(frozen=True)
class LocalStorage:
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

    def read(self, key: str) -> bytes:
        with open(self.locate(key), "rb", buffering=0) as file:
            return file.readall()

    def size(self, key: str) -> int | None:
        try:
            status = os.stat(self.locate(key))
        except (OSError, ValueError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def locate(self, key: str) -> str:
        return os.path.join(self.root, key)


def open_location(source: str | os.PathLike[str]) -> tuple[LocalStorage, str]:
    """The storage for a folder; or the storage that holds a file, with that file's key."""
    if "://" in str(source):
        scheme = str(source).partition("://")[0]
        raise InputError(f"cannot read {scheme}:// addresses. Give a path on this machine.")
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if path.is_dir():
        return LocalStorage(str(path)), ""
    if not path.is_file():
        raise InputError(f"there is no file or folder {source}.")
    return LocalStorage(str(path.parent)), path.name

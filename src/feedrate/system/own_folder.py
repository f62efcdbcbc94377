"""feedrate's own folder: writing there without leaving anything half done, and keeping it small.

It holds copies of data that others may have no right to read, so it is private to its user. Only
what feedrate wrote is ever counted or removed.
"""

import contextlib
import hashlib
import math
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from feedrate.errors import InputError
from feedrate.units import parse_bytes

SAMPLES_FOLDER = ".feedrate-cache"
_COMPLETE = ".feedrate-complete"


def cache_root() -> Path:
    chosen = os.environ.get("FEEDRATE_CACHE_DIR")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("feedrate")
    )


def make_private(folder: Path) -> None:
    """Make a folder that only its owner can enter, or close an existing one to everybody else."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (mode := stat.S_IMODE(folder.stat().st_mode)) & 0o077:
        folder.chmod(mode & ~0o077)


def make_root() -> None:
    """Make feedrate's own folder, and close what it has written there to other users.

    FEEDRATE_CACHE_DIR may name a folder that has other uses. So an existing one keeps its mode, and
    so does a folder in it that only shares a name with one of feedrate's.
    """
    root = cache_root()
    if not os.environ.get("FEEDRATE_CACHE_DIR"):
        make_private(root)
        return
    root.mkdir(0o700, parents=True, exist_ok=True)
    of_bench = ("bench", "home", "logs") if any(root.glob("bench/node-*")) else ()
    for name in (SAMPLES_FOLDER, *KINDS, *of_bench):
        with contextlib.suppress(OSError):  # There is none, or it is another user's.
            if (root / name).stat().st_mode & 0o077 and (name not in KINDS or stored(name)):
                make_private(root / name)


def cache_folder(name: str, *below: str) -> Path:
    """A private folder in the cache, made if need be."""
    folder = cache_root().joinpath(name, *below)
    try:
        make_root()
        make_private(cache_root() / name)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make the private folder {folder}: {error.strerror}. "
            "Set FEEDRATE_CACHE_DIR to another folder."
        ) from None
    return folder


def digest(*parts: object) -> str:
    """A short name for some values, whose reprs must be the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def write_atomically(path: Path, content: str | bytes | list[bytes | memoryview]) -> None:
    """Replace a file in one step. A list is written part by part, which spares a copy."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content

    def write(place: Path) -> None:
        with place.open("wb") as file:
            file.writelines(data if isinstance(data, list) else [data])

    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which must not be replaced.
        write(path)
        return
    path = path.resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        write(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def is_complete(folder: Path) -> bool:
    return (folder / _COMPLETE).exists()


def mark_complete(folder: Path) -> None:
    (folder / _COMPLETE).touch()


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Make a folder in the cache afresh. It counts as complete only if the block ends well.

    It is filled in place, because environments and some formats record their own path.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    mark_complete(folder)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


class FolderKind(NamedTuple):
    """One of the folders that `feedrate cache` lists."""

    description: str
    is_ours: Callable[[Path], bool]
    default_limit: str | None = None


def _is_digest(path: Path) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", path.name))


def _is_conversion(path: Path) -> bool:
    """A conversion that `kill -9` interrupted has no marker, and is known by its name."""
    name = r"\.?[A-Za-z0-9-]+-[0-9a-f]{16}(\.removing)?"
    return is_complete(path) or (path.is_dir() and bool(re.fullmatch(name, path.name)))


KINDS = {
    "environments": FolderKind("peers that bench installed", is_complete),
    "converted": FolderKind("samples in each library's format", _is_conversion, "50GB"),
    "data": FolderKind("samples that bench generated or copied", is_complete),
    "catalogs": FolderKind("lists of samples", _is_digest, "2GB"),
    "tokens": FolderKind("tokenised text, and how it is packed", _is_digest),
    "tunings": FolderKind("remembered tunings", _is_digest),
}


def stored(kind: str, root: Path | None = None) -> list[Path]:
    folder = (root or cache_root()) / kind
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in found if not path.is_symlink() and KINDS[kind].is_ours(path)]


def size_of(path: Path) -> int:
    total = 0
    for file in files_in(path) if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def remove(path: Path) -> None:
    """Remove a file or a folder. A folder is renamed first, so that no half looks whole."""
    if path.is_dir():
        name = path.name.removeprefix(".").removesuffix(".removing")
        shutil.rmtree(path.rename(path.with_name(f".{name}.removing")))
    else:
        path.unlink(missing_ok=True)


def mark_used(path: Path) -> None:
    """Make a file or folder the last that `trim` would remove. It need not exist."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def size_limit(kind: str) -> float:
    variable = f"FEEDRATE_{kind.upper()}_SIZE"
    limit = os.environ.get(variable) or KINDS[kind].default_limit
    return parse_bytes(limit, variable) if limit else math.inf


def trim(kind: str, *, keep_since: float = math.inf) -> None:
    """Remove the least recently used entries of a folder until it is within its limit.

    The latest entry always stays, and so do all that were used at or after the time `keep_since`.
    """
    limit, entries = size_limit(kind), []
    for path in stored(kind):
        with contextlib.suppress(OSError):  # Another job may be trimming too.
            entries.append((path.stat().st_mtime, size_of(path), path))
    total = sum(size for _, size, _ in entries)
    for used_at, size, path in sorted(entries)[:-1]:
        if total <= limit or used_at >= keep_since:
            break
        with contextlib.suppress(OSError):
            remove(path)
        total -= size

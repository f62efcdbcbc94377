"""feedrate's own folder, and ways to write there that leave nothing half done."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from feedrate.errors import InputError

_COMPLETE = ".feedrate-complete"


def cache_root() -> Path:
    chosen = os.environ.get("FEEDRATE_CACHE_DIR")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("feedrate")
    )


def cache_folder(*parts: str) -> Path:
    """A folder in the cache, made if need be."""
    folder = cache_root().joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make {folder}: {error.strerror}. Set FEEDRATE_CACHE_DIR to another folder."
        ) from None
    return folder


def digest(*parts: object) -> str:
    """A short name for some values, whose reprs must be the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which must not be replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def is_complete(folder: Path) -> bool:
    return (folder / _COMPLETE).exists()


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
    (folder / _COMPLETE).touch()


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]

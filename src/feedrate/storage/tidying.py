"""What feedrate has stored in its own folder. Nothing counts that it did not write itself."""

import contextlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from feedrate.storage.cache import cache_root, files_in, is_complete


def _is_digest(path: Path) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", path.name))


KINDS: dict[str, tuple[str, Callable[[Path], bool]]] = {
    "environments": ("peers that bench installed", is_complete),
    "converted": ("samples in each library's format", is_complete),
    "data": ("generated and unpacked images, CIFAR-10", is_complete),
    "catalogs": ("lists of samples", _is_digest),
    "tunings": ("remembered tunings", _is_digest),
}


def stored(kind: str) -> list[Path]:
    folder = cache_root() / kind
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in found if not path.is_symlink() and KINDS[kind][1](path)]


def size_of(path: Path) -> int:
    total = 0
    for file in files_in(path) if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def remove(path: Path) -> None:
    """A folder first loses its name, so that an interruption leaves none that looks whole."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.removing")))
    else:
        path.unlink(missing_ok=True)

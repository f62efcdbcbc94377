"""From the paths that a manifest or a COCO file gives, to keys that exist."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence

from feedrate.storage.base import Storage

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")
_LOOKED_AT = 20  # Paths, to choose the folder that they start from.


class Spread:
    """A few paths from all over a list whose length is not known beforehand."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.paths: list[str] = []
        self._seen, self._every = 0, 1
        for path in paths:
            self.add(path)

    def add(self, path: str) -> None:
        if not self._seen % self._every:
            self.paths.append(path)
            if len(self.paths) == 2 * _LOOKED_AT:
                self.paths, self._every = self.paths[::2], 2 * self._every
        self._seen += 1


class PathFinder:
    """Paths may come from another system: with backslashes, another root or another letter case."""

    def __init__(
        self, storage: Storage, spread: Spread, paths: Iterable[str], bases: Sequence[str]
    ) -> None:
        """`bases` are the folders that relative paths may start from, the likeliest first."""
        self._storage = storage
        self._listings: dict[str, dict[str, list[str]]] = {}
        some = [_forward(path) for path in spread.paths]
        # An absolute path from another machine keeps only the part that lies in the data set.
        depth = max((path.count("/") for path in some if _ABSOLUTE.match(path)), default=0)
        choices = [(base, cut) for cut in range(min(depth, 64) + 1) for base in bases]
        storage.look_up(_key(path, *choice) for choice in choices for path in some)
        self._base, self._cut = max(
            choices, key=lambda choice: sum(self._find(path, *choice) is not None for path in some)
        )
        storage.look_up(_key(_forward(path), self._base, self._cut) for path in paths)

    def find(self, path: str) -> str | None:
        return self._find(_forward(path), self._base, self._cut)

    def expected(self, path: str) -> str:
        """Where a file was looked for."""
        return self._storage.locate(_key(_forward(path), self._base, self._cut))

    def _find(self, path: str, base: str, cut: int) -> str | None:
        key = _key(path, base, cut)
        if self._storage.size(key) is not None:
            return key
        found = "/" if key.startswith("/") else ""
        for part in key.strip("/").split("/"):
            names = [part] if part == ".." else self._listing(found).get(_folded(part), [])
            if part not in names and len(names) != 1:
                return None
            found = posixpath.join(found, part if part in names else names[0])
        return found if self._storage.size(found) is not None else None

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            try:
                folders, files = self._storage.entries(folder)
            except ValueError:
                return listing
            for name in folders + files:
                # In a locale that is not Unicode, names are listed as escaped bytes.
                readable = os.fsencode(name).decode("utf-8", "surrogateescape")
                listing.setdefault(_folded(readable), []).append(name)
        return self._listings[folder]


def _forward(path: str) -> str:
    return path.replace("\\", "/")


def _key(path: str, base: str, cut: int) -> str:
    if cut and _ABSOLUTE.match(path):
        path = path.split("/", cut)[-1]
    return posixpath.normpath(posixpath.join(base, path))


def _folded(name: str) -> str:
    """Windows ignores letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFKC", name).casefold()

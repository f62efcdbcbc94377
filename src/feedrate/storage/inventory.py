"""Lists a store's objects, and records the size and version in which each was first seen.

Later replies are compared with that record, so a dataset never mixes two versions of an object.
"""

import contextlib
import errno
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np
import xxhash

from feedrate.storage.base import Stamp
from feedrate.storage.request_pool import RequestPool
from feedrate.storage.stores.base import ListingPage, ObjectInfo, Store

_MIN_KEYS_TO_LIST = 32  # A page of a thousand keys costs about as much as this many HEADs.


def hash_text(text: str) -> int:
    """Hash a path or a version to 64 bits."""
    return xxhash.xxh3_64_intdigest(text.encode("utf-8", "surrogatepass"))


NO_VERSION = hash_text("")
"""The `Stamp.version` of an object whose server gives neither an ETag nor a date."""


class Inventory:
    """The known objects, by their paths in the store. A folder's path is empty or ends in "/"."""

    def __init__(self, store: Store, requests: RequestPool) -> None:
        self._store, self._requests = store, requests
        self._seen: dict[str, Stamp | None] = {}
        self._listings: dict[str, tuple[list[str], list[str]]] = {}
        self._frozen = np.empty((3, 0), np.uint64)
        """Three rows: the sorted hashes of the paths, the sizes, and the versions."""
        self.last_denial: OSError | None = None
        """The latest denial of access. A store that forbids listing says that for a missing key."""

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        if folder not in self._listings:
            self._listings[folder] = self._list(folder, deep=False)
        return self._listings[folder]

    def list_recursively(self, folder: str) -> list[str]:
        return self._list(folder, deep=True)[1]

    def stamp(self, path: str) -> Stamp | None:
        """Return an object's stamp, or None if it is missing. An unlisted one costs a request."""
        names, sizes, versions = self._frozen
        at = names.searchsorted(name := np.uint64(hash_text(path)))
        if at < len(names) and names[at] == name:
            return Stamp(int(sizes[at]), int(versions[at]))
        if not self._is_known(path):
            try:
                self._seen[path] = _stamp(self._requests.make(partial(self._store.head, path)))
            except (FileNotFoundError, PermissionError) as error:
                self.last_denial = error if isinstance(error, PermissionError) else self.last_denial
                self._seen[path] = None
        return self._seen.get(path)

    def prefetch_sizes(self, paths: Iterable[str]) -> None:
        """Look up many objects concurrently, and list their folder where that is cheaper."""

        def try_listing(folder: str) -> None:
            with contextlib.suppress(OSError):
                self.entries(folder)

        unknown = [path for path in dict.fromkeys(paths) if not self._is_known(path)]
        counts = Counter(map(_folder_of, unknown))
        self._requests.map(try_listing, (f for f, n in counts.items() if n >= _MIN_KEYS_TO_LIST))
        self._requests.map(self.stamp, (path for path in unknown if not self._is_known(path)))

    def freeze(self) -> None:
        """Move the records into arrays, which forked workers share without copying."""
        rows = [(hash_text(path), *stamp[:2]) for path, stamp in self._seen.items() if stamp]
        table = np.concatenate([self._frozen, np.array(rows, np.uint64).reshape(-1, 3).T], axis=1)
        self._frozen = np.ascontiguousarray(table[:, table[0].argsort(kind="stable")])
        self._seen, self._listings = {}, {}

    def _is_known(self, path: str) -> bool:
        return path in self._seen or _folder_of(path) in self._listings

    def _list(self, folder: str, *, deep: bool) -> tuple[list[str], list[str]]:
        folders, files = dict[str, None](), dict[str, ObjectInfo]()
        for page in self._pages(folder, deep):
            folders |= dict.fromkeys(page.folders)
            files |= page.files
        if not all(path.startswith(folder) for path in chain(folders, files)):
            raise OSError(errno.EIO, "the store lists objects of another folder")
        # Consoles and Hadoop mark a folder with an empty object.
        marked = {name[:-1] for name in folders} | set(
            map(posixpath.dirname, files if deep else ())
        )
        names = []
        for path, entry in files.items():
            if not path.endswith(("/", "_$folder$")) and (entry.size or path not in marked):
                self._seen[path] = self._seen.get(path) or _stamp(entry)
                names.append(path[len(folder) :])
        return [name[len(folder) : -1] for name in folders], names

    def _pages(self, folder: str, deep: bool) -> Iterator[ListingPage]:
        token, tokens = None, set[str]()
        while True:
            yield (page := self._requests.make(partial(self._store.page, folder, token, deep=deep)))
            if not (token := page.token):
                return
            if token in tokens:
                raise OSError(errno.EIO, "the store repeats a page, so its listing never ends")
            tokens.add(token)


def _stamp(entry: ObjectInfo) -> Stamp:
    return Stamp(entry.size, hash_text(entry.version))


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]

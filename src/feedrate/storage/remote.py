"""Files in an object store, as they were when each was first listed."""

import contextlib
import errno
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, BinaryIO

from feedrate.errors import InputError, Outage, RunError
from feedrate.storage.base import Stamp
from feedrate.storage.blocks import BlockReader
from feedrate.storage.counters import Counters
from feedrate.storage.inventory import Inventory, number_of
from feedrate.storage.joining import GAP_BYTES, Joined, Range, join
from feedrate.storage.requests import Requests, settle
from feedrate.storage.stores import open_store
from feedrate.storage.stores.base import TransientError
from feedrate.units import parse_count, parse_seconds

_CHANGED = "it has changed since the data set was opened. Open the data set again"


class RemoteStorage:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        rest = dict(options)
        timeout = parse_seconds(rest.pop("timeout", 20), "timeout")
        patience = parse_seconds(rest.pop("retry_for", 60), "retry_for", allow_zero=True)
        most = parse_count(str(rest.pop("max_requests", 128)), "max_requests", 1024)
        self.store, self.folder = open_store(url, rest, timeout)
        """`folder` is the root's path in the store."""
        self.counters = Counters()
        self.requests = Requests(self.counters, most, patience, timeout)
        self.inventory = Inventory(self.store, self.requests)

    def walk(
        self, prefix: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[str]:
        """The top folders are listed side by side, each with all that is below it."""
        folders, files = self.entries(prefix)
        lead = f"{prefix}/" if prefix else ""
        yield from (lead + name for name in files)
        tops = [f"{lead}{name}/" for name in folders if enter(lead + name)]
        entered = dict.fromkeys((top[:-1] for top in tops), True)

        def is_entered(folder: str) -> bool:
            known, parts = True, folder.split("/")
            for depth in range(lead.count("/") + 1, len(parts) + 1):
                if (above := "/".join(parts[:depth])) not in entered:
                    entered[above] = known and enter(above)
                known = entered[above]
            return known

        with self._doing("list", prefix):
            listed = self.requests.map(self.inventory.below, map(self._path, tops))
        for top, names in zip(tops, listed, strict=True):
            keys = (top + name for name in names)
            yield from (key for key in keys if is_entered(key.rpartition("/")[0]))

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        with self._doing("list", prefix):
            if prefix.startswith("/") or (path := self._path(prefix)).startswith(".."):
                raise FileNotFoundError(errno.ENOENT, "it lies outside the store")
            folders, files = self.inventory.entries(path and f"{path.removesuffix('/')}/")
        return list(filter(None, folders)), files

    def look_up(self, keys: Iterable[str]) -> None:
        with self._doing("read", ""):
            self.inventory.look_up(self._path(key) for key in keys if self._is_inside(key))

    def stamp(self, key: str) -> Stamp:
        return self._stamp(key) or Stamp()

    def size(self, key: str) -> int | None:
        return stamp.size if (stamp := self._stamp(key)) else None

    def locate(self, key: str) -> str:
        return self.store.url(self._path(key))

    def open(self, key: str) -> BinaryIO:
        blocks = BlockReader(self.stamp(key).size, lambda at, n: self.fetch([(key, at, n)])[0])
        return io.BufferedReader(blocks)

    def read(self, key: str) -> bytes:
        return self._get(key, 0, None)

    def read_ranges(self, ranges: Iterable[Range]) -> Iterator[bytes]:
        return (future.result() for future in self.fetch(list(ranges)))

    def fetch(
        self, ranges: Sequence[Range], *, gap: int = GAP_BYTES, urgent: bool = False
    ) -> list[Future[bytes]]:
        """Start to read. A future that is cancelled in time costs nothing."""
        futures = [Future[bytes]() for _ in ranges]

        def task(joined: Joined) -> None:
            whole = Future[bytes]()

            def part(start: int, size: int) -> bytes:
                if not whole.done():
                    settle(whole, partial(self._get, *joined[:3]))
                return whole.result()[start - joined.start : start - joined.start + size]

            for place in joined.places:
                settle(futures[place], partial(part, *ranges[place][1:]))

        self.requests.start((partial(task, each) for each in join(ranges, gap)), urgent=urgent)
        return futures

    def _get(self, key: str, start: int, end: int | None) -> bytes:
        path = self._path(key)
        if (stamp := self.inventory.stamp(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such object")
        if (size := min(stamp.size, stamp.size if end is None else end) - start) <= 0:
            return b""

        def request() -> bytes:
            data, version = self.store.get(path, None if size == stamp.size else (start, size))
            self.counters.add(fetched_bytes=len(data))
            if number_of(version) != stamp.version or len(data) > size:
                raise OSError(errno.ESTALE, _CHANGED)
            if len(data) < size:
                raise TransientError("the reply was cut short")
            return data

        return self.requests.make(request)

    def _stamp(self, key: str) -> Stamp | None:
        with self._doing("read", key):
            return self.inventory.stamp(self._path(key)) if self._is_inside(key) else None

    def _path(self, key: str) -> str:
        """An object's name may hold `//`, so only a key that leaves the root is normalised."""
        if key.partition("/")[0] not in (".", ".."):
            return self.folder + key
        path = posixpath.normpath(self.folder + key)
        return "" if path == "." else path

    def _is_inside(self, key: str) -> bool:
        path = self._path(key)
        return bool(path) and not key.startswith("/") and path.partition("/")[0] != ".."

    @contextlib.contextmanager
    def _doing(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = RunError if isinstance(error, Outage) else InputError
            raise kind(f"cannot {verb} {self.locate(key)}: {error.strerror}.") from None

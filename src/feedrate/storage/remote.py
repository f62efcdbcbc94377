"""A `Storage` over an object store, which serves each file as it was when it was first listed.

Ranges that lie close together are fetched in one request. Every reply is checked against the
`Inventory`, and the `RequestPool` provides the threads and the retries.

Two kinds of bytes would be fetched more than once, and go through a `SharedFolder` instead: a range
that several workers need, and the blocks of a file that had to be read in order to index it.
"""

import contextlib
import errno
import io
import logging
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from feedrate.storage.base import ByteRange, Stamp, storage_error
from feedrate.storage.inventory import NO_VERSION, Inventory, hash_text
from feedrate.storage.request_pool import RequestPool, resolve
from feedrate.storage.shared_folder import SharedFolder
from feedrate.storage.stores import open_store
from feedrate.storage.stores.base import MAX_REQUESTS, ObjectData, Repository, TransientError
from feedrate.storage.stores.replies import codecs_of, decode_content
from feedrate.storage.traffic import TrafficCounters
from feedrate.units import parse_bytes, parse_count, parse_seconds

MAX_GAP_BYTES = 8192  # It spans the headers and the label between two images in a tar file.
_MAX_REQUEST_BYTES = 4_000_000  # Past this, concurrent requests are faster than one.
_BLOCK_BYTES, _BLOCKS_AHEAD = 2**20, 8
_RETRY_SECONDS, _TEMP_BYTES = 60, 10_000_000_000
_CHANGED = "it has changed since the dataset was opened. Open the dataset again"
_NO_ROOM = (
    "Opening %s reads more than the temporary folder can keep, so the rest will be fetched again. "
    "To avoid that, raise the storage option temp_size, or set TMPDIR to a larger disk."
)
_PEEK_BYTES = 1_000_000  # This much more of a compressed object is enough to decode its start.


class RemoteStorage:
    """The objects under a URL. `options` are the user's `storage_options`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        rest = dict(options)
        timeout = parse_seconds(rest.pop("timeout", 20), "timeout")
        retry_for, temp_size = rest.pop("retry_for", None), rest.pop("temp_size", _TEMP_BYTES)
        temp_bytes = 0 if temp_size in (0, "0") else parse_bytes(temp_size, "temp_size")
        max_requests = parse_count(str(rest.pop("max_requests", 128)), "max_requests", MAX_REQUESTS)
        self.store, self.folder = open_store(url, rest, timeout)
        """`folder` is the root's path in the store."""
        repository = self.store if isinstance(self.store, Repository) else None
        if retry_for is None:
            retry_for = _RETRY_SECONDS + (repository.rate_window_seconds if repository else 0)
        retry_for = parse_seconds(retry_for, "retry_for", allow_zero=True)
        self.counters = TrafficCounters()
        self.requests = RequestPool(self.counters, max_requests, retry_for, timeout)
        self.inventory = Inventory(self.store, self.requests)
        if repository:
            with self._explaining_failures("open", ""):
                self.requests.make(repository.pin)
        self._shared = SharedFolder(self.locate(""), temp_bytes)
        self._opening = uuid.uuid4().hex
        self._warns_when_full = bool(temp_bytes)

    def walk(
        self, prefix: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[str]:
        """Yield the keys under a folder. Its subfolders are listed concurrently, each in full."""
        folders, files = self._entries(prefix)
        lead = f"{prefix}/" if prefix else ""
        yield from (lead + name for name in files)
        if "" in folders and not prefix:  # A key cannot begin with a slash.
            message = "Passing over the objects under %s/. To read them, open that address."
            logging.getLogger("feedrate").warning(message, self.locate(""))
        tops = [f"{lead}{name}/" for name in folders if lead + name and enter(lead + name)]
        entered = dict.fromkeys((top[:-1] for top in tops), True)

        def is_entered(folder: str) -> bool:
            known, parts = True, folder.split("/")
            for depth in range(lead.count("/") + 1, len(parts) + 1):
                if (above := "/".join(parts[:depth])) not in entered:
                    entered[above] = known and enter(above)
                known = entered[above]
            return known

        with self._explaining_failures("list", prefix):
            listed = self.requests.map(self.inventory.list_recursively, map(self._path, tops))
        for top, names in zip(tops, listed, strict=True):
            keys = (top + name for name in names)
            yield from (key for key in keys if is_entered(key.rpartition("/")[0]))

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        folders, files = self._entries(prefix)
        return list(filter(None, folders)), files

    def prefetch_sizes(self, keys: Iterable[str]) -> None:
        with self._explaining_failures("read", ""):
            self.inventory.prefetch_sizes(self._path(key) for key in keys if self._is_inside(key))

    def stamp(self, key: str) -> Stamp:
        return self._stamp(key) or Stamp()

    def size(self, key: str) -> int | None:
        return stamp.size if (stamp := self._stamp(key)) else None

    def locate(self, key: str) -> str:
        return self.store.url(self._path(key))

    def open(self, key: str, *, keep: bool = False) -> BinaryIO:
        def start(number: int) -> Future[bytes]:
            return self._start([partial(self._read_block, key, number, keep)], urgent=False)[0]

        return io.BufferedReader(_ReadAheadFile(self.stamp(key).size, start))

    def read(self, key: str) -> bytes:
        return self._get(key, 0, None)

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        return (future.result() for future in self.fetch(list(ranges)))

    def read_range(self, key: str, offset: int, size: int, *, shared: bool = False) -> bytes:
        """Read stored bytes in this thread, as a task of `requests` must. See `fetch`."""
        path, stamp = self._find(key)
        if offset >= (end := min(offset + size, stamp.size)):
            return b""

        def request() -> bytes:
            content = self._get_encoded(path, stamp, offset, end)
            if codecs_of(content.encoding, path):
                raise _not_in_parts(content)
            return content.data

        if not shared:
            return request()
        return self._shared.once(self._entry(path, stamp, offset, size), request)

    def read_shared(self, whole: ByteRange, at: int, size: int) -> bytes | None:
        """Return `size` bytes from `at` bytes into a `shared` range, or None if it is not held."""
        return self._shared.read(self._entry(*self._find(whole[0]), *whole[1:]), at, size)

    def fetch(
        self,
        ranges: Sequence[ByteRange],
        *,
        gap: int = MAX_GAP_BYTES,
        urgent: bool = False,
        shared: bool = False,
    ) -> list[Future[bytes]]:
        """Start to read ranges, and return a future for each. Cancelling one may save its request.

        Ranges at most `gap` bytes apart share a request, and `urgent` ones go to the front of the
        queue. The range from 0 to an object's size gives what `read` does: the decoded object,
        which is longer than the range if it is stored with a Content-Encoding.

        A `shared` range is a request of its own, made once for all the processes of this machine
        that ask for exactly that range while the temporary folder holds it.
        """
        if shared:
            reads = [partial(self.read_range, *each, shared=True) for each in ranges]
            return self._start(reads, urgent=urgent)
        futures = [Future[bytes]() for _ in ranges]

        def task(coalesced: CoalescedRange) -> None:
            whole = Future[bytes]()

            def part(start: int, size: int) -> bytes:
                if not whole.done():
                    resolve(whole, partial(self._get, *coalesced[:3]))
                if size == coalesced.end - coalesced.start:  # Decoding may have changed its length.
                    return whole.result()
                return whole.result()[start - coalesced.start : start - coalesced.start + size]

            for index in coalesced.indices:
                resolve(futures[index], partial(part, *ranges[index][1:]))

        self.requests.start((partial(task, each) for each in coalesce(ranges, gap)), urgent=urgent)
        return futures

    def _start(self, reads: Sequence[Callable[[], bytes]], *, urgent: bool) -> list[Future[bytes]]:
        futures = [Future[bytes]() for _ in reads]
        tasks = (partial(resolve, *pair) for pair in zip(futures, reads, strict=True))
        self.requests.start(tasks, urgent=urgent)
        return futures

    def _read_block(self, key: str, number: int, keep: bool) -> bytes:
        name = self._entry(*self._find(key), number)
        if (data := self._shared.read(name)) is None:
            data = self.read_range(key, number * _BLOCK_BYTES, _BLOCK_BYTES)
            # Shuffled reads are as likely to need one block as another, so none is evicted.
            if keep and not self._shared.write(name, data, evict=False) and self._warns_when_full:
                self._warns_when_full = False
                logging.getLogger("feedrate").warning(_NO_ROOM, self.locate(""))
        return data

    def _from_kept_blocks(self, path: str, stamp: Stamp, start: int, end: int) -> bytes | None:
        parts = []
        while start < end:
            number, inside = divmod(start, _BLOCK_BYTES)
            if not (
                part := self._shared.read(self._entry(path, stamp, number), inside, end - start)
            ):
                return None
            parts.append(part)
            start += len(part)
        return b"".join(parts)

    def _entry(self, path: str, stamp: Stamp, *part: int) -> tuple[object, ...]:
        """Name a part of an object. One without a version is trusted by this opening alone."""
        version = self._opening if stamp.version == NO_VERSION else stamp.version
        return path, stamp.size, version, *map(int, part)

    def _entries(self, prefix: str) -> tuple[list[str], list[str]]:
        """List a folder. An object whose name holds `//` makes a subfolder with an empty name."""
        with self._explaining_failures("list", prefix):
            if prefix.startswith("/") or (path := self._path(prefix)).startswith(".."):
                raise FileNotFoundError(errno.ENOENT, "it lies outside the store")
            return self.inventory.entries(path and f"{path.removesuffix('/')}/")

    def _find(self, key: str) -> tuple[str, Stamp]:
        path = self._path(key)
        if (stamp := self.inventory.stamp(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such object")
        return path, stamp

    def _get(self, key: str, start: int, end: int | None) -> bytes:
        path, stamp = self._find(key)
        end = stamp.size if end is None else end
        if start >= min(end, stamp.size):
            return b""
        is_part = end - start < stamp.size
        if is_part and (kept := self._from_kept_blocks(path, stamp, start, min(end, stamp.size))):
            return kept
        content = self._get_encoded(path, stamp, start, end)
        if not (content.encoding and (codecs := codecs_of(content.encoding, path))):
            return content.data
        if (start, end) == (0, stamp.size):
            return decode_content(content.data, codecs)
        if start == 0 and end <= _PEEK_BYTES:  # A look at its start, to tell its format.
            return decode_content(
                self._get_encoded(path, stamp, 0, end + _PEEK_BYTES).data, codecs, end
            )
        raise _not_in_parts(content)

    def _get_encoded(self, path: str, stamp: Stamp, start: int, end: int) -> ObjectData:
        """Fetch bytes as they are stored, and check that the object has not changed."""
        size = min(end, stamp.size) - start

        def request() -> ObjectData:
            content = self.store.get(path, None if size == stamp.size else (start, size))
            self.counters.add(fetched_bytes=len(content.data))
            resized = content.size not in (None, stamp.size) or len(content.data) > size
            is_other = content.version is not None and hash_text(content.version) != stamp.version
            if resized or is_other:
                raise OSError(errno.ESTALE, _CHANGED)
            if len(content.data) < size:
                raise TransientError("the reply was cut short")
            return content

        return self.requests.make(request)

    def _stamp(self, key: str) -> Stamp | None:
        with self._explaining_failures("read", key):
            return self.inventory.stamp(self._path(key)) if self._is_inside(key) else None

    def _path(self, key: str) -> str:
        """Return a key's path in the store. Names may hold `//`, so only `.` and `..` resolve."""
        if key.partition("/")[0] not in (".", ".."):
            return self.folder + key
        path = posixpath.normpath(self.folder + key)
        return "" if path == "." else path

    def _is_inside(self, key: str) -> bool:
        path = self._path(key)
        return bool(path) and not key.startswith("/") and path.partition("/")[0] != ".."

    @contextlib.contextmanager
    def _explaining_failures(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot {verb} {self.locate(key)}: {error.strerror or error}."
            raise storage_error(message, error) from None


def _not_in_parts(content: ObjectData) -> OSError:
    return OSError(
        errno.ENOTSUP,
        f"it is stored with Content-Encoding: {content.encoding}, so it cannot be read in parts. "
        "Upload shards and packs uncompressed",
    )


class CoalescedRange(NamedTuple):
    """One request, which covers several ranges."""

    key: str
    start: int
    end: int
    indices: list[int]
    """The positions of those ranges in the caller's list."""


def coalesce(ranges: Sequence[ByteRange], gap: int) -> list[CoalescedRange]:
    """Merge ranges that are at most `gap` apart, and order the requests by their first use."""
    coalesced: list[CoalescedRange] = []
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        key, start, size = ranges[index]
        last = coalesced[-1] if coalesced and coalesced[-1].key == key else None
        if last and start <= last.end + gap and start + size - last.start <= _MAX_REQUEST_BYTES:
            last.indices.append(index)
            coalesced[-1] = last._replace(end=max(last.end, start + size))
        else:
            coalesced.append(CoalescedRange(key, start, start + size, [index]))
    return sorted(coalesced, key=lambda each: min(each.indices))


class _ReadAheadFile(io.RawIOBase):
    """A remote file for sequential reading, which keeps the next few blocks in flight."""

    def __init__(self, size: int, fetch: Callable[[int], Future[bytes]]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._blocks: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        first, inside = divmod(self._position, _BLOCK_BYTES)
        wanted = range(first, min(first + _BLOCKS_AHEAD, -(-self._size // _BLOCK_BYTES)))
        for number in self._blocks.keys() - set(wanted):
            self._blocks.pop(number).cancel()
        for number in wanted:
            if number not in self._blocks:
                self._blocks[number] = self._fetch(number)
        data = self._blocks[first].result()[inside : inside + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

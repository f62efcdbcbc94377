"""Reads byte ranges of a table's files from a disk or a store, through the cache if there is one.

Which bytes a row needs is not known when a table is opened. The cache therefore holds the files
in blocks of one size, and not samples.
"""

import contextlib
import errno
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from feedrate.catalog.columnar.base import ReadAt
from feedrate.catalog.texts import offsets_of
from feedrate.storage.base import ByteRange, Storage
from feedrate.storage.cache import SampleCache
from feedrate.storage.local import LocalStorage
from feedrate.storage.per_process import per_process
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.request_pool import resolve
from feedrate.storage.traffic import TrafficCounters

BLOCK_BYTES = 2**16
Value = TypeVar("Value")
Content = bytes | Future[bytes]


class FileReader:
    """Reads some files as they were when it was made, and raises OSError if one has changed."""

    def __init__(self, storage: Storage, keys: Sequence[str]) -> None:
        self.remote = storage if isinstance(storage, RemoteStorage) else None
        # A format is given a storage that records its reads, which is of no use afterwards.
        self.storage: Storage = self.remote or LocalStorage(storage.locate(""))
        storage.prefetch_sizes(keys)
        self.stamps = {key: storage.stamp(key) for key in keys}
        self.counters = self.remote.counters if self.remote else None
        self._cache: SampleCache | None = None
        counts = (-(-stamp.size // BLOCK_BYTES) for stamp in self.stamps.values())
        self._first_blocks = dict(zip(keys, offsets_of(counts).tolist(), strict=False))

    def blocks(self) -> Any:
        """Return each block's file number, offset and size, as rows, to open a cache with."""
        rows = []
        for number, stamp in enumerate(self.stamps.values()):
            starts = np.arange(0, stamp.size, BLOCK_BYTES)
            sizes = np.minimum(stamp.size - starts, BLOCK_BYTES)
            rows.append(np.stack([np.full_like(starts, number), starts, sizes], axis=1))
        return np.concatenate(rows)

    def use_cache(self, cache: SampleCache) -> None:
        self._cache, self.counters = cache, self.counters or TrafficCounters()

    def fetch(
        self, ranges: Sequence[ByteRange], *, urgent: bool = True, shared: bool = False
    ) -> list[Content]:
        """Read ranges from a disk, or start to fetch them. Other workers need `shared` ones too."""
        if self._cache is None:
            return self._fetch(ranges, urgent, shared)
        assert self.counters
        blocks = [self._cached_blocks(self._cache, each) for each in ranges]
        gaps = {at: gap for at, each in enumerate(blocks) if (gap := _gap_in(each))}
        self.counters.add(hits=len(ranges) - len(gaps), misses=len(gaps))
        wanted = [self._range_of(ranges[at][0], gap) for at, gap in gaps.items()]
        fetched = dict(zip(gaps, self._fetch(wanted, urgent, shared), strict=True))
        return [
            when_done([fetched[at]], partial(self._fill, each, blocks[at], gaps[at]))
            if at in gaps
            else _cut(blocks[at], each)
            for at, each in enumerate(ranges)
        ]

    def read_shared(self, ranges: Sequence[ByteRange], offset: int, size: int) -> bytes | None:
        """Return a part of some shared ranges, if this machine still has it."""
        for each in ranges if self.remote and not self._cache else ():
            if self.remote and each[1] <= offset < each[1] + each[2]:
                return self.remote.read_shared(each, offset - each[1], size)
        return None

    def view(self, key: str, offset: int, size: int) -> pa.Buffer:
        """Return a range of a file on a disk without reading it. Call `check` before each use."""
        mapped = per_process(self, "mapped", dict[str, pa.Buffer])
        if key not in mapped:
            with pa.memory_map(self.storage.locate(key)) as file:
                mapped[key] = file.read_buffer()
        return mapped[key].slice(offset, size)

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[ReadAt]:
        """Yield a function for many small reads of one file, which passes by the cache."""
        if self.remote:
            yield partial(self.remote.read_range, key)
            return
        with open(self.storage.locate(key), "rb", buffering=0) as file:

            def read(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            try:
                yield read
            finally:
                self.check([key])

    def check(self, keys: Iterable[str]) -> None:
        """Raise OSError if a file on a disk has changed. A store's replies are checked anyway."""
        for key in keys:
            if not self.remote and self.storage.stamp(key) != self.stamps[key]:
                raise OSError(
                    errno.ESTALE,
                    "the file has changed since the dataset was opened. Open the dataset again",
                )

    def _fetch(self, ranges: Sequence[ByteRange], urgent: bool, shared: bool) -> list[Content]:
        if self.remote:  # Four bytes of length lie between two values.
            return [*self.remote.fetch(ranges, gap=64, urgent=urgent, shared=shared)]
        contents = list(self.storage.read_ranges(ranges))
        self.check({key for key, _, _ in ranges})  # After the read, so that no change is missed.
        if self.counters:
            self.counters.add(fetched_bytes=sum(map(len, contents)))
        return [*contents]

    def _cached_blocks(self, cache: SampleCache, wanted: ByteRange) -> dict[int, bytes | None]:
        key, offset, size = wanted
        numbers = range(offset // BLOCK_BYTES, -(-(offset + size) // BLOCK_BYTES) if size else 0)
        found = cache.get([self._first_blocks[key] + number for number in numbers])
        return dict(zip(numbers, found, strict=True))

    def _range_of(self, key: str, blocks: range) -> ByteRange:
        start = blocks.start * BLOCK_BYTES
        return key, start, min(blocks.stop * BLOCK_BYTES, self.stamps[key].size) - start

    def _fill(
        self, wanted: ByteRange, blocks: dict[int, bytes | None], gap: range, parts: list[bytes]
    ) -> bytes:
        assert self._cache
        new = {n: parts[0][at * BLOCK_BYTES : (at + 1) * BLOCK_BYTES] for at, n in enumerate(gap)}
        self._cache.put({self._first_blocks[wanted[0]] + n: block for n, block in new.items()})
        return _cut(blocks | new, wanted)


def result_of(content: Value | Future[Value]) -> Value:
    return content.result() if isinstance(content, Future) else content


def when_done(contents: Sequence[Any], work: Callable[[list[Any]], Value]) -> Future[Value]:
    """Return the future of `work` on some results. The thread that ends the last one does it."""
    outcome, lock = Future[Value](), threading.Lock()
    futures = [each for each in contents if isinstance(each, Future)]
    held, left = [contents], len(futures) + 1

    def count_down(_: object = None) -> None:
        nonlocal left
        with lock:
            left -= 1
            if left:
                return
        inputs = held.pop()  # A future keeps its callbacks, which must not keep it in turn.
        resolve(outcome, lambda: work([*map(result_of, inputs)]))

    for future in futures:
        future.add_done_callback(count_down)
    count_down()
    return outcome


def _gap_in(blocks: dict[int, bytes | None]) -> range:
    missing = [number for number, block in blocks.items() if block is None]
    return range(missing[0], missing[-1] + 1) if missing else range(0)


def _cut(blocks: dict[int, Any], wanted: ByteRange) -> bytes:
    start = wanted[1] % BLOCK_BYTES
    return b"".join(blocks.values())[start : start + wanted[2]]

"""Reads samples' bytes from a disk, an object store or a cache, ahead of need where it can."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import BinaryIO, cast

import numpy as np

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.texts import Integers
from feedrate.storage.cache import SampleCache
from feedrate.storage.lazy_file import LazyFile
from feedrate.storage.per_process import per_process
from feedrate.storage.read_ahead import ReadAheadBuffer, samples_ahead
from feedrate.storage.remote import MAX_GAP_BYTES, RemoteStorage
from feedrate.storage.traffic import TrafficCounters

_LARGEST_WHOLE, _LARGEST_CACHED_WHOLE = 4_000_000, 64_000_000


class SampleReader:
    """Reads the bytes of a catalog's rows, through the cache if there is one."""

    def __init__(self, catalog: Catalog, cache: SampleCache | None = None) -> None:
        self.catalog, self.cache = catalog, cache
        storage, spans = catalog.storage, catalog.spans
        self._remote = storage if isinstance(storage, RemoteStorage) else None
        self._cells = spans if spans and not spans.has_offsets else None
        """The samples, if they lie in a table, which fetches and holds them itself."""
        self.counters = (
            self._remote.counters if self._remote else TrafficCounters() if cache else None
        )
        self._slots: Integers | None = None
        """The row under which each row is cached, if that may be another."""
        self.samples_ahead = 0
        """How many samples early `read_ahead` should be called."""
        if self._remote:
            some = range(0, len(catalog), len(catalog) // 100 + 1)
            self.samples_ahead = samples_ahead(sum(map(self.size, some)) / len(some))
            # A request that spanned another batch's sample would have that fetched twice.
            self._gap = spans.widest_empty_gap(MAX_GAP_BYTES) if spans and not self._cells else 0

    def cache_each_file_once(self) -> None:
        """Let rows that name one file, such as its segments, share one entry of the cache."""
        if self.cache and self.catalog.lines is not None:
            self._slots = self.catalog.first_with_same_file(np.arange(len(self.catalog)))

    def read_ahead(self, rows: Sequence[int], *, now: bool = False) -> None:
        """Request rows from the store. Without `now`, stop where the buffer is full."""
        if self._remote and self._cells:
            self._cells.read_ahead([row for row, hit in self._cached(rows).items() if hit is None])
        elif self._remote:
            start = partial(self._start, self._remote, urgent=now)
            self._buffer().request(rows, self.size, start, now=now)

    def read(self, rows: Sequence[int]) -> Iterator[bytes]:
        if not self.counters:
            return self.catalog.read_many(rows)
        if self._remote and not self._cells:
            distinct = list(dict.fromkeys(rows))
            contents = self._buffer().use(distinct, partial(self.read_ahead, now=True))
            return self._deliver(rows, dict(zip(distinct, contents, strict=True)), self.counters)
        return self._deliver(rows, self._cached(rows), self.counters)

    def with_read_ahead(self, rows: Sequence[int]) -> Iterator[int]:
        """Yield the rows to a loop that reads each, and fetch later ones meanwhile."""
        step = self.samples_ahead // 2 + 1
        for place, row in enumerate(rows):
            if self._remote and place % step == 0:
                self.read_ahead([*map(int, rows[place + step * bool(place) : place + 2 * step])])
            yield int(row)

    def file(self, row: int) -> bytes:
        """Return a sample as the contents of a file."""
        (sample,) = self.read([row])
        return self.as_file(sample)

    def as_file(self, sample: bytes) -> bytes:
        """Turn a pack's record back into an image file. Other samples are files already."""
        if self.catalog.packed_medium != "image":
            return sample
        from feedrate.media.image.decoding import to_image_file

        return to_image_file(sample)

    def size(self, row: int) -> int:
        """Return the size of a sample's file. In a table it is only the usual size."""
        return self.catalog.byte_range(row)[2]

    def is_read_in_parts(self, row: int) -> bool:
        """Whether a file is too large to read whole for the sake of a part of it."""
        largest = _LARGEST_CACHED_WHOLE if self.cache else _LARGEST_WHOLE
        return not self._cells and self.size(row) > largest

    def open(self, row: int) -> BinaryIO:
        """Return a file that fetches only what is read from it. A table's cell comes whole."""
        if self._cells or not (size := self.size(row)):  # A missing file has no size either.
            return io.BytesIO(self.file(row))

        def fetch(offset: int, count: int) -> bytes:
            (data,) = self.catalog.read_parts(row, [(offset, count)])
            return data

        return cast(BinaryIO, LazyFile(size, fetch))

    def _buffer(self) -> ReadAheadBuffer[int]:
        return per_process(self, "held", ReadAheadBuffer[int])

    def _cached(self, rows: Sequence[int]) -> dict[int, bytes | None]:
        if not self.cache:
            return dict.fromkeys(rows)
        return dict(zip(rows, self.cache.get([*map(self._slot, rows)]), strict=True))

    def _slot(self, row: int) -> int:
        return row if self._slots is None else int(self._slots[row])

    def _start(
        self, remote: RemoteStorage, rows: list[int], urgent: bool
    ) -> list[bytes | Future[bytes]]:
        cached = self._cached(rows)
        missing = [self.catalog.byte_range(row) for row in rows if cached[row] is None]
        futures = iter(remote.fetch(missing, gap=self._gap, urgent=urgent))
        return [next(futures) if hit is None else hit for hit in cached.values()]

    def _deliver(
        self,
        rows: Sequence[int],
        contents: Mapping[int, bytes | Future[bytes] | None],
        counters: TrafficCounters,
    ) -> Iterator[bytes]:
        """Yield each row's bytes. The misses go into the cache together, before the last one."""
        missed: dict[int, bytes] = {}
        unrequested = self.catalog.read_many([row for row in rows if contents[row] is None])
        for left, row in zip(range(len(rows), 0, -1), rows, strict=True):
            started, content = time.perf_counter(), contents[row]
            is_hit = isinstance(content, bytes)
            if isinstance(content, bytes):
                sample = content
            else:
                sample = next(unrequested) if content is None else self._arrived(row, content)
                missed |= {self._slot(row): sample} if self.cache else {}
            if self.cache and missed and left == 1:
                self.cache.put(missed)
            waited = time.perf_counter() - started
            counters.add(hits=is_hit, misses=not is_hit, waited_seconds=waited)
            if not (is_hit or self._remote):  # A store counts its own bytes.
                counters.add(fetched_bytes=len(sample))
            yield sample

    def _arrived(self, row: int, pending: Future[bytes]) -> bytes:
        if self.catalog.spans:
            self.catalog.spans.check(row, pending.result())
        return pending.result()

"""Reads samples' bytes from a disk, an object store or a cache, ahead of need where it can."""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from feedrate.catalog.catalog import Catalog
from feedrate.errors import Outage
from feedrate.storage.base import ByteRange
from feedrate.storage.cache import SampleCache
from feedrate.storage.per_process import per_process
from feedrate.storage.remote import MAX_GAP_BYTES, RemoteStorage
from feedrate.storage.traffic import TrafficCounters

_AHEAD_BYTES, _MOST_AHEAD = 64_000_000, 1024
MOST_HELD_BYTES = 256_000_000
"""The most that one reader holds in one process, besides the current batch."""
_BYTES_PER_ENTRY = 2000  # The future and its lock.


class _BufferedSample(NamedTuple):
    request: int
    """The number of the `read_ahead` call that asked for it."""
    size: int
    content: bytes | Future[bytes]


class _ReadAheadBuffer:
    """The samples that one process has requested and not yet used, the oldest first."""

    def __init__(self) -> None:
        self.lock, self.rows = threading.RLock(), dict[int, _BufferedSample]()
        self.size_bytes = self.latest_used = 0
        self.requests = itertools.count(1)

    def take(self, row: int) -> _BufferedSample:
        pending = self.rows.pop(row)
        self.size_bytes -= pending.size
        return pending

    def has_room(self, size: int) -> bool:
        """Make room by dropping samples that were passed over, as after a `break`, if possible."""
        while self.size_bytes + size > MOST_HELD_BYTES:
            row = next(iter(self.rows), None)
            if row is None or self.rows[row].request >= self.latest_used:
                return False
            if isinstance(content := self.take(row).content, Future):
                content.cancel()
        return True


class SampleReader:
    """Reads the bytes of a catalog's rows, through the cache if there is one."""

    def __init__(self, catalog: Catalog, cache: SampleCache | None = None) -> None:
        self.catalog, self.cache = catalog, cache
        storage = catalog.storage
        self._remote = storage if isinstance(storage, RemoteStorage) else None
        self.counters = (
            self._remote.counters if self._remote else TrafficCounters() if cache else None
        )
        self.samples_ahead = 0
        """How many samples early `read_ahead` should be called."""
        if self._remote:
            some = range(0, len(catalog), len(catalog) // 100 + 1)
            usual = sum(self._range(row)[2] for row in some) / len(some)
            self.samples_ahead = int(min(_AHEAD_BYTES / (usual + 1) + 1, _MOST_AHEAD))
            # A request that spanned another batch's sample would have that fetched twice.
            self._gap = catalog.spans.widest_empty_gap(MAX_GAP_BYTES) if catalog.spans else 0

    def read_ahead(self, rows: Sequence[int], *, now: bool = False) -> None:
        """Request rows from the store. Without `now`, stop where the buffer is full."""
        if not self._remote:
            return
        with (buffer := per_process(self, "held", _ReadAheadBuffer)).lock:
            ranges, more = dict[int, ByteRange](), 0
            for row in rows:
                if row in buffer.rows and _failed_by_outage(buffer.rows[row].content):
                    buffer.take(row)  # It may be over by now.
                if row not in buffer.rows and row not in ranges:
                    more += (wanted := self._range(row))[2] + _BYTES_PER_ENTRY
                    if not (buffer.has_room(more) or now):
                        break
                    ranges[row] = wanted
            request = next(buffer.requests)
            for row, content in self._start(self._remote, ranges, now).items():
                buffer.rows[row] = _BufferedSample(
                    request, ranges[row][2] + _BYTES_PER_ENTRY, content
                )
                buffer.size_bytes += buffer.rows[row].size

    def read(self, rows: Sequence[int]) -> Iterator[bytes]:
        if not self.counters:
            return self.catalog.read_many(rows)
        if not self._remote:
            cached = self.cache.get(rows) if self.cache else ()
            return self._deliver(rows, dict(zip(rows, cached, strict=True)), self.counters)
        with (buffer := per_process(self, "held", _ReadAheadBuffer)).lock:
            self.read_ahead(rows, now=True)
            pending = {row: buffer.take(row) for row in dict.fromkeys(rows)}
            buffer.latest_used = max((each.request for each in pending.values()), default=0)
        return self._deliver(rows, {r: each.content for r, each in pending.items()}, self.counters)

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
        if not self.catalog.is_packed:
            return sample
        from feedrate.media.image.decoding import to_image_file

        return to_image_file(sample)

    def _range(self, row: int) -> ByteRange:
        if spans := self.catalog.spans:
            return spans.of(row)
        key = self.catalog.keys[row]
        return key, 0, self.catalog.storage.stamp(key).size

    def _start(
        self, remote: RemoteStorage, ranges: dict[int, ByteRange], urgent: bool
    ) -> dict[int, bytes | Future[bytes]]:
        if not ranges:
            return {}
        cached = zip(ranges, self.cache.get(list(ranges)), strict=True) if self.cache else ()
        hits = {row: sample for row, sample in cached if sample is not None}
        missing = [row for row in ranges if row not in hits]
        futures = remote.fetch([ranges[row] for row in missing], gap=self._gap, urgent=urgent)
        return {**hits, **dict(zip(missing, futures, strict=True))}

    def _deliver(
        self,
        rows: Sequence[int],
        contents: Mapping[int, bytes | Future[bytes] | None],
        counters: TrafficCounters,
    ) -> Iterator[bytes]:
        """Yield each row's bytes. The misses go into the cache together, before the last one."""
        missed: dict[int, bytes] = {}
        for left, row in zip(range(len(rows), 0, -1), rows, strict=True):
            started, content = time.perf_counter(), contents[row]
            is_hit = isinstance(content, bytes)
            if isinstance(content, bytes):
                sample = content
            else:
                sample = self._fetch(row, content, counters)
                missed |= {row: sample} if self.cache else {}
            if self.cache and missed and left == 1:
                self.cache.put(missed)
            waited = time.perf_counter() - started
            counters.add(hits=is_hit, misses=not is_hit, waited_seconds=waited)
            yield sample

    def _fetch(self, row: int, pending: Future[bytes] | None, counters: TrafficCounters) -> bytes:
        if pending is None:
            counters.add(fetched_bytes=len(sample := self.catalog.read(row)))
            return sample
        if self.catalog.spans:
            self.catalog.spans.check(row, pending.result())
        return pending.result()


def _failed_by_outage(content: bytes | Future[bytes]) -> bool:
    return isinstance(content, Future) and content.done() and type(content.exception()) is Outage

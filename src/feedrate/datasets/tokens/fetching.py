"""Fetches sequences from an object store, ahead of need and through the cache."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from feedrate.datasets.tokens.files import unreadable
from feedrate.storage.base import ByteRange
from feedrate.storage.cache import SampleCache
from feedrate.storage.per_process import per_process
from feedrate.storage.read_ahead import ReadAheadBuffer
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.request_pool import resolve

RangesOf = Callable[[Sequence[int]], list[list[ByteRange]]]
"""Returns the byte ranges of each of some sequences."""


class SequenceFetcher:
    """Fetches sequences of at most `size_bytes` each."""

    def __init__(
        self,
        storage: RemoteStorage,
        ranges_of: RangesOf,
        size_bytes: int,
        cache: SampleCache | None,
    ) -> None:
        self._storage, self._ranges_of, self._cache = storage, ranges_of, cache
        self.size_bytes = size_bytes

    def request(self, rows: Sequence[int], *, now: bool) -> None:
        """Start to fetch sequences. Without `now`, stop where the buffer is full."""
        start = partial(self._start, urgent=now)
        self._buffer().request(rows, lambda _: self.size_bytes, start, now=now)

    def read(self, rows: Sequence[int]) -> bytes:
        """Return the stored tokens of those sequences, one after another."""
        started, distinct = time.perf_counter(), list(dict.fromkeys(rows))
        contents = self._buffer().use(distinct, partial(self.request, now=True))
        held = dict(zip(distinct, contents, strict=True))
        missed = {row: each.result() for row, each in held.items() if isinstance(each, Future)}
        if self._cache:
            self._cache.put(missed)
        waited = time.perf_counter() - started
        self._storage.counters.add(
            hits=len(held) - len(missed), misses=len(missed), waited_seconds=waited
        )
        return b"".join(missed.get(row) or held[row] for row in rows)

    def _buffer(self) -> ReadAheadBuffer[int]:
        return per_process(self, "held", ReadAheadBuffer[int])

    def _start(self, rows: list[int], *, urgent: bool) -> list[bytes | Future[bytes]]:
        hits = self._cache.get(rows) if self._cache else [None] * len(rows)
        wanted = self._ranges_of([row for row, hit in zip(rows, hits, strict=True) if not hit])
        futures = iter(self._storage.fetch([r for each in wanted for r in each], urgent=urgent))
        started = (self._joined([(r[0], next(futures)) for r in each]) for each in wanted)
        return [hit or next(started) for hit in hits]

    def _joined(self, parts: list[tuple[str, Future[bytes]]]) -> Future[bytes]:
        """Return one future for a sequence, given each of its pieces' file and future."""
        whole = Future[bytes]()

        def result(key: str, part: Future[bytes]) -> bytes:
            try:
                return part.result()
            except OSError as error:
                raise unreadable(self._storage.locate(key), error) from None

        def go_on(_: object = None) -> None:
            if pending := next((part for _, part in parts if not part.done()), None):
                pending.add_done_callback(go_on)
            else:
                resolve(whole, lambda: b"".join(result(*each) for each in parts))

        go_on()
        return whole

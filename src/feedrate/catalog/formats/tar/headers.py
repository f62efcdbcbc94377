"""Reads a tar file in a store for its headers and sidecars, and as little else as pays.

Each header gives the place of the next, so following them costs a round trip for each member. To
overlap those, a stretch of the file is cut into segments, and a task for each finds its first
header by the checksum and follows the chain from there. The tasks only fetch: `tarfile` still
follows the one true chain, so a wrong guess costs requests, and never changes the result.

Where members are too small to be worth a request each, the file is read whole instead. The storage
keeps those bytes, and serves the samples from them.
"""

import bisect
import contextlib
import io
import tarfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from feedrate.catalog.formats.tar.archive import BLOCK, MAX_SIDECAR_BYTES, padded
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.stores.base import Span

_REQUEST_BYTES = 4096  # What a request is taken to cost. No shorter gap is skipped.
_MIN_SAVING = 5  # Skipping must cost this many times less than reading everything.
_MIN_EVIDENCE_BYTES = 4 * _REQUEST_BYTES
_WHOLE_BYTES = 8 * 2**20  # How far a file is read whole before the choice is made again.
_SMALL_FILE_BYTES = 256_000
_MAX_WINDOW_BYTES = 2**20
_MAX_SEGMENTS, _MIN_SEGMENT_MEMBERS, _MAX_SEGMENT_BYTES = 64, 32, 4_000_000
_MAX_SEARCH_MEMBERS = 8
_GROWTH = 64  # A stretch is at most this many times as long as what its estimates rest on.
_MAX_SPANS = 2048
_EXTENDED = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class _Window(NamedTuple):
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


@dataclass
class _Pattern:
    """How the file has been read of late."""

    passed: float = 0
    skipped: float = 0
    skips: float = 0

    @property
    def cost(self) -> float:
        return self.passed - self.skipped + _REQUEST_BYTES * self.skips

    @property
    def stride(self) -> int:
        """The distance from one skipped member to the next."""
        return int(self.passed / self.skips)

    @property
    def window(self) -> int:
        """A size that covers most of what lies between two skipped members."""
        return min(int(1.25 * (self.passed - self.skipped) / self.skips) + BLOCK, _MAX_WINDOW_BYTES)

    def fade(self) -> None:
        self.passed, self.skipped, self.skips = self.passed / 2, self.skipped / 2, self.skips / 2


class HeaderReader(io.RawIOBase):
    """A tar file in a store, for `read_archive`.

    Args:
        sidecars: The extensions of the members whose contents will be read.
        needed: The parts that will be read, in order, if an index file tells them.
        stop: Once it is set, the next request raises `CancelledError` instead.
    """

    def __init__(
        self,
        storage: RemoteStorage,
        key: str,
        sidecars: tuple[str, ...],
        needed: Sequence[Span],
        stop: threading.Event,
    ) -> None:
        self._storage, self._key, self._size = storage, key, storage.stamp(key).size
        self._sidecars, self._needed, self._stop = sidecars, needed, stop
        self._position = self._reached = 0
        self._pattern, self._windows = _Pattern(), list[_Window]()
        self._whole = storage.open(key, keep=True)
        self._whole_until = self._size if self._size <= _SMALL_FILE_BYTES else 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, min(self._position + size, self._size)
        if start >= end:
            return b""
        gap, parts = start - self._reached, []
        if has_skipped := gap >= _REQUEST_BYTES:
            self._pattern.skipped += gap
            self._pattern.skips += 1
        self._pattern.passed += max(end - self._reached, 0)
        self._reached = max(end, self._reached)
        while self._position < end:
            if not (part := self._held(self._position, end)):
                self._fetch(self._position, end, has_skipped=has_skipped)
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def _held(self, start: int, end: int) -> bytes:
        """Return as much of a range's beginning as is at hand."""
        if (number := self._windows_up_to(start)) and start < self._windows[number - 1].end:
            at, data = self._windows[number - 1]
            return data[start - at : end - at]
        if start >= self._whole_until:
            return b""
        self._whole.seek(start)
        return self._whole.read(end - start)

    def _fetch(self, start: int, end: int, *, has_skipped: bool) -> None:
        """Fetch the byte at `start`, and whatever will most likely be read after it."""
        if self._stop.is_set():
            raise CancelledError
        pattern, ahead = self._pattern, self._windows[self._windows_up_to(start) :]
        limit = ahead[0].start if ahead else self._size
        found: list[_Window] = []
        if pattern.cost >= _MIN_EVIDENCE_BYTES:
            if pattern.passed < _MIN_SAVING * pattern.cost:
                self._whole_until = start + _WHOLE_BYTES
                pattern.fade()
                return
            if self._needed:
                found = self._fetch_needed(start, limit)
            elif has_skipped:  # `tarfile` looks at the byte before a header, to see a cut.
                found = self._follow_headers(start + -start % BLOCK, limit)
        if not any(each.start <= start < each.end for each in found):
            size = min(max(end - start, 2 * _REQUEST_BYTES), limit - start)
            found.append(_Window(start, self._read(start, size)))
        self._windows = sorted(found + ahead)

    def _fetch_needed(self, start: int, limit: int) -> list[_Window]:
        first = bisect.bisect(self._needed, start, key=sum)
        spans = [each for each in self._needed[first : first + _MAX_SPANS] if each[0] < limit]
        ranges = [(self._key, max(at, start), at + size - max(at, start)) for at, size in spans]
        futures = self._storage.fetch(ranges, gap=_REQUEST_BYTES)
        return [
            _Window(at, each.result()) for (_, at, _), each in zip(ranges, futures, strict=True)
        ]

    def _follow_headers(self, start: int, limit: int) -> list[_Window]:
        stride, window = self._pattern.stride, self._pattern.window
        # A search reads about one member, which must not outweigh the segment's headers.
        length = padded(stride * max(_MIN_SEGMENT_MEMBERS, stride // _REQUEST_BYTES))
        count = _MAX_SEGMENTS if stride < _MAX_SEGMENT_BYTES else 1
        end = min(limit, start + count * length, _GROWTH * start)
        walk = partial(_Walk, self._read, self._sidecars, window, stride)
        found = self._storage.requests.map(
            lambda at: walk().through(at, min(at + length, end), is_header=at == start),
            range(start, end, length),
        )
        self._pattern.fade()
        return [each for windows in found for each in windows]

    def _read(self, offset: int, size: int) -> bytes:
        if self._stop.is_set():
            raise CancelledError
        return self._storage.read_range(self._key, offset, size)

    def _windows_up_to(self, offset: int) -> int:
        return bisect.bisect(self._windows, offset, key=lambda each: each.start)


class _Walk:
    """Fetches the headers and sidecars of one segment."""

    def __init__(
        self, read: Callable[[int, int], bytes], sidecars: tuple[str, ...], window: int, stride: int
    ) -> None:
        self._read, self._sidecars, self._window, self._stride = read, sidecars, window, stride
        self._windows: list[_Window] = []
        self._held_bytes = 0

    def through(self, start: int, end: int, *, is_header: bool) -> list[_Window]:
        """Follow the headers that begin in a range, or give up and leave the rest to the reader."""
        at = start if is_header else self._search(start, end)
        while at < end and self._held_bytes < _MAX_SEGMENT_BYTES:
            if (member := _header(self._cover(at - 1, at + BLOCK)[1:])) is None:
                at = self._search(at + BLOCK, end)  # An inner archive has ended.
                continue
            at, name = at + BLOCK, member.name.lower()
            is_read = member.type in _EXTENDED or name.endswith(self._sidecars)
            if is_read and member.size <= MAX_SIDECAR_BYTES:
                self._cover(at, at + member.size)
            at += 0 if name.endswith(".tar") else padded(member.size)
        return self._windows

    def _cover(self, start: int, end: int) -> bytes:
        """Return a range's bytes. A window that proves too short is doubled."""
        if not self._windows or start >= self._windows[-1].end + _REQUEST_BYTES:
            self._windows.append(_Window(start, b""))
        at, data = last = self._windows[-1]
        if end > last.end:
            size = max(end - last.end, min(len(data), _MAX_WINDOW_BYTES) or self._window)
            self._windows[-1] = _Window(at, data := data + self._read(last.end, size))
            self._held_bytes += size
        return data[start - at : end - at]

    def _search(self, start: int, end: int) -> int:
        """Return the offset of a range's first header, or `end` if none lies near its start."""
        step = padded(min(self._stride // 2 + 1, _MAX_WINDOW_BYTES))
        for at in range(start, min(end, start + _MAX_SEARCH_MEMBERS * self._stride), step):
            data = self._read(at - 1, min(step, end - at) + 1)
            for inside in range(1, len(data), BLOCK):
                if _header(data[inside : inside + BLOCK]):
                    kept = data[inside - 1 : inside + self._window]
                    self._windows.append(_Window(at + inside - 2, kept))
                    return at + inside - 1
        return end


def _header(block: bytes) -> tarfile.TarInfo | None:
    with contextlib.suppress(tarfile.HeaderError):
        if (member := tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")).size >= 0:
            return member
    return None

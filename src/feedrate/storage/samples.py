"""A cache of samples on a local disk. docs/cache.md has its rules and its format.

Each source has a data file of entries, one after another, and an index with a slot for each sample.
An entry is served only if it bears the sample's identity and its checksum holds, so readers take no
lock, and nothing that a crash leaves can do harm. Writers share one lock for the whole folder.
"""

import contextlib
import os
import shutil
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import filelock
import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.storage.cache_directory import FORMAT, HEADER, MARK, CacheDirectory, Header
from feedrate.storage.process import own

_ENTRY = struct.Struct("<QQ")  # The identity, and the checksum.
_WITH_LENGTH = 2**64 - 1
"""Inverts the identity of an entry that states its length, as a decoded object's must."""
_OFFSET_BITS = 48  # Of a slot, which holds an offset plus one. The lap is above them.
_LAPS = 2**16
_SPARE_BYTES = 1_000_000_000  # Of the disk, for everybody else.
_BACKOFF_SECONDS = 5.0  # After finding no room.
_OPENING_SECONDS = 300  # Another rank may be compacting a large file.
_WORTH_COMPACTING = 0.01


class Contents(NamedTuple):
    """What a source's samples are now. An identity changes with the version of its object."""

    identities: NDArray[np.uint64]
    sizes: NDArray[np.int64]


class SampleCache:
    def __init__(
        self, directory: CacheDirectory, name: str, source: str, contents: Contents, limit: float
    ) -> None:
        """`limit` is for the whole directory. Raises OSError if that cannot be written."""
        self.turns_over = False
        """Whether a new sample takes the place of the oldest, once there is no room."""
        self.limit, self._directory, self._contents = limit, directory, contents
        self._index, self._data = directory.files_of(name)
        self._fingerprint = xxhash.xxh3_64_intdigest(contents.identities.tobytes())
        directory.create()
        with directory.lock().acquire(timeout=_OPENING_SECONDS):
            self.is_usable = self._open(source.encode("utf-8", "backslashreplace"))

    def get(self, rows: Sequence[int]) -> list[bytes | None]:
        try:
            with open(self._index, "rb", 0) as index, open(self._data, "rb", 0) as data:
                found = [self._entry(index, data, row) for row in rows]
        except OSError:
            return [None] * len(rows)
        if (state := self._state()).touch_at < time.monotonic():
            state.touch_at = time.monotonic() + 60
            with contextlib.suppress(OSError):
                os.utime(self._index)
        return found

    def put(self, samples: Mapping[int, bytes]) -> int:
        """By row. Gives how many it then holds. No failure here may stop the reading."""
        state, kept = self._state(), 0
        if time.monotonic() < state.backoff_until:
            samples = {
                row: each for row, each in samples.items() if len(each) < state.refused_bytes
            }
        if not samples:
            return 0
        with state.lock:
            try:
                with (
                    state.file_lock.acquire(timeout=2, poll_interval=0.001),
                    self._files() as files,
                ):
                    for row, sample in samples.items():
                        if self._write(*files, row, sample):
                            kept += 1
                        else:
                            state.back_off(len(sample))
            except OSError:
                state.back_off(0)
        return kept

    def residents(self) -> NDArray[np.int64]:
        """The rows that it holds, the oldest first."""
        try:
            with open(self._index, "rb", 0) as index:
                header = Header.read(index)
                if header and header.fingerprint == self._fingerprint:
                    return _residents(index, header)[0]
        except OSError:
            pass
        return np.empty(0, np.int64)

    def _state(self) -> "_State":
        return own(self, "state", lambda: _State(self._directory.lock()))

    def _entry(self, index: BinaryIO, data: BinaryIO, row: int) -> bytes | None:
        index.seek(HEADER.size + 8 * row)
        if not (start := int.from_bytes(index.read(8), "little") % 2**_OFFSET_BITS):
            return None
        data.seek(start - 1)
        head, size = data.read(_ENTRY.size), int(self._contents.sizes[row])
        if int.from_bytes(head[:8], "little") == int(self._contents.identities[row]) ^ _WITH_LENGTH:
            size = _stated_length(data)
            head += size.to_bytes(8, "little")
        sample = data.read(size)
        return sample if head == self._head(row, sample) else None

    def _head(self, row: int, sample: bytes) -> bytes:
        identity = int(self._contents.identities[row])
        checksum = xxhash.xxh3_64_intdigest(sample, identity)
        if len(sample) == self._contents.sizes[row]:
            return _ENTRY.pack(identity, checksum)
        return _ENTRY.pack(identity ^ _WITH_LENGTH, checksum) + len(sample).to_bytes(8, "little")

    @contextlib.contextmanager
    def _files(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        with open(self._index, "r+b") as index, open(self._data, "r+b") as data:
            yield index, data

    def _write(self, index: BinaryIO, data: BinaryIO, row: int, sample: bytes) -> bool:
        header = Header.read(index)
        if not header or header.fingerprint != self._fingerprint:
            return False  # Another job has seen a newer state of the source.
        if self._entry(index, data, row) is not None:
            return True
        entry = self._head(row, sample) + sample
        length, start, lap = data.seek(0, os.SEEK_END), header.position, header.lap
        if not self.turns_over and lap:
            start, lap = length, lap - 1  # After the rest of the last lap, which is to stay.
        if not self._has_room(start + len(entry) - length):
            if not self.turns_over or len(entry) > length:
                return False
            data.truncate(start)
            start, lap = 0, lap % (_LAPS - 1) + 1
        data.seek(start)
        data.write(entry)
        data.flush()
        if lap == header.lap or not start:
            index.seek(0)
            index.write(header._replace(position=start + len(entry), lap=lap).pack())
        index.seek(HEADER.size + 8 * row)
        index.write((lap << _OFFSET_BITS | start + 1).to_bytes(8, "little"))
        return True

    def _has_room(self, more: int) -> bool:
        if more <= 0:
            return True
        disk = shutil.disk_usage(self._directory.folder)
        if disk.free - more < min(_SPARE_BYTES, disk.total / 20):
            return False
        return self._directory.make_room(self.limit - more, keep=self._index)

    def _open(self, source: bytes) -> bool:
        """Keep those entries of an earlier job that are still right, as far as the limit allows."""
        count = len(self._contents.sizes)
        for path in (self._index, self._data):
            path.touch()
        with self._files() as (index, data):
            header = Header.read(index)
            same = header is not None and header.fingerprint == self._fingerprint
            if same and self._directory.make_room(self.limit, keep=self._index):
                return True
            index_bytes = HEADER.size + 8 * count + len(source)
            self._directory.make_room(self.limit - index_bytes, keep=self._index)
            ours = sum(file.seek(0, os.SEEK_END) for file in (index, data))
            if (room := self.limit - index_bytes - (self._directory.used_bytes() - ours)) > 0:
                starts = _residents(index, header)[1] if header else np.empty(0, np.int64)
                index.truncate(0)  # So that a crash from here on leaves an empty cache.
                slots, end = self._carry_over(data, np.sort(starts), room)
                data.truncate(end)
                index.seek(HEADER.size)
                index.write(slots.tobytes() + source)
                index.seek(0)
                index.write(Header(MARK, FORMAT, self._fingerprint, count, end, 0).pack())
                return True
        if not same:
            self._directory.remove(self._index)
        return same  # Others fill the limit by themselves, so trimming this one would not help.

    def _carry_over(
        self, data: BinaryIO, starts: NDArray[np.int64], room: float
    ) -> tuple[NDArray[np.uint64], int]:
        identities, sizes = self._contents
        order, slots = identities.argsort(), np.zeros(len(sizes), "<u8")
        known, kept, live = identities[order], [], 0

        def row_of(identity: int) -> int | None:
            at = known.searchsorted(np.uint64(identity))
            return int(order[at]) if at < len(known) and int(known[at]) == identity else None

        for start in starts.tolist():
            data.seek(start)
            identity = int.from_bytes(data.read(_ENTRY.size)[:8], "little")
            if (row := row_of(identity)) is not None:
                size = _ENTRY.size + int(sizes[row])
            elif (row := row_of(identity ^ _WITH_LENGTH)) is not None:
                size = _ENTRY.size + 8 + _stated_length(data)
            else:
                continue
            if live + size <= room:
                kept.append((row, start, size))
                live += size
        last = max((start + size for _, start, size in kept), default=0)
        compact, end = last > min(room, live * (1 + _WORTH_COMPACTING)), 0
        for row, start, size in kept:
            if compact and start != end:
                data.seek(start)
                entry, start = data.read(size), end
                data.seek(start)
                data.write(entry)
            slots[row], end = start + 1, start + size
        return slots, end


class _State:
    def __init__(self, file_lock: filelock.BaseFileLock) -> None:
        self.lock, self.file_lock = threading.Lock(), file_lock
        self.backoff_until = self.touch_at = 0.0
        self.refused_bytes = 0

    def back_off(self, refused_bytes: int) -> None:
        """For a while, only smaller samples are tried."""
        self.backoff_until, self.refused_bytes = time.monotonic() + _BACKOFF_SECONDS, refused_bytes


def _stated_length(data: BinaryIO) -> int:
    """At most the file's length, since the entry may be damaged."""
    return min(int.from_bytes(data.read(8), "little"), os.fstat(data.fileno()).st_size)


def _residents(index: BinaryIO, header: Header) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Their rows and their offsets, the oldest first."""
    slots = header.slots(index)
    rows = np.flatnonzero(slots)
    laps = (slots[rows] >> np.uint64(_OFFSET_BITS)).astype(np.int64)
    starts = (slots[rows] % np.uint64(2**_OFFSET_BITS)).astype(np.int64) - 1
    is_new = laps == header.lap
    live = np.flatnonzero(is_new | ((laps == header.lap - 1) & (starts >= header.position)))
    live = live[np.lexsort((starts[live], is_new[live]))]
    return rows[live], starts[live]

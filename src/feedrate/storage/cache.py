"""The cache of samples on a local disk. docs/explanation/formats.md has its format.

A `CacheDirectory` holds any number of sources under one size limit. Each source is a `SampleCache`:
a data file of entries, one after another, and an index with a slot for each sample.

An entry is served only if it bears the sample's identity and its checksum matches. Readers
therefore take no lock, and whatever a crash leaves behind is harmless. Writers share one lock for
the whole directory.
"""

import contextlib
import os
import re
import shutil
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock
import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.storage.per_process import per_process
from feedrate.system.own_folder import SAMPLES_FOLDER, cache_root, make_private, make_root

_MAGIC, _FORMAT = b"FRSAMPLE", 1
_INDEX_HEADER = struct.Struct("<8s5Q")
_CACHE_FILE = re.compile(r"[0-9a-f]{16}\.(index|data)")
_UNUSED_SECONDS = 24 * 3600
_ENTRY = struct.Struct("<QQ")  # The identity, and the checksum.
_WITH_LENGTH = 2**64 - 1
"""XORed into an entry's identity if the entry states its length, as a decoded object's must."""
_OFFSET_BITS = 48  # A slot holds an offset plus one in these bits, and the lap above them.
_LAPS = 2**16
_SPARE_BYTES = 1_000_000_000  # This much of the disk is left free.
_BACKOFF_SECONDS = 5.0  # How long writing pauses after the cache was found full.
_OPENING_SECONDS = 300  # Another rank may be compacting a large file.
_MAX_WASTE = 0.01


class _IndexHeader(NamedTuple):
    """The start of an index file. A slot for each sample follows, and then the source's URL."""

    magic: bytes
    format: int
    fingerprint: int
    """A hash of all the samples' identities, which changes when the source does."""
    samples: int
    position: int
    """The offset in the data file at which the next entry goes."""
    lap: int
    """How often writing has wrapped around to the start of the data file."""

    @classmethod
    def read(cls, index: BinaryIO) -> "_IndexHeader | None":
        """Read the header, or return None if the index is damaged or has another format."""
        length = index.seek(0, os.SEEK_END)
        index.seek(0)
        header = cls(
            *_INDEX_HEADER.unpack(index.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\0"))
        )
        fits = _INDEX_HEADER.size + 8 * header.samples <= length and header.position < 2**47
        return header if header[:2] == (_MAGIC, _FORMAT) and fits and header.lap < 2**16 else None

    def pack(self) -> bytes:
        return _INDEX_HEADER.pack(*self)

    def slots(self, index: BinaryIO) -> NDArray[np.uint64]:
        index.seek(_INDEX_HEADER.size)
        content = index.read(8 * self.samples)
        return np.frombuffer(content, "<u8", len(content) // 8)


class CachedSource(NamedTuple):
    """A source in the cache, as `feedrate cache` lists it."""

    path: Path
    """The path of its index file."""
    source: str
    size_bytes: int
    used_at: float


@dataclass(frozen=True)
class CacheDirectory:
    """The folder that holds the cached samples of all sources."""

    folder: Path

    @classmethod
    def at(cls, cache_dir: str | os.PathLike[str] | None) -> "CacheDirectory":
        """Return the directory inside `cache_dir`, or inside feedrate's own folder.

        It is hidden, so that a dataset in the same folder does not take it for a class. On a disk
        that several users share, all but the first get a folder with their user id in its name.
        """
        above = cache_root() if cache_dir is None else Path(cache_dir).expanduser().absolute()
        usual = above / SAMPLES_FOLDER
        if not hasattr(os, "geteuid"):
            return cls(usual)
        with_id = usual.with_name(f"{usual.name}-{os.geteuid()}")
        is_taken = os.path.lexists(usual) and usual.lstat().st_uid != os.geteuid()
        return cls(with_id if is_taken or os.path.exists(with_id) else usual)

    def create(self) -> None:
        if self.folder.parent == cache_root():
            make_root()
        make_private(self.folder)

    def lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / "lock", thread_local=False)

    def files_of(self, name: str) -> tuple[Path, Path]:
        return self.folder / f"{name}.index", self.folder / f"{name}.data"

    def used_bytes(self) -> int:
        with os.scandir(self.folder) as found:
            return sum(each.stat().st_size for each in found if _CACHE_FILE.fullmatch(each.name))

    def sources(self) -> list[CachedSource]:
        """List the cached sources, the least recently used first."""
        found = []
        for path in self.folder.glob("*.index"):
            with contextlib.suppress(OSError), open(path, "rb") as index:
                if _CACHE_FILE.fullmatch(path.name):
                    header, status = _IndexHeader.read(index), path.stat()
                    index.seek(
                        _INDEX_HEADER.size + 8 * header.samples if header else status.st_size
                    )
                    source = index.read(4096).decode("utf-8", "replace") or "(unfinished)"
                    size = status.st_size + path.with_suffix(".data").stat().st_size
                    found.append(CachedSource(path, source, size, status.st_mtime))
        return sorted(found, key=lambda each: each.used_at)

    def make_room(self, max_bytes: float, *, keep: Path) -> bool:
        """Evict sources unused for a day until `max_bytes` is met, and return whether it is.

        The caller must hold the lock.
        """
        if self.used_bytes() <= max_bytes:
            return True
        for each in self.sources():
            if each.path != keep and each.used_at < time.time() - _UNUSED_SECONDS:
                self.remove(each.path)
                if self.used_bytes() <= max_bytes:
                    return True
        return False

    def remove(self, index: Path) -> None:
        index.with_suffix(".data").unlink(missing_ok=True)
        index.unlink(missing_ok=True)


class SampleVersions(NamedTuple):
    """The current state of a source's samples. An identity changes whenever its file does."""

    identities: NDArray[np.uint64]
    sizes: NDArray[np.int64]


class SampleCache:
    """The cached samples of one source, by their rows in its catalog."""

    def __init__(
        self,
        directory: CacheDirectory,
        name: str,
        source: str,
        versions: SampleVersions,
        limit: float,
    ) -> None:
        """Open the cache, or raise OSError. `limit` is in bytes, for the whole directory."""
        self.evicts_oldest = False
        """Whether a new sample replaces the oldest once the cache is full."""
        self.limit, self._directory, self._versions = limit, directory, versions
        self._index, self._data = directory.files_of(name)
        self._fingerprint = xxhash.xxh3_64_intdigest(versions.identities.tobytes())
        directory.create()
        with directory.lock().acquire(timeout=_OPENING_SECONDS):
            self.is_usable = self._open(source.encode("utf-8", "backslashreplace"))

    def get(self, rows: Sequence[int]) -> list[bytes | None]:
        """Return each row's sample, or None for a miss."""
        try:
            with open(self._index, "rb", 0) as index, open(self._data, "rb", 0) as data:
                found = [self._read_entry(index, data, row) for row in rows]
        except OSError:
            return [None] * len(rows)
        if (state := self._state()).touch_at < time.monotonic():
            state.touch_at = time.monotonic() + 60
            with contextlib.suppress(OSError):
                os.utime(self._index)
        return found

    def put(self, samples: Mapping[int, bytes]) -> int:
        """Store samples by row, and return how many are cached. Disk errors are ignored."""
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

    def cached_rows(self) -> NDArray[np.int64]:
        """Return the rows that are cached, the oldest first."""
        try:
            with open(self._index, "rb", 0) as index:
                header = _IndexHeader.read(index)
                if header and header.fingerprint == self._fingerprint:
                    return _live_entries(index, header)[0]
        except OSError:
            pass
        return np.empty(0, np.int64)

    def _state(self) -> "_ProcessState":
        return per_process(self, "state", lambda: _ProcessState(self._directory.lock()))

    def _read_entry(self, index: BinaryIO, data: BinaryIO, row: int) -> bytes | None:
        index.seek(_INDEX_HEADER.size + 8 * row)
        if not (start := int.from_bytes(index.read(8), "little") % 2**_OFFSET_BITS):
            return None
        data.seek(start - 1)
        head, size = data.read(_ENTRY.size), int(self._versions.sizes[row])
        if int.from_bytes(head[:8], "little") == int(self._versions.identities[row]) ^ _WITH_LENGTH:
            size = _stated_length(data)
            head += size.to_bytes(8, "little")
        sample = data.read(size)
        return sample if head == self._entry_header(row, sample) else None

    def _entry_header(self, row: int, sample: bytes) -> bytes:
        identity = int(self._versions.identities[row])
        checksum = xxhash.xxh3_64_intdigest(sample, identity)
        if len(sample) == self._versions.sizes[row]:
            return _ENTRY.pack(identity, checksum)
        return _ENTRY.pack(identity ^ _WITH_LENGTH, checksum) + len(sample).to_bytes(8, "little")

    @contextlib.contextmanager
    def _files(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        with open(self._index, "r+b") as index, open(self._data, "r+b") as data:
            yield index, data

    def _write(self, index: BinaryIO, data: BinaryIO, row: int, sample: bytes) -> bool:
        header = _IndexHeader.read(index)
        if not header or header.fingerprint != self._fingerprint:
            return False  # Another job has seen a newer state of the source.
        if self._read_entry(index, data, row) is not None:
            return True
        entry = self._entry_header(row, sample) + sample
        length, start, lap = data.seek(0, os.SEEK_END), header.position, header.lap
        if not self.evicts_oldest and lap:
            start, lap = length, lap - 1  # Append, to keep the rest of the last lap.
        if not self._has_room(start + len(entry) - length):
            if not self.evicts_oldest or len(entry) > length:
                return False
            data.truncate(start)
            start, lap = 0, lap % (_LAPS - 1) + 1
        data.seek(start)
        data.write(entry)
        data.flush()
        if lap == header.lap or not start:
            index.seek(0)
            index.write(header._replace(position=start + len(entry), lap=lap).pack())
        index.seek(_INDEX_HEADER.size + 8 * row)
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
        """Keep an earlier job's valid entries, up to the limit. Return whether there is a cache."""
        count = len(self._versions.sizes)
        for path in (self._index, self._data):
            path.touch()
        with self._files() as (index, data):
            header = _IndexHeader.read(index)
            same = header is not None and header.fingerprint == self._fingerprint
            if same and self._directory.make_room(self.limit, keep=self._index):
                return True
            index_bytes = _INDEX_HEADER.size + 8 * count + len(source)
            self._directory.make_room(self.limit - index_bytes, keep=self._index)
            ours = sum(file.seek(0, os.SEEK_END) for file in (index, data))
            if (room := self.limit - index_bytes - (self._directory.used_bytes() - ours)) > 0:
                starts = _live_entries(index, header)[1] if header else np.empty(0, np.int64)
                index.truncate(0)  # So that a crash from here on leaves an empty cache.
                slots, end = self._keep_valid_entries(data, np.sort(starts), room)
                data.truncate(end)
                index.seek(_INDEX_HEADER.size)
                index.write(slots.tobytes() + source)
                index.seek(0)
                index.write(_IndexHeader(_MAGIC, _FORMAT, self._fingerprint, count, end, 0).pack())
                return True
        if not same:
            self._directory.remove(self._index)
        return same  # Other sources fill the limit, so trimming this one would not help.

    def _keep_valid_entries(
        self, data: BinaryIO, starts: NDArray[np.int64], room: float
    ) -> tuple[NDArray[np.uint64], int]:
        """Compact the entries that still match a sample. Return the slots and the data's end."""
        identities, sizes = self._versions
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
        compact, end = last > min(room, live * (1 + _MAX_WASTE)), 0
        for row, start, size in kept:
            if compact and start != end:
                data.seek(start)
                entry, start = data.read(size), end
                data.seek(start)
                data.write(entry)
            slots[row], end = start + 1, start + size
        return slots, end


class _ProcessState:
    def __init__(self, file_lock: filelock.BaseFileLock) -> None:
        self.lock, self.file_lock = threading.Lock(), file_lock
        self.backoff_until = self.touch_at = 0.0
        self.refused_bytes = 0

    def back_off(self, refused_bytes: int) -> None:
        """Try only smaller samples for a while."""
        self.backoff_until, self.refused_bytes = time.monotonic() + _BACKOFF_SECONDS, refused_bytes


def _stated_length(data: BinaryIO) -> int:
    """Read an entry's length, capped at the file's size in case the entry is damaged."""
    return min(int.from_bytes(data.read(8), "little"), os.fstat(data.fileno()).st_size)


def _live_entries(
    index: BinaryIO, header: _IndexHeader
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the rows and offsets of the entries not yet overwritten, the oldest first."""
    slots = header.slots(index)
    rows = np.flatnonzero(slots)
    laps = (slots[rows] >> np.uint64(_OFFSET_BITS)).astype(np.int64)
    starts = (slots[rows] % np.uint64(2**_OFFSET_BITS)).astype(np.int64) - 1
    is_new = laps == header.lap
    live = np.flatnonzero(is_new | ((laps == header.lap - 1) & (starts >= header.position)))
    live = live[np.lexsort((starts[live], is_new[live]))]
    return rows[live], starts[live]

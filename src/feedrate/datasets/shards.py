"""Writes a pack's shards, each with a receipt that lets a later call keep it."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.catalog.catalog import Catalog, Integers
from feedrate.catalog.packs import shard_name
from feedrate.datasets.reading import Reader
from feedrate.errors import Outage, RunError
from feedrate.images.decoding import TILED
from feedrate.images.encoding import Record, encode
from feedrate.images.pillow import BadImage
from feedrate.storage import bundle
from feedrate.storage.cache import write_atomically

Loaded = tuple[Record, int] | str
"""A record and its source's size, or what is wrong with the source."""


@dataclass(frozen=True)
class Job:
    catalog: Catalog
    rows: Integers
    max_side: int | None
    raw: bool
    shard_bytes: int

    def digest(self, start: int, end: int) -> str:
        """Of all that some records follow from, short of reading their files."""
        catalog, digest = self.catalog, xxhash.xxh3_128(ascii((self.max_side, self.raw)).encode())
        for row in self.rows[start:end].tolist():
            key, *span = catalog.spans.of(row) if catalog.spans else (catalog.keys[row],)
            digest.update(ascii((key, span, tuple(catalog.storage.stamp(key)))).encode())
        return digest.hexdigest()

    def load(self, row: int, reader: Reader) -> Loaded:
        try:
            (file,) = reader.read([row])
            return encode(file, self.max_side, raw=self.raw), len(file)
        except Outage as error:
            raise RunError(f"cannot read {self.catalog.locate(row)}: {error.strerror}.") from None
        except (OSError, BadImage) as error:
            return f"{self.catalog.locate(row)!r}: {getattr(error, 'strerror', None) or error}"


@dataclass(frozen=True)
class Shard:
    """The arrays have a row for each sample from `start` on. That of a bad one has no size."""

    start: int
    digest: str
    tiled: int
    source_bytes: int
    problems: list[str]
    sizes: Integers
    checksums: NDArray[np.uint64]
    shrunk_by: NDArray[np.float32]

    @property
    def end(self) -> int:
        return self.start + len(self.sizes)


def receipt_of(folder: Path, number: int) -> Path:
    return folder / f"{shard_name(number)}.receipt"


def kept_shards(job: Job, folder: Path) -> list[Shard]:
    """Those from an earlier call, up to the first that is unfinished, damaged or out of date."""
    shards: list[Shard] = []
    with contextlib.suppress(OSError, bundle.Unreadable, TypeError):
        while True:
            facts, arrays = bundle.from_bytes(receipt_of(folder, len(shards)).read_bytes())
            shard, start = Shard(**{**facts, **arrays}), shards[-1].end if shards else 0
            whole = (folder / shard_name(len(shards))).stat().st_size == shard.sizes.sum()
            if not whole or (shard.start, shard.digest) != (start, job.digest(start, shard.end)):
                break
            shards.append(shard)
    return shards


@contextlib.contextmanager
def loading(job: Job, start: int, workers: int) -> Iterator[Iterator[Loaded]]:
    """In order. Threads will do, since the decoders and the kernels release the GIL."""

    def results() -> Iterator[Loaded]:
        ahead: deque[Future[Loaded]] = deque()
        for row in reader.in_turn(job.rows[start:].tolist()):
            ahead.append(pool.submit(job.load, row, reader))
            if len(ahead) > 4 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    pool, reader = ThreadPoolExecutor(workers), Reader(job.catalog)
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)


def write_shard(
    job: Job,
    folder: Path,
    number: int,
    start: int,
    loaded: Iterator[Loaded],
    on_sample: Callable[[str | None], None],
) -> Shard:
    """`on_sample` is told of each sample's problem, if it has one."""
    entries: list[tuple[int, int, tuple[float, float]]] = []
    facts: dict[str, Any] = {"start": start, "tiled": 0, "source_bytes": 0, "problems": []}
    receipt_of(folder, number).unlink(missing_ok=True)
    with open(folder / shard_name(number), "wb") as file:
        while file.tell() < job.shard_bytes and (each := next(loaded, None)):
            if isinstance(each, str):
                facts["problems"].append(each)
                entries.append((0, 0, (1, 1)))
            else:
                (data, shrunk_by), source_bytes = each
                file.write(data)
                entries.append((len(data), xxhash.xxh3_64_intdigest(data), shrunk_by))
                facts["tiled"] += data.startswith(TILED)
                facts["source_bytes"] += source_bytes
            on_sample(each if isinstance(each, str) else None)
        file.flush()
        os.fsync(file.fileno())
    facts["digest"] = job.digest(start, start + len(entries))
    sizes, checksums, shrunk = zip(*entries, strict=True)
    arrays: dict[str, Any] = {
        "sizes": np.array(sizes, np.int64),
        "checksums": np.array(checksums, np.uint64),
        "shrunk_by": np.array(shrunk, np.float32),
    }
    write_atomically(receipt_of(folder, number), bundle.to_bytes(facts, arrays))
    return Shard(**facts, **arrays)

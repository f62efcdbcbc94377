"""Writes a pack's shards, each with a receipt that lets a later call keep it."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.formats.pack import shard_name
from feedrate.catalog.targets import Detections, Targets
from feedrate.catalog.texts import Integers
from feedrate.datasets.reading import SampleReader
from feedrate.errors import InputError, Outage, RunError
from feedrate.media import jit
from feedrate.media.image.decoding import TILED_MAGIC
from feedrate.media.image.encoding import PackedImage, encode, encode_mask, kernels_for
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.storage import bundle
from feedrate.system.own_folder import write_atomically


class EncodedSample(NamedTuple):
    image: PackedImage
    mask: bytes
    source_bytes: int


EncodeOutcome = EncodedSample | str
"""A sample's records, or a message that says what is wrong with its files."""


@dataclass(frozen=True)
class PackJob:
    """The samples to pack, in their stored order, and the options."""

    targets: Targets
    rows: Integers
    max_side: int | None
    raw: bool
    shard_bytes: int

    @property
    def catalog(self) -> Catalog:
        return self.targets.catalog

    @property
    def files(self) -> list[Catalog]:
        """The catalog of the images, and that of the masks if there are any."""
        return [self.catalog, *filter(None, [self.catalog.masks])]

    def digest(self, start: int, end: int) -> str:
        """Hash all that some records follow from, without reading their files."""
        digest = xxhash.xxh3_128(ascii((self.max_side, self.raw)).encode())
        for row in self.rows[start:end].tolist():
            for catalog in self.files:
                key, *span = catalog.spans.of(row) if catalog.spans else (catalog.keys[row],)
                digest.update(ascii((key, span, tuple(catalog.storage.stamp(key)))).encode())
        return digest.hexdigest()

    def load(self, row: int, readers: list[SampleReader]) -> EncodeOutcome:
        reader = readers[0]
        try:
            (file,) = reader.read([row])
            image, mask, size = encode(file, self.max_side, raw=self.raw), b"", len(file)
            self._check_size(row, image)
            for reader in readers[1:]:
                (file,) = reader.read([row])
                mask, size = encode_mask(file, image.source_size, self.max_side), size + len(file)
            return EncodedSample(image, mask, size)
        except Outage as error:
            raise RunError(f"cannot read {reader.catalog.locate(row)}: {error.strerror}.") from None
        except InputError as error:
            return str(error)
        except (OSError, ImageDecodeError) as error:
            return f"{reader.catalog.locate(row)!r}: {getattr(error, 'strerror', None) or error}"

    def _check_size(self, row: int, image: PackedImage) -> None:
        """Check that the boxes fit the image, because that no longer shows once it is shrunk."""
        targets, size = self.targets, image.source_size
        if isinstance(targets, Detections):
            is_turned = image.orientation > 4 and targets.stated_size(row) == size[::-1]
            targets.in_pixels(row, size[::-1] if is_turned else size)


@dataclass(frozen=True)
class ShardReceipt:
    """What one finished shard holds.

    The arrays have a row for each sample from `start` on, and a bad sample has size 0. `sizes` and
    `checksums` have a column for the image's record, and one for the mask's.
    """

    start: int
    digest: str
    tiled: int
    source_bytes: int
    problems: list[str]
    sizes: Integers
    checksums: NDArray[np.uint64]
    source_sizes: Integers

    @property
    def end(self) -> int:
        return self.start + len(self.sizes)


def receipt_path(folder: Path, number: int) -> Path:
    return folder / f"{shard_name(number)}.receipt"


def finished_shards(job: PackJob, folder: Path) -> list[ShardReceipt]:
    """Return an earlier call's shards, up to the first that is unfinished, damaged or stale."""
    shards: list[ShardReceipt] = []
    with contextlib.suppress(OSError, bundle.BundleError, TypeError):
        while True:
            facts, arrays = bundle.from_bytes(receipt_path(folder, len(shards)).read_bytes())
            shard, start = ShardReceipt(**{**facts, **arrays}), shards[-1].end if shards else 0
            whole = (folder / shard_name(len(shards))).stat().st_size == shard.sizes.sum()
            if not whole or (shard.start, shard.digest) != (start, job.digest(start, shard.end)):
                break
            shards.append(shard)
    return shards


@contextlib.contextmanager
def encoded_samples(job: PackJob, start: int, workers: int) -> Iterator[Iterator[EncodeOutcome]]:
    """Encode the samples in order, on threads, since the decoders and kernels release the GIL."""

    def results() -> Iterator[EncodeOutcome]:
        ahead: deque[Future[EncodeOutcome]] = deque()
        rows = job.rows[start:].tolist()
        for row, *_ in zip(*(reader.with_read_ahead(rows) for reader in readers), strict=True):
            ahead.append(pool.submit(job.load, row, readers))
            if len(ahead) > 4 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    jit.load(*kernels_for(raw=job.raw))
    pool, readers = ThreadPoolExecutor(workers), list(map(SampleReader, job.files))
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)


def write_shard(
    job: PackJob,
    folder: Path,
    number: int,
    start: int,
    outcomes: Iterator[EncodeOutcome],
    on_sample: Callable[[str | None], None],
) -> ShardReceipt:
    """Write one shard and its receipt. `on_sample` gets each sample's problem, or None."""
    entries: list[tuple[Sequence[int], ...]] = []
    facts: dict[str, Any] = {"start": start, "tiled": 0, "source_bytes": 0, "problems": []}
    receipt_path(folder, number).unlink(missing_ok=True)
    with open(folder / shard_name(number), "wb") as file:
        while file.tell() < job.shard_bytes and (each := next(outcomes, None)):
            if isinstance(each, str):
                facts["problems"].append(each)
                entries.append(((0, 0),) * 3)
            else:
                records = each.image.data, each.mask
                file.writelines(records)
                checksums = [*map(xxhash.xxh3_64_intdigest, records)]
                entries.append(([*map(len, records)], checksums, each.image.source_size))
                facts["tiled"] += each.image.data.startswith(TILED_MAGIC)
                facts["source_bytes"] += each.source_bytes
            on_sample(each if isinstance(each, str) else None)
        file.flush()
        os.fsync(file.fileno())
    facts["digest"] = job.digest(start, start + len(entries))
    kinds = {"sizes": np.int64, "checksums": np.uint64, "source_sizes": np.int64}
    arrays: dict[str, Any] = {
        name: np.array(values, kinds[name])
        for name, values in zip(kinds, zip(*entries, strict=True), strict=True)
    }
    write_atomically(receipt_path(folder, number), bundle.to_bytes(facts, arrays))
    return ShardReceipt(**facts, **arrays)

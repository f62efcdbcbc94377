"""Writes a pack's shards, each with a receipt that lets a later call keep it."""

import contextlib
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import Lists, Numbers
from feedrate.catalog.formats.pack import shard_name
from feedrate.catalog.targets import Detections, Targets
from feedrate.catalog.texts import Integers
from feedrate.datasets.reading import SampleReader
from feedrate.errors import DecodeError, InputError, Outage, RunError
from feedrate.media.image.encoding import ImagePacker, encode_mask
from feedrate.media.packer import PackedFile, Packer
from feedrate.storage import bundle
from feedrate.system.own_folder import write_atomically


class EncodedSample(NamedTuple):
    file: PackedFile
    mask: bytes
    source_bytes: int


EncodeOutcome = EncodedSample | str
"""A sample's records, or a message that says what is wrong with its files."""


class _BadMask(DecodeError):
    """The mask is at fault, and not its image."""


@dataclass(frozen=True)
class SampleConverter:
    """Converts a sample's file, and its mask if it has one. It can be sent to another process."""

    packer: Packer

    def prepare(self) -> None:
        self.packer.prepare()

    def __call__(self, files: Sequence[bytes]) -> EncodedSample:
        record, mask = self.packer.encode(files[0]), b""
        if files[1:] and isinstance(self.packer, ImagePacker):
            width, height, _ = record.index.tolist()
            try:
                mask = encode_mask(files[1], (width, height), self.packer.max_side)
            except DecodeError as cause:
                raise _BadMask(*cause.args) from None
        return EncodedSample(record, mask, sum(map(len, files)))


@dataclass(frozen=True)
class PackJob:
    """The samples to pack, and how."""

    targets: Targets
    samples: Integers
    """The rows that the pack will have, in ascending order."""
    rows: Integers
    """The row that each record is made from, in the stored order."""
    records: Integers
    """Each sample's place in `rows`. Segments of one recording or video share a record."""
    medium: str
    index_version: int
    converter: SampleConverter
    shard_bytes: int

    @property
    def catalog(self) -> Catalog:
        return self.targets.catalog

    @property
    def files(self) -> list[Catalog]:
        """The catalog of the samples' files, and that of the masks if there are any."""
        return [self.catalog, *filter(None, [self.catalog.masks])]

    def digest(self, start: int, end: int) -> str:
        """Hash all that some records follow from, without reading their files."""
        digest = xxhash.xxh3_128(ascii(astuple(self.converter.packer)).encode())
        for row in self.rows[start:end].tolist():
            for catalog in self.files:
                key, *span = catalog.spans.of(row) if catalog.spans else (catalog.keys[row],)
                digest.update(ascii((key, span, tuple(catalog.storage.stamp(key)))).encode())
        return digest.hexdigest()

    def load(
        self,
        row: int,
        readers: list[SampleReader],
        convert: Callable[[Sequence[bytes]], EncodedSample] | None = None,
    ) -> EncodeOutcome:
        """Read a row's files and convert them, by default in this thread."""
        reader, files = readers[0], list[bytes]()
        try:
            for reader in readers:
                files += reader.read([row])
            sample = (convert or self.converter)(files)
            self._check_size(row, sample.file.index)
            return sample
        except Outage as error:
            raise RunError(f"cannot read {reader.catalog.locate(row)}: {error.strerror}.") from None
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"{reader.catalog.locate(row)!r}: {error.strerror or error}"
        except DecodeError as cause:
            return f"{self.files[isinstance(cause, _BadMask)].locate(row)!r}: {cause}"

    def _check_size(self, row: int, index: Integers) -> None:
        """Check that the boxes fit the image, because that no longer shows once it is shrunk."""
        if self.medium == "image" and isinstance(targets := self.targets, Detections):
            width, height, orientation = index.tolist()
            is_turned = orientation > 4 and targets.stated_size(row) == (height, width)
            targets.in_pixels(row, (height, width) if is_turned else (width, height))


@dataclass(frozen=True)
class ShardReceipt:
    """What one finished shard holds.

    The arrays have a row for each record from `start` on, and a bad file's has size 0. `sizes` and
    `checksums` have a column for the sample's record, and one for the mask's.
    """

    start: int
    digest: str
    totals: dict[str, float]
    source_bytes: int
    problems: list[str]
    sizes: Integers
    checksums: NDArray[np.uint64]
    index_offsets: Integers
    index_values: Integers

    @property
    def indexes(self) -> Lists:
        return Lists(self.index_offsets, Numbers(self.index_values))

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
def encoded_samples(
    job: PackJob, records: range, workers: int
) -> Iterator[Iterator[EncodeOutcome]]:
    """Encode the samples in order, on threads, since the decoders and kernels release the GIL."""

    def results() -> Iterator[EncodeOutcome]:
        ahead: deque[Future[EncodeOutcome]] = deque()
        rows = job.rows[records.start : records.stop].tolist()
        for row, *_ in zip(*(reader.with_read_ahead(rows) for reader in readers), strict=True):
            ahead.append(pool.submit(job.load, row, readers))
            if len(ahead) > 4 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    job.converter.prepare()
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
    receipt_path(folder, number).unlink(missing_ok=True)
    path = folder / shard_name(number)
    shard = write_records(path, start, outcomes, job.shard_bytes, on_sample)
    return keep_shard(job, folder, number, path, shard)


def keep_shard(
    job: PackJob, folder: Path, number: int, path: Path, shard: ShardReceipt
) -> ShardReceipt:
    """Make the records in `path` the shard of that number, and write its receipt."""
    receipt_path(folder, number).unlink(missing_ok=True)
    path.replace(folder / shard_name(number))
    shard = replace(shard, digest=job.digest(shard.start, shard.end))
    arrays = {name: each for name, each in vars(shard).items() if isinstance(each, np.ndarray)}
    facts = {name: each for name, each in vars(shard).items() if name not in arrays}
    write_atomically(receipt_path(folder, number), bundle.to_bytes(facts, arrays))
    return shard


def write_records(
    path: Path,
    start: int,
    outcomes: Iterator[EncodeOutcome],
    most_bytes: float = math.inf,
    on_sample: Callable[[str | None], None] = lambda _: None,
) -> ShardReceipt:
    """Write records until the file reaches a size. The receipt has no digest yet."""
    entries: list[tuple[Sequence[int], Sequence[int], Integers]] = []
    totals = defaultdict[str, float](float)
    facts: dict[str, Any] = {"start": start, "totals": totals, "source_bytes": 0, "problems": []}
    with open(path, "wb") as file:
        while file.tell() < most_bytes and (each := next(outcomes, None)):
            if isinstance(each, str):
                facts["problems"].append(each)
                entries.append(((0, 0), (0, 0), np.empty(0, np.int64)))
            else:
                records = each.file.data, each.mask
                file.writelines(records)
                checksums = [*map(xxhash.xxh3_64_intdigest, records)]
                entries.append(([*map(len, records)], checksums, each.file.index))
                for name, value in each.file.totals.items():
                    totals[name] += float(value)
                facts["source_bytes"] += each.source_bytes
            on_sample(each if isinstance(each, str) else None)
        file.flush()
        os.fsync(file.fileno())
    indexes = Lists.of_arrays([index for _, _, index in entries])
    arrays: dict[str, Any] = {
        "sizes": np.array([each[0] for each in entries], np.int64),
        "checksums": np.array([each[1] for each in entries], np.uint64),
        "index_offsets": indexes.offsets,
        "index_values": indexes.values,
    }
    return ShardReceipt(digest="", **facts, **arrays)

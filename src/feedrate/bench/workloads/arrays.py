"""What tokens and tables of numbers share: samples of a fixed size, in one flat file.

A sample is known by a 64-bit fingerprint of all of its values. So the user's own data is verified
value for value, and a sample that is shifted, cut or pieced together from two has no index.
"""

import hashlib
import math
import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.result import Fault
from feedrate.bench.workloads.arrow import ArrowWorkload
from feedrate.bench.workloads.base import DataSummary, WorkloadRequest
from feedrate.bench.workloads.verification import (
    BadBatchError,
    allowed_miscount,
    batch_ids,
    count_faults,
    joined_ids,
    step_faults,
    verify_ids,
)
from feedrate.errors import InputError
from feedrate.notices import Notice
from feedrate.system.own_folder import cache_folder, digest, filling, is_complete
from feedrate.units import format_bytes, format_count

if TYPE_CHECKING:
    import pyarrow as pa

Rows = NDArray[np.void]
"""Samples as they are stored: a structured array, with a field for each column."""

MAX_BYTES = 20_000_000_000
_DEFAULT_BYTES = 2_000_000_000
_PIECE_BYTES = 1 << 22
_MARKED_SAMPLES = 499  # A prime, so that a dropped last batch shows at any batch size.
_STRETCHES = 16


@dataclass(frozen=True)
class Column:
    """One array of each sample."""

    name: str
    dtype: str
    """Its type in the files."""
    delivered: str
    """Its type in a batch."""
    shape: tuple[int, ...] = ()
    """Empty for a single number, or else its length."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayWorkload(ArrowWorkload):
    """A workload of the kind "arrays". A batch is a dict with a tensor for each column.

    A batch may have further keys, which are not looked at.

    Example:
        ```python
        batch = data.from_rows(data.rows.take(indices))
        batch = data.from_records([data.record(index) for index in indices])
        ```
    """

    columns: tuple[Column, ...]
    file: str
    """The path of the samples, which lie one after another with no header."""
    fingerprints: NDArray[np.uint64]
    stretches: int = 0
    """Into how many equal parts the file is cut, which stand for classes under `--shuffle`."""

    @classmethod
    def of(
        cls,
        pieces: Iterable[Rows],
        columns: Sequence[Column],
        title: str,
        source_samples: int,
        notices: Sequence[Notice] = (),
        **fields: Any,
    ) -> Self:
        """Store the samples of an epoch in the cache, and return their workload."""
        summary = DataSummary(title, "", 0, source_samples, tuple(notices))
        return cls(**_stored(pieces, columns, summary), **fields)

    def with_rows(self, pieces: Iterable[Rows], columns: Sequence[Column]) -> Self:
        """Return this workload with other samples."""
        return replace(self, **_stored(pieces, columns, self.summary))

    @abstractmethod
    def generated(self, count: int) -> Self:
        """Return so many samples that are like these, and of which no two are equal."""

    # What an adapter uses.

    @cached_property
    def rows(self) -> Rows:
        """All samples, mapped into memory."""
        return np.asarray(np.memmap(self.file, row_type(self.columns), "r"))

    def __len__(self) -> int:
        return len(self.fingerprints)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {each.name: row[each.name].astype(each.delivered) for each in self.columns}

    def from_rows(self, rows: Rows) -> dict[str, Any]:
        """Make a batch of some of the `rows`."""
        return _as_tensors(_delivered(rows, self.columns))

    def write_rows(self, folder: Path) -> None:
        """Count `rows` as a conversion, unless the samples came as such a file."""
        if self.parquet:
            shutil.copy(self.file, folder)

    def record(self, index: int) -> bytes:
        """Return the bytes of a sample."""
        return self.rows[index : index + 1].tobytes()

    def from_records(self, records: Sequence[Any]) -> dict[str, Any]:
        """Make a batch of samples that `record` gave."""
        return self.from_rows(np.frombuffer(b"".join(records), self.rows.dtype))

    def to_arrow(self, indices: range) -> "pa.Table":
        import pyarrow as pa

        rows, arrays = self.rows[indices.start : indices.stop], {}
        for each in self.columns:
            flat = pa.array(rows[each.name].flatten())
            lists = each.shape and pa.FixedSizeListArray.from_arrays(flat, *each.shape)
            arrays[each.name] = lists if each.shape else flat
        return pa.table(arrays)

    def from_arrow(self, rows: "pa.Table | pa.RecordBatch") -> dict[str, Any]:
        arrays = {}
        for each in self.columns:
            column = rows[each.name]
            if chunks := getattr(column, "num_chunks", 0):
                column = column.chunk(0) if chunks == 1 else column.combine_chunks()
            values = (column.flatten() if each.shape else column).to_numpy(zero_copy_only=False)
            arrays[each.name] = values.reshape(-1, *each.shape).astype(each.delivered)
        return _as_tensors(arrays)

    @property
    def shuffle_buffer(self) -> int:
        return min(10_000, max(len(self) // 8, 2))

    # What the benchmark uses.

    def check_batch(self, batch: Any) -> None:
        import torch

        if not isinstance(batch, Mapping):
            raise BadBatchError("shape", f"a batch is a {type(batch).__name__}, not a dict")
        for each in self.columns:
            if (values := batch.get(each.name)) is None:
                raise BadBatchError("shape", f"a batch has no {each.name!r}")
            dtype = getattr(torch, each.delivered)
            if not isinstance(values, torch.Tensor) or values.dtype != dtype:
                found = f"{type(values).__name__} of {getattr(values, 'dtype', 'objects')}"
                raise BadBatchError("type", f"{each.name} is a {found}, not a Tensor of {dtype}")
            if values.shape != (wanted := (self.batch_length(batch), *each.shape)):
                message = f"{each.name} has the shape {tuple(values.shape)}, not {wanted}"
                raise BadBatchError("shape", message)

    def identify(self, batch: Any) -> Sequence[int]:
        """Return each sample's index. Equal samples all have that of the first."""
        found = _fingerprints({each.name: batch[each.name].cpu().numpy() for each in self.columns})
        known, first, _ = self._distinct
        places = np.searchsorted(known, found).clip(max=len(known) - 1)
        if strangers := np.count_nonzero(known[places] != found):
            message = f"{strangers} of a batch's {len(found)} samples are not the dataset's"
            raise BadBatchError("values", f"{message}: their values are changed or misaligned")
        return list(first[places].tolist())

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        if not self._has_copies:
            return verify_ids(loader, self)
        batches = batch_ids(loader, self)  # The order is verified on the marked samples.
        ids = joined_ids(self.all_ranks.gather(joined_ids(batches)))
        if faults := step_faults([len(batches)], self) or count_faults([len(ids)], self):
            return faults
        _, first, copies = self._distinct
        surplus = int((np.bincount(ids, minlength=len(self))[first] - copies).clip(0).sum())
        if surplus > allowed_miscount(self)[1]:
            return [Fault("duplicates", f"{surplus:,} samples come in the place of others")]
        return []

    def marked(self) -> Self | None:
        return self.generated(_MARKED_SAMPLES) if self._has_copies else None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.stretches)))

    def labels(self) -> NDArray[np.int64]:
        return np.arange(len(self), dtype=np.int64) * self.stretches // len(self)

    def sorted_by_class(self) -> Self:
        distinct = self.generated(len(self)) if self._has_copies else self
        return replace(distinct, stretches=_STRETCHES)

    def files(self) -> dict[str, str]:
        return {os.path.basename(self.file): self.file}

    def __getstate__(self) -> dict[str, Any]:
        return self.state()  # Without `rows`, of which a worker would be sent a copy.

    @cached_property
    def _distinct(self) -> tuple[NDArray[np.uint64], NDArray[np.intp], NDArray[np.intp]]:
        """The sorted fingerprints, the first sample with each, and how many samples have it."""
        return np.unique(self.fingerprints, return_index=True, return_counts=True)

    @property
    def _has_copies(self) -> bool:
        return len(self._distinct[0]) < len(self)


def row_type(columns: Sequence[Column]) -> np.dtype[np.void]:
    return np.dtype([(each.name, each.dtype, each.shape) for each in columns])


def pieces_of(count: int, columns: Sequence[Column]) -> list[slice]:
    """Cut the rows of an epoch into pieces that take little memory."""
    step = max(_PIECE_BYTES // row_type(columns).itemsize, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def epoch_length(
    request: WorkloadRequest, columns: Sequence[Column], usual: int, available: int | None = None
) -> int:
    """Return the samples in an epoch. Generated data has no number that is `available`."""
    row_bytes = row_type(columns).itemsize
    count = usual = max(min(usual, _DEFAULT_BYTES // row_bytes), 1)
    if request.samples is not None:
        count = max(available or 0, usual) if request.samples == math.inf else int(request.samples)
    if available and not request.repeat:
        count = min(count, available)
    if count * row_bytes > MAX_BYTES:
        raise InputError(
            f"an epoch of {count:,} samples takes {format_bytes(count * row_bytes)}, and each "
            f"library stores a copy. Lower --samples to {MAX_BYTES // row_bytes:,} or fewer."
        )
    return count


def sampling_notices(count: int, available: int, noun: str) -> list[Notice]:
    """Say if an epoch leaves out some of the user's samples, or repeats them."""
    source = format_count(available, noun)
    if count < available:
        remedy = "--samples takes more, or `all`."
        return [Notice("sampled", f"Took the first {count:,} of {source}.", remedy)]
    repeated = Notice("repeated", f"Repeated {source} to make an epoch of {count:,}.")
    return [repeated] * (count > available)


def first_rows(
    read: Callable[[int, int], Rows], count: int, available: int, columns: Sequence[Column]
) -> Iterator[Rows]:
    """Read an epoch from the start of a source, which begins again if it is too short."""
    if count > available:
        rows = read(0, available)
        for piece in pieces_of(count, columns):
            yield rows.take(np.arange(piece.start, piece.stop) % available)
    else:
        yield from (read(piece.start, piece.stop) for piece in pieces_of(count, columns))


def _stored(
    pieces: Iterable[Rows], columns: Sequence[Column], summary: DataSummary
) -> dict[str, Any]:
    """Write samples into the cache, unless it has them, and return the fields that name them."""
    found = []
    with tempfile.TemporaryFile(dir=cache_folder("data")) as pending:
        for rows in pieces:
            pending.write(rows.tobytes())
            found.append(_fingerprints(_delivered(rows, columns)))
        fingerprints, size = np.concatenate(found), pending.tell()
        content = digest(*columns, hashlib.sha256(fingerprints.data).digest())
        if not is_complete(folder := cache_folder("data") / f"rows-{content}"):
            with filling(folder), (folder / "rows.bin").open("wb") as file:
                pending.seek(0)
                shutil.copyfileobj(pending, file)
    return {
        "summary": replace(summary, content=content, size_bytes=size),
        "columns": tuple(columns),
        "file": str(folder / "rows.bin"),
        "fingerprints": fingerprints,
    }


def _delivered(rows: Rows, columns: Sequence[Column]) -> dict[str, NDArray[Any]]:
    return {each.name: rows[each.name].astype(each.delivered) for each in columns}


def _as_tensors(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    import torch

    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def _fingerprints(arrays: Mapping[str, NDArray[Any]]) -> NDArray[np.uint64]:
    """Sum the bits of each sample's values, with a random odd weight for each place."""
    sums = []
    for number, values in enumerate(arrays.values()):
        bits = values.reshape(len(values), -1).view(f"u{values.itemsize}")
        sums.append(bits.astype(np.uint64, copy=False) @ _weights(number, bits.shape[1]))
    return np.asarray(np.sum(sums, axis=0, dtype=np.uint64))


@cache
def _weights(seed: int, count: int) -> NDArray[np.uint64]:
    # Unlike a Generator's, this stream is the same in every version of NumPy that a peer may have.
    return np.random.PCG64(seed).random_raw(count) | np.uint64(1)

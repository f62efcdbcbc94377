"""Token files: where in each the tokens lie, and of which type they are.

Opening reads headers only. A file's format follows from its content, since some `.npy` files in
the wild have no header, and some `.bin` files have one.
"""

import io
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from feedrate.datasets.tokens import megatron
from feedrate.datasets.tokens.megatron import DocumentIndex
from feedrate.errors import InputError, Outage, redact
from feedrate.storage.base import ByteRange, Storage, storage_error
from feedrate.storage.location import unpinned
from feedrate.system.own_folder import digest

DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_HEAD_BYTES = 1024
_LLM_C = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
"""How llm.c's files begin. The number of tokens follows, in a header of 1,024 bytes."""


class TokenFile(NamedTuple):
    key: str
    offset: int
    """Where its first token lies, in bytes."""
    tokens: int
    dtype: np.dtype[Any]
    index: DocumentIndex | None = None  # type: ignore[assignment]

    @property
    def size_bytes(self) -> int:
        return self.offset + self.tokens * self.dtype.itemsize

    def byte_range(self, start: int, count: int) -> ByteRange:
        return self.key, self.offset + start * self.dtype.itemsize, count * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class TokenFiles:
    """Files of one type, whose tokens count as one run. None is empty."""

    storage: Storage
    name: str
    """The source, for messages."""
    files: tuple[TokenFile, ...]
    end_token: int | None = None
    uses_index: bool = False
    """Whether each file's index says where documents start. If not, `end_token` does."""
    vocabulary_size: int | None = None
    has_masks: bool = False
    """Whether the tokens that get no label are stored as their bitwise complement."""

    def __post_init__(self) -> None:
        if not self.files:
            raise InputError(f"{self.name} holds no tokens.")
        first = self.files[0]
        if other := next((each for each in self.files if each.dtype != first.dtype), None):
            raise InputError(
                f"{self.locate(first)} holds {first.dtype}, but {self.locate(other)} holds "
                f"{other.dtype}. Give each type its own dataset, and pass those to feedrate.mix."
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.files[0].dtype

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The number of tokens before each file, and at the end of all."""
        return np.cumsum([0, *(each.tokens for each in self.files)], dtype=np.int64)

    @property
    def tokens(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def versions(self) -> str:
        """A digest that changes when any of the files does, or how it is read."""
        keys = [key for each in self.files for key in (each.key, each.index and each.index.key)]
        stamps = [(unpinned(self.storage.locate(k)), self.storage.stamp(k)) for k in keys if k]
        return digest(stamps, self.dtype.name)

    def locate(self, file: TokenFile) -> str:
        return self.storage.locate(file.key)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return a slice of all the tokens, as they are stored."""
        first, last = self.starts.searchsorted([start, stop], "right") - 1
        ranges = []
        for file, before in zip(self.files[first : last + 1], self.starts[first:], strict=False):
            begin, end = max(start - int(before), 0), min(stop - int(before), file.tokens)
            ranges.append(file.byte_range(begin, end - begin))
        return np.frombuffer(b"".join(read_exactly(self.storage, ranges)), self.dtype)


def parse_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Parse the option `dtype`: a name, or a type of NumPy's or torch's."""
    if dtype is None:
        return None
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f'dtype must be a type of whole numbers, such as "uint16": {dtype!r}')
    return np.dtype(name)


def inspect_files(
    storage: Storage, keys: list[str], dtype: np.dtype[Any] | None
) -> tuple[TokenFile, ...]:
    """Read the files' headers and check their sizes. Empty files are left out."""
    indexes = _indexes(storage, keys)
    bare = [key for key in keys if key not in indexes]
    heads = [(key, 0, min(_HEAD_BYTES, _size(storage, key))) for key in bare]
    found = {
        key: _by_header(storage, key, head, dtype)
        for key, head in zip(bare, read_exactly(storage, heads), strict=True)
    }
    ends = read_exactly(storage, [r for each in indexes.values() for r in each.last_sequence])
    for key, index in indexes.items():
        tokens = index.data_bytes(next(ends), next(ends)) // index.dtype.itemsize
        found[key] = TokenFile(key, 0, tokens, index.dtype, index)
    for file in found.values():
        place, size = storage.locate(file.key), _size(storage, file.key)
        stated_by = file.index.name if file.index else "its header"
        if size != file.size_bytes:
            raise InputError(
                f"{place} is damaged or cut short: it has {size:,} bytes, and {stated_by} says "
                f"{file.size_bytes:,}. Copy or write it again."
            )
        if dtype is not None and file.dtype != dtype:
            raise InputError(
                f"dtype={dtype.name!r} does not fit {place}: {stated_by} says {file.dtype}. Leave "
                "dtype out."
            )
    return tuple(found[key] for key in keys if found[key].tokens)


def read_exactly(storage: Storage, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
    """Read ranges, and name the file if that fails or if it has become shorter."""
    contents = storage.read_ranges(ranges := list(ranges))
    for key, _, size in ranges:
        try:
            content = next(contents)
        except OSError as error:
            raise unreadable(storage.locate(key), error) from None
        if len(content) != size:
            raise changed(storage.locate(key))
        yield content


def unreadable(place: str, error: Exception) -> Exception:
    """Return the error to raise. An outage keeps its type, so that no sample is skipped for it."""
    message = f"cannot read {place}: {str(getattr(error, 'strerror', None) or error).rstrip('.')}."
    return Outage(redact(message)) if isinstance(error, Outage) else storage_error(message, error)


def changed(place: str) -> InputError:
    return InputError(f"{place} has changed since the dataset was opened. Open the dataset again.")


def _size(storage: Storage, key: str) -> int:
    if (size := storage.size(key)) is None:
        raise InputError(f"{storage.locate(key)} is missing.")
    return size


def _indexes(storage: Storage, keys: list[str]) -> dict[str, DocumentIndex]:
    """Return the headers of the index files, by the keys of the files that have one."""
    beside = {key: f"{key.removesuffix('.bin')}.idx" for key in keys if key.endswith(".bin")}
    storage.prefetch_sizes([*keys, *beside.values()])
    sizes = {key: size for key, name in beside.items() if (size := storage.size(name)) is not None}
    ranges = [(beside[key], 0, min(megatron.HEADER.size, size)) for key, size in sizes.items()]
    return {
        key: DocumentIndex.parse(beside[key], storage.locate(beside[key]), head, sizes[key])
        for key, head in zip(sizes, read_exactly(storage, ranges), strict=True)
    }


def _by_header(storage: Storage, key: str, head: bytes, dtype: np.dtype[Any] | None) -> TokenFile:
    place, size = storage.locate(key), _size(storage, key)
    if head.startswith(npy.MAGIC_PREFIX):
        return _npy_file(key, place, head)
    if stated := _LLM_C.get(head[:8]):
        return TokenFile(key, _HEAD_BYTES, int.from_bytes(head[8:12], "little"), np.dtype(stated))
    if dtype is None:
        raise InputError(
            f"{place} has no header and no .idx file, so nothing says how wide its tokens are. "
            'Pass the type that it was written with, such as dtype="uint16" or dtype="uint32".'
        )
    if size % dtype.itemsize:
        raise InputError(
            f"{place} has {size:,} bytes, which is no whole number of {dtype} tokens. It is cut "
            "short, or needs another dtype."
        )
    return TokenFile(key, 0, size // dtype.itemsize, dtype)


def _npy_file(key: str, place: str, head: bytes) -> TokenFile:
    file = io.BytesIO(head)
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(file)
    except Exception as error:  # NumPy's parser raises whatever Python's tokenizer does.
        raise InputError(f"{place} has a damaged header: {error}") from None
    if dtype.name not in DTYPES or not dtype.isnative or (is_by_column and len(shape) > 1):
        raise InputError(
            f"{place} holds {dtype}{' in Fortran order' * is_by_column}. Tokens must be "
            "little-endian whole numbers, in C order."
        )
    return TokenFile(key, file.tell(), math.prod(shape), dtype)

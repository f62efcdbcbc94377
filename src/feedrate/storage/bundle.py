"""The bundle format: JSON facts and plain arrays in one file, with a version and a checksum.

A pack's index and a cached catalog are bundles. docs/explanation/formats.md has the layout.
"""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

_MAGIC = b"FEEDRATE"
_PREAMBLE = struct.Struct("<8sQQ")
_DTYPES = ("|u1", "<i4", "<i8", "<u8", "<f4")

Arrays = Mapping[str, NDArray[Any]]
Parts = list[bytes | memoryview]


class BundleError(Exception):
    """A bundle cannot be read. The message completes the sentence "The file ..."."""


class _BundleHeader(msgspec.Struct):
    facts: dict[str, Any]
    arrays: dict[str, tuple[str, list[int]]]


def to_bytes(facts: Mapping[str, Any], arrays: Arrays, version: int = 1) -> bytes:
    return b"".join(to_parts(facts, arrays, version))


def to_parts(facts: Mapping[str, Any], arrays: Arrays, version: int) -> Parts:
    """Serialise a bundle as a list of buffers, without copying the arrays."""
    little = {
        name: np.ascontiguousarray(a, a.dtype.newbyteorder("<")) for name, a in arrays.items()
    }
    shapes = {name: (each.dtype.str, each.shape) for name, each in little.items()}
    header = json.dumps({"facts": facts, "arrays": shapes}).encode()
    views = (each.reshape(-1).view(np.uint8).data for each in little.values())
    parts: Parts = [len(header).to_bytes(8, "little"), header, *views]
    body, checksum = [p for part in parts for p in (part, bytes(-len(part) % 8))], xxhash.xxh3_64()
    for part in body:
        checksum.update(part)
    return [_PREAMBLE.pack(_MAGIC, version, checksum.intdigest()), *body]


def version_of(file: bytes) -> int:
    """Return the version of a file that `from_bytes` has accepted."""
    return int(_PREAMBLE.unpack_from(file)[1])


def from_bytes(file: bytes, newest: int = 1) -> tuple[dict[str, Any], Arrays]:
    """Parse a bundle of a version up to `newest`. The arrays are views of `file`."""
    if len(file) < _PREAMBLE.size or not file.startswith(_MAGIC):
        raise BundleError("is cut short, or is not feedrate's")
    _, version, checksum = _PREAMBLE.unpack_from(file)
    body = memoryview(file)[_PREAMBLE.size :]
    if xxhash.xxh3_64_intdigest(body) != checksum:
        raise BundleError("is damaged or cut short")
    if not 1 <= version <= newest:
        raise BundleError(f"has format {version}, which needs a newer feedrate")
    try:
        end = 8 + int.from_bytes(body[:8], "little")
        # msgspec's parser refuses the lone surrogates that a file name may hold.
        header, arrays = msgspec.convert(json.loads(bytes(body[8:end])), _BundleHeader), {}
        for name, (dtype, shape) in header.arrays.items():
            if dtype not in _DTYPES or min(shape) < 0:
                raise ValueError(name)
            start = end + -end % 8
            arrays[name] = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)
            end = start + arrays[name].nbytes
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError):
        raise BundleError("is malformed") from None
    return header.facts, arrays

"""Reads text files, in the encodings that spreadsheets and editors save them in."""

import codecs
import contextlib
import io
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from feedrate.catalog.texts import chunks
from feedrate.errors import InputError
from feedrate.storage.base import Storage, storage_error
from feedrate.units import format_bytes

MAX_BYTES = 2_000_000_000
MAX_ANNOTATION_BYTES = 16_000_000

_EXCEL = "windows-1252"
_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CONTROLS = re.compile("[\x01-\x08\x0e-\x19]")
_LINE_END = re.compile(r"\r\n?|\n")
_PIECE = 2**20  # Characters.
_CODECS = {"gz": "gzip", "zst": "zstd", "bz2": "bz2"}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
    b"\xfd7zXZ": "compressed. Unpack it first",
}


class Text(NamedTuple):
    content: str
    notes: tuple[str, ...] = ()


def read_text(
    storage: Storage, key: str, max_bytes: int | None = None, *, unpack: bool = False
) -> Text:
    """Read a whole file. With `unpack`, it may be compressed, as its extension says."""
    _check_size(key, storage.size(key) or 0, max_bytes or MAX_BYTES)
    with _reading(storage, key):
        data = storage.read(key)
    if unpack and (codec := _CODECS.get(key.rpartition(".")[2].lower())):
        data = _unpacked(data, codec, key, max_bytes or MAX_BYTES)
    for signature, what in _NOT_TEXT.items():
        if data.startswith(signature):
            raise InputError(f"{key} is {what}.")
    if _CONTROLS.search((text := decode(data, key)).content, 0, 4096):
        raise _not_text(key)
    return text


def read_small_files(storage: Storage, keys: Sequence[str]) -> Iterator[bytes]:
    """Yield the contents of per-sample annotation files, which a store sends concurrently."""
    for chunk in chunks(keys):
        sizes = [storage.size(key) or 0 for key in chunk]
        for key, size in zip(chunk, sizes, strict=True):
            _check_size(key, size, MAX_ANNOTATION_BYTES)
        contents = storage.read_ranges(zip(chunk, repeat(0), sizes))
        for key in chunk:
            with _reading(storage, key):
                content = next(contents)
            yield content


def decode(data: bytes, name: str) -> Text:
    """Decode any form of Unicode, or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # Only when needed: folders and packs have no text.

    if data in _EMPTY:  # It would be taken for a failure to decode.
        return Text("")
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), _EXCEL])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_unicode = encoding.startswith("utf")
    if decoded.contains_replacement_characters or not (is_unicode or encoding == _EXCEL):
        raise _not_text(name)
    # Concatenated files carry a BOM in the middle, fixed-width exports pad with NULs, and DOS
    # programs end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    note = f"{name} is not UTF-8, and was read as Windows-1252."
    return Text(text, () if is_unicode else (note,))


def lines_of(text: str) -> Iterator[str]:
    """Yield lines, and free the text piece by piece, so that a large table is not held twice."""
    pieces, start = deque[str](), 0
    while start < len(text):
        end = found.end() if (found := _LINE_END.search(text, start + _PIECE)) else len(text)
        pieces.append(text[start:end])
        start = end
    return chain.from_iterable(io.StringIO(pieces.popleft(), None) for _ in range(len(pieces)))


def _unpacked(data: bytes, codec: str, name: str, most: int) -> bytes:
    import pyarrow as pa  # It has every codec, but takes long to import.

    parts, size = [], 0
    try:
        stream = pa.CompressedInputStream(pa.BufferReader(data), codec)
        while size <= most and (part := stream.read(16 * _PIECE)):
            parts.append(part)
            size += len(part)
    except OSError as error:
        raise InputError(f"cannot unpack {name}: {error}. Copy the file again.") from None
    if size > most:
        raise InputError(f"{name} unpacks to more than {format_bytes(most)}. Unpack it first.")
    return b"".join(parts)


def _not_text(name: str) -> InputError:
    return InputError(
        f"{name} is not a text file in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
    )


def _check_size(key: str, size: int, most: int) -> None:
    if size > most:
        raise InputError(f"{key} is {format_bytes(size)}, and the limit is {format_bytes(most)}.")


@contextlib.contextmanager
def _reading(storage: Storage, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot read {storage.locate(key)}: {error.strerror}."
        raise storage_error(message, error) from None

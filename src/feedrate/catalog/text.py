"""Text files, in the encodings that people's programs save them in."""

import codecs
import re

from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.units import format_bytes

MAX_BYTES = 2_000_000_000

# The longer marks come first, since UTF-32's begins like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile("[\x01-\x08\x0e-\x19]")
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
    b"\xfd7zXZ": "compressed. Unpack it first",
    b"PAR1": "a Parquet file. Save the table as CSV",
}
# What Excel and older programs save in: Western and Central Europe, Mac, Cyrillic, East Asia.
_LEGACY = ("cp1252", "cp1250", "mac_roman", "cp1251", "cp932", "gbk", "cp949", "cp950", "latin-1")


def read_text(storage: Storage, key: str) -> list[str]:
    """The file's text. A file that is not Unicode has several readings, the likeliest first."""
    size = storage.size(key) or 0
    if size > MAX_BYTES:
        limit = format_bytes(MAX_BYTES)
        raise InputError(f"{key} is {format_bytes(size)}, and the limit is {limit}. Split it.")
    try:
        data = storage.read(key)
    except OSError as error:
        raise InputError(f"cannot read {storage.locate(key)}: {error.strerror}.") from None
    for signature, what in _NOT_TEXT.items():
        if data.startswith(signature):
            raise InputError(f"{key} is {what}.")
    readings = _decode(data)
    if not readings or _CONTROLS.search(readings[0], 0, 4096):
        raise InputError(f"{key} is not a text file. Give a folder, a manifest or a COCO file.")
    # Joined files carry a mark in their middle too, fixed-width exports pad with NULs, and DOS
    # programs end a file with Ctrl-Z.
    return [text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a") for text in readings]


def _decode(data: bytes) -> list[str]:
    marked = [encoding for mark, encoding in _MARKS if data.startswith(mark)]
    if not marked and (head := data[:1024]).count(0) > len(head) / 4:
        marked = ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    if marked:
        return _readings(data, marked[:1])
    return _readings(data, ["utf-8"]) or _readings(data, list(_LEGACY))


def _readings(data: bytes, encodings: list[str]) -> list[str]:
    readings = []
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if text not in readings:
            readings.append(text)
    return readings

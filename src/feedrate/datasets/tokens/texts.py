"""Reads the documents in files of text, JSON Lines and Parquet, from first to last.

A corpus may be compressed and far larger than memory, so this streams where `feedrate.Dataset`
would index.
"""

import codecs
import contextlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, groupby
from typing import Any, BinaryIO, Literal, NamedTuple

from feedrate.catalog.names import quoted
from feedrate.catalog.tables.records import json_values
from feedrate.datasets.tokens.locating import kind_of
from feedrate.errors import InputError
from feedrate.storage.base import Storage, storage_error

MAX_CHARACTERS = 100_000_000
"""The longest line or document."""
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_ROWS_AT_ONCE = 256

Unit = Literal["line", "paragraph", "file"]


class Record(NamedTuple):
    number: int
    """Its line from 1, or its row from 0."""
    values: list[Any]
    """Its value in each of the columns that were asked for."""


@dataclass(frozen=True)
class TextFile:
    """An open file's records. `share_read` returns how much of the file they have taken."""

    name: str
    noun: str
    records: Iterator[Record]
    share_read: Callable[[], float]


@contextlib.contextmanager
def open_text(storage: Storage, key: str, columns: list[str], unit: Unit) -> Iterator[TextFile]:
    """Open a file. A text file has one column, whose values are its units."""
    name, size = storage.locate(key), storage.size(key) or 1
    with _reading(name):
        file = storage.open(key)
    with file:
        with _reading(name):
            head = file.read(4)
            file.seek(0)
        if is_parquet := head == b"PAR1" or kind_of(key) == "Parquet":
            records = _parquet_records(file, name, columns)
        else:
            records = _line_records(_lines(file, head, name), name, kind_of(key), columns, unit)
        noun = "row" if is_parquet else "line"
        yield TextFile(name, noun, records, lambda: 1.0 if file.closed else file.tell() / size)


def _parquet_records(file: BinaryIO, name: str, columns: list[str]) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    row = 0
    try:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        _check_columns(name, columns, table.schema_arrow.names)
        wanted = list(dict.fromkeys(columns))
        for batch in table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            for values in zip(*(batch[each].to_pylist() for each in columns), strict=True):
                yield Record(row, list(values))
                row += 1
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise _unreadable(f"{name}, row {row:,}", error) from None


def _lines(file: BinaryIO, head: bytes, name: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines of a file in UTF-8, or in UTF-16 with its byte order mark."""
    stream: Any = file
    if codec := next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None):
        import pyarrow

        stream = io.BufferedReader(pyarrow.CompressedInputStream(file, codec))
    number = 1
    try:
        is_wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # With bad bytes escaped, they show in their own line and not as a block is decoded.
        text = io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8", "surrogateescape")
        for number in count(1):
            if not (line := text.readline(MAX_CHARACTERS + 1)):
                return
            if len(line) > MAX_CHARACTERS:
                raise _too_long(name, number)
            if not line.isascii():
                line.encode()
            yield number, line.removeprefix("\ufeff").removesuffix("\n")
    except UnicodeError:
        raise InputError(f"{name}, line {number:,} is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise _unreadable(f"{name}, line {number:,}", error) from None


def _line_records(
    lines: Iterator[tuple[int, str]], name: str, kind: str | None, columns: list[str], unit: Unit
) -> Iterator[Record]:
    if (first := next((each for each in lines if each[1].strip()), None)) is None:
        return
    lines, start = chain([first], lines), first[1].lstrip()
    if kind in ("JSON Lines", "JSON") or (kind is None and start.startswith('{"')):
        is_list = start.startswith("[")
        for number, value in _json_list(lines, name) if is_list else _json_lines(lines, name):
            if not isinstance(value, dict):
                raise InputError(
                    f'{name}, line {number:,}: expected an object such as {{"{columns[0]}": '
                    f'"..."}}, not {json.dumps(value)[:40]}.'
                )
            _check_columns(f"{name}, line {number:,}", columns, value)
            yield Record(number, [value[column] for column in columns])
    elif len(columns) > 1:
        raise InputError(f"{name} is plain text, which has no column {columns[1]!r}.")
    elif "\0" in start:
        raise InputError(f"{name} is not text. For a file of tokens, end its name with .bin.")
    elif unit == "line":
        yield from (Record(number, [line]) for number, line in lines if line.strip())
    else:
        for has_text, run in groupby(lines, lambda each: unit == "file" or bool(each[1].strip())):
            if has_text:
                number, text = _joined(run, name)
                yield Record(number, [text])


def _joined(lines: Iterator[tuple[int, str]], name: str) -> tuple[int, str]:
    first, line = next(lines)
    text = io.StringIO()
    text.write(line)
    for _, line in lines:
        text.write(f"\n{line}")
        if text.tell() > MAX_CHARACTERS:
            raise _too_long(name, first)
    return first, text.getvalue()


def _json_lines(lines: Iterator[tuple[int, str]], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it nests too deeply, or a number is too long")
            raise InputError(f"{name}, line {number:,}: bad JSON ({why}).") from None


def _json_list(lines: Iterator[tuple[int, str]], name: str) -> Iterator[tuple[int, Any]]:
    first, text = _joined(lines, name)
    inside = text.strip().removeprefix("[")
    if not inside.endswith("]"):
        raise InputError(f"{name} is cut short: its list does not end.")
    return json_values("\n" * (first - 1) + inside[:-1], name)


def _check_columns(place: str, columns: list[str], present: Any) -> None:
    for column in columns:
        if column not in present:
            raise InputError(f"{place} has no column {column!r}. It has: {quoted(present)}.")


def _too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line:,}: a document or a JSON list can have {MAX_CHARACTERS:,} characters "
        "at most. Save it as JSON Lines, with a shorter document in each line."
    )


def _unreadable(place: str, error: Exception) -> Exception:
    why = str(getattr(error, "strerror", None) or error).rstrip(".")
    return storage_error(f"cannot read {place}: {why}.", error)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(name, error) from None

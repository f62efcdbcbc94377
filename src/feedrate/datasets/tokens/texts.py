"""Reads the documents in files of text, JSON Lines, CSV, Parquet and Arrow, from first to last.

A corpus may be compressed and far larger than memory, so lines are streamed where
`feedrate.Dataset` would index them.
"""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, groupby, repeat
from typing import Any, BinaryIO, Literal, NamedTuple, get_args

from feedrate.catalog.filtering import Where, matcher, wanted_texts
from feedrate.catalog.jsonlines import parse_record
from feedrate.catalog.names import quoted
from feedrate.catalog.rows import as_list
from feedrate.catalog.tables.plain import plain_rows
from feedrate.catalog.tables.records import json_values
from feedrate.catalog.tables.rows import large_cells
from feedrate.datasets.tokens.files import unreadable
from feedrate.datasets.tokens.locating import kind_of
from feedrate.errors import InputError
from feedrate.storage.base import Storage

MAX_CHARACTERS = 100_000_000
"""The longest line or document."""
_TEXT = "text"

Unit = Literal["line", "paragraph", "file"]
_Lines = Iterator[tuple[int, str]]
_Rows = Iterator[tuple[int, Any]]


class Record(NamedTuple):
    number: int
    """Its line from 1, or its row from 0."""
    values: list[Any]
    """Its value in each of the columns that were asked for."""


class TextFile(NamedTuple):
    place: str
    """The file and what it counts in, such as "a.txt, line"."""
    records: Iterator[Record]
    share_read: Callable[[Record], float]
    """Returns how much of the file has been read, given the latest record."""


@dataclass(frozen=True)
class Selection:
    """What to read of each file. A text file has one column, "text", and a row for each unit."""

    columns: list[str]
    unit: Unit
    where: Where | None

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit):
            raise InputError(f'documents must be "line", "paragraph" or "file": {self.unit!r}')
        if not (isinstance(self.where, Mapping | None) or callable(self.where)):
            raise InputError(
                f'where must be like {{"language": ["en"]}}, or a function: {self.where!r}'
            )

    @property
    def needed(self) -> list[str]:
        return [*self.columns, *(self.where if isinstance(self.where, Mapping) else ())]

    def records(self, rows: _Rows, place: str) -> Iterator[Record]:
        where, needed = self.where, self.needed
        wanted = where.items() if isinstance(where, Mapping) else ()
        tests = {name: matcher(wanted_texts(name, values)) for name, values in wanted}
        for number, row in rows:
            if not isinstance(row, dict):
                raise InputError(
                    f'{place} {number:,}: expected an object such as {{"{needed[0]}": "..."}}, not '
                    f"{json.dumps(row)[:40]}."
                )
            if (absent := next((name for name in needed if name not in row), None)) is not None:
                raise InputError(
                    f"{place} {number:,} has no column {absent!r}. It has: {quoted(row)}."
                )
            try:
                is_kept = (
                    where(row) if callable(where) else all(t(row[n]) for n, t in tests.items())
                )
            except Exception as error:
                error.add_note(f"where= failed on {place} {number:,}")
                raise
            if is_kept:
                yield Record(number, [row[name] for name in self.columns])


@contextlib.contextmanager
def open_text(storage: Storage, key: str, selection: Selection) -> Iterator[TextFile]:
    name, size, kind = storage.locate(key), storage.size(key) or 1, kind_of(key)
    if kind == "tables":
        yield _open_table(storage, key, selection)
        return
    with contextlib.ExitStack() as stack:

        def opened() -> tuple[BinaryIO, bytes]:
            try:
                head = (file := stack.enter_context(storage.open(key))).read(7)
                file.seek(0)
            except OSError as error:
                raise unreadable(name, error) from None
            return file, head

        (file, head), place = opened(), f"{name}, line"
        if head.startswith((b"PAR1", b"ARROW1")):
            yield _open_table(storage, key, selection)
            return
        lines = _lines(file, head, name)
        rows = _rows_in(lines, name, kind, selection.unit, lambda: _lines(*opened(), name))
        records = selection.records(rows, place)
        yield TextFile(place, records, lambda _: 1.0 if file.closed else file.tell() / size)


def _open_table(storage: Storage, key: str, selection: Selection) -> TextFile:
    from feedrate.catalog.columnar.opening import open_table  # It imports pyarrow.

    table, place = open_table(storage, [key]), f"{storage.locate(key)}, row"
    seen = [
        n for n, each in table.features.items() if callable(selection.where) and not each.has_media
    ]
    names = list(dict.fromkeys(selection.needed + seen))
    columns = [chain.from_iterable(map(as_list, table.scan(name))) for name in names]
    rows = enumerate(dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return TextFile(place, selection.records(rows, place), lambda last: last.number / len(table))


def _decompressed(file: BinaryIO, head: bytes) -> Any:
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    if head.startswith(b"BZh") and head[4:] == b"1AY":
        return bz2.open(file)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.open(file)
    return gzip.open(file) if head.startswith(b"\x1f\x8b") else file


def _lines(file: BinaryIO, head: bytes, name: str) -> _Lines:
    """Yield the numbered lines of a file in UTF-8, or in UTF-16 with its byte order mark."""
    stream, number = _decompressed(file, head), 1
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
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(f"{name}, line {number:,}", error) from None


def _rows_in(
    lines: _Lines, name: str, kind: str | None, unit: Unit, again: Callable[[], _Lines]
) -> _Rows:
    if (first := next((each for each in lines if each[1].strip()), None)) is None:
        return
    lines, start = chain([first], lines), first[1].lstrip()
    if kind in ("JSON Lines", "JSON") or (kind is None and start.startswith('{"')):
        yield from _json_list(lines, name) if start.startswith("[") else _json_lines(lines, name)
    elif "\0" in start:
        raise InputError(f"{name} is not text. For a file of tokens, end its name with .bin.")
    elif kind in ("CSV", "TSV"):
        yield from _separated(lines, first[0], name, again)
    elif unit == "line":
        yield from ((number, {_TEXT: line}) for number, line in lines if line.strip())
    else:
        for has_text, run in groupby(lines, lambda each: unit == "file" or bool(each[1].strip())):
            if has_text:
                number, text = _joined(run, name)
                yield number, {_TEXT: text}


def _separated(lines: _Lines, first: int, name: str, again: Callable[[], _Lines]) -> _Rows:
    def ended(numbered: _Lines) -> Iterator[str]:
        return (f"{line}\n" for _, line in numbered)

    with large_cells():
        from_top = chain(repeat("\n", first - 1), ended(lines))
        table = plain_rows(from_top, name, lambda: ended(again()))
        for number, cells in table.rows:
            yield number, dict(zip(table.titles, chain(cells, repeat(None)), strict=False))


def _joined(lines: _Lines, name: str) -> tuple[int, str]:
    first, line = next(lines)
    text = io.StringIO()
    text.write(line)
    for _, line in lines:
        text.write(f"\n{line}")
        if text.tell() > MAX_CHARACTERS:
            raise _too_long(name, first)
    return first, text.getvalue()


def _json_lines(lines: _Lines, name: str) -> _Rows:
    for number, line in lines:
        try:
            if line.strip():
                yield number, parse_record(line)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it nests too deeply, or a number is too long")
            raise InputError(f"{name}, line {number:,}: bad JSON ({why}).") from None


def _json_list(lines: _Lines, name: str) -> _Rows:
    first, text = _joined(lines, name)
    inside = text.strip().removeprefix("[")
    if not inside.endswith("]"):
        raise InputError(f"{name} is cut short: its list does not end.")
    return json_values("\n" * (first - 1) + inside[:-1], name)


def _too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line:,}: a document or a JSON list can have {MAX_CHARACTERS:,} characters "
        "at most. Save it as JSON Lines, with a shorter document in each line."
    )

"""Reads a text table into columns: separated values as people save them, or JSON records.

What the columns mean is the concern of `formats.manifest`.
"""

import contextlib
import csv
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.cells import ColumnBuilder, json_columns, typed
from feedrate.catalog.columns import Coded
from feedrate.catalog.names import IMAGES, PATH_COLUMNS, Wanted, fold, named
from feedrate.catalog.request import Request
from feedrate.catalog.textfiles import lines_of, read_text
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.units import format_count

MAX_COLUMNS = 4096
MAX_CELL = 2**24
"""Characters. A mask in run-length encoding can take a million."""

_SEPARATORS = ",\t;|"
_MARGIN = 50  # Rows of titles above a table, and of totals below it.
_AT_ONCE = 512  # Rows. More would wake the garbage collector, which then doubles the time.
_LOOKED_AT = 200  # Lines, to choose a separator.
_JSON = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_COMMON_VOICE = re.compile(r"client_id\tpath\t")  # Its sentences hold quotation marks as they are.

Row = list[str]


@dataclass(frozen=True)
class Table:
    columns: dict[str, Coded]
    """By their titles in lower case. One without a title is `column3` if it is the third."""
    lines: NDArray[np.int32]
    path_column: str | None
    """It is never typed, for 007 is not the file 7. None if no column clearly holds paths."""
    has_header: bool
    notes: tuple[str, ...]


def read_table(storage: Storage, key: str, request: Request) -> Table:
    text, notes = read_text(storage, key)
    if _JSON.match(text) or key.lower().endswith((".json", ".jsonl", ".ndjson")):
        return _json_table(json_values(text, key), key, request, notes)
    lines = lines_of(text)
    del text
    with _large_cells():
        try:
            return _separated_table(lines, key, request, notes, strict=True)
        except csv.Error:  # Some cell goes on after its closing quotation mark, or never has one.
            lines = lines_of(read_text(storage, key).content)
            return _separated_table(lines, key, request, notes, strict=False)


def json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a text, with its line. A value may span lines."""
    decode, skip = json.JSONDecoder().raw_decode, _BETWEEN_VALUES.match
    position, counted, line = 0, 0, 1
    while (blanks := skip(text, position)) and (position := blanks.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}, column {error.colno}: bad JSON ({error.msg})."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{name}, line {line}: a value nests too deeply, or a number is too long."
            ) from None
        yield line, value


def _json_table(
    values: Iterable[tuple[int, Any]], name: str, request: Request, notes: tuple[str, ...]
) -> Table:
    lines = array("i")

    def records() -> Iterator[dict[str, Any]]:
        for line, value in values:
            for record in _records(value, request.wanted):
                if not isinstance(record, dict):
                    raise InputError(
                        f'{name}, line {line}: expected an object such as {{"path": "a.jpg", '
                        f'"label": "cat"}}, not {json.dumps(record)[:40]}.'
                    )
                if record:
                    lines.append(line)
                    yield record

    columns = json_columns(records(), name)
    if not lines:
        raise InputError(f"{name} is empty.")
    top = [[str(each[row]) for each in columns.values()] for row in range(len(lines))[:_MARGIN]]
    path = _path_column(list(columns), top, request, name)
    title = None if path is None else list(columns)[path]
    return Table(columns, np.frombuffer(lines, np.int32), title, True, notes)


def _records(value: Any, wanted: Wanted) -> Iterable[Any]:
    """An object whose keys are all files, as in `{"a.jpg": "cat"}`, has a record for each."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and all(_is_file_name(key, wanted) for key in value):
        fields = (each if isinstance(each, dict) else {"value": each} for each in value.values())
        return ({**each, "path": key} for key, each in zip(value, fields, strict=True))
    return (value,)


class _Header(NamedTuple):
    titles: list[str] | None
    first_row: int
    """Where the samples begin, among the rows that are not blank."""


def _separated_table(
    lines: Iterator[str], name: str, request: Request, notes: tuple[str, ...], *, strict: bool
) -> Table:
    separator, rows = _rows(lines, name, request.wanted, strict=strict)
    top = list(islice(rows, _AT_ONCE))
    filled = [at for at, cells in enumerate(top) if any(map(str.strip, cells))][: 2 * _MARGIN]
    if not filled:
        raise InputError(f"{name} is empty.")
    stripped = [[cell.strip() for cell in top[at]] for at in filled]
    header, first = _find_header(stripped, request, name)
    if not (samples := stripped[first:]):
        raise InputError(f"{name} has a header but no samples.")
    width = len(header) if header else max(map(len, samples))
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    titles = [each.lower() for each in header or [""] * width]
    titles = [title or f"column{place + 1}" for place, title in enumerate(titles)]
    path = _path_column(titles, samples, request, name)
    body = _Body(name, header, width, path or 0, request.wanted)
    lines_above = _lines_of_rows(top, 1)
    body.skipped += [lines_above[at] for at in filled[: max(first - bool(header), 0)]]
    body.read(chain(top[filled[first] :], rows), lines_above[filled[first]])

    columns: dict[str, Coded] = {}
    for place, (title, builder) in enumerate(zip(titles, body.builders, strict=True)):
        column = builder.finish()
        is_index = header and not header[place] and place < (path or 0)  # Of pandas or of R.
        if place != path and (
            is_index or not (len(column.spellings) or (header and header[place]))
        ):
            continue
        if place != path:
            column = typed(column, is_comma_separated=separator == ",")
        if columns.setdefault(title, column) is not column and [*columns[title]] != [*column]:
            raise InputError(f"{name} has two columns called {title!r}. Rename one of them.")
    path_title = None if path is None else titles[path]
    lines_read = np.frombuffer(body.lines, np.int32)
    return Table(columns, lines_read, path_title, bool(header), notes + body.notes())


class _Body:
    """Collects the rows below the header, a chunk at a time."""

    def __init__(
        self, name: str, header: list[str] | None, width: int, path: int, wanted: Wanted
    ) -> None:
        self._name, self._header, self._path, self._wanted = name, header, path, wanted
        self.builders = [ColumnBuilder() for _ in range(width)]
        self.lines, self.skipped = array("i"), list[int]()

    def read(self, rows: Iterator[Row], line: int) -> None:
        """The last rows are held back, since they may turn out to be totals."""
        held: list[Row] = []
        while chunk := list(islice(rows, _AT_ONCE - 2 * _MARGIN)):
            if self._are_usual(chunk):
                self.lines.extend(range(line, line := line + len(chunk)))
                held += chunk
            else:
                *lines, line = _lines_of_rows(chunk, line)
                for number, cells in zip(lines, chunk, strict=True):
                    if sample := self._fitted(number, [cell.strip() for cell in cells]):
                        self.lines.append(number)
                        held.append(sample)
            self._add(held[: -2 * _MARGIN])
            del held[: -2 * _MARGIN], chunk
        self._drop_totals(held)
        if not self.lines:
            raise InputError(f"{self._name} has a header but no samples.")
        self._add(held)

    def notes(self) -> tuple[str, ...]:
        if not self.skipped:
            return ()
        more = f" and {len(self.skipped) - 3:,} more" if self.skipped[3:] else ""
        where = f"line{'s' * bool(self.skipped[1:])} {', '.join(map(str, self.skipped[:3]))}{more}"
        return (f"Passed over a title, comment or total in {where}.",)

    def _are_usual(self, rows: list[Row]) -> bool:
        """Whether each is one sample in one line, told without a loop in Python."""
        if set(map(len, rows)) != {len(self.builders)}:
            return False
        paths = set(map(str.strip, map(itemgetter(self._path), rows)))
        is_header = self._header and self._header[self._path] in paths
        has_comment = "#" in "".join(map(itemgetter(0), rows))
        return not ("" in paths or is_header or has_comment or "\n" in "".join(chain(*rows)))

    def _fitted(self, line: int, cells: Row) -> Row:
        """The cells in the table's width, or none for a row that is no sample."""
        width = len(self.builders)
        fitted = (cells + [""] * width)[:width]
        if not any(cells) or fitted == self._header:  # Joined files repeat their header.
            return []
        if _is_comment(cells, self._wanted):
            self.skipped.append(line)
            return []
        if any(cells[width:]):
            raise InputError(
                f"{self._name}, line {line}: there are {len(cells)} values under "
                f"{format_count(width, 'column')}. Put a value that holds the separator in double "
                "quotes."
            )
        return fitted

    def _drop_totals(self, rows: list[list[str]]) -> None:
        """A total or a remark below the table names no file, while the rows above it do."""
        paths = [cells[self._path].strip() for cells in rows]
        names = [_is_file_name(path, self._wanted) for path in paths]
        if sum(names) > len(names) / 2:
            end = 1 + max(at for at, path in enumerate(paths) if names[at] or _is_pathlike(path))
            if dropped := len(rows) - end:
                self.skipped += self.lines[-dropped:]
                del rows[end:], self.lines[-dropped:]

    def _add(self, rows: list[list[str]]) -> None:
        for builder, cells in zip(self.builders, zip(*rows, strict=True), strict=False):
            stripped = list(map(str.strip, cells))
            builder.extend(stripped if all(stripped) else [cell or None for cell in stripped])


def _lines_of_rows(rows: list[Row], first: int) -> list[int]:
    """The line in which each row begins, and the one after the last. A cell may span lines."""
    return list(accumulate((1 + "".join(cells).count("\n") for cells in rows), initial=first))


def _rows(
    lines: Iterator[str], name: str, wanted: Wanted, *, strict: bool
) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows."""
    top = list(islice(lines, _LOOKED_AT))
    if stated := top and re.fullmatch(r'"?sep=(.)"?[ \t,;]*\n', top[0], re.IGNORECASE):
        top[0], separator = "\n", stated[1]  # Excel's hint.
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(top, candidate, wanted))
        if not _fit(top, separator, wanted)[0] and _is_spaced(top, wanted):
            return " ", _spaced_rows(chain(top, lines), wanted)
    # Writers of tab-separated files often leave quotation marks as they are.
    is_raw = separator == "\t" and (_COMMON_VOICE.match(top[0]) or not (strict or '"' in top[0]))
    reader = csv.reader(
        chain(top, lines),
        delimiter=separator,
        skipinitialspace=separator != " ",
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
        strict=strict,
    )
    return separator, reader if strict else _closed_rows(reader, name)


def _closed_rows(reader: Any, name: str) -> Iterator[Row]:
    line = 1
    try:
        for cells in reader:
            if "\n" in "".join(cells) and not _closes_well(cells):
                raise InputError(f"{name}, line {line}: a quotation mark is never closed.")
            yield cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Is a quotation mark left open?") from None


def _closes_well(cells: list[str]) -> bool:
    """An open quotation mark swallows the end of the file, or rows with their paths."""
    spanning = (cell for cell in cells if "\n" in cell)
    return not any(re.search(r"\n\Z|\n.*\.\w{2,5}\s*([,;|\t]|\Z)", cell) for cell in spanning)


def _fit(lines: list[str], separator: str, wanted: Wanted) -> tuple[int, int, int]:
    """How well a separator works: rows in which it sets a file apart, then rows of one width."""
    try:
        rows = [row for row in csv.reader(lines, delimiter=separator) if len(row) > 1]
    except csv.Error:
        return 0, 0, 0
    files = sum(any(_is_file_name(cell.strip('" '), wanted) for cell in row) for row in rows)
    width, alike = next(iter(Counter(map(len, rows)).most_common(1)), (0, 0))
    return files, alike, width


def _is_spaced(lines: list[str], wanted: Wanted) -> bool:
    """Whether most lines are like `cat/1.jpg 3`, as in Caffe's and ImageNet's lists."""
    rows = list(filter(None, _spaced_rows(lines, wanted)))
    return sum(bool(rest) and _is_file_name(path, wanted) for path, rest in rows) > len(rows) / 2


def _spaced_rows(lines: Iterable[str], wanted: Wanted) -> Iterator[Row]:
    for words in map(str.split, lines):
        ends = (at for at, word in enumerate(words, start=1) if _is_file_name(word, wanted))
        cut = next(ends, 1)
        yield [" ".join(words[:cut]), " ".join(words[cut:])] if words else []


def _find_header(top: list[list[str]], request: Request, name: str) -> _Header:
    """The header is the nearest row above the samples that names a column of paths.

    A title is no header, and it is no sample either, even if it ends in the name of a file.
    """

    def is_sample(cells: list[str]) -> bool:
        has_file = any(_is_file_name(cell, request.wanted) for cell in cells)
        return has_file and not _is_comment(cells, request.wanted)

    def names_paths(cells: list[str]) -> bool:
        if request.path_column:
            return fold(request.path_column) in map(fold, cells)
        return bool(named(cells, PATH_COLUMNS)) and not is_sample(cells)

    headers = [at for at, cells in enumerate(top[:_MARGIN]) if names_paths(cells)]
    titles = headers[0] if headers and headers[0] < 5 else 0
    first = next((at for at in range(titles, min(len(top), _MARGIN)) if is_sample(top[at])), None)
    if first is None:  # Ids without an extension are fine, if a header says where they are.
        if not headers:
            raise InputError(
                f"{name} lists no {request.wanted.noun} files that can be told by their names. "
                "Call the column that holds them `path`, or pass its name as path_column=."
            )
        at = next((each for each in headers if len(top[each]) > 1), headers[0])
    elif above := [each for each in headers if each < first]:
        at = above[-1]
    elif first and sum(map(bool, top[first - 1])) >= max(2, sum(map(bool, top[first])) - 1):
        at = first - 1
    else:
        return _Header(None, first)
    header, samples = top[at], top[at + 1 :]
    # R leaves the column of row names out of its header.
    places = [header.index(title) + 1 for title in named(header, PATH_COLUMNS)]
    is_shifted = all(len(row) == len(header) + 1 and row[-1] for row in samples)
    if is_shifted and set(places) & set(_file_columns(samples, request.wanted)):
        header = ["", *header]
    return _Header(header, at + 1)


def _path_column(
    titles: list[str], samples: list[list[str]], request: Request, name: str
) -> int | None:
    """By the caller's word; or by both its title and its cells; or by either of those."""
    if request.path_column:
        folded = list(map(fold, titles))
        return folded.index(wanted) if (wanted := fold(request.path_column)) in folded else None
    files = [titles[at] for at in _file_columns(samples, request.wanted) if at < len(titles)]
    images = [
        title for title in files if title != str(request.masks).lower() and "mask" not in title
    ]
    found = named(files, PATH_COLUMNS) or images or named(titles, PATH_COLUMNS) or files
    if len(set(found)) > 1:
        raise InputError(
            f"in {name}, the columns {' and '.join(map(repr, found[:6]))} could each be the path. "
            "Pass path_column= with one of them."
        )
    return titles.index(found[0]) if found else None


def _file_columns(samples: list[list[str]], wanted: Wanted) -> list[int]:
    places = (at for row in samples for at, cell in enumerate(row) if _is_file_name(cell, wanted))
    counts = Counter(places)
    most = max(counts.values(), default=0)
    return sorted(at for at, count in counts.items() if 2 * count > most)


def _is_file_name(cell: str, wanted: Wanted) -> bool:
    return wanted.names(cell) if wanted.suffixes else IMAGES.names(cell)


def _is_pathlike(cell: str) -> bool:
    return " " not in cell and bool(re.search(r"[/\\.]", cell))


def _is_comment(cells: list[str], wanted: Wanted) -> bool:
    """A file may be called `#1.jpg`."""
    first = cells[0]
    is_alone = not any(cells[1:]) and not (_is_file_name(first, wanted) or _is_pathlike(first))
    return first.startswith("# ") or (first.startswith("#") and is_alone)


@contextlib.contextmanager
def _large_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)

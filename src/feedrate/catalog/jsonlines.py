"""Indexes JSON Lines in place, so that a row is one ranged read."""

import codecs
import json
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from feedrate.catalog.caching import cached_shard_catalog
from feedrate.catalog.catalog import Catalog, ShardSpans
from feedrate.catalog.cells import MAX_KEYS
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from feedrate.storage.base import Storage, storage_error
from feedrate.units import format_bytes

MAX_LINE_BYTES = 256_000_000

_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class NotOneRecordPerLine(Exception):
    """A file is JSON of another shape, or is not UTF-8, so it has to be read whole."""


def index_lines(storage: Storage, keys: Sequence[str], *, rescan: bool) -> Catalog:
    """Return a catalog with a span for each record. Its `choice.target` lists all their keys."""
    return cached_shard_catalog(
        storage, keys, "JSON Lines", lambda: _scan(storage, keys), rescan=rescan
    )


def parse_record(line: bytes | str) -> Any:
    try:
        return msgspec.json.decode(line)
    except ValueError:  # Python's own parser also takes NaN, and half a surrogate pair.
        return json.loads(line)


def check_keys(names: dict[str, Any], place: str) -> None:
    if len(names) > MAX_KEYS:
        raise InputError(
            f"{place} has more than {MAX_KEYS:,} different keys. Put those that vary from row to "
            "row under one key."
        )


def _scan(storage: Storage, keys: Sequence[str]) -> Catalog:
    stamps = tuple(map(storage.stamp, keys))  # Before reading, so that a change meanwhile shows.
    spans, lines, names = array("q"), array("i"), dict[str, None]()
    for number, key in enumerate(keys):
        try:
            _scan_file(storage, key, number, spans, lines, names)
        except OSError as error:
            message = f"cannot read {storage.locate(key)}: {error.strerror}."
            raise storage_error(message, error) from None
    if not lines:
        raise InputError(f"{storage.locate(keys[0])} is empty.")
    rows = np.frombuffer(spans, np.int64).reshape(-1, 3)
    return Catalog(
        storage,
        Texts(np.empty(0, np.uint8), np.zeros(len(rows) + 1, np.int64)),
        choice=TargetChoice(target=tuple(names)),
        spans=ShardSpans(tuple(keys), rows, stamps=stamps),
        lines=np.frombuffer(lines, np.int32),
    )


def _scan_file(
    storage: Storage,
    key: str,
    number: int,
    spans: "array[int]",
    lines: "array[int]",
    names: dict[str, None],
) -> None:
    place, end, line_number, before = storage.locate(key), 0, 0, len(lines)
    with storage.open(key, keep=True) as file:
        while line := file.readline(MAX_LINE_BYTES):
            end, line_number = end + len(line), line_number + 1
            if len(line) == MAX_LINE_BYTES and len(lines) > before:
                limit = format_bytes(MAX_LINE_BYTES)
                raise InputError(f"{place}, line {line_number}: it is longer than {limit}.")
            if not (line := line.removeprefix(codecs.BOM_UTF8)).strip(b" \t\r\n\0\x1a"):
                continue
            try:
                own = _keys_of(line)
            except (ValueError, RecursionError) as error:
                if len(lines) == before or isinstance(error, UnicodeError):
                    raise NotOneRecordPerLine from None
                cause = getattr(error, "msg", error)
                raise InputError(f"{place}, line {line_number}: bad JSON ({cause}).") from None
            if not own.keys() <= names.keys():
                names |= dict.fromkeys(own)
                check_keys(names, place)
            spans.extend((number, end - len(line), len(line)))
            lines.append(line_number)


def _keys_of(line: bytes) -> dict[str, Any]:
    text = line.decode()
    try:
        return _decode_keys(line)
    except ValueError:
        if not isinstance(record := json.loads(text), dict):
            raise ValueError('a row must be an object such as {"text": "a"}') from None
        return record

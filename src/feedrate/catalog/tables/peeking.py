"""Tells a manifest from a plain table by its first bytes, since reading it all may take long."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from feedrate.catalog.names import SampleFileTypes
from feedrate.catalog.request import Request
from feedrate.catalog.tables.base import MARGIN
from feedrate.catalog.tables.rows import split_rows
from feedrate.catalog.textfiles import lines_of

HEAD_BYTES = 2**16
UNTITLED = ""
Title = TypeVar("Title", int, str)

_MOST_TITLE_ROWS = 8
_STRING = r'"((?:[^"\\\n]|\\.)*+)"'
_MEMBER = re.compile(rf"{_STRING}\s*:\s*(?:{_STRING})?")
_COCO = re.compile(r'"(images|annotations|licenses)"\s*:\s*\[\s*\{\s*"(?!bytes|path|url)')


def columns_of_files(head: bytes, key: str, wanted: SampleFileTypes) -> set[str]:
    """Return the lower-case titles of the columns that mostly name wanted files, not by URL."""

    def is_file(cell: str) -> bool:
        return wanted.names(cell.strip()) and "://" not in cell and "\n" not in cell.strip()

    text = head.decode(json.detect_encoding(head), "replace").lstrip("\ufeff")
    if key.lower().endswith(".json") and text.lstrip()[:1] == "{" and _COCO.search(text):
        return {UNTITLED}
    if key.lower().endswith((".json", ".jsonl", ".ndjson")):
        members = _MEMBER.findall(text)
        pairs = [(UNTITLED, k) if is_file(k) else (k.strip().lower(), v) for k, v in members]
        return _mostly(pairs, is_file)
    try:
        _, split = split_rows(lines_of(text), key, Request(wanted), strict=True)
        rows = list(islice(filter(any, split), MARGIN))
    except csv.Error:
        rows = [re.split(r"[,;|\t]", line) for line in islice(lines_of(text), MARGIN)]
    first = next((at for at, row in enumerate(rows) if any(map(is_file, row))), len(rows))
    if first > _MOST_TITLE_ROWS:
        return set()
    titles = dict(enumerate(cell.strip().lower() for cell in (rows[first - 1] if first else ())))
    places = _mostly([pair for row in rows[first:] for pair in enumerate(row)], is_file)
    return {titles.get(at, UNTITLED) for at in places}


def _mostly(cells: list[tuple[Title, str]], holds: Callable[[str], bool]) -> set[Title]:
    counts = Counter(title for title, _ in cells)
    files = Counter(title for title, cell in cells if holds(cell))
    return {title for title, count in files.items() if 2 * count > counts[title]}

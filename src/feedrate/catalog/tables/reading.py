"""Reads a text table of either kind. What its columns mean is up to `formats.manifest`."""

import csv
import re

from feedrate.catalog.request import Request
from feedrate.catalog.tables.base import Table
from feedrate.catalog.tables.records import json_lines_table, json_table
from feedrate.catalog.tables.rows import large_cells
from feedrate.catalog.tables.separated import separated_table
from feedrate.catalog.textfiles import lines_of, read_text
from feedrate.storage.base import Storage

_JSON = re.compile(r"\s*(\{|\[\s*[\[{\]])")


def read_table(storage: Storage, key: str, request: Request) -> Table:
    """The usual form of each kind is read in one quick pass, and any other in a second."""

    def text_again() -> str:
        return read_text(storage, key).content

    text, notes = read_text(storage, key)
    is_json = bool(_JSON.match(text)) or key.lower().endswith((".json", ".jsonl", ".ndjson"))
    lines = lines_of(text)
    del text
    if is_json:
        table = json_lines_table(lines, key, request, notes)
        del lines
        return table or json_table(text_again(), key, request, notes)
    with large_cells():
        try:
            return separated_table(lines, key, request, notes, strict=True)
        except csv.Error:  # Some cell goes on after its closing quotation mark, or never has one.
            return separated_table(lines_of(text_again()), key, request, notes, strict=False)

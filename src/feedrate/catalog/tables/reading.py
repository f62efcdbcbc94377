"""Reads a text table of either kind. What its columns mean is up to `formats.manifest`."""

import csv
import re

from feedrate.catalog.request import Request
from feedrate.catalog.tables.base import Table
from feedrate.catalog.tables.records import json_table, json_values
from feedrate.catalog.tables.rows import large_cells
from feedrate.catalog.tables.separated import separated_table
from feedrate.catalog.textfiles import lines_of, read_text
from feedrate.storage.base import Storage

_JSON = re.compile(r"\s*(\{|\[\s*[\[{\]])")


def read_table(storage: Storage, key: str, request: Request) -> Table:
    text, notes = read_text(storage, key)
    if _JSON.match(text) or key.lower().endswith((".json", ".jsonl", ".ndjson")):
        return json_table(json_values(text, key), key, request, notes)
    lines = lines_of(text)
    del text
    with large_cells():
        try:
            return separated_table(lines, key, request, notes, strict=True)
        except csv.Error:  # Some cell goes on after its closing quotation mark, or never has one.
            lines = lines_of(read_text(storage, key).content)
            return separated_table(lines, key, request, notes, strict=False)

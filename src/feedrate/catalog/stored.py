"""Serialises a catalog as a bundle, for a pack's index and for the cache of catalogs.

docs/explanation/formats.md has the format.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

import msgspec
import numpy as np

from feedrate.catalog.catalog import BoxInfo, Catalog, MediaRecords, Provenance, ShardSpans
from feedrate.catalog.cells import json_column
from feedrate.catalog.columns import NULL, PARSERS, CodedColumn, Column, Kind, Lists, Numbers
from feedrate.catalog.labels import whole_numbers
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.texts import Texts
from feedrate.storage import bundle
from feedrate.storage.base import Stamp, Storage

VERSION = 2


class _ColumnFacts(msgspec.Struct):
    name: str
    kind: Kind | Literal["array"]
    is_list: bool


class _Facts(msgspec.Struct):
    columns: list[_ColumnFacts]
    choice: TargetChoice
    objects: BoxInfo | None
    origin: Provenance
    notes: list[str]
    shards: list[str] | None
    shard_stamps: list[tuple[int, int, int]]
    medium: str = "image"
    index_version: int = 0


class _FactsV1(msgspec.Struct):
    classes: list[Any]
    columns: list[Any]
    shards: list[Any]


def dump(catalog: Catalog, more: Mapping[str, Any]) -> bundle.Parts:
    """Serialise a catalog, with `more` facts of the caller's."""
    arrays, columns = _file_arrays(catalog, ""), []
    if catalog.masks:
        arrays |= _file_arrays(catalog.masks, "masks.")
    if catalog.lines is not None:
        arrays["lines"] = catalog.lines
    for number, (name, column) in enumerate(catalog.columns.items()):
        if isinstance(column, Lists):
            arrays[f"lists{number}"] = column.offsets
        items = column.items if isinstance(column, Lists) else column
        if isinstance(items, CodedColumn):
            arrays |= {
                f"codes{number}": items.codes,
                **_text_arrays(f"values{number}", items.spellings),
            }
        else:
            arrays[f"array{number}"] = items.array
        kind = items.kind if isinstance(items, CodedColumn) else "array"
        columns.append({"name": name, "kind": kind, "is_list": items is not column})
    facts: dict[str, object] = {
        "columns": columns,
        "choice": asdict(catalog.choice),
        "objects": catalog.objects and asdict(catalog.objects),
        "origin": asdict(catalog.origin),
        "notes": catalog.notes,
        "shards": catalog.spans and catalog.spans.shards,
        "shard_stamps": catalog.spans.stamps if catalog.spans else (),
    }
    if records := catalog.records:
        facts |= {"medium": records.medium, "index_version": records.index_version}
        arrays |= {"indexes": records.indexes.values, "indexes.offsets": records.indexes.offsets}
        arrays["records"] = records.numbers
    return bundle.to_parts({**facts, **more}, arrays, VERSION)


def load(storage: Storage, file: bytes) -> tuple[Catalog, dict[str, Any]]:
    """Return the catalog and all of the file's facts, or raise `BundleError`."""
    facts, arrays = bundle.from_bytes(file, VERSION)
    try:
        if bundle.version_of(file) == 1:
            return _catalog_from_v1(
                storage, msgspec.convert(facts, _FactsV1), _ArrayReader(arrays)
            ), facts
        return _catalog(storage, msgspec.convert(facts, _Facts), _ArrayReader(arrays)), facts
    except (KeyError, ValueError, RecursionError, msgspec.ValidationError):
        raise bundle.BundleError("is malformed") from None


def source_of_first_version(index: bytes, spans: ShardSpans | None) -> bytes:
    """Rebuild the source's catalog as a pack of version 1 hashed it, to check the pack against.

    That is the pack's own index, with the source's shards in place of the pack's.
    """
    facts, arrays = bundle.from_bytes(index)
    kept = {name: each for name, each in arrays.items() if name != "checksums"}
    if spans:
        kept["spans"] = spans.rows
    else:
        del kept["spans"]
    listed = {name: facts[name] for name in ("classes", "columns", "notes")}
    return bundle.to_bytes(listed | {"shards": spans and spans.shards}, kept)


def _text_arrays(name: str, texts: Texts) -> dict[str, Any]:
    return {name: texts.data, f"{name}.offsets": texts.offsets}


def _file_arrays(catalog: Catalog, lead: str) -> dict[str, Any]:
    arrays = _text_arrays(f"{lead}keys", catalog.keys)
    if spans := catalog.spans:
        arrays[f"{lead}spans"] = spans.rows
        arrays |= {} if spans.checksums is None else {f"{lead}checksums": spans.checksums}
    return arrays


class _ArrayReader:
    """Takes arrays out of a bundle, and raises `ValueError` for any that is invalid."""

    def __init__(self, arrays: bundle.Arrays) -> None:
        self.arrays = arrays

    def array(
        self, name: str, kind: type, shape: tuple[int, ...], bounds: tuple[int, int] | None = None
    ) -> Any:
        """Check and return an array. -1 in `shape` is any length, and `bounds` is half-open."""
        found = self.arrays[name]
        fits = all(want in (have, -1) for have, want in zip(found.shape, shape, strict=True))
        outside = bounds and found.size and not bounds[0] <= found.min() <= found.max() < bounds[1]
        if found.dtype != kind or not fits or outside:
            raise ValueError(name)
        return found

    def offsets(self, name: str, items: int, count: int = -2) -> Any:
        found = self.array(name, np.int64, (count + 1,), (0, items + 1))
        if not len(found) or (np.diff(found) < 0).any():
            raise ValueError(name)
        return found

    def texts(self, name: str, count: int = -2) -> Texts:
        data = self.array(name, np.uint8, (-1,))
        starts = self.offsets(f"{name}.offsets", len(data), count)
        if data.max(initial=0) >= 0x80:
            str(data.data, "utf-8", "surrogatepass")
            if (data[starts[starts < len(data)]] & 0xC0 == 0x80).any():  # Inside a character.
                raise ValueError(name)
        return Texts(data, starts)

    def coded(self, number: int, kind: Kind, count: int) -> CodedColumn:
        values = self.texts(f"values{number}")
        for each in values if kind != "text" else ():
            PARSERS[kind](each)
        return CodedColumn(
            self.array(f"codes{number}", np.int32, (count,), (NULL, len(values))), values, kind
        )

    def files(
        self, storage: Storage, lead: str, shards: list[str] | None, count: int = -2
    ) -> Catalog:
        count = len(keys := self.texts(f"{lead}keys", count))
        if not count:
            raise ValueError("keys")
        if shards is None:
            return Catalog(storage, keys)
        rows = self.array(f"{lead}spans", np.int64, (count, 3), (0, 2**62))
        name = f"{lead}checksums"
        checksums = self.array(name, np.uint64, (count,)) if name in self.arrays else None
        if rows[:, 0].max() >= len(shards):
            raise ValueError("spans")
        return Catalog(storage, keys, spans=ShardSpans(tuple(shards), rows, checksums))


def _catalog(storage: Storage, facts: _Facts, reader: _ArrayReader) -> Catalog:
    def files(lead: str, count: int = -2) -> Catalog:
        catalog = reader.files(storage, lead, facts.shards, count)
        stamps = tuple(Stamp(*each) for each in facts.shard_stamps)
        if stamps and len(stamps) != len(facts.shards or ()):
            raise ValueError("shard_stamps")
        return replace(catalog, spans=catalog.spans and replace(catalog.spans, stamps=stamps))

    count = len(catalog := files(""))
    columns = {each.name: _column(reader, n, each, count) for n, each in enumerate(facts.columns)}
    if facts.objects:
        number = list(columns).index("boxes")
        reader.array(f"array{number}", np.float32, (-1, 4))
        reader.array(f"lists{number}", np.int64, (count + 1,))
        if (facts.objects.id_column or "boxes") not in columns:
            raise ValueError("id_column")
    return replace(
        catalog,
        columns=columns,
        choice=facts.choice,
        objects=facts.objects,
        masks=files("masks.", count) if "masks.keys" in reader.arrays else None,
        lines=reader.array("lines", np.int32, (count,)) if "lines" in reader.arrays else None,
        origin=facts.origin,
        notes=tuple(facts.notes),
        records=None if facts.medium == "image" else _records(reader, facts, count),
    )


def _records(reader: _ArrayReader, facts: _Facts, count: int) -> MediaRecords:
    values = reader.array("indexes", np.int64, (-1,))
    indexes = Lists(reader.offsets("indexes.offsets", len(values)), Numbers(values))
    numbers = reader.array("records", np.int64, (count,), (0, len(indexes)))
    return MediaRecords(facts.medium, facts.index_version, indexes, numbers)


def _column(reader: _ArrayReader, number: int, facts: _ColumnFacts, count: int) -> Column:
    items: CodedColumn | Numbers
    if facts.kind == "array":
        array = reader.arrays[f"array{number}"]
        if facts.name in ("area", "keypoints") and facts.is_list and array.dtype != np.float32:
            raise ValueError(facts.name)
        items = Numbers(array)
    else:
        items = reader.coded(number, facts.kind, -1)
    column = Lists(reader.offsets(f"lists{number}", len(items)), items) if facts.is_list else items
    if len(column) != count:
        raise ValueError(facts.name)
    return column


def _catalog_from_v1(storage: Storage, facts: _FactsV1, reader: _ArrayReader) -> Catalog:
    """Read version 1, which held class numbers from 0, their names, and columns of JSON texts.

    The names become the column of labels, so a pack gives the targets that its source does.
    """
    count = len(catalog := reader.files(storage, "", list(map(str, facts.shards))))
    classes = tuple(map(str, facts.classes))
    columns: dict[str, Column] = {}
    for number, name in enumerate(facts.columns):
        old = reader.coded(number, "json", count)
        columns[str(name)] = json_column(map(json.loads, old.spellings)).take(
            old.codes.astype(np.int64)
        )
    if "boxes" in reader.arrays:
        rows = reader.array("boxes", np.float32, (-1, 5))
        offsets = reader.offsets("boxes.offsets", len(rows), count)
        if not ((rows[:, 4] >= 0) & (rows[:, 4] < len(classes))).all():
            raise ValueError("boxes")
        columns["boxes"] = Lists(offsets, Numbers(rows[:, :4]))
        columns["label"] = Lists(offsets, CodedColumn.of_names(rows[:, 4], classes))
        objects = BoxInfo(id_column="id" if "id" in columns else None)
        choice = TargetChoice("label", classes=classes)
        return replace(catalog, columns=columns, choice=choice, objects=objects)
    codes = reader.array("labels", np.int64, (count,), (0, max(len(classes), 1)))
    if not classes:
        return replace(catalog, columns=columns)
    columns["label"] = CodedColumn.of_names(codes, classes)
    stand = len(set(whole_numbers(classes) or ())) == len(classes)
    return replace(
        catalog, columns=columns, choice=TargetChoice("label", classes=None if stand else classes)
    )

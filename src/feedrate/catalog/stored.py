"""A catalog as a bundle: the index of a pack, and what is remembered of any other source."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from feedrate.catalog.catalog import Boxes, Catalog, Column, Spans, Texts
from feedrate.storage import bundle
from feedrate.storage.base import Storage


class _Facts(msgspec.Struct):
    classes: list[Any]
    columns: list[Any]
    notes: list[Any]
    shards: list[Any] | None = None


def dump(catalog: Catalog, more: Mapping[str, Any]) -> bytes:
    targets, spans = catalog.targets, catalog.spans
    arrays: dict[str, Any] = {"keys": catalog.keys.data, "keys.offsets": catalog.keys.offsets}
    if isinstance(targets, Boxes):
        arrays |= {"boxes": targets.rows, "boxes.offsets": targets.offsets}
    else:
        arrays["labels"] = targets
    if spans:
        arrays["spans"] = spans.rows
        arrays |= {} if spans.checksums is None else {"checksums": spans.checksums}
    for number, (codes, values) in enumerate(catalog.metadata.values()):
        arrays[f"codes{number}"] = codes
        arrays |= {f"values{number}": values.data, f"values{number}.offsets": values.offsets}
    facts = {"classes": catalog.classes, "columns": list(catalog.metadata), "notes": catalog.notes}
    return bundle.to_bytes({**facts, "shards": spans and spans.shards, **more}, arrays)


def load(storage: Storage, file: bytes) -> tuple[Catalog, dict[str, Any]]:
    """The catalog, and all of the file's facts. Raises `bundle.Unreadable`."""
    facts, arrays = bundle.from_bytes(file)
    try:
        return _catalog(storage, msgspec.convert(facts, _Facts), arrays), facts
    except (KeyError, ValueError, RecursionError, msgspec.ValidationError):
        raise bundle.Unreadable("is malformed") from None


def _catalog(storage: Storage, facts: _Facts, arrays: bundle.Arrays) -> Catalog:
    def array(name: str, kind: type, shape: tuple[int, ...], below: float | None = None) -> Any:
        """A length of -1 is any length."""
        found = arrays[name]
        fits = all(want in (have, -1) for have, want in zip(found.shape, shape, strict=True))
        outside = below is not None and found.size and not 0 <= found.min() <= found.max() < below
        if found.dtype != kind or not fits or outside:
            raise ValueError(name)
        return found

    def offsets(name: str, count: int = -2) -> Any:
        found = array(f"{name}.offsets", np.int64, (count + 1,), len(arrays[name]) + 1)
        if not len(found) or (np.diff(found) < 0).any():
            raise ValueError(name)
        return found

    def texts(name: str) -> Texts:
        data, starts = array(name, np.uint8, (-1,)), offsets(name)
        str(data.data, "utf-8", "surrogatepass")
        if (data[starts[starts < len(data)]] & 0xC0 == 0x80).any():  # Inside a character.
            raise ValueError(name)
        return Texts(data, starts)

    count, classes = len(keys := texts("keys")), max(len(facts.classes), 1)
    targets: Any
    if "boxes" in arrays:
        targets = Boxes(array("boxes", np.float32, (-1, 5)), offsets("boxes", count))
        if not ((targets.rows[:, 4] >= 0) & (targets.rows[:, 4] < classes)).all():
            raise ValueError("boxes")
    else:
        targets = array("labels", np.int64, (count,), classes)
    metadata = {}
    for number, name in enumerate(facts.columns):
        values = texts(f"values{number}")
        column = Column(array(f"codes{number}", np.int32, (count,), len(values)), values)
        if len(column.distinct()) != len(values):
            raise ValueError(name)
        metadata[str(name)] = column
    spans = None
    if facts.shards is not None:
        rows = array("spans", np.int64, (count, 3), 2**62)
        checksums = array("checksums", np.uint64, (count,)) if "checksums" in arrays else None
        if rows[:, 0].max() >= len(facts.shards):
            raise ValueError("spans")
        spans = Spans(tuple(map(str, facts.shards)), rows, checksums)
    names, notes = (tuple(map(str, each)) for each in (facts.classes, facts.notes))
    return Catalog(storage, keys, names, targets, notes, metadata, spans)

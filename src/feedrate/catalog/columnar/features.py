"""Reads the features that Hugging Face's `datasets` keeps in a schema's metadata."""

import json
from typing import Any

import pyarrow as pa

from feedrate.catalog.columnar.base import Damaged, is_file_struct
from feedrate.catalog.rows import Feature

_MEDIA_BY_NAME = ("image", "audio", "video")


def features_of(schema: pa.Schema) -> dict[str, Feature]:
    try:
        stated = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        stated = stated.get("info", stated).get("features") or {}
        return {each.name: _feature(stated.get(each.name), each) for each in schema}
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise Damaged("its Hugging Face features are malformed") from None


def _feature(stated: Any, field: pa.Field) -> Feature:
    kind = field.type
    if stated is None:  # A tool that rewrote the file may have dropped the metadata.
        is_medium = is_file_struct(kind) and field.name in _MEDIA_BY_NAME
        return Feature(field.name if is_medium else None)
    if isinstance(stated, list):
        stated = {"_type": "List", "feature": next(iter(stated), None)}
    name = stated.get("_type") if isinstance(stated.get("_type"), str) else None
    if name == "ClassLabel":
        return Feature(classes=tuple(map(str, stated.get("names") or ())) or None)
    if name and is_file_struct(kind):
        if stated.get("decode") is False:
            return Feature()
        options = {"mode": stated.get("mode"), "exif_transpose": True} if name == "Image" else {}
        return Feature(name.lower(), options=options)
    if name and "feature" in stated and pa.types.is_struct(kind):
        # Before version 4, a sequence of dicts was stored as a dict of lists.
        stated, name = {key: [each] for key, each in stated["feature"].items()}, None
    if name and "feature" in stated and hasattr(kind, "value_field"):
        item = _feature(stated["feature"], kind.value_field)
        return Feature(item=None if item == Feature() else item)
    if not name and pa.types.is_struct(kind):
        fields = {each.name: _feature(stated.get(each.name), each) for each in kind}
        return Feature(fields={key: each for key, each in fields.items() if each != Feature()})
    return Feature()

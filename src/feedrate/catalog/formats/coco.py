"""A COCO instances file: images, and the boxes, masks and keypoints in them."""

import json
import posixpath
import re
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from feedrate.catalog.boxes import object_columns, size_columns
from feedrate.catalog.catalog import BoxInfo, Catalog, Provenance
from feedrate.catalog.cells import json_column
from feedrate.catalog.columns import CodedColumn, Numbers
from feedrate.catalog.formats.base import Example, Format, SourceFiles, join
from feedrate.catalog.names import choose_one_split, plain, tidy
from feedrate.catalog.paths import find_files
from feedrate.catalog.request import Request, TargetChoice
from feedrate.catalog.tables.records import json_values
from feedrate.catalog.textfiles import read_text
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from feedrate.units import format_count

Id = int | float | str

_OBJECT_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*\{")


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = None
    area: float | None = None
    segmentation: Any = None
    keypoints: Any = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int


class _Instances(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read(source: SourceFiles) -> Catalog | None:
    key, split = (source.key, None) if source.key else _annotation_file(source)
    if not key or (source.key and not _may_be_coco(source)):
        return None
    text, notes = read_text(source.storage, key)
    values = [value for _, value in islice(json_values(text, key), 2)]
    del text
    is_coco = len(values) == 1 and isinstance(values[0], dict) and "images" in values[0]
    if source.key and not (is_coco and isinstance(values[0]["images"], list)):
        return None
    try:
        coco = msgspec.convert(values.pop(0) if values else None, _Instances, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{key} is not a COCO instances file: {error}.") from None
    if not coco.images:
        raise InputError(f"{key} lists no images.")
    return _catalog(source, key, split, coco).with_notes(*notes)


def _may_be_coco(source: SourceFiles) -> bool:
    is_lines = source.key.lower().endswith((".jsonl", ".ndjson"))
    return not is_lines and bool(_OBJECT_START.match(source.head(4096)))


def _annotation_file(source: SourceFiles) -> tuple[str, str | None]:
    """Return the file that makes a folder a COCO dataset, if there is one, and its split."""
    request = source.request
    if folder := source.listing().folder("annotations"):
        files = [name for name in source.listing(folder).files if name.endswith(".json")]
        for kind in ("person_keypoints", "instances") if request.keypoints else ("instances",):
            if found := [name for name in files if name.startswith(kind)]:
                name = choose_one_split(found, request.split, source.storage.locate(folder))
                return f"{folder}/{name}", _split_of(name)
    split = source.split_folder
    exported = source.listing(split).file("_annotations.coco.json")  # By Roboflow.
    return join(split, exported) if exported else "", split or None


def _split_of(key: str) -> str:
    return posixpath.splitext(posixpath.basename(key))[0].rpartition("_")[2]


def _catalog(source: SourceFiles, key: str, split: str | None, coco: _Instances) -> Catalog:
    """Build the catalog. Classes come in the order of their ids."""
    categories = sorted(coco.categories, key=lambda each: _order(_id(each.id)))
    used = {_id(each.category_id) for each in coco.annotations}
    first = categories[0] if categories[1:] else None
    if first and plain(str(first.name)) == "background" and _id(first.id) not in used:
        del categories[0]  # Ours takes its place.
    classes = _places([each.id for each in categories], "category", key)
    images = _places([each.id for each in coco.images], "image", key)
    for number, each in enumerate(coco.annotations):
        for field, known in (("image_id", images), ("category_id", classes)):
            if _id(value := getattr(each, field)) not in known:
                raise InputError(f"{key}: annotation {number} has an unknown {field}, {value!r}.")

    request = source.request
    kept = [each for each in coco.annotations if request.crowds or not each.iscrowd]
    names = tuple(tidy(str(category.name)) for category in categories)
    fields = _fields(kept, request, key)
    fields["label"] = CodedColumn.of_names([classes[_id(each.category_id)] for each in kept], names)
    boxes = np.array([each.bbox for each in kept]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    owners = [images[_id(each.image_id)] for each in kept]
    columns, note = object_columns(len(images), owners, boxes, fields)
    columns |= size_columns([(each.width or 0, each.height or 0) for each in coco.images])
    columns["id"] = json_column(images)

    storage = source.files or source.storage
    paths = Texts.of(image.file_name for image in coco.images)
    folders = None if source.files else _folders(source, key)
    keys, folder = find_files(storage, paths, folders, request.wanted, f"{key}, image {{}}".format)
    crowds = len(coco.annotations) - len(kept)
    return Catalog(
        storage,
        keys,
        columns,
        TargetChoice("label", classes=names),
        objects=BoxInfo(id_column="id", category_ids=tuple(classes)),
        origin=Provenance(name=key, split=split, folder=folder),
    ).with_notes(
        note,
        f"Passed over {format_count(crowds, 'crowd')}, which crowds=True keeps." if crowds else "",
    )


def _fields(
    kept: list[_Annotation], request: Request, key: str
) -> dict[str, CodedColumn | Numbers]:
    areas = [each.bbox[2] * each.bbox[3] if each.area is None else each.area for each in kept]
    fields: dict[str, CodedColumn | Numbers] = {
        "area": Numbers(np.array(areas).clip(0, 1e30).astype(np.float32)),
        "iscrowd": Numbers(np.array([bool(each.iscrowd) for each in kept], np.int64)),
    }
    if request.masks is True:
        if kept and not any(each.segmentation for each in kept):
            raise InputError(f"{key} has no masks: no annotation has a segmentation.")
        shapes = Texts.of(json.dumps(each.segmentation, separators=(",", ":")) for each in kept)
        fields["segmentation"] = CodedColumn(np.arange(len(kept), dtype=np.int32), shapes, "json")
    if request.keypoints:
        fields["keypoints"] = Numbers(_keypoints(kept, key))
    return fields


def _keypoints(kept: list[_Annotation], key: str) -> Any:
    """Return the keypoints. An object without any gets as many as the others, all invisible."""
    first = next((each.keypoints for each in kept if each.keypoints), None)
    if first is None:
        raise InputError(f"{key} has no keypoints. COCO keeps them in person_keypoints_*.json.")
    try:
        points = np.array([each.keypoints or [0] * len(first) for each in kept], np.float32)
        return points.reshape(len(kept), -1, 3)
    except (TypeError, ValueError):
        raise InputError(
            f"in {key}, all objects need equally many keypoints, each an x, a y and a visibility."
        ) from None


def _id(value: Id) -> int | str:
    """Normalise an id, so that 7, 7.0 and "7" are equal."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 40 else text


def _order(value: int | str) -> tuple[bool, int | str]:
    return isinstance(value, str), value


def _places(ids: list[Id], what: str, name: str) -> dict[int | str, int]:
    places: dict[int | str, int] = {}
    for place, value in enumerate(ids):
        if places.setdefault(_id(value), place) != place:
            raise InputError(f"{name} gives the {what} id {value!r} twice.")
    return places


def _folders(source: SourceFiles, key: str) -> list[str]:
    """List the folders that may hold the images.

    COCO itself has `annotations/instances_val2017.json` beside `val2017/`, but exporters differ.
    """
    own, split = posixpath.dirname(key), _split_of(key)
    folders = [
        posixpath.normpath(join(own, above, inner) or ".")
        for inner in (split, f"images/{split}", "", "images", "data")
        for above in ("..", "")
    ]
    folders = ["" if folder == "." else folder for folder in folders]
    is_own = posixpath.basename(source.storage.locate(own).rstrip("/")).lower() != "annotations"
    return [own, *folders] if is_own else folders


_EXAMPLE = """{
    "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
    "annotations": [{"image_id": 1, "category_id": 7, "bbox": [1, 2, 30, 20]}],
    "categories": [{"id": 7, "name": "cat"}]
}"""
FORMAT = Format(
    "COCO",
    read,
    priority=200,
    options=("file_root", "keypoints", "crowds"),
    example=Example("boxes.json", ("a.png", "b.png"), {"boxes.json": _EXAMPLE}),
)

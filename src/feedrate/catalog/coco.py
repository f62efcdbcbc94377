"""A COCO instances file: images, and the boxes in them."""

import math
import posixpath
from typing import Any

import msgspec

from feedrate.catalog.catalog import Boxes, Catalog, Column, Texts
from feedrate.catalog.manifest import MissingFilesError
from feedrate.catalog.paths import PathFinder, Spread
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.units import format_count

Id = int | float | str


class _Image(msgspec.Struct):
    id: Id
    file_name: str


class _Annotation(msgspec.Struct):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int


class _Instances(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list)


def read_coco(storage: Storage, key: str, document: dict[str, Any]) -> Catalog:
    """Classes are numbered from 0, in the order of their ids. Crowds are left out, as is usual."""
    name = posixpath.basename(key)
    try:
        coco = msgspec.convert(document, _Instances, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not a COCO instances file: {error}.") from None
    if not coco.images:
        raise InputError(f"{name} lists no images.")
    categories = sorted(coco.categories, key=lambda each: _order(_id(each.id)))
    classes = _places([each.id for each in categories], "category", name)
    images = _places([each.id for each in coco.images], "image", name)

    boxes: list[list[tuple[float, ...]]] = [[] for _ in coco.images]
    empty = 0
    for number, each in enumerate(coco.annotations):
        for field, known in (("image_id", images), ("category_id", classes)):
            if _id(value := getattr(each, field)) not in known:
                raise InputError(f"{name}: annotation {number} has an unknown {field}, {value!r}.")
        left, top, width, height = each.bbox
        if not (width > 0 and height > 0 and all(map(math.isfinite, each.bbox))):
            empty += 1
        elif not each.iscrowd:
            row = (left, top, left + width, top + height, classes[_id(each.category_id)])
            boxes[images[_id(each.image_id)]].append(row)

    keys = _find_images(storage, key, [image.file_name.strip() for image in coco.images])
    notes = (
        (f"Passed over {format_count(empty, 'annotation')} with no valid box.",) if empty else ()
    )
    names = tuple(str(category.name).strip() for category in categories)
    return Catalog(
        storage, Texts.of(keys), names, Boxes.of(boxes), notes, {"id": Column.of(images)}
    )


def _id(value: Id) -> int | str:
    """7, 7.0 and "7" are one id."""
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


def _find_images(storage: Storage, key: str, files: list[str]) -> list[str]:
    """COCO itself has `annotations/instances_val2017.json` beside `val2017/`. Exporters differ."""
    folder, name = posixpath.split(key)
    split = posixpath.splitext(name)[0].rpartition("_")[2]
    bases = [
        posixpath.join(folder, above, inner)
        for inner in (split, f"images/{split}", "", "images", "data")
        for above in ("..", "")
    ]
    finder = PathFinder(storage, Spread(files), files, bases)
    keys = [finder.find(file) for file in files]
    if missing := [file for file, found in zip(files, keys, strict=True) if found is None]:
        raise MissingFilesError(
            f"{len(missing):,} of the {len(files):,} images in {name} are missing, such as "
            f"{missing[0]}. Put them beside it or beside its folder, in {split}/ or images/."
        )
    return [found for found in keys if found]

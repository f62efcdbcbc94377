"""Builds the columns of a detection dataset, from a format's boxes or a manifest's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.catalog import BoxInfo, Catalog
from feedrate.catalog.cells import why_no_numbers
from feedrate.catalog.columns import (
    NULL,
    CodedColumn,
    Column,
    Lists,
    Numbers,
    as_floats,
    first_true,
    grouped,
)
from feedrate.catalog.names import label_column, named, plain
from feedrate.catalog.paths import hashes_of
from feedrate.catalog.request import BoxFormat, Request, TargetChoice
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError
from feedrate.units import format_count


def object_columns(
    count: int,
    owners: Sequence[int] | Integers,
    corners: Any,
    fields: Mapping[str, CodedColumn | Numbers],
) -> tuple[dict[str, Column], str]:
    """Group boxes by image. Return a list column for each field, and a note on invalid boxes.

    Args:
        count: The number of images.
        owners: The image of each box.
        corners: The left, top, right and bottom edge of each box.
        fields: A value for each box, such as its label.
    """
    with np.errstate(over="ignore"):
        boxes = np.asarray(corners, np.float32).reshape(-1, 4)
    # torchvision's detectors refuse a box with no area.
    valid = np.flatnonzero(np.isfinite(boxes).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1))
    order, offsets = grouped(np.asarray(owners, np.int64)[valid], count)
    columns: dict[str, Column] = {
        title: Lists(offsets, column.take(valid[order]))
        for title, column in {"boxes": Numbers(boxes), **fields}.items()
    }
    empty = len(boxes) - len(valid)
    note = f"Passed over {format_count(empty, 'annotation')} with no valid box." if empty else ""
    return columns, note


def size_columns(sizes: Any) -> dict[str, Column]:
    """Make the columns `width` and `height` from each image's stated size, which may be 0."""
    width, height = np.nan_to_num(np.asarray(sizes, np.float64)).clip(0, 2**31).astype(np.int64).T
    return {"width": Numbers(width), "height": Numbers(height)}


# The titles of the four columns, and the format if those leave no doubt about it.
_TITLES: tuple[tuple[str, BoxFormat | None], ...] = (
    ("xmin ymin xmax ymax", "xyxy"),
    ("x1 y1 x2 y2", "xyxy"),
    ("x0 y0 x1 y1", "xyxy"),
    ("left top right bottom", "xyxy"),
    ("xmin ymin w h", "xywh"),
    ("xcenter ycenter w h", "cxcywh"),
    ("cx cy w h", "cxcywh"),
    ("x y w h", None),
    ("xmin ymin width height", None),
    ("left top width height", "xywh"),
    ("xcenter ycenter width height", "cxcywh"),
    ("x y width height", None),
)
_WHOLE_BOX = ({"bbox", "box", "boundingbox"},)


def with_boxes(catalog: Catalog, request: Request) -> Catalog:
    """Turn a manifest with a row for each box into a catalog with a row for each image.

    The catalog is returned as it is if its rows are not boxes, or the caller wants another target.
    """
    if request.boxes is False or request.choice.target or request.masks:
        return catalog
    titles, stated = _box_columns(catalog)
    if not titles:
        return catalog
    firsts, owners = _images(catalog)
    label = request.choice.label or label_column(catalog.columns, catalog.name)
    if not request.boxes and not (label and (stated or len(firsts) < len(catalog))):
        return catalog
    if not (layout := request.boxes or stated):
        raise InputError(
            f"{catalog.name} has a row for each box, in {', '.join(titles)}. Say what the four "
            'numbers are with boxes="xywh", "xyxy" or "cxcywh", or pass boxes=False.'
        )
    edges = _numbers(catalog, titles)
    rows = np.flatnonzero(~np.isnan(edges).all(1))  # An image without objects has empty cells.
    label = catalog.find_column(label) if label else "label"
    fields = (
        {"label": CodedColumn.of_names(np.zeros(len(catalog)), ["object"])}
        if label == "label"
        else {}
    )
    columns: dict[str, Column] = {}
    for title, column in catalog.columns.items():
        assert isinstance(column, CodedColumn)
        if title == label or title in ("area", "iscrowd") or _varies(column, firsts, owners):
            fields[title] = column
        else:
            columns[title] = column.take(firsts)
    items = {title: _items(title, each.take(rows)) for title, each in fields.items()}
    for title in titles:
        items.pop(title, None)
        columns.pop(title, None)
    listed, note = object_columns(len(firsts), owners[rows], _corners(edges[rows], layout), items)
    sizes = [as_floats(columns[side]) if side in columns else None for side in ("width", "height")]
    if sizes[0] is not None and sizes[1] is not None:
        columns |= size_columns(np.stack([sizes[0], sizes[1]], axis=1))
    objects = BoxInfo(is_relative=_are_relative(catalog, edges, rows))
    images = replace(catalog, columns={}).take(firsts)
    choice = TargetChoice(label)
    return replace(images, columns=columns | listed, choice=choice, objects=objects).with_notes(
        note
    )


def _box_columns(catalog: Catalog) -> tuple[list[str], BoxFormat | None]:
    known = {
        plain(title).removeprefix("bbox").removeprefix("box").replace("centre", "center"): title
        for title in sorted(catalog.columns, key=len)  # `bbox_width` comes before the image's.
    }
    whole = named(catalog.columns, _WHOLE_BOX)[:1]
    for names, layout in _TITLES:
        if all(name in known for name in names.split()) and (layout or not whole):
            return [known[name] for name in names.split()], layout
    return whole, None


def _images(catalog: Catalog) -> tuple[Integers, Integers]:
    """Return the first row of each image, in order, and the image of each row."""
    _, firsts, owners = np.unique(hashes_of(catalog.keys), return_index=True, return_inverse=True)
    return np.sort(firsts), firsts.argsort().argsort()[owners]


def _numbers(catalog: Catalog, titles: list[str]) -> NDArray[np.float64]:
    def box(value: object) -> list[float]:
        cells = value.replace(",", " ").split() if isinstance(value, str) else value
        try:
            left, top, right, bottom = map(float, cells or [np.nan] * 4)  # type: ignore[call-overload]
        except (TypeError, ValueError):
            raise InputError(
                f"in {catalog.name}, {titles[0]!r} holds {value!r:.60}, which is not four numbers."
            ) from None
        return [left, top, right, bottom]

    if len(titles) == 1:
        return np.array([box(value) for value in catalog.columns[titles[0]]])
    sides = []
    for title in titles:
        column = catalog.columns[title]
        assert isinstance(column, CodedColumn)
        if (values := as_floats(column)) is None:
            row = why_no_numbers(column) or 0
            raise InputError(f"{catalog.place(row)}: {title} is {column[row]!r:.60}, not a number.")
        sides.append(values)
    return np.stack(sides, axis=1)


def _are_relative(catalog: Catalog, edges: NDArray[np.float64], rows: Integers) -> bool:
    """Whether the boxes are fractions, which may pass 1. No real box in pixels ends before 2."""
    is_small = np.nanmax(edges[rows], axis=1) < 2
    if 2 * is_small.sum() <= len(rows):
        return False
    if (at := first_true(~is_small)) is not None:
        raise InputError(
            f"{catalog.place(rows[at])}: this box is in pixels, while most are shares of the "
            "image's sides."
        )
    return True


def _corners(edges: NDArray[np.float64], layout: BoxFormat) -> NDArray[np.float64]:
    first, second = edges[:, :2], edges[:, 2:]
    first = first - second / 2 if layout == "cxcywh" else first
    return edges if layout == "xyxy" else np.hstack([first, first + second])


def _varies(column: CodedColumn, firsts: Integers, owners: Integers) -> bool:
    """Whether a column differs within an image, so that it describes boxes and not images."""
    own, first = column.codes, column.codes[firsts][owners]
    pairs = zip(own[own != first].tolist(), first[own != first].tolist(), strict=True)
    return any(NULL in pair or len({*column.spellings.some(pair)}) > 1 for pair in pairs)


def _items(title: str, column: CodedColumn) -> CodedColumn | Numbers:
    if title in ("area", "iscrowd") and (values := as_floats(column)) is not None:
        return Numbers(np.nan_to_num(values).astype(np.float32 if title == "area" else np.int64))
    return column.compacted()

"""Builds the columns of a detection data set, for every format that has boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedrate.catalog.columns import Coded, Column, Lists, Numbers, grouped
from feedrate.catalog.texts import Integers
from feedrate.units import format_count


def object_columns(
    count: int,
    owners: Sequence[int] | Integers,
    corners: Any,
    fields: Mapping[str, Coded | Numbers],
) -> tuple[dict[str, Column], str]:
    """A list for each of `count` images in every column, and a note on what was left out.

    Args:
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
    """From each image's stated width and height, which are 0 where there are none."""
    width, height = np.nan_to_num(np.asarray(sizes, np.float64)).clip(0, 2**31).astype(np.int64).T
    return {"width": Numbers(width), "height": Numbers(height)}

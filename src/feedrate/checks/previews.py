"""Turns samples into thumbnails and words, since people find a wrong target by eye.

A sample's parts are told apart by their types, names and shapes. Whatever had to be guessed, such
as the format of a box, is said beside the picture.
"""

import base64
import contextlib
import io
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedrate.checks import dataset_state, labels
from feedrate.checks.digests import BOX_NAMES, LABEL_NAMES
from feedrate.checks.result import Box, Picture, Preview
from feedrate.errors import summarise
from feedrate.measure.contents import sample_rate_of

Array = NDArray[Any]

_SIDE, _LEAST_SIDE = 224, 8
_MOST_PARTS, _MOST_PICTURES, _MOST_BOXES, _FRAMES, _LONGEST_TEXT = 16, 6, 100, 3, 300
_LEAST_WAVEFORM, _CHANNEL_HEIGHT = 2000, 56
_CLASS_NAMES = (*LABEL_NAMES, "class_labels", "category", "category_id")
_COLORS = np.array(
    [
        *((230, 25, 75), (60, 180, 75), (0, 130, 200), (255, 225, 25), (145, 30, 180)),
        *((245, 130, 48), (70, 240, 240), (240, 50, 230), (170, 110, 40), (0, 128, 128)),
        (210, 245, 60),
    ]
)
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 12
_SHORT.maxother = 80


@dataclass
class Previewer:
    """Previews the first samples that it is given. Each worker has a copy."""

    left: int
    classes: dict[int, str] = field(default_factory=dict)
    normalization: tuple[Array, Array] | None = None
    """The mean and the deviation to undo."""
    sample_rate: int | None = None

    @classmethod
    def of(cls, dataset: Any, count: int) -> "Previewer":
        found = None
        for _, step in dataset_state.walk(dataset):
            with contextlib.suppress(Exception):
                if type(step).__name__ == "Normalize":
                    found = np.asarray(step.mean, float), np.asarray(step.std, float)
        return cls(count, labels.class_names(dataset), found, sample_rate_of(dataset))

    def take(self, samples: list[Any], *, batched: bool) -> list[Preview]:
        if self.left and samples and not batched:
            samples = _unbatch(samples[0], self.left)
        chosen = samples[: self.left]
        self.left -= len(chosen)
        return [self._preview(sample) for sample in chosen]

    def _preview(self, sample: Any) -> Preview:
        try:
            return self._draw(dict(_parts(sample)))
        except Exception as error:  # That must not pass for a fault of the sample.
            return Preview((), (("cannot be shown", summarise(error)),))

    def _draw(self, parts: dict[str, Any]) -> Preview:
        words = {name: self._describe(name, value) for name, value in parts.items()}
        images: list[Array] = []
        waveforms: list[Picture] = []
        mask: Array | None = None
        boxes: tuple[Box, ...] = ()
        arrays = {name: _array(value) for name, value in parts.items()}
        # A dictionary may list the mask before its image.
        for name in sorted(parts, key=lambda name: _is_named_mask(name, parts[name])):
            if (array := arrays[name]) is None or _last(name) in BOX_NAMES:
                continue
            size = images[0].shape[:2] if images else None
            if size and (levels := _mask_levels(name, parts[name], array, size)) is not None:
                mask = levels if mask is None else mask
                words[name] += _describe_mask(array, levels, size)
            elif (channels := _channels(array)) is not None:
                waveforms.append(_picture(_plot(channels), None, ()))
                words[name] += self._describe_waveform(channels)
            elif frames := _frames(array):
                images += [self._to_rgb(frame) for frame in frames]
                words[name] += f", from {array.min():.3g} to {array.max():.3g}"
        for name, value in parts.items():
            is_boxes = _last(name) in BOX_NAMES or type(value).__name__ == "BoundingBoxes"
            if images and is_boxes and (array := arrays[name]) is not None and not boxes:
                boxes, note = _boxes(name, value, array, images[0].shape, self._names(parts, array))
                words[name] += note
        pictures = [_picture(image, None, ()) for image in images[1:_MOST_PICTURES]]
        first = [_picture(images[0], mask, boxes)] if images else []
        return Preview((*first, *pictures, *waveforms)[:_MOST_PICTURES], tuple(words.items()))

    def _describe(self, name: str, value: Any) -> str:
        if isinstance(value, str):
            return value[:_LONGEST_TEXT] + "…" * (len(value) > _LONGEST_TEXT)
        if isinstance(value, Image.Image):
            return f"{value.mode} {value.width} x {value.height}"
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            kind = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
            if value.ndim > 1:
                return kind
            if value.ndim == 1:
                first = value[: _SHORT.maxlist + 1].tolist()  # type: ignore[index]
                rounded = [round(each, 3) if type(each) is float else each for each in first]
                return f"{kind}: {_SHORT.repr(rounded)}"
            value = value.item()
        if isinstance(value, Integral) and _last(name) in (*_CLASS_NAMES, "[1]"):
            return f"{value} ({self.classes[int(value)]})" if value in self.classes else str(value)
        return _SHORT.repr(value)

    def _describe_waveform(self, channels: Array) -> str:
        rate, peak = self.sample_rate, np.abs(channels).max()
        length = f", {channels.shape[1] / rate:.2f} s at {rate:,} Hz" if rate else ""
        return length + (f", peak {peak:.3g}" if peak else ", silent")

    def _names(self, parts: dict[str, Any], boxes: Array) -> list[str]:
        for name, value in parts.items():
            if _last(name) in _CLASS_NAMES and np.shape(value) == (len(boxes),):
                return [str(self.classes.get(each, each)) for each in np.asarray(value).tolist()]
        return []

    def _to_rgb(self, image: Array) -> Array:
        if image.dtype != np.uint8:
            image = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
            low, high = image.min(), image.max()
            if (low < 0 or high > 1) and self.normalization:
                mean, deviation = self.normalization
                if {mean.size, deviation.size} <= {1, image.shape[2]}:
                    undone = image * deviation.ravel() + mean.ravel()
                    # Random erasing writes noise, which lies outside of the range.
                    if np.mean((undone > -0.01) & (undone < 1.01)) > 0.9:
                        image, low, high = undone.clip(0, 1), 0, 1
            if low < 0 or high > 1:
                image = (image - low) / ((high - low) or 1)
            image = (image * 255).round().astype(np.uint8)
        return image[..., :3] if image.shape[2] >= 3 else image[..., :1].repeat(3, axis=2)


def _parts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the parts of a sample by name. A list of numbers is one part."""
    is_list = isinstance(value, list | tuple)
    if is_list and value and all(isinstance(each, Mapping) and "bbox" in each for each in value):
        for key in ("bbox", "category_id"):  # COCO's annotations.
            yield f"{name}.{key}".lstrip("."), [each.get(key) for each in value]
    elif isinstance(value, Mapping) and depth < 3:
        for key in list(value)[:_MOST_PARTS]:
            yield from _parts(value[key], f"{name}.{key}" if name else str(key), depth + 1)
    elif is_list and depth < 3 and 0 < len(value) <= _MOST_PARTS and not _is_flat(value, depth):
        for at, part in enumerate(value):
            step = f".{value._fields[at]}" if hasattr(value, "_fields") else f"[{at}]"
            yield from _parts(part, f"{name}{step}".lstrip("."), depth + 1)
    else:
        yield name or "sample", value


def _is_flat(items: Any, depth: int) -> bool:
    if not depth and isinstance(items, tuple):
        return False
    rows = (each if isinstance(each, list | tuple) else [each] for each in items)
    return all(isinstance(each, int | float | str | np.generic) for row in rows for each in row)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _unbatch(sample: Any, most: int) -> list[Any]:
    """Split what a dataset has batched itself, which shows in a fourth or a fifth axis."""
    with contextlib.suppress(Exception):
        parts = dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
        (count,) = {len(each) for each in parts.values()}
        if any(getattr(each, "ndim", 0) >= 4 for each in parts.values()):
            rows = [{k: each[at] for k, each in parts.items()} for at in range(min(count, most))]
            return rows if isinstance(sample, Mapping) else [tuple(r.values()) for r in rows]
    return [sample]


def _array(value: Any) -> Array | None:
    if isinstance(value, torch.Tensor):
        plain = value.detach().cpu().as_subclass(torch.Tensor)
        value = plain.float() if plain.is_floating_point() else plain
    elif isinstance(value, Image.Image):
        value = value if value.mode in ("1", "L", "P", "I", "I;16", "F") else value.convert("RGB")
    elif not isinstance(value, np.ndarray | list | tuple):
        return None
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else None
    return None


def _frames(array: Array) -> list[Array]:
    """Return an image, or a few frames of a clip, as height x width x channels."""
    if array.ndim == 4 and array.size:
        if array.shape[0] == 3 and 3 not in (array.shape[1], array.shape[3]):
            array = array.swapaxes(0, 1)
        picked = np.unique(np.linspace(0, len(array) - 1, _FRAMES).astype(int))
        return [frame for at in picked for frame in _frames(array[at])]
    if array.ndim == 2 and (array.dtype.kind == "f" or array.itemsize == 1):
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] <= 4:
        array = array.transpose(1, 2, 0)
    is_image = array.ndim == 3 and 1 <= array.shape[2] <= 4 and min(array.shape[:2]) >= _LEAST_SIDE
    return [array] if is_image else []


def _channels(array: Array) -> Array | None:
    """Return a few long rows of floats or of 16-bit PCM as channels x time, scaled to 1."""
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype == np.int16):
        return None
    rows = np.atleast_2d(array)
    rows = rows.T if len(rows) > rows.shape[1] else rows
    if not 0 < len(rows) < _LEAST_SIDE or rows.shape[1] < _LEAST_WAVEFORM:
        return None
    if array.dtype.kind == "f":
        return rows
    return rows / np.float32(2**15) if rows.min() < -100 else None  # Or else they are tokens.


def _plot(channels: Array) -> Array:
    """Draw each channel's lowest and highest value over time, scaled to the peak."""
    values = np.nan_to_num(channels, posinf=0, neginf=0)
    starts = np.arange(_SIDE) * values.shape[1] // _SIDE
    reach = (_CHANNEL_HEIGHT / 2 - 2) / float(np.abs(values).max() or 1)
    low, high = (
        (reach * each.reduceat(values, starts, axis=1)).round()[:, None]
        for each in (np.minimum, np.maximum)
    )
    levels = np.arange(_CHANNEL_HEIGHT // 2, -_CHANNEL_HEIGHT // 2, -1)[:, None]
    is_drawn = ((low <= levels) & (levels <= high)).reshape(-1, _SIDE, 1)
    return np.where(is_drawn, _COLORS[2], 240).astype(np.uint8)


def _is_named_mask(name: str, value: Any) -> bool:
    named = any(word in _last(name) for word in ("mask", "seg", "label", "annotation"))
    return type(value).__name__ == "Mask" or (named and "attention" not in name)


def _mask_levels(name: str, value: Any, array: Array, size: tuple[int, ...]) -> Array | None:
    """Return a number for each pixel, 0 for the background, or None if it is no mask."""
    if array.ndim == 3 and array.shape[:2] == size and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or min(array.shape[-2:]) < _LEAST_SIDE:
        return None
    if not _is_named_mask(name, value):
        is_plane = array.shape in (size, (1, *size))
        is_whole = array.dtype.kind != "f" or np.array_equal(array, array.round())
        if not is_plane or not is_whole or len(np.unique(array)) > 64:  # A second grey view.
            return None
    levels = np.nan_to_num(array).round().astype(np.int32)
    if array.ndim == 2 or len(array) == 1:
        return levels.reshape(array.shape[-2:])
    numbers = np.arange(1, len(array) + 1, dtype=np.int32)[:, None, None]  # One for each object.
    merged: Array = ((levels > 0) * numbers).max(axis=0, initial=0)
    return merged


def _describe_mask(array: Array, levels: Array, size: tuple[int, ...]) -> str:
    values = [round(each, 3) for each in np.unique(array)[: _SHORT.maxlist + 1].tolist()]
    odd = ", not of its image's size" * (levels.shape != size)
    return f", a mask with the values {_SHORT.repr(values)}{odd}"


def _boxes(
    name: str, value: Any, array: Array, shape: tuple[int, ...], names: list[str]
) -> tuple[tuple[Box, ...], str]:
    """Return the boxes, and how they were read."""
    if not array.size or array.ndim > 2 or array.shape[-1] != 4:
        return (), ""
    rows = np.nan_to_num(array.reshape(-1, 4).astype(float))
    form = getattr(getattr(value, "format", None), "name", "")
    is_relative = not form and 0 < float(rows.max()) <= 1
    if not form:
        has_corners = (rows[:, 2:] >= rows[:, :2]).all() and _last(name) != "bbox"
        form = "XYXY" if has_corners else "CXCYWH" if is_relative else "XYWH"
    starts, sizes = np.hsplit(rows if is_relative else rows / np.tile(shape[1::-1], 2), 2)
    if form == "XYXY":
        sizes = sizes - starts
    elif form == "CXCYWH":
        starts = starts - sizes / 2
    outside = int(((starts < -0.01) | (starts + sizes > 1.01)).any(axis=1).sum())
    places = np.hstack([starts, sizes]).clip(-9, 9).round(4).tolist()[:_MOST_BOXES]
    boxes = tuple(
        Box(left, top, width, height, names[at][:40] if names else "")
        for at, (left, top, width, height) in enumerate(places)
    )
    note = f", drawn as {form}{' in fractions' * is_relative}"
    return boxes, note + f", {outside} past the edge" * bool(outside)


def _picture(image: Array, mask: Array | None, boxes: tuple[Box, ...]) -> Picture:
    scale = _SIDE / max(image.shape[:2])
    size = max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1)
    nearest = Image.Resampling.NEAREST
    shown = Image.fromarray(image).resize(size, nearest if scale > 1 else Image.Resampling.BOX)
    if mask is not None:
        levels, pixels = np.asarray(Image.fromarray(mask).resize(size, nearest)), np.array(shown)
        color = _COLORS[(levels - 1) % len(_COLORS)]
        edges = (levels != np.roll(levels, 1, 0)) | (levels != np.roll(levels, 1, 1))
        cover = np.where(levels == 0, 0, np.where(edges, 1, 0.45))[..., None]
        shown = Image.fromarray((pixels * (1 - cover) + color * cover).astype(np.uint8))
    shown.save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return Picture(base64.b64encode(file.getvalue()).decode(), boxes)

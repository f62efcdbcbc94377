"""From a file's bytes, or a pack's record, to a source. The content tells which it is."""

import contextlib
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from feedrate.images import markers, pillow, tiny
from feedrate.images.pillow import BadImage
from feedrate.images.sources import Array, Patch, Picture, Pixels, Source
from feedrate.images.splicing import splice

TILED, RAW = b"\x89FRT", b"\x89FRP"
TILED_START = struct.Struct("<4sBB")
"""Its mark, the EXIF orientation, and the MCUs in a tile."""
RAW_START = struct.Struct("<4sBII")
"""Its mark, the EXIF orientation, the height and the width."""

_FEWEST_SPARED = 16  # Rows. For fewer, stopping early costs more than it saves.


def open_image(file: bytes, *, upright: bool = False) -> Source:
    """With `upright`, it is turned as its EXIF orientation says."""
    source: _Jpeg | _Tiled | _Raw | Picture
    if file.startswith(TILED):
        source = _Tiled(file)
    elif file.startswith(RAW):
        source = _Raw(file)
    else:
        layout = markers.read_layout(np.frombuffer(file, np.uint8)).tolist()
        usual = layout[markers.KIND] != markers.OTHER and layout[markers.HEIGHT]
        source = _Jpeg(file, layout) if usual else Picture(pillow.decode(file))
    if upright and _orientation(source, file) != 1:
        return Picture(ImageOps.exif_transpose(source.original()))
    return source


def as_file(record: bytes) -> bytes:
    """A pack's record as an ordinary image file."""
    if record.startswith(TILED):
        tiled = _Tiled(record)
        jpeg: bytes = tiled.joined(0, 0, tiled.height, tiled.width).tobytes()
        exif = pillow.exif_with(record[4]) if record[4] != 1 else b""
        return jpeg[:2] + (exif and b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif) + jpeg[2:]
    if record.startswith(RAW):
        raw = _Raw(record)
        return b"P6 %d %d 255\n" % (raw.width, raw.height) + record[RAW_START.size :]
    return record


def _orientation(source: Source, file: bytes) -> int:
    if isinstance(source, _Tiled | _Raw):
        return file[4]
    if isinstance(source, Picture):
        return pillow.orientation_of(source.original())
    with pillow.opened(file) as image:
        return pillow.orientation_of(image)


def decode_small(sources: Iterable[Source]) -> None:
    """Now, in one loop. Between Python's steps, the decoder would start cold for each of them."""
    for source in sources:
        if type(source) is _Jpeg and source.height * source.width <= tiny.MOST_PIXELS:
            with contextlib.suppress(ValueError):
                source.decoded = simplejpeg.decode_jpeg(source.file), 0, 0


def decode_alike(files: Sequence[bytes]) -> Array | None:
    """Tiny images of one size, as one array. None for any others, and at any doubt."""
    data, start = np.frombuffer(b"".join(files), np.uint8), files[0][: RAW_START.size]
    with contextlib.suppress(ValueError, IndexError, BadImage):
        if not start.startswith(RAW):
            return tiny.decode(data, np.cumsum([0, *map(len, files)]))  # type: ignore[no-any-return]
        first = _Raw(files[0])
        if all(len(file) == len(files[0]) and file.startswith(start) for file in files):
            pixels = np.ascontiguousarray(data.reshape(len(files), -1)[:, RAW_START.size :])
            return pixels.reshape(-1, first.height, first.width, 3)
    return None


class _Scalable(Source):
    is_encoded = True

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        return self.reduced_patch(top, left, bottom, right, 1)[0]


def _decode(
    jpeg: Any, height: int, width: int, most: float, cut: bool = False
) -> tuple[Array, int]:
    """A `cut` file has more rows than its header says, and the decoder complains of the rest."""
    if most < 2 and not cut:
        return simplejpeg.decode_jpeg(jpeg), 1
    # The decoder takes a size and not a factor, and for a small image several factors give it.
    factor = next(each for each in (8, 4, 2, 1) if each <= max(min(most, height / 9, width / 9), 1))
    pixels = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
    least = {"min_height": len(pixels), "min_width": pixels.shape[1]} if factor > 1 else {}
    try:
        simplejpeg.decode_jpeg(jpeg, buffer=pixels, **least)
    except ValueError as error:
        if not (cut and str(error).endswith("extraneous bytes before marker 0xd9")):
            raise
    return pixels, factor


class _Jpeg(_Scalable):
    decoded: Patch | None = None

    def __init__(self, file: bytes, layout: list[int]) -> None:
        self.file, self._layout = file, layout
        self.height, self.width = layout[markers.HEIGHT], layout[markers.WIDTH]
        pillow.check_size(self.height, self.width)

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, most: float
    ) -> tuple[Patch, int]:
        if self.decoded and most < 2:
            return self.decoded, 1
        jpeg: bytes | bytearray = self.file
        height = self.height
        if cut := height - bottom > _FEWEST_SPARED and self._layout[0] == markers.ONE_SCAN:
            # Subsampled colour is blended with that of the next row, so decode that too.
            jpeg, height, at = bytearray(jpeg), bottom + 1, self._layout[markers.FRAME_AT]
            jpeg[at + 1 : at + 3] = height.to_bytes(2)
        try:
            pixels, factor = _decode(jpeg, height, self.width, most, cut)
        except ValueError:  # Pillow bears some faults, and names the others.
            pixels, factor = np.asarray(self.original()), 1
        return (pixels, 0, 0), factor

    def original(self) -> Image.Image:
        return pillow.decode(self.file)


class _Tiled(_Scalable):
    def __init__(self, record: bytes) -> None:
        self._record = record
        self._data = np.frombuffer(record, np.uint8)[TILED_START.size :]
        self._layout = markers.read_layout(self._data)
        kind, self.height, self.width, *_, self._tile_height, mcu_width = self._layout[:8].tolist()
        if kind != markers.ONE_SCAN or not record[5]:
            raise BadImage("its header is damaged")
        pillow.check_size(self.height, self.width)
        self._tile_width = record[5] * mcu_width
        self._margin = int(max(self._tile_height, mcu_width) > 8)

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, most: float
    ) -> tuple[Patch, int]:
        # Subsampled colour is blended with its neighbours', unless the image is very narrow.
        margin = self._margin
        top, left = max(top - margin, 0), max(min(left - margin, self.width - 8), 0)
        top, left = top - top % self._tile_height, left - left % self._tile_width
        bottom, right = min(bottom + margin, self.height), right + margin
        right = min(right + -right % self._tile_width, self.width)
        jpeg = self.joined(top, left, bottom, right)
        try:
            pixels, factor = _decode(jpeg, bottom - top, right - left, most)
        except ValueError as error:
            raise BadImage(f"its tiles are damaged ({error})") from None
        return (pixels, top, left), factor

    def joined(self, top: int, left: int, bottom: int, right: int) -> Any:
        try:
            return splice(self._data, self._layout, self._record[5], top, left, bottom, right)
        except (IndexError, ValueError):
            raise BadImage("its tiles are damaged") from None

    def original(self) -> Image.Image:
        return pillow.decode(as_file(self._record))


class _Raw(Pixels):
    def __init__(self, record: bytes) -> None:
        start = record[: RAW_START.size].ljust(RAW_START.size, b"\0")
        _, self._orientation, height, width = RAW_START.unpack(start)
        pillow.check_size(height, width)
        if len(record) != RAW_START.size + 3 * height * width:
            raise BadImage("its pixels are damaged")
        pixels = np.frombuffer(record, np.uint8, offset=RAW_START.size)
        super().__init__(pixels.reshape(height, width, 3))

    def original(self) -> Image.Image:
        image = Image.fromarray(self._array)
        if self._orientation != 1:
            image.info["exif"] = pillow.exif_with(self._orientation)
        return image

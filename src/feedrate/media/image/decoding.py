"""Opens an image file, or a pack's record, as a lazy image. The first bytes tell the format.

Ordinary JPEGs go to libjpeg-turbo, and every other file to Pillow. A pack may also hold tiled JPEGs
and raw pixels, which `encoding` writes.
"""

import contextlib
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from feedrate.media.image import pillow
from feedrate.media.image.jpeg import batch_decoder, header
from feedrate.media.image.jpeg.tiles import splice
from feedrate.media.image.lazy import ArrayImage, LazyImage, Patch, PillowImage, PixelArray
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.media.jit import Kernel

TILED_MAGIC, RAW_MAGIC = b"\x89FRT", b"\x89FRP"
TILED_HEADER = struct.Struct("<4sBB")
"""The magic bytes, the EXIF orientation, and the number of MCUs in a tile."""
RAW_HEADER = struct.Struct("<4sBII")
"""The magic bytes, the EXIF orientation, the height and the width."""

_MIN_SKIPPED_ROWS = 16  # For fewer, stopping early costs more than it saves.


def open_image(file: bytes, *, upright: bool = False) -> LazyImage:
    """Open an image. With `upright`, rotate it as its EXIF orientation says."""
    source: _JpegImage | _TiledJpegImage | _RawImage | PillowImage
    if file.startswith(TILED_MAGIC):
        source = _TiledJpegImage(file)
    elif file.startswith(RAW_MAGIC):
        source = _RawImage(file)
    else:
        layout = header.read_layout(np.frombuffer(file, np.uint8)).tolist()
        is_supported = layout[header.KIND] != header.UNSUPPORTED and layout[header.HEIGHT]
        source = _JpegImage(file, layout) if is_supported else PillowImage(pillow.decode(file))
    if upright and _orientation(source, file) != 1:
        return PillowImage(ImageOps.exif_transpose(source.original()))
    return source


def kernels_for(file: bytes) -> tuple[Kernel, ...]:
    """Return the kernels that opening files like this one needs, to load before workers fork."""
    if file.startswith(RAW_MAGIC):
        return ()
    if file.startswith(TILED_MAGIC):
        return header.read_layout, splice
    if file.startswith(b"\xff\xd8") and len(file) <= batch_decoder.MAX_PIXELS:
        return header.read_layout, batch_decoder.decode_same_size
    return (header.read_layout,)


def to_image_file(record: bytes) -> bytes:
    """Convert a pack's record to an ordinary image file. Other bytes are returned unchanged."""
    if record.startswith(TILED_MAGIC):
        tiled = _TiledJpegImage(record)
        jpeg: bytes = tiled.spliced(0, 0, tiled.height, tiled.width).tobytes()
        exif = pillow.exif_with(record[4]) if record[4] != 1 else b""
        return jpeg[:2] + (exif and b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif) + jpeg[2:]
    if record.startswith(RAW_MAGIC):
        raw = _RawImage(record)
        return b"P6 %d %d 255\n" % (raw.width, raw.height) + record[RAW_HEADER.size :]
    return record


def _orientation(source: LazyImage, file: bytes) -> int:
    if isinstance(source, _TiledJpegImage | _RawImage):
        return file[4]
    if isinstance(source, PillowImage):
        return pillow.orientation_of(source.original())
    with pillow.opened(file) as image:
        return pillow.orientation_of(image)


def predecode_small(sources: Iterable[LazyImage]) -> None:
    """Decode the small JPEGs among `sources` now, while the decoder is warm in the cache."""
    for source in sources:
        if type(source) is _JpegImage and source.height * source.width <= batch_decoder.MAX_PIXELS:
            with contextlib.suppress(ValueError):
                source.decoded = simplejpeg.decode_jpeg(source.file), 0, 0


def decode_batch(files: Sequence[bytes]) -> PixelArray | None:
    """Decode small images of one size into one array. Return None if any is unusual or damaged."""
    data, start = np.frombuffer(b"".join(files), np.uint8), files[0][: RAW_HEADER.size]
    with contextlib.suppress(ValueError, IndexError, ImageDecodeError):
        if not start.startswith(RAW_MAGIC):
            return batch_decoder.decode_same_size(data, np.cumsum([0, *map(len, files)]))  # type: ignore[no-any-return]
        first = _RawImage(files[0])
        if all(len(file) == len(files[0]) and file.startswith(start) for file in files):
            pixels = np.ascontiguousarray(data.reshape(len(files), -1)[:, RAW_HEADER.size :])
            return pixels.reshape(-1, first.height, first.width, 3)
    return None


class _EncodedJpeg(LazyImage):
    is_encoded = True

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        return self.reduced_patch(top, left, bottom, right, 1)[0]


def _decode(
    jpeg: Any, height: int, width: int, max_factor: float, is_cut_short: bool = False
) -> tuple[PixelArray, int]:
    """Decode a JPEG, shrunk by up to `max_factor`. Return the pixels and the factor used.

    `is_cut_short` says that the header's height was lowered, to skip the rows below it.
    """
    if max_factor < 2 and not is_cut_short:
        return simplejpeg.decode_jpeg(jpeg), 1
    # The decoder takes a size and not a factor, and for a small image several factors give it.
    factor = next(
        each for each in (8, 4, 2, 1) if each <= max(min(max_factor, height / 9, width / 9), 1)
    )
    pixels = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
    min_size = {"min_height": len(pixels), "min_width": pixels.shape[1]} if factor > 1 else {}
    try:
        simplejpeg.decode_jpeg(jpeg, buffer=pixels, **min_size)
    except ValueError as error:
        # The decoder objects to the skipped rows once it has written ours. simplejpeg raises
        # ValueError for every fault, so only its text tells this one from damage.
        if not (is_cut_short and str(error).endswith("extraneous bytes before marker 0xd9")):
            raise
    return pixels, factor


class _JpegImage(_EncodedJpeg):
    """An ordinary JPEG. Decoding stops after the last row that is asked for."""

    decoded: Patch | None = None

    def __init__(self, file: bytes, layout: list[int]) -> None:
        self.file, self._layout = file, layout
        self.height, self.width = layout[header.HEIGHT], layout[header.WIDTH]
        pillow.check_size(self.height, self.width)

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, max_factor: float
    ) -> tuple[Patch, int]:
        if self.decoded and max_factor < 2:
            return self.decoded, 1
        jpeg: bytes | bytearray = self.file
        height = self.height
        if (
            is_cut_short := height - bottom > _MIN_SKIPPED_ROWS
            and self._layout[header.KIND] == header.SINGLE_SCAN
        ):
            # Subsampled colour is blended with that of the next row, so decode that too.
            jpeg, height, at = bytearray(jpeg), bottom + 1, self._layout[header.FRAME_OFFSET]
            jpeg[at + 1 : at + 3] = height.to_bytes(2)
        try:
            pixels, factor = _decode(jpeg, height, self.width, max_factor, is_cut_short)
        except ValueError:  # Pillow tolerates some faults, and explains the others.
            pixels, factor = np.asarray(self.original()), 1
        return (pixels, 0, 0), factor

    def original(self) -> Image.Image:
        return pillow.decode(self.file)


class _TiledJpegImage(_EncodedJpeg):
    """A pack's tiled JPEG. Only the tiles under a region are decoded."""

    def __init__(self, record: bytes) -> None:
        self._record = record
        self._data = np.frombuffer(record, np.uint8)[TILED_HEADER.size :]
        self._layout = header.read_layout(self._data)
        kind, self.height, self.width, *_, self._tile_height, mcu_width = self._layout[:8].tolist()
        if kind != header.SINGLE_SCAN or not record[5]:
            raise ImageDecodeError("its header is damaged")
        pillow.check_size(self.height, self.width)
        self._tile_width = record[5] * mcu_width
        self._margin = int(max(self._tile_height, mcu_width) > 8)

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, max_factor: float
    ) -> tuple[Patch, int]:
        # Subsampled colour is blended with its neighbours', unless the image is very narrow.
        margin = self._margin
        top, left = max(top - margin, 0), max(min(left - margin, self.width - 8), 0)
        top, left = top - top % self._tile_height, left - left % self._tile_width
        bottom, right = min(bottom + margin, self.height), right + margin
        right = min(right + -right % self._tile_width, self.width)
        jpeg = self.spliced(top, left, bottom, right)
        try:
            pixels, factor = _decode(jpeg, bottom - top, right - left, max_factor)
        except ValueError as error:
            raise ImageDecodeError(f"its tiles are damaged ({error})") from None
        return (pixels, top, left), factor

    def spliced(self, top: int, left: int, bottom: int, right: int) -> Any:
        """Join the tiles under a region into an ordinary JPEG."""
        try:
            return splice(self._data, self._layout, self._record[5], top, left, bottom, right)
        except (IndexError, ValueError):
            raise ImageDecodeError("its tiles are damaged") from None

    def original(self) -> Image.Image:
        return pillow.decode(to_image_file(self._record))


class _RawImage(ArrayImage):
    """A pack's uncompressed pixels."""

    def __init__(self, record: bytes) -> None:
        start = record[: RAW_HEADER.size].ljust(RAW_HEADER.size, b"\0")
        _, self._orientation, height, width = RAW_HEADER.unpack(start)
        pillow.check_size(height, width)
        if len(record) != RAW_HEADER.size + 3 * height * width:
            raise ImageDecodeError("its pixels are damaged")
        pixels = np.frombuffer(record, np.uint8, offset=RAW_HEADER.size)
        super().__init__(pixels.reshape(height, width, 3))

    def original(self) -> Image.Image:
        image = Image.fromarray(self._array)
        if self._orientation != 1:
            image.info["exif"] = pillow.exif_with(self._orientation)
        return image

"""Opens an image file, or a pack's record, as a lazy image. The first bytes tell the format.

Ordinary JPEGs go to our own decoder, other JPEGs to libjpeg-turbo, and every other file to Pillow.
Each hands what it cannot read to the next. A pack may also hold tiled JPEGs and raw pixels, which
`encoding` writes.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from feedrate.media.image import pillow
from feedrate.media.image.jpeg import decoder, huffman, tiles
from feedrate.media.image.jpeg.header import Header, Window, read_header
from feedrate.media.image.lazy import ArrayImage, LazyImage, Patch, PillowImage, PixelArray
from feedrate.media.image.pillow import ImageDecodeError
from feedrate.media.jit import Kernel

JPEG_MAGIC, TILED_MAGIC, RAW_MAGIC = b"\xff\xd8", b"\x89FRT", b"\x89FRP"
TILED_HEADER = struct.Struct("<4sBB")
"""The magic bytes, the EXIF orientation, and the number of MCUs in a tile."""
RAW_HEADER = struct.Struct("<4sBII")
"""The magic bytes, the EXIF orientation, the height and the width."""
JPEG_KERNELS: tuple[Kernel, ...] = (huffman.unstuff, *decoder.KERNELS)
TILED_KERNELS: tuple[Kernel, ...] = (tiles.read_index, *decoder.KERNELS)

_MIN_SKIPPED_ROWS = 16  # For fewer, stopping early costs more than it saves.
_SMALL_PIXELS = 96 * 96  # An image is small up to this size.


def open_image(file: bytes, *, upright: bool = False) -> LazyImage:
    """Open an image. With `upright`, rotate it as its EXIF orientation says."""
    source: _JpegImage | _TiledJpegImage | _RawImage | PillowImage
    if file.startswith(TILED_MAGIC):
        source = _TiledJpegImage(file)
    elif file.startswith(RAW_MAGIC):
        source = _RawImage(file)
    else:
        parsed = read_header(file)
        source = _JpegImage(file, parsed) if parsed else PillowImage(pillow.decode(file))
    if upright and _orientation(source, file) != 1:
        return PillowImage(ImageOps.exif_transpose(source.original()))
    return source


def kernels_for(file: bytes) -> tuple[Kernel, ...]:
    """Return the kernels that opening files like this one needs, to load before workers fork."""
    if file.startswith(TILED_MAGIC):
        return TILED_KERNELS
    return JPEG_KERNELS if file.startswith(JPEG_MAGIC) else ()


def to_image_file(record: bytes) -> bytes:
    """Convert a pack's record to an ordinary image file. Other bytes are returned unchanged."""
    if record.startswith(TILED_MAGIC):
        tiled = _TiledJpegImage(record)
        jpeg = tiled.spliced(Window(0, 0, tiled.height, tiled.width))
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
        if type(source) is _JpegImage and source.height * source.width <= _SMALL_PIXELS:
            with contextlib.suppress(ValueError):
                source.decoded = simplejpeg.decode_jpeg(source.file), 0, 0


def decode_batch(files: Sequence[bytes]) -> PixelArray | None:
    """Decode small images of one size into one array. Return None if any is unusual or damaged."""
    with contextlib.suppress(ValueError, LookupError, ImageDecodeError):
        if not files[0].startswith(RAW_MAGIC):
            return _decode_small_jpegs(files)
        first, start = _RawImage(files[0]), files[0][: RAW_HEADER.size]
        if all(len(file) == len(files[0]) and file.startswith(start) for file in files):
            data = np.frombuffer(b"".join(files), np.uint8).reshape(len(files), -1)
            pixels = np.ascontiguousarray(data[:, RAW_HEADER.size :])
            return pixels.reshape(-1, first.height, first.width, 3)
    return None


def _decode_small_jpegs(files: Sequence[bytes]) -> PixelArray | None:
    """Decode the files that have the first one's header together, and the others one by one."""
    parsed = read_header(files[0])
    if not parsed or not decoder.can_decode(parsed) or parsed.height * parsed.width > _SMALL_PIXELS:
        return None
    start = files[0][: parsed.scan_offset]
    is_alike = [file.startswith(start) for file in files]
    alike = decoder.decode_files(parsed, list(itertools.compress(files, is_alike)))
    if len(alike) == len(files):
        return alike
    images = np.empty((len(files), *alike.shape[1:]), np.uint8)
    images[is_alike] = alike
    for number, file in enumerate(files):
        if not is_alike[number]:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(file)
            if (height, width) != alike.shape[1:3] or colours not in ("YCbCr", "Gray"):
                return None
            simplejpeg.decode_jpeg(file, buffer=images[number])
    return images


class _EncodedJpeg(LazyImage):
    _min_pixels = 0
    """In a smaller image, setting up our decoder costs more than it saves."""

    def __init__(self, parsed: Header) -> None:
        self._header, self.height, self.width = parsed, parsed.height, parsed.width
        pillow.check_size(self.height, self.width)

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        return self.reduced_patch(top, left, bottom, right, 1)[0]

    def reduced_patch(
        self, top: int, left: int, bottom: int, right: int, max_factor: float
    ) -> tuple[Patch, int]:
        is_large = self.height * self.width >= self._min_pixels
        if max_factor < 2 and is_large and decoder.can_decode(self._header):
            region = Window(top, left & ~1, bottom, right)
            with contextlib.suppress(ValueError, IndexError):
                pixels = decoder.decode_region(self._header, *self._runs(region), region)
                return (pixels, top, region.left), 1
        return self._by_library(Window(top, left, bottom, right), max_factor)

    def _runs(self, region: Window) -> tuple[Any, Any]:
        """Return the unstuffed scan, and runs in it that cover a region."""
        raise NotImplementedError

    def _by_library(self, region: Window, max_factor: float) -> tuple[Patch, int]:
        raise NotImplementedError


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
    """A JPEG file. Decoding stops after the last row that is asked for."""

    decoded: Patch | None = None
    _min_pixels = 160 * 160

    def __init__(self, file: bytes, parsed: Header) -> None:
        super().__init__(parsed)
        self.file = file

    def _runs(self, region: Window) -> tuple[Any, Any]:
        return huffman.read_runs(self.file, self._header)

    def _by_library(self, region: Window, max_factor: float) -> tuple[Patch, int]:
        if self.decoded and max_factor < 2:
            return self.decoded, 1
        jpeg: bytes | bytearray = self.file
        height, is_one_run = self.height, self._header.coding and not self._header.restart_interval
        if is_cut_short := bool(is_one_run) and height - region.bottom > _MIN_SKIPPED_ROWS:
            # Subsampled colour is blended with that of the next row, so decode that too.
            jpeg, height, at = bytearray(jpeg), region.bottom + 1, self._header.size_offset
            jpeg[at : at + 2] = height.to_bytes(2)
        try:
            pixels, factor = _decode(jpeg, height, self.width, max_factor, is_cut_short)
        except ValueError:  # Pillow tolerates some faults, and explains the others.
            pixels, factor = np.asarray(self.original()), 1
        return (pixels, 0, 0), factor

    def original(self) -> Image.Image:
        return pillow.decode(self.file)

    def metadata(self) -> dict[Any, Any]:
        with pillow.opened(self.file) as image:
            return image.info


class _TiledJpegImage(_EncodedJpeg):
    """A pack's tiled JPEG. Only the tiles under a region are decoded."""

    def __init__(self, record: bytes) -> None:
        parsed = read_header(record, TILED_HEADER.size)
        if not parsed or not parsed.coding or parsed.restart_interval or not record[5]:
            raise ImageDecodeError("its header is damaged")
        super().__init__(parsed)
        self._record, self._tile_mcus, self._coding = record, record[5], parsed.coding

    def _runs(self, region: Window) -> tuple[Any, Any]:
        mcus = decoder.mcus_under(self._header, region)
        runs = tiles.find_runs(self._record, self._header, self._tile_mcus, mcus)
        return np.frombuffer(self._record, np.uint8), runs

    def _by_library(self, region: Window, max_factor: float) -> tuple[Patch, int]:
        tile_height, mcu_width = self._coding.mcu_height, self._coding.mcu_width
        tile_width, (top, left, bottom, right) = self._tile_mcus * mcu_width, region
        # Subsampled colour is blended with its neighbours', unless the image is very narrow.
        margin = int(max(tile_height, mcu_width) > 8)
        top, left = max(top - margin, 0), max(min(left - margin, self.width - 8), 0)
        top, left = top - top % tile_height, left - left % tile_width
        bottom, right = min(bottom + margin, self.height), right + margin
        right = min(right + -right % tile_width, self.width)
        jpeg = self.spliced(Window(top, left, bottom, right))
        try:
            pixels, factor = _decode(jpeg, bottom - top, right - left, max_factor)
        except ValueError as error:
            raise ImageDecodeError(f"its tiles are damaged ({error})") from None
        return (pixels, top, left), factor

    def spliced(self, region: Window) -> bytes:
        """Join the tiles of a region into an ordinary JPEG."""
        try:
            return tiles.splice(
                self._record, TILED_HEADER.size, self._header, self._tile_mcus, region
            )
        except (IndexError, ValueError):
            raise ImageDecodeError("its tiles are damaged") from None

    def original(self) -> Image.Image:
        return pillow.decode(to_image_file(self._record))

    def metadata(self) -> dict[Any, Any]:
        return {"exif": pillow.exif_with(self._record[4])} if self._record[4] != 1 else {}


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

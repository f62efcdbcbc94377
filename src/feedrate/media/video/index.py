"""A video's frame index: all that is needed to decode any frame from its packets' bytes alone.

docs/explanation/formats.md has its stored form.
"""

import functools
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.texts import Integers
from feedrate.errors import DecodeError
from feedrate.storage import bundle

VERSION = 1
MAX_PACKETS = 10_000_000  # Over 90 hours at 30 frames a second.

_ARRAYS = ("offsets", "sizes", "checksums", "packets", "starts", "ticks")
_MAX_BYTES = 8 * len(_ARRAYS) * MAX_PACKETS + 2**24


class Orientation(NamedTuple):
    """How to turn a stored frame upright: swap its axes, and then reverse them."""

    swap: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def apply(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return an upright view of an array whose first axes are rows and columns."""
        pixels = pixels.swapaxes(0, 1) if self.swap else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


class VideoStream(msgspec.Struct, frozen=True):
    """What a container tells a decoder, and a player, about its video."""

    decoder: str
    options: dict[str, str]
    extradata: bytes
    codec_tag: str
    pixel_format: str
    bits_per_coded_sample: int
    color_range: int
    colorspace: int
    reorder_depth: int
    height: int
    width: int
    orientation: Orientation
    time_base: tuple[int, int]
    """The length of a tick in seconds, as a fraction."""


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """Packets are numbered in decoding order, and frames in the order in which they are shown."""

    stream: VideoStream
    offsets: Integers
    """Where each packet lies in the file. It is empty if only a demuxer can extract them."""
    sizes: Integers
    checksums: Integers
    """Each packet's XXH32. Only a pack has them."""
    packets: Integers
    """Each frame's packet."""
    starts: Integers
    """For each frame, the packet of the keyframe from which it has to be decoded."""
    ticks: Integers
    """When each frame appears, from 0 on, and then when the last one ends."""

    def __len__(self) -> int:
        return len(self.packets)

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width of an upright frame."""
        height, width = self.stream.height, self.stream.width
        return (width, height) if self.stream.orientation.swap else (height, width)

    @functools.cached_property
    def seconds(self) -> NDArray[np.float64]:
        """`ticks`, in seconds."""
        numerator, denominator = self.stream.time_base
        return self.ticks * float(numerator) / denominator

    def to_array(self) -> Integers:
        """Return the stored form. Differences between neighbours compress to a few bytes each."""
        steps = {name: np.diff(getattr(self, name), prepend=0) for name in _ARRAYS}
        data = zlib.compress(bundle.to_bytes(msgspec.to_builtins(self.stream), steps, VERSION))
        return np.frombuffer(data + bytes(-len(data) % 8), "<i8")

    @staticmethod
    def from_array(array: Integers) -> "FrameIndex":
        return _parse(array.astype("<i8", copy=False).tobytes())


@functools.lru_cache(8)  # That of an hour's video takes some milliseconds.
def _parse(data: bytes) -> FrameIndex:
    try:
        file = zlib.decompressobj().decompress(data, _MAX_BYTES)
        facts, steps = bundle.from_bytes(file, VERSION)
        arrays = {name: steps[name].cumsum() for name in _ARRAYS}
        return FrameIndex(msgspec.convert(facts, VideoStream), **arrays)
    except bundle.BundleError as error:
        raise DecodeError(f"its frame index {error}") from None
    except (zlib.error, KeyError, msgspec.ValidationError):
        raise DecodeError("its frame index is malformed") from None

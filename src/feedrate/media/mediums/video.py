"""Videos. A value is a `VideoFile`, which decodes the frames that it is asked for.

PyAV is imported only once something is decoded, so a video's bytes need no extra.
"""

import io
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.catalog.names import VIDEOS
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError
from feedrate.media import jit
from feedrate.media.image.kernels.write_image import write_image
from feedrate.media.mediums.base import MediaFile, Medium, Options, Transform
from feedrate.media.packer import PackedFile, Packer
from feedrate.media.video.clips import PendingClip
from feedrate.media.video.index import VERSION, FrameIndex
from feedrate.system.extras import import_extra

_ENCODING_RANGES = {"short_side": (2, 8192), "keyframe_interval": (1, 10_000), "crf": (0, 51)}


class VideoFile(MediaFile):
    """A video in a row. `len(video)` is its number of frames, and `bytes` the whole file.

    Example:
        ```python
        video = feedrate.Dataset("clips")[0]["video"]
        first_and_last = video.frames([0, -1])
        ```
    """

    def __len__(self) -> int:
        return len(self._index)

    @property
    def height(self) -> int:
        """The height of a frame, once it is turned upright."""
        return self._index.size[0]

    @property
    def width(self) -> int:
        """The width of a frame, once it is turned upright."""
        return self._index.size[1]

    @property
    def times(self) -> NDArray[np.float64]:
        """When each frame appears, in seconds from the first."""
        return self._index.seconds[:-1].copy()

    @property
    def duration(self) -> float:
        """The seconds from the first frame to the end of the last."""
        return float(self._index.seconds[-1])

    @property
    def fps(self) -> float:
        """The average number of frames in a second."""
        return len(self) / self.duration

    def frames(self, numbers: Iterable[SupportsIndex]) -> torch.Tensor:
        """Return some frames in RGB, as uint8 of time x 3 x height x width.

        Args:
            numbers: The frames' numbers, in any order, and perhaps repeated. A negative one counts
                from the end.
        """
        count, wanted = len(self), list(map(operator.index, numbers))
        for number in (each for each in wanted if not -count <= each < count):
            raise IndexError(f"there is no frame {number} among the {count:,} in {self.place}.")
        if not wanted:
            return torch.empty(0, 3, self.height, self.width, dtype=torch.uint8, device="cpu")
        from feedrate.media.video.frames import lazy_frames

        clips = [[number % count for number in wanted]]
        with self.naming("video"):
            clip = PendingClip(lazy_frames(self._open(), self._index, clips).pop())
            return clip.materialize(channels_last=False)

    @cached_property
    def _index(self) -> FrameIndex:
        with self.naming("video"):
            return self._load_index()

    def _load_index(self) -> FrameIndex:
        return _index_of(self._open())

    def _open(self) -> BinaryIO:
        return io.BytesIO(self.bytes)


class LargeVideoFile(VideoFile):
    """A video of which only the needed parts are read, unless `bytes` is used or it is pickled."""

    _opener: Callable[[], BinaryIO]
    _indexer: Callable[[], Integers]

    def __init__(
        self, opener: Callable[[], BinaryIO], indexer: Callable[[], Integers], path: str, place: str
    ) -> None:
        vars(self).update(_opener=opener, _indexer=indexer, path=path, place=place)

    def __reduce__(self) -> tuple[Any, ...]:
        return VideoFile, (self.bytes, self.path, self.place)

    @cached_property
    def bytes(self) -> bytes:
        return self._open().read()

    def _load_index(self) -> FrameIndex:
        return FrameIndex.from_array(self._indexer())

    def _open(self) -> BinaryIO:
        return self._opener()


class _Videos(Medium):
    def open(self, file: MediaFile, options: Options) -> VideoFile:
        return file if isinstance(file, VideoFile) else VideoFile(file.bytes, file.path, file.place)

    def prepare(self, transform: Transform | None) -> None:
        jit.load(write_image)

    def index(self, file: BinaryIO) -> Integers:
        return _index_of(file).to_array()

    def packer(self, options: Options) -> Packer:
        require_pyav()
        settings = {name: value for name, value in options.items() if name != "reencode"}
        for name, value in settings.items():
            low, high = _ENCODING_RANGES[name]
            if not (type(value) is int and low <= value <= high):
                raise InputError(f"{name} must be a whole number from {low} to {high:,}: {value!r}")
            if not options.get("reencode"):
                raise InputError(f"{name} needs reencode=True (--reencode), which is lossy.")
        return _Reencoder(**settings) if options.get("reencode") else _Copier()


@dataclass(frozen=True)
class _Copier(Packer):
    def encode(self, file: bytes) -> PackedFile:
        return PackedFile(file, _index_of(io.BytesIO(file), checksums=True).to_array())


@dataclass(frozen=True)
class _Reencoder(Packer):
    short_side: int = 256
    keyframe_interval: int = 16
    crf: int = 23

    def encode(self, file: bytes) -> PackedFile:
        from feedrate.media.video.encoding import reencode

        done = reencode(file, self.short_side, self.keyframe_interval, self.crf)
        totals = {"squared_error": done.squared_error, "values": done.values}
        return PackedFile(done.data, done.index.to_array(), totals)

    def summary(self, totals: Mapping[str, float]) -> str:
        error = totals.get("squared_error", 0) / totals.get("values", 1)
        loss = f"a PSNR of {10 * math.log10(255**2 / error):.1f} dB" if error else "no loss"
        return (
            f"Encoded again as H.264, with a short side of at most {self.short_side:,} pixels and "
            f"a keyframe every {self.keyframe_interval:,} frames: {loss} after the resizing."
        )


def require_pyav() -> None:
    import_extra("av", "video", "reading video")


def _index_of(file: BinaryIO, *, checksums: bool = False) -> FrameIndex:
    require_pyav()
    from feedrate.media.video.indexing import index_video

    return index_video(file, checksums=checksums)


MEDIUM = _Videos("video", VIDEOS.suffixes, VERSION, ("reencode", *_ENCODING_RANGES), is_timed=True)

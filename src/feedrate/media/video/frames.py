"""Frames as lazy images, which are decoded when they are first needed, and converted only there."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from feedrate.errors import DecodeError
from feedrate.media.image.lazy import ArrayImage, LazyImage, Patch
from feedrate.media.video.decoding import decode_frames
from feedrate.media.video.index import FrameIndex

_CROPPABLE = ("yuv420p", "yuvj420p")
"""swscale converts each block of 2 x 2 of these alone, so a crop has the whole frame's pixels."""
_COLUMN_STEP = 32  # A crop that begins at such a column keeps all planes aligned for SIMD.
_MAX_CROPPED_SHARE = 0.8  # A larger crop saves less than it costs to set up.

_Slot = list[av.VideoFrame]
"""Holds a frame once it is decoded."""


def lazy_frames(
    file: BinaryIO, index: FrameIndex, clips: Sequence[Sequence[int]]
) -> list[list[LazyImage]]:
    """Return the frames of some clips, which share one pass of one decoder.

    A decoded frame is freed with its last lazy image, so a caller that lets go of each in turn
    holds only a few.
    """
    slots: dict[int, _Slot] = {number: [] for clip in clips for number in clip}
    source = _FrameSource(file, index, dict(slots))
    return [[_LazyFrame(source, slots[number]) for number in clip] for clip in clips]


def planes_of(frame: av.VideoFrame) -> list[NDArray[np.uint8]]:
    """Return a view of each plane of a frame that has a byte for each value."""
    return [_rows_of(plane)[:, : plane.width] for plane in frame.planes]


def frame_of(planes: Iterable[NDArray[np.uint8]], like: av.VideoFrame) -> av.VideoFrame:
    """Return a frame over some planes, with the format and the colours of another."""
    frame = av.VideoFrame.from_dlpack(tuple(planes), like.format.name)
    frame.colorspace, frame.color_range = like.colorspace, like.color_range
    return frame


def _rows_of(plane: VideoPlane) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)


class _FrameSource:
    def __init__(self, file: BinaryIO, index: FrameIndex, waiting: dict[int, _Slot]) -> None:
        self.stream, self.size, self._waiting = index.stream, index.size, waiting
        self._frames = decode_frames(file, index, list(waiting))
        self._reformatter = VideoReformatter()

    def wait_for(self, slot: _Slot) -> av.VideoFrame:
        while not slot:
            number, frame = next(self._frames)
            self._waiting.pop(number).append(frame)
        return slot[0]

    def to_rgb(self, frame: av.VideoFrame, top: int, left: int, bottom: int, right: int) -> Patch:
        """Convert at least a region. A frame whose size is not the first one's is scaled to it."""
        height, width = self.stream.height, self.stream.width
        top, left = top - top % 2, left - left % _COLUMN_STEP
        bottom, right = bottom + bottom % 2, min(right + -right % _COLUMN_STEP, width)
        if (
            (bottom - top) * (right - left) <= _MAX_CROPPED_SHARE * height * width
            and (frame.height, frame.width, height % 2, width % 2) == (height, width, 0, 0)
            and frame.format.name in _CROPPABLE
            and not frame.interlaced_frame
        ):
            luma, *chromas = planes_of(frame)
            halves = (each[top // 2 : bottom // 2, left // 2 : right // 2] for each in chromas)
            frame = frame_of((luma[top:bottom, left:right], *halves), frame)
            height, width = bottom - top, right - left
        else:
            top = left = 0
        try:
            (plane,) = self._reformatter.reformat(frame, width, height, "rgb24", threads=1).planes
        except av.FFmpegError as error:
            raise DecodeError(f"its colours cannot be converted: {error.strerror}") from None
        # Taking the rows' padding for further columns keeps the pixels contiguous without a copy.
        columns = width if plane.line_size % 3 else plane.line_size // 3
        pixels = _rows_of(plane)[:, : 3 * columns].reshape(height, columns, 3)
        return np.ascontiguousarray(pixels), top, left


class _LazyFrame(LazyImage):
    """One frame, upright."""

    def __init__(self, source: _FrameSource, slot: _Slot) -> None:
        self._source, self._slot = source, slot
        self.height, self.width = source.size

    def patch(self, top: int, left: int, bottom: int, right: int) -> Patch:
        frame, turn = self._source.wait_for(self._slot), self._source.stream.orientation
        if not any(turn):
            return self._source.to_rgb(frame, top, left, bottom, right)
        rows = (self.height - bottom, self.height - top) if turn.flip_rows else (top, bottom)
        columns = (self.width - right, self.width - left) if turn.flip_columns else (left, right)
        (low, high), (begin, end) = (columns, rows) if turn.swap else (rows, columns)
        pixels, y, x = self._source.to_rgb(frame, low, begin, high, end)
        upright = ArrayImage(turn.apply(pixels[low - y : high - y, begin - x : end - x]))
        return upright.patch(0, 0, upright.height, upright.width)[0], top, left

"""Encodes a video again for a pack: smaller, and with frequent keyframes.

Every frame stays, with its time. Seven in eight are B-frames that nothing refers to, so a clip with
a stride skips most of what lies between its frames. Doing without CABAC and deblocking nearly
halves the decoding, for a tenth more bytes.
"""

import bisect
import io
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import av
import msgspec
import numpy as np
from av.video.reformatter import VideoReformatter

from feedrate.errors import DecodeError
from feedrate.media.video.decoding import decode_frames
from feedrate.media.video.frames import frame_of, planes_of
from feedrate.media.video.index import FrameIndex
from feedrate.media.video.indexing import index_video

_X264 = "bframes=7:b-adapt=0:b-pyramid=none:scenecut=0:partitions=none"


@dataclass(frozen=True)
class Reencoded:
    data: bytes
    """An MP4 file of H.264."""
    index: FrameIndex
    squared_error: float
    """The sum over all luma and chroma values, against the resized frames."""
    values: int


def reencode(data: bytes, short_side: int, keyframe_interval: int, crf: int) -> Reencoded:
    source, out = index_video(io.BytesIO(data)), io.BytesIO()
    time_base, ticks = Fraction(*source.stream.time_base), source.ticks.tolist()
    options = {"crf": str(crf), "preset": "veryfast", "tune": "fastdecode", "x264-params": _X264}
    try:
        with av.open(out, "w", "mp4") as container:
            rate = (len(source) / (ticks[-1] * time_base)).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, options, time_base=time_base)
            encoder, loss = stream.codec_context, _Loss()
            encoder.thread_count, encoder.gop_size = 1, keyframe_interval

            def write(frame: av.VideoFrame | None) -> None:
                for packet in stream.encode(frame):
                    loss.compare(encoder, packet)
                    assert packet.pts is not None
                    end = ticks[bisect.bisect(ticks, packet.pts)]
                    packet.duration = end - packet.pts  # An edit list ends with the last.
                    container.mux(packet)

            for number, frame in enumerate(_resized(data, source, short_side)):
                if not number:
                    encoder.height, encoder.width = frame.height, frame.width
                    encoder.colorspace, encoder.color_range = frame.colorspace, frame.color_range
                frame.pts, frame.time_base = ticks[number], time_base
                loss.waiting.append(frame)
                write(frame)
            write(None)
            loss.compare(encoder, None)
    except av.FFmpegError as error:
        raise DecodeError(f"it cannot be encoded again: {error.strerror}") from None
    index = index_video(out, checksums=True)
    if len(index) != len(source):
        raise DecodeError(f"encoding it again gave {len(index):,} frames, not {len(source):,}")
    stream_facts = msgspec.structs.replace(index.stream, time_base=source.stream.time_base)
    index = replace(index, stream=stream_facts, ticks=source.ticks)
    return Reencoded(out.getvalue(), index, loss.squared_error, loss.values)


def _resized(data: bytes, index: FrameIndex, short_side: int) -> Iterator[av.VideoFrame]:
    """Yield every frame in order: upright, in 8-bit 4:2:0, and no larger than it was."""
    stream, reformatter, early = index.stream, VideoReformatter(), dict[int, av.VideoFrame]()
    scale = min(short_side / min(index.size), 1)
    height, width = (max(2 * round(side * scale / 2), 2) for side in (stream.height, stream.width))
    decoded = decode_frames(io.BytesIO(data), index, range(len(index)))
    for number in range(len(index)):
        while number not in early:
            early.update([next(decoded)])
        frame = early.pop(number)
        is_rgb = frame.format.is_rgb or frame.format.has_palette
        colours: dict[str, Any] = {"dst_colorspace": "itu601", "dst_color_range": "MPEG"}
        frame = reformatter.reformat(
            frame,
            width,
            height,
            "yuv420p",
            interpolation="BICUBIC",
            threads=1,
            **(colours if is_rgb else {}),
        )
        # A new frame also has none of the old one's type, which x264 would follow.
        yield frame_of((stream.orientation.apply(each).copy() for each in planes_of(frame)), frame)


class _Loss:
    """Decodes what the encoder writes, and compares it with the frames that went in."""

    def __init__(self) -> None:
        self.waiting, self.squared_error, self.values = deque[av.VideoFrame](), 0.0, 0
        self._decoder = av.CodecContext.create("h264", "r")
        self._decoder.thread_count = 1

    def compare(self, encoder: av.VideoCodecContext, packet: "av.Packet[Any] | None") -> None:
        if not self._decoder.is_open:
            self._decoder.extradata = encoder.extradata
        for frame in self._decoder.decode(packet):
            for got, given in zip(planes_of(frame), planes_of(self.waiting.popleft()), strict=True):
                errors = np.subtract(got, given, dtype=np.int32)
                self.squared_error += float(np.square(errors, out=errors).sum())
                self.values += errors.size

"""Decodes with FFmpeg: MP3, Opus, AAC, and whatever else the other decoders do not take.

A lossy decoder carries state from frame to frame. So a segment's decode begins well before it, and
the frames' timestamps say where it lies. Where those are not exact, the whole file is decoded.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from feedrate.errors import DecodeError
from feedrate.media.audio.base import (
    AudioDecoder,
    AudioHeader,
    Samples,
    check_size,
    empty_samples,
    write_samples,
)

# A playlist would have FFmpeg open other files and URLs.
_CONTAINERS = "mp3,ogg,mov,aac,flac,wav,w64,aiff,au,caf,nistsphere,matroska,asf,amr,wv"
_RAW_CONTAINERS = ("wav", "w64", "aiff", "nistsphere")
_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_LEAD_SECONDS = {"mp3": 1.0, "opus": 1.5}
"""How early a decode begins. An MP3 frame may borrow bits from many before it."""
_OPUS_DELAY = 64
"""FFmpeg's decoder may never give this many of the last samples of speech. They are silence."""
_MAX_MP3_SIDE_BYTES, _ID3V1_BYTES = 4 + 2 + 32, 128
_AAC_FROM_START_SECONDS = 60
"""An AAC decoder makes up noise where the encoder asks for it, from a generator that runs on from
the first frame. Only a decode from there gives the same noise, and up to here that is cheap."""


class FfmpegDecoder(AudioDecoder):
    is_light = False

    def __init__(self, file: BinaryIO) -> None:
        self._whole: Samples | None = None
        self._open_packets = contextlib.ExitStack()
        """PyAV leaks a packet for each of its iterators that is dropped midway, and not closed."""
        self._file, self._container = file, _open(file)
        try:
            with _explaining():
                self._read_header()
        except BaseException:
            self.close()
            raise

    def decode(self, start: int, out: Samples) -> None:
        if self._whole is not None:
            out[...] = self._whole[:, start : start + out.shape[1]]
            return
        with _explaining():
            done = 0
            for position, frame in self._frames_from(start):
                if (skipped := start + done - position) < 0:
                    break
                values = self._values(frame)[:, skipped : skipped + out.shape[1] - done]
                write_samples(values, out[:, done : done + values.shape[1]])
                if (done := done + values.shape[1]) == out.shape[1]:
                    return
        if self._codec != "opus" or start + done + _OPUS_DELAY < self.header.length:
            raise self.cut_short()
        out[:, done:] = 0

    def close(self) -> None:
        self._open_packets.close()
        self._container.close()

    def _read_header(self) -> None:
        if not (streams := self._container.streams.audio) or not streams[0].codec_context:
            raise DecodeError("it has no audio stream")
        stream = self._stream
        self._codec = stream.codec_context.codec.canonical_name
        self.header = AudioHeader(stream.sample_rate, stream.channels, 0)
        if (length := self._exact_length()) is None:
            length = self._decode_whole()
        self.header = self.header._replace(length=length)

    @property
    def _stream(self) -> Any:
        return self._container.streams.audio[0]

    def _exact_length(self) -> int | None:
        """Return the length, or None unless the container times each frame to the sample."""
        stream, container = self._stream, self._container.format.name.partition(",")[0]
        if not (stream.duration and self.header.sample_rate):
            return None
        stated = self._samples(stream.duration)
        if container == "mp3":
            return self._mp3_length(stated)
        if stream.start_time:  # Writers differ on whether the duration then counts from 0.
            return None
        if container == "ogg" and self._codec == "opus":
            return stated - int.from_bytes(stream.codec_context.extradata[10:12], "little")
        is_raw = container in _RAW_CONTAINERS and self._codec.startswith("pcm_")
        is_timed = container == "mov" and (stream.time_base * self.header.sample_rate) in (1, 2)
        return stated if is_raw or is_timed else None

    def _mp3_length(self, stated: int) -> int | None:
        """Only a Xing header states the length. Without it, FFmpeg guesses from the bit rate."""
        if (xing := _read_xing(self._file)) is None:
            ticks = sum(packet.duration or 0 for packet in self._container.demux(self._stream))
            self._reopen()
            return self._samples(ticks)
        frames, surplus = xing
        if surplus < 0:
            raise DecodeError(f"the file is cut short by {-surplus:,} bytes")
        if surplus not in (0, _ID3V1_BYTES):  # It may be another recording.
            return None
        # The decoder's own delay is lost, unless the encoder has padded the end for it.
        samples = frames * self._stream.codec_context.frame_size
        return min(stated, samples - self._samples(self._stream.start_time or 0))

    def _decode_whole(self) -> int:
        parts, length = list[NDArray[Any]](), 0
        for frame in self._frames():
            if not parts:  # Only a frame shows that HE-AAC has twice the rate, or is stereo.
                self.header = AudioHeader(frame.sample_rate, frame.layout.nb_channels, 0)
            parts.append(self._values(frame).copy())
            check_size(self.header.channels, length := length + frame.samples)
        self._whole = empty_samples(self.header.channels, length)
        if parts:
            write_samples(np.concatenate(parts, axis=1), self._whole)
        return length

    def _frames_from(self, start: int) -> Iterator[tuple[int, Any]]:
        """Yield frames from some time before a sample on, each with the position of its first."""
        rate, stream = self.header.sample_rate, self._stream
        first = start - round(rate * _LEAD_SECONDS.get(self._codec, 0.5))
        if first <= rate * (_AAC_FROM_START_SECONDS if self._codec == "aac" else 0.5):
            yield from _counted(self._frames(), 0)
            return
        origin = stream.start_time or 0
        self._container.seek(origin + int(first / stream.time_base / rate), stream=stream)
        frames = self._frames()
        for frame in frames:
            # Only the first time is used. Opus holds samples back, which later times do not show.
            if frame.pts is not None:
                yield from _counted(chain([frame], frames), self._samples(frame.pts - origin))

    def _frames(self) -> Iterator[Any]:
        packets = self._open_packets.enter_context(
            contextlib.closing(self._container.demux(self._stream))
        )
        return (frame for packet in packets for frame in packet.decode())

    def _values(self, frame: Any) -> NDArray[Any]:
        if (frame.sample_rate, frame.layout.nb_channels) != self.header[:2]:
            raise DecodeError("its sample rate or its channels change along the way")
        return _values(frame)

    def _samples(self, ticks: int) -> int:
        return round(Fraction(ticks * self._stream.time_base * self.header.sample_rate))

    def _reopen(self) -> None:
        self.close()
        self._container = _open(self._file)


def decode_flac(info: bytes, frames: bytes, out: Samples) -> bool:
    """Decode all of a FLAC file's frames. Return False if they are not sound, or not that many."""
    codec: Any = av.CodecContext.create("flac", "r")
    codec.extradata, codec.thread_count = info, 1
    codec.options = {"err_detect": "crccheck+explode"}
    packet = av.Packet(len(frames))  # Only a packet of FFmpeg's own has the padding that it needs.
    try:
        packet.update(frames)
        decoded = codec.decode(packet)
        dtype, channels = _DTYPES[codec.format.name], codec.channels
        values = np.concatenate(
            [np.frombuffer(frame.planes[0], dtype, frame.samples * channels) for frame in decoded]
        )
    except (av.FFmpegError, ValueError):
        return False
    if (channels, len(values)) != (len(out), out.size):
        return False
    write_samples(values.reshape(-1, channels).T, out)
    return True


def _open(file: BinaryIO) -> Any:
    file.seek(0)
    try:
        options = {"format_whitelist": _CONTAINERS}
        container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        raise DecodeError("it is not a recording, or its header is cut short") from None
    for stream in container.streams.audio:
        if stream.codec_context:
            stream.codec_context.thread_count = 1  # Threads would not outlive a fork.
    return container


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise DecodeError(f"the file is cut short or damaged ({error.strerror})") from None


def _counted(frames: Iterable[Any], position: int) -> Iterator[tuple[int, Any]]:
    for frame in frames:
        yield position, frame
        position += frame.samples


def _values(frame: Any) -> NDArray[Any]:
    """Return a frame's samples as they are stored, channels x time."""
    kind, channels = frame.format, frame.layout.nb_channels
    dtype = _DTYPES[kind.name.removesuffix("p")]
    if kind.is_planar and channels > 1:
        return np.stack([np.frombuffer(plane, dtype, frame.samples) for plane in frame.planes])
    return np.frombuffer(frame.planes[0], dtype, frame.samples * channels).reshape(-1, channels).T


def _read_xing(file: BinaryIO) -> tuple[int, int] | None:
    """Return the frames that an MP3's Xing header states, and the file's bytes past those."""
    position, size, offset = file.tell(), file.seek(0, io.SEEK_END), 0
    file.seek(0)
    while (head := file.read(64)).startswith(b"ID3"):  # Its size has 7 bits in each byte.
        offset += 10 + sum(byte << 7 * at for at, byte in enumerate(reversed(head[6:10])))
        file.seek(offset)
    file.seek(position)
    at = max(head.find(name, 0, _MAX_MP3_SIDE_BYTES + 4) for name in (b"Xing", b"Info"))
    has_counts = at > 0 and int.from_bytes(head[at + 4 : at + 8]) & 3 == 3  # Of frames and bytes.
    frames, stated_size = (int.from_bytes(head[at + skip :][:4]) for skip in (8, 12))
    return (frames, size - offset - stated_size) if has_counts else None

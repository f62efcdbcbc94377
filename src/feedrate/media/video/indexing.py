"""Makes a video's frame index, whose frames are those that a decode from the start gives.

In the usual file each packet is one frame, and timestamps give their order, so only the first frame
is decoded. Wherever that is in doubt, the whole video is decoded, to see which frames come out.
"""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import xxhash

from feedrate.catalog.texts import Integers
from feedrate.errors import DecodeError
from feedrate.media.video.containers import ContainerFile, demuxed
from feedrate.media.video.index import MAX_PACKETS, FrameIndex, Orientation, VideoStream

_TIMED_CONTAINERS = ("mov", "matroska", "flv")
_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores", "dnxhd", "ffv1", "png")
_MAX_LEAD_BYTES = 32  # A container's own header between a packet's position and its bytes.
_X264_BUILD = re.compile(rb"x264 - core (\d+)")
_UNKNOWN = -(2**63)
_NONE: Integers = np.empty(0, np.int64)


class _Packets(NamedTuple):
    """A column for each fact about a stream's packets. A fact that is missing is `_UNKNOWN`."""

    offsets: Integers
    sizes: Integers
    checksums: Integers
    pts: Integers
    dts: Integers
    durations: Integers
    is_key: Integers
    is_hidden: Integers
    """Whether an edit list hides the frame."""
    changes_decoder: Integers
    """Whether the container hands the decoder something new with it."""

    @property
    def are_plain(self) -> bool:
        """Whether the packets' ranges of the file are all that a decoder needs."""
        return _UNKNOWN not in self.offsets and not self.changes_decoder.any()


def index_video(file: BinaryIO, *, checksums: bool = False) -> FrameIndex:
    """Index a file, or raise `DecodeError`. Of an MP4 it reads little, unless for `checksums`."""
    source = ContainerFile(file)
    found = _from_timestamps(source, checksums)
    source.skips_media = False
    return found or _from_decoding(source, checksums)


def _from_timestamps(file: ContainerFile, checksums: bool) -> FrameIndex | None:
    with demuxed(file, parse=False) as (stream, packets):
        context = stream.codec_context
        is_timed = stream.container.format.name.startswith(_TIMED_CONTAINERS)
        if not (is_timed and context.codec.canonical_name in _FRAME_A_PACKET):
            return None
        scan = _Scan(file, stream)
        for packet in packets:
            scan.add(packet)
            if scan.first_frame is None:
                scan.decode(packet)
                file.skips_media = scan.first_frame is not None and not checksums
        if scan.first_frame is None or scan.first_frame.interlaced_frame:
            return None  # A field may have a packet of its own.
        table = scan.table()
        shown = np.flatnonzero(table.is_hidden == 0)
        order = shown[table.pts[shown].argsort(kind="stable")]
        times = table.pts[order]
        is_sure = (
            table.is_key[0]
            and scan.first_frame.pts == times[0]  # A cut may leave frames that cannot be decoded.
            and _are_increasing(times)
            and not (context.has_b_frames and _are_increasing(table.pts))  # Such times are made up.
            and table.are_plain
        )
        keys = np.flatnonzero(table.is_key)
        return scan.index(table, order, times, keys, table.pts, checksums) if is_sure else None


def _from_decoding(file: ContainerFile, checksums: bool) -> FrameIndex:
    with demuxed(file) as (stream, packets):
        scan = _Scan(file, stream)

        def frames() -> Iterator[av.VideoFrame]:
            for number, packet in enumerate(packets):
                scan.add(packet)
                packet.pts = number  # A frame comes out with its packet's.
                yield from scan.decode(packet)
            yield from scan.decode(None)

        if not (decoded := [(frame.pts, frame.key_frame) for frame in frames()]):
            raise DecodeError("none of its frames can be decoded")
        if len({number for number, _ in decoded} - {None}) < len(decoded):
            raise DecodeError("its frames cannot be told apart by their packets. Encode it again")
        table, (order, is_key) = scan.table(), np.array(decoded, np.int64).T
        keys = np.union1d([0], order[is_key == 1])[: 1 if table.changes_decoder.any() else None]
        ranks = np.full(len(table.sizes), -1)
        ranks[order] = np.arange(len(order))
        stated = (table.pts[order], np.sort(table.dts[order]))  # AVI has only the second.
        times = next(filter(_are_increasing, stated), None)
        if times is None:
            times = np.arange(len(order)) * scan.usual_ticks()
        return scan.index(table, order, times, keys, ranks, checksums)


class _Scan:
    """Gathers what one pass over a stream's packets shows."""

    def __init__(self, file: ContainerFile, stream: av.VideoStream) -> None:
        self._file, self._stream = file, stream
        self._time_base = stream.time_base or Fraction(1, 90_000)
        self._rows: list[tuple[int, ...]] = []
        self._options: dict[str, str] = {}
        self._ends_badly = False
        self.first_frame: av.VideoFrame | None = None

    def add(self, packet: "av.Packet[Any]") -> None:
        if len(self._rows) == MAX_PACKETS:
            raise DecodeError(f"it has more than {MAX_PACKETS:,} frames. Cut it into parts")
        self._ends_badly = packet.is_corrupt  # Elsewhere, it may only mark a splice in MPEG-TS.
        # A decoder works round the bugs of old versions of x264, which only this packet names.
        if not self._rows and (build := _X264_BUILD.search(bytes(packet))):
            self._options["x264_build"] = build[1].decode()
        self._rows.append(
            (
                self._offset(packet),
                packet.size,
                xxhash.xxh32_intdigest(memoryview(packet)),
                *(_UNKNOWN if time is None else time for time in (packet.pts, packet.dts)),
                packet.duration or 0,
                packet.is_keyframe,
                packet.is_discard,
                packet.has_sidedata("new_extradata") or packet.has_sidedata("palette"),
            )
        )

    def decode(self, packet: "av.Packet[Any] | None") -> Sequence[av.VideoFrame]:
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.InvalidDataError:
            if self.first_frame is not None:
                raise
            return ()  # A recording may begin between two keyframes.
        if frames and self.first_frame is None:
            self.first_frame = frames[0]
        return frames

    def table(self) -> _Packets:
        if self._ends_badly:
            raise DecodeError("the file ends in the middle of a frame")
        return _Packets(*np.array(self._rows, np.int64).T)

    def usual_ticks(self) -> int:
        return max(round(1 / ((self._stream.guessed_rate or 25) * self._time_base)), 1)

    def index(
        self,
        table: _Packets,
        order: Integers,
        times: Integers,
        keys: Integers,
        ranks: Integers,
        checksums: bool,
    ) -> FrameIndex:
        """`order` has each frame's packet, and `ranks` sort the packets as they are shown."""
        before = keys.searchsorted(order, "right") - 1
        # In an open GOP, a frame that is shown before its keyframe also needs the one before that.
        before -= (ranks[keys[before]] > ranks[order]) & (before > 0)
        end = times[-1] + (table.durations[order[-1]] or self.usual_ticks())
        return FrameIndex(
            self._describe(),
            offsets=table.offsets if table.are_plain else _NONE,
            sizes=table.sizes,
            checksums=table.checksums if checksums else _NONE,
            packets=order,
            starts=keys[before],
            ticks=np.append(times, end) - times[0],
        )

    def _offset(self, packet: "av.Packet[Any]") -> int:
        """Return where the file holds a packet's bytes as they are, if it does."""
        if packet.pos is None:
            return _UNKNOWN
        if self._file.skips_media and self._file.is_mp4:
            self._file.check_holds(packet.pos + packet.size)
            return packet.pos
        lead = self._file.peek(packet.pos, _MAX_LEAD_BYTES + packet.size).find(memoryview(packet))
        return _UNKNOWN if lead < 0 else packet.pos + lead

    def _describe(self) -> VideoStream:
        context, frame = self._stream.codec_context, self.first_frame
        assert frame is not None
        return VideoStream(
            decoder=context.name,
            options=self._options,
            extradata=context.extradata or b"",
            codec_tag=context.codec_tag,
            pixel_format=frame.format.name,
            bits_per_coded_sample=context.bits_per_coded_sample,
            color_range=frame.color_range,
            colorspace=frame.colorspace,
            reorder_depth=context.reorder_depth,
            height=frame.height,
            width=frame.width,
            orientation=_orientation_of(frame),
            time_base=(self._time_base.numerator, self._time_base.denominator),
        )


def _are_increasing(times: Integers) -> bool:
    return bool(times[0] != _UNKNOWN and (times[1:] > times[:-1]).all())


def _orientation_of(frame: av.VideoFrame) -> Orientation:
    """Read the display matrix, to the nearest quarter turn. It takes (x, y) to (ax+cy, bx+dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)

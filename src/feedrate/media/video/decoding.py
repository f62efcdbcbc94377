"""Decodes chosen frames, from no more packets than they need.

Each run of packets begins at a keyframe and ends at the last wanted frame. On the way, the decoder
skips every frame that is not wanted and that no other refers to, which changes no pixel.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import av
import numpy as np
import xxhash
from av.video.frame import PictureType

from feedrate.errors import DecodeError
from feedrate.media.video.containers import MAX_PIXELS, ContainerFile, demuxed
from feedrate.media.video.index import FrameIndex, VideoStream

_MAX_READ_BYTES, _MAX_GAP_BYTES = 16_000_000, 1_000_000
_PREDICTED = (PictureType.P, PictureType.B)

Packet: TypeAlias = "av.Packet[Any]"


def decode_frames(
    file: BinaryIO, index: FrameIndex, numbers: Iterable[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield each of some frames once, with its number, in about the order in which they are shown.

    A container may call a frame a keyframe although it refers to others, as with gradual refresh.
    Frames that follow it would only be close, so they are tried again from further back.
    """
    missing, keyframes_back = set(numbers), 0
    while missing:
        wanted = np.array(sorted(missing))
        starts = index.starts[wanted]
        if keyframes_back:
            keys = np.union1d([0], index.starts)
            starts = keys[np.maximum(keys.searchsorted(starts) - keyframes_back, 0)]
        packets = index.packets[wanted].tolist()
        number_of = dict(zip(packets, wanted.tolist(), strict=True))
        runs = _plan_runs(starts.tolist(), packets)
        skip = not keyframes_back and _can_skip(index.stream)
        for frame in _decode_wanted(file, index, runs, set(packets), skip=skip):
            assert frame.pts is not None
            if (number := number_of[frame.pts]) in missing:
                missing.remove(number)
                yield number, frame
        if wanted[0] in missing and starts[0] == 0 and not skip:
            raise DecodeError(f"it is damaged at or before frame {wanted[0]:,}")
        keyframes_back = 2 * keyframes_back or 1


def new_decoder(stream: VideoStream) -> av.VideoCodecContext:
    try:
        decoder: Any = av.CodecContext.create(stream.decoder, "r")
    except ValueError:
        raise DecodeError(f"PyAV has no decoder {stream.decoder!r}") from None
    decoder.thread_count = 1  # The loader's workers fill the cores, and threads survive no fork.
    decoder.options = {**stream.options, "max_pixels": str(MAX_PIXELS)}
    decoder.extradata, decoder.codec_tag = stream.extradata or None, stream.codec_tag
    decoder.height, decoder.width = stream.height, stream.width
    decoder.pix_fmt, decoder.reorder_depth = stream.pixel_format, stream.reorder_depth
    decoder.color_range, decoder.colorspace = stream.color_range, stream.colorspace
    decoder.bits_per_coded_sample = stream.bits_per_coded_sample
    return decoder  # type: ignore[no-any-return]


def _plan_runs(starts: list[int], packets: list[int]) -> list[range]:
    """Return the packets to decode. Frames share a run unless a keyframe lets some be left out."""
    runs: list[range] = []
    for start, packet in sorted(zip(starts, packets, strict=True)):
        if runs and start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, packet + 1))
        else:
            runs.append(range(start, packet + 1))
    return runs


def _decode_wanted(
    file: BinaryIO, index: FrameIndex, runs: list[range], wanted: set[int], *, skip: bool
) -> Iterator[av.VideoFrame]:
    """Yield the wanted frames. A run is given up at damage, or at a false keyframe."""
    decoder = new_decoder(index.stream)
    packets = (_read_packets if len(index.offsets) else _demux_packets)(file, index, runs)

    def is_due(number: int | None, run: range) -> bool:
        """Whether a packet has a frame that this run can give, unlike those that lead its GOP."""
        return bool((index.starts[index.packets == number] >= run.start).any())

    def frames_of(run: range, numbered: Iterable[tuple[int, Packet]]) -> Iterator[av.VideoFrame]:
        for number, packet in numbered:
            packet.pts, packet.dts = number, None  # A frame comes out with its packet's pts.
            is_needed = not skip or number in wanted or number == run.start
            decoder.skip_frame = "DEFAULT" if is_needed else "NONREF"
            try:
                yield from decoder.decode(packet)
            except av.FFmpegError:
                if is_due(number, run):
                    return
        with contextlib.suppress(av.FFmpegError):
            yield from decoder.decode(None)

    for run in runs:
        numbered, is_exact = zip(run, packets, strict=False), run.start == 0
        for frame in frames_of(run, numbered):
            is_exact |= frame.pts == run.start and frame.pict_type not in _PREDICTED
            if (frame.is_corrupt or not is_exact) and is_due(frame.pts, run):
                break
            if frame.pts in wanted:
                yield frame
        deque(numbered, maxlen=0)  # The next run's packets come after those that are left.
        decoder.flush_buffers()


def _can_skip(stream: VideoStream) -> bool:
    """Whether the frames that are marked as non-reference can be left out.

    HEVC's mark holds only within a temporal layer. Its configuration record counts the layers.
    """
    if stream.decoder == "hevc":
        record = stream.extradata
        return len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1
    return stream.decoder in ("h264", "mpeg1video", "mpeg2video", "mpeg4")


def _read_packets(file: BinaryIO, index: FrameIndex, runs: list[range]) -> Iterator[Packet]:
    """Read packets by their offsets. Neighbours share a read, which in a store is a request."""
    for run in runs:
        places = slice(run.start, run.stop)
        offsets, ends = index.offsets[places], index.offsets[places] + index.sizes[places]
        gaps, lots = offsets[1:] - ends[:-1], (ends - offsets[0]) // _MAX_READ_BYTES
        cuts = np.flatnonzero((gaps < 0) | (gaps > _MAX_GAP_BYTES) | (np.diff(lots) != 0)) + 1
        for first, last in zip([0, *cuts], [*cuts, len(run)], strict=True):
            file.seek(base := int(offsets[first]))
            data = memoryview(file.read(int(ends[last - 1]) - base))
            starts, stops = ((each[first:last] - base).tolist() for each in (offsets, ends))
            for number, start, stop in zip(run[first:last], starts, stops, strict=True):
                _check_packet(index, number, data[start:stop])
                packet: Packet = av.Packet(stop - start)  # This has the padding that decoders need.
                memoryview(packet)[:] = data[start:stop]
                yield packet


def _demux_packets(file: BinaryIO, index: FrameIndex, runs: list[range]) -> Iterator[Packet]:
    """Count packets from the start, where the container cuts them up, as MPEG-TS does."""
    wanted = (number for run in runs for number in run)
    with demuxed(ContainerFile(file)) as (_, packets):
        numbered = enumerate(packets)
        for number in wanted:
            packet = next((each for at, each in numbered if at == number), None)
            _check_packet(index, number, memoryview(b"" if packet is None else packet))
            assert packet is not None
            yield packet


def _check_packet(index: FrameIndex, number: int, data: memoryview) -> None:
    if len(data) != index.sizes[number]:
        raise DecodeError("the file has changed since it was indexed. Open the dataset again")
    if len(index.checksums) and xxhash.xxh32_intdigest(data) != index.checksums[number]:
        raise DecodeError("the pack is damaged, for a checksum does not match")

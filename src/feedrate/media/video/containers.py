"""Opens a video's container with FFmpeg, and tells from its headers whether the file is whole."""

import bisect
import contextlib
import functools
import io
import math
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from feedrate.errors import DecodeError

MAX_PIXELS = 8192 * 8192

# A playlist or a concat script is not among them: FFmpeg would open the files and URLs in it.
_FORMATS = "mov,matroska,avi,flv,mpegts,mpeg,ogg,asf"
_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_HEADER_BLOCK_BYTES, _SCAN_BLOCK_BYTES = 2**17, 2**22


class ContainerFile:
    """The file that FFmpeg reads. It goes by blocks, since each read may be a request to a store.

    With `skips_media`, an MP4's media data reads as zeros and is not fetched. Its headers alone
    state each packet's place and time, and FFmpeg still applies the edit lists.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.size, self.skips_media, self._position = file.seek(0, io.SEEK_END), False, 0
        self._read_block = _block_reader(file, _HEADER_BLOCK_BYTES)
        self._media_edges: list[int] = []
        head = self.peek(0, 1024)
        if not head:
            raise DecodeError("the file is empty")
        self.is_mp4 = head[4:8] in _MP4_FIRST_BOXES
        if self.is_mp4:
            self._find_media()
        else:
            self._read_block = _block_reader(file, _SCAN_BLOCK_BYTES)
            self.check_holds(_stated_size(head))

    def check_holds(self, size: int) -> None:
        if size > self.size:
            raise DecodeError(f"the file ends after {self.size:,} of its {size:,} bytes")

    def peek(self, at: int, count: int) -> bytes:
        parts, end = [], min(at + count, self.size)
        while at < end and (part := self._read_block(at)[: end - at]):
            parts.append(part)
            at += len(part)
        return b"".join(parts)

    def read(self, count: int) -> bytes:
        edge = bisect.bisect_right(self._media_edges, self._position)
        if self.skips_media and edge % 2:
            data = bytes(min(count, self._media_edges[edge] - self._position))
        else:
            data = self.peek(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def _find_media(self) -> None:
        """Walk an MP4's top-level boxes, and note where each `mdat` begins and ends."""
        at = 0
        while len(head := self.peek(at, 16)) >= 8:
            size, kind, lead = int.from_bytes(head[:4]), head[4:8], 8
            if size == 1:
                size, lead = int.from_bytes(head[8:]), 16
            size = size or self.size - at
            if size < lead:
                return
            if kind in (b"mdat", b"moov", b"moof"):  # Others may be a trailer that is no box.
                self.check_holds(at + size)
            if kind == b"mdat":
                self._media_edges += [at + lead, at + size]
            at += size


@contextlib.contextmanager
def demuxed(
    file: ContainerFile, *, parse: bool = True
) -> Iterator[tuple[av.VideoStream, Iterator["av.Packet[av.VideoStream]"]]]:
    """Give a file's first video stream, and its packets. Without `parse`, none is looked into."""
    file.seek(0)
    options = {"format_whitelist": _FORMATS} | ({} if parse else {"fflags": "+noparse+nofillin"})
    if file.is_mp4 and not parse:
        options["probesize"] = str(_HEADER_BLOCK_BYTES)  # FFmpeg would try 5 MB of its frames.
    try:
        container: InputContainer = av.open(
            file,
            "r",
            options={"max_pixels": str(MAX_PIXELS)},
            container_options=options,
            metadata_errors="replace",
        )
    except av.FFmpegError:
        raise DecodeError("it is cut short or damaged, or is no video file") from None
    with container:
        videos = container.streams.video
        stream = next((s for s in videos if not s.disposition & Disposition.attached_pic), None)
        if stream is None:
            raise DecodeError("it has no video stream")
        if stream.codec_context is None:
            raise DecodeError("PyAV has no decoder for its video")
        for other in container.streams:
            other.discard = Discard.default if other is stream else Discard.all
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        try:
            # PyAV leaks a packet unless a demuxer that stops early is closed.
            with contextlib.closing(container.demux(stream)) as packets:  # type: ignore[type-var]
                yield stream, (packet for packet in packets if packet.size)
        except av.FFmpegError as error:
            raise DecodeError(f"it is damaged: {error.strerror}") from None


def _block_reader(file: BinaryIO, block_bytes: int) -> Callable[[int], memoryview]:
    """Return a function that gives the bytes from an offset to the end of its block."""

    @functools.lru_cache(4)
    def block(number: int) -> memoryview:
        file.seek(number * block_bytes)
        return memoryview(file.read(block_bytes))

    return lambda at: block(at // block_bytes)[at % block_bytes :]


def _stated_size(head: bytes) -> int:
    """Return the size that an AVI, FLV or Matroska file gives itself. A live one gives none."""
    if head.startswith(b"FLV") and len(number := head.partition(b"filesize\0")[2][:8]) == 8:
        (stated,) = struct.unpack(">d", number)
        return int(stated) if math.isfinite(stated) else 0
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else 8 + size
    at = head.find(_MATROSKA_SEGMENT) + 4
    if not (head.startswith(_MATROSKA) and 4 <= at < len(head)):
        return 0
    length = 9 - head[at].bit_length()  # Leading zeros give the length of the number.
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(head[at : at + length]) & unknown
    return 0 if size == unknown else at + length + size

"""FLAC files. The header is read here, and the samples by whichever library is quicker.

FFmpeg's decoder is the faster, but its demuxer costs as much again. So a whole file goes to the
decoder as one packet, which it takes apart by itself. A segment needs libFLAC's search for a frame.
"""

from typing import BinaryIO

from feedrate.errors import DecodeError
from feedrate.media.audio import libraries
from feedrate.media.audio.base import AudioDecoder, AudioHeader, Samples

_INFO_OFFSET, _INFO_BYTES = 8, 34
_LONGEST_PACKET = 2**24  # In samples. FFmpeg's frames of a longer file would double its memory.


class _Flac(AudioDecoder):
    def __init__(self, file: BinaryIO, header: AudioHeader, info: bytes) -> None:
        self.header, self._file, self._info = header, file, info

    def decode(self, start: int, out: Samples) -> None:
        is_one_packet = out.shape[1] == self.header.length and out.size <= _LONGEST_PACKET
        if is_one_packet and libraries.ffmpeg().decode_flac(self._info, self._frames(), out):
            return
        # This also judges what FFmpeg has refused, which may be no more than a tag at the end.
        decoder = libraries.sndfile().SndfileDecoder(self._file)
        try:
            decoder.decode(start, out)
        finally:
            decoder.close()

    def _frames(self) -> bytes:
        """Return what follows the blocks of metadata."""
        offset, is_last = 4, False
        while not is_last:
            self._file.seek(offset)
            if len(block := self._file.read(4)) < 4:
                raise self.cut_short()
            offset, is_last = offset + 4 + int.from_bytes(block[1:]), block[0] >= 0x80
        self._file.seek(offset)
        return self._file.read()


def open_flac(file: BinaryIO) -> AudioDecoder | None:
    """Return a decoder, or None if the file was written to a pipe, and so states no length."""
    file.seek(_INFO_OFFSET)
    if len(info := file.read(_INFO_BYTES)) < _INFO_BYTES:
        raise DecodeError("the file ends inside its header")
    fields = int.from_bytes(info[10:18])  # In bits: rate 20, channels 3, depth 5, length 36.
    header = AudioHeader(fields >> 44, (fields >> 41 & 7) + 1, fields % 2**36)
    return _Flac(file, header, info) if header.length else None

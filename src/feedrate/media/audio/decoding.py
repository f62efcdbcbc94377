"""Opens a recording with the decoder that suits it. The bytes decide, and not the file's name."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO

from feedrate.errors import DecodeError
from feedrate.media.audio import libraries
from feedrate.media.audio.base import MAX_SAMPLE_RATE, AudioDecoder
from feedrate.media.audio.flac import open_flac
from feedrate.media.audio.wav import open_wav

_OGG_PAGE, _MAX_OGG_PAGE_BYTES, _ENDS_STREAM = b"OggS\0", 65_307, 4


@contextlib.contextmanager
def open_audio(file: BinaryIO) -> Iterator[AudioDecoder]:
    """Open a recording for one read, or raise `DecodeError`."""
    with contextlib.closing(_decoder(file)) as decoder:
        sample_rate, channels, length = decoder.header
        if not 0 < sample_rate <= MAX_SAMPLE_RATE:
            raise DecodeError(f"its header states a sample rate of {sample_rate:,} Hz")
        if length <= 0 or not channels:
            raise DecodeError("it has no samples")
        yield decoder


def _decoder(file: BinaryIO) -> AudioDecoder:
    file.seek(0)
    head, decoder = file.read(36), None
    if not head:
        raise DecodeError("the file is empty")
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        decoder = open_wav(file)
    elif head.startswith(b"fLaC"):
        decoder = open_flac(file)
    elif head.startswith(_OGG_PAGE):
        _check_ogg_ends(file)
        if head[28:].startswith(b"\x01vorbis"):
            decoder = libraries.sndfile().SndfileDecoder(file)
    return decoder or libraries.ffmpeg().FfmpegDecoder(file)


def _check_ogg_ends(file: BinaryIO) -> None:
    """An Ogg file states no length, so a decoder would take a cut one for a shorter recording."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - _MAX_OGG_PAGE_BYTES, 0))
    tail, at = file.read(), size
    while (at := tail.rfind(_OGG_PAGE, 0, at)) >= 0:
        page = tail[at:]  # Byte 26 counts the bytes after it, which sum to the body's size.
        is_whole = len(page) > 27 and 27 + page[26] + sum(page[27 : 27 + page[26]]) <= len(page)
        if is_whole and page[5] & _ENDS_STREAM:
            return
    raise DecodeError(f"the file ends after {size:,} bytes, before its last page")

"""WAV files of plain PCM, whose samples need only be scaled. A pack's PCM records are such."""

import io
import struct
from typing import BinaryIO

import numpy as np

from feedrate.errors import DecodeError
from feedrate.media.audio.base import AudioDecoder, AudioHeader, Samples, write_samples

_CHUNK, _FORMAT = struct.Struct("<4sI"), struct.Struct("<HHIIHH")
_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_DTYPES = {  # By the format's tag and the bytes of a sample.
    (_INTEGER, 1): "u1",
    (_INTEGER, 2): "<i2",
    (_INTEGER, 3): "<i4",
    (_INTEGER, 4): "<i4",
    (_FLOAT, 4): "<f4",
    (_FLOAT, 8): "<f8",
}
_MAX_CHUNKS = 1000
_MAX_DATA_BYTES = 2**32 - 64


class _Wav(AudioDecoder):
    def __init__(
        self, file: BinaryIO, header: AudioHeader, offset: int, width: int, dtype: str
    ) -> None:
        self.header, self._file, self._offset = header, file, offset
        self._width, self._dtype = width, dtype

    def decode(self, start: int, out: Samples) -> None:
        self._file.seek(self._offset + start * len(out) * self._width)
        data = self._file.read(out.size * self._width)
        if self._width == 3:  # Each sample becomes the top of an int32.
            values = np.ndarray(out.size, "<i4", b"\0" + data, strides=3) & ~0xFF
        else:
            values = np.frombuffer(data, self._dtype)
        write_samples(values.reshape(-1, len(out)).T, out)


def open_wav(file: BinaryIO) -> AudioDecoder | None:
    """Return a decoder, or None if the samples are compressed."""
    size, offset, layout = file.seek(0, io.SEEK_END), 12, b""
    for _ in range(_MAX_CHUNKS):
        file.seek(offset)
        if (offset := offset + _CHUNK.size) > size:
            break
        name, stated = _CHUNK.unpack(file.read(_CHUNK.size))
        if name == b"fmt ":
            layout = file.read(min(stated, 40))
        elif name == b"data" and len(layout) >= _FORMAT.size:
            if stated > size - offset and not _is_placeholder(stated):
                raise DecodeError(f"the file ends after {size:,} of its {offset + stated:,} bytes")
            return _decoder(file, layout, offset, min(stated or size, size - offset))
        offset += stated + stated % 2
    raise DecodeError(f"the file ends after {size:,} bytes, before any samples")


def to_wav(samples: Samples, sample_rate: int) -> bytes:
    """Return a file with the fewest bits, of 16, 24 and 32, that hold the samples exactly."""
    values = np.ascontiguousarray(samples.T, "<f4")
    tag, width, data = _FLOAT, 4, values.view(np.uint8)
    if values.min() >= -1 and values.max() < 1:
        scaled = values * np.float32(2**31)
        whole = scaled.astype("<i4")
        used = int(np.bitwise_or.reduce(whole, axis=None))
        if not used & 0xFF and np.array_equal(whole, scaled):
            tag, width = _INTEGER, 3 if used & 0xFF00 else 2
            data = whole.view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    if data.size > _MAX_DATA_BYTES:
        raise DecodeError("its PCM would take more than 4 GB. Pack it without pcm")
    step, padding = len(samples) * width, bytes(data.size % 2)
    layout = _FORMAT.pack(
        tag, len(samples), sample_rate, sample_rate * step % 2**32, step, 8 * width
    )
    chunks = b"WAVE" + _CHUNK.pack(b"fmt ", len(layout)) + layout + _CHUNK.pack(b"data", data.size)
    riff = _CHUNK.pack(b"RIFF", len(chunks) + data.size + len(padding))
    return b"".join([riff, chunks, data.tobytes(), padding])


def _is_placeholder(size: int) -> bool:
    """Whether a size is what FFmpeg, SoX or arecord write to a pipe, before they know the end."""
    return size == 2**32 - 1 or 0x7FFF_0000 <= size <= 0x8000_0000


def _decoder(file: BinaryIO, layout: bytes, offset: int, size: int) -> AudioDecoder | None:
    tag, channels, sample_rate, _, step, bits = _FORMAT.unpack_from(layout)
    if tag == _EXTENSIBLE:
        tag = int.from_bytes(layout[24:26], "little")
    if (dtype := _DTYPES.get((tag, width := -(-bits // 8)))) and step == width * channels > 0:
        return _Wav(file, AudioHeader(sample_rate, channels, size // step), offset, width, dtype)
    return None

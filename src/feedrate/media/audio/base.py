"""The protocol of an audio decoder."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.errors import DecodeError

Samples = NDArray[np.float32]
"""Channels x time, where full scale is -1 to 1."""

MAX_SAMPLE_RATE = 2_000_000
_MAX_SAMPLES = 2**30  # 18 hours at 16 kHz.


class AudioHeader(NamedTuple):
    sample_rate: int
    channels: int
    length: int
    """The number of samples in each channel."""


class AudioDecoder:
    """An open recording. Opening it reads little more than its header.

    - `header.length` is exactly what a whole decode gives.
    - `decode` gives the same samples as that part of a whole decode.
    - A fault of the file is a `DecodeError`. An error in reading it passes through as it is.
    """

    header: AudioHeader
    is_light = True
    """Whether it holds so little that a whole batch of them may be open at once."""

    def decode(self, start: int, out: Samples) -> None:
        """Fill `out` with the samples from `start` on, all of which lie within the length."""
        raise NotImplementedError

    def close(self) -> None:
        """Free what the library holds."""

    def cut_short(self) -> DecodeError:
        seconds = self.header.length / self.header.sample_rate
        return DecodeError(f"the file is cut short or damaged, and lacks part of its {seconds:g} s")


def check_size(channels: int, length: int) -> None:
    if channels * length > _MAX_SAMPLES:
        raise DecodeError(
            f"it has more than {_MAX_SAMPLES:,} samples, which is too many to read at once. Read a "
            "segment"
        )


def empty_samples(channels: int, length: int) -> Samples:
    check_size(channels, length)
    return np.empty((channels, length), np.float32)


def write_samples(values: NDArray[Any], out: Samples) -> None:
    """Scale integers to full scale, or copy floats. Bytes are unsigned, as in every format."""
    if values.dtype.kind == "f":
        out[...] = values
        return
    scale = np.float32(2.0 ** (1 - 8 * values.itemsize))
    np.multiply(values, scale, out=out, dtype=np.float32)
    if values.dtype.kind == "u":
        out -= 1

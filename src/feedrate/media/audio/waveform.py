"""Reads a segment of a recording, at any sample rate, as the same part of the whole would be."""

import math
from typing import Any, NamedTuple

import numpy as np

from feedrate.errors import DecodeError, InputError
from feedrate.media.audio import libraries
from feedrate.media.audio.base import (
    MAX_SAMPLE_RATE,
    AudioDecoder,
    Samples,
    check_size,
    empty_samples,
)

_FILTER_REACH = 256  # Samples of the lower rate, past which the resampler's filter is negligible.


class Waveform(NamedTuple):
    """An open recording, as it is after resampling and mixing. Positions count those samples."""

    decoder: AudioDecoder
    sample_rate: int
    channels: int
    length: int

    @classmethod
    def of(cls, decoder: AudioDecoder, sample_rate: int | None, mono: bool) -> "Waveform":
        own_rate, channels, length = decoder.header
        rate = sample_rate or own_rate
        length = max((2 * length * rate + own_rate) // (2 * own_rate), 1)  # Rounded as soxr does.
        return cls(decoder, rate, 1 if mono else channels, length)

    def span(self, start: float, stop: float | None) -> range:
        """Return the samples between two times in seconds. Like a slice, it stops at the end."""
        seconds, rate = self.length / self.sample_rate, self.sample_rate
        if (first := round(min(start, seconds) * rate)) >= self.length:
            raise DecodeError(f"it lasts {seconds:g} s, so it has nothing from {start:g} s on")
        return range(first, self.length if stop is None else round(min(stop, seconds) * rate))

    def read(self, span: range) -> Samples:
        self.read_into(span.start, out := empty_samples(self.channels, len(span)))
        return out

    def read_into(self, start: int, out: Samples) -> None:
        """Fill `out` with the samples from `start` on."""
        own_rate, _, own_length = self.decoder.header
        if not out.size:
            return
        if own_rate == self.sample_rate:
            self._mix_into(start, out)
            return
        # The input has to begin where a sample of each rate falls, or the output's would shift.
        shared = math.gcd(own_rate, self.sample_rate)
        own_step, step = own_rate // shared, self.sample_rate // shared
        reach = _FILTER_REACH * -(-step // own_step)
        steps = max(start - reach, 0) // step
        stop = min((start + out.shape[1] + reach) * own_step // step + 1, own_length)
        self._mix_into(steps * own_step, own := empty_samples(len(out), stop - steps * own_step))
        check_size(len(out), own.shape[1] * step // own_step)
        resampled = libraries.soxr().resample(own.T, own_rate, self.sample_rate).T
        wanted = resampled[:, start - steps * step :][:, : out.shape[1]]
        out[:, : wanted.shape[1]], out[:, wanted.shape[1] :] = wanted, 0

    def _mix_into(self, start: int, out: Samples) -> None:
        if len(out) == (channels := self.decoder.header.channels):
            self.decoder.decode(start, out)
        else:
            self.decoder.decode(start, separate := empty_samples(channels, out.shape[1]))
            np.mean(separate, axis=0, out=out[0])


def checked_sample_rate(value: Any) -> int | None:
    if value is None:
        return None
    if not _is_number(value) or not 1 <= value <= MAX_SAMPLE_RATE or value % 1:
        raise InputError(f"sample_rate must be a whole number of Hz, such as 16_000: {value!r}")
    return int(value)


def checked_seconds(value: Any, name: str) -> float:
    if not _is_number(value) or not 0 <= value < math.inf:
        raise InputError(f"{name} must be a number of seconds, 0 or more: {value!r}")
    return float(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and type(value) is not bool

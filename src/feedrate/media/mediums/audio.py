"""Recordings. A value is an `AudioFile`, and an index is the file's `AudioHeader`."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np
import torch

from feedrate.catalog.names import AUDIO
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError
from feedrate.media.audio import libraries
from feedrate.media.audio.base import AudioHeader
from feedrate.media.audio.decoding import open_audio
from feedrate.media.audio.wav import to_wav
from feedrate.media.audio.waveform import Waveform, checked_sample_rate, checked_seconds
from feedrate.media.mediums.base import MediaFile, Medium, Options, Transform
from feedrate.media.packer import PackedFile, Packer
from feedrate.units import format_seconds


class AudioFile(MediaFile):
    """A recording that a row holds. Nothing of it is decoded until `read` is called.

    Example:
        ```python
        audio = feedrate.Dataset("spoken")[0]["audio"]
        waveform = audio.read(start=1.0, stop=3.0, sample_rate=16_000, mono=True)
        ```
    """

    @property
    def sample_rate(self) -> int:
        """The file's own rate, in Hz."""
        return self._header.sample_rate

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self._header.channels

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self._header.length / self._header.sample_rate

    def read(
        self,
        start: float = 0,
        stop: float | None = None,
        sample_rate: int | None = None,
        *,
        mono: bool = False,
    ) -> torch.Tensor:
        """Decode the recording, or only a segment of it.

        Args:
            start: Where the segment begins, in seconds.
            stop: Where it ends, in seconds. By default, and at the latest, it ends with the file.
            sample_rate: The rate to resample to. By default it is the file's own.
            mono: Whether to average the channels.

        Returns:
            float32 samples, channels x time, where full scale is -1 to 1.
        """
        start, rate = checked_seconds(start, "start"), checked_sample_rate(sample_rate)
        if stop is not None and checked_seconds(stop, "stop") < start:
            raise InputError(f"stop must not come before start: {stop!r} and {start!r}")
        with self.naming("audio"), open_audio(io.BytesIO(self.bytes)) as decoder:
            waveform = Waveform.of(decoder, rate, mono)
            return torch.from_numpy(waveform.read(waveform.span(start, stop)))

    @cached_property
    def _header(self) -> AudioHeader:
        with self.naming("audio"), open_audio(io.BytesIO(self.bytes)) as decoder:
            return decoder.header


@dataclass(frozen=True)
class _AudioPacker(Packer):
    """It decodes each file whole, even to store it as it is, so a bad one fails before training."""

    pcm: bool = False
    sample_rate: int | None = None

    def encode(self, file: bytes) -> PackedFile:
        with open_audio(io.BytesIO(file)) as decoder:
            waveform = Waveform.of(decoder, self.sample_rate, mono=False)
            samples = waveform.read(range(waveform.length))
        header = AudioHeader(waveform.sample_rate, *samples.shape)
        data = to_wav(samples, header.sample_rate) if self.pcm else file
        return PackedFile(data, np.array(header), {"seconds": header.length / header.sample_rate})

    def summary(self, totals: Mapping[str, float]) -> str:
        form = "as PCM, with no sample changed" if self.pcm else "in the files' own formats"
        form = f"as PCM at {self.sample_rate:,} Hz" if self.sample_rate else form
        return f"It holds {format_seconds(totals['seconds'])} of audio {form}."


class _Recordings(Medium):
    def open(self, file: MediaFile, options: Options) -> AudioFile:
        return AudioFile(file.bytes, file.path, file.place)

    def prepare(self, transform: Transform | None) -> None:
        libraries.preload()

    def index(self, file: BinaryIO) -> Integers:
        with open_audio(file) as decoder:
            return np.array(decoder.header, np.int64)

    def packer(self, options: Options) -> Packer:
        if "sample_rate" in options and "pcm" not in options:
            raise InputError("sample_rate needs pcm=True (--pcm), since only PCM is written anew.")
        return _AudioPacker("pcm" in options, checked_sample_rate(options.get("sample_rate")))


MEDIUM = _Recordings(
    "audio", AUDIO.suffixes, index_version=1, pack_options=("pcm", "sample_rate"), is_timed=True
)

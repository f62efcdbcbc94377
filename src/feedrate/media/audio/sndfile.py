"""Decodes with libsndfile, which seeks to the sample in FLAC and in Vorbis."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import soundfile

from feedrate.errors import DecodeError
from feedrate.media.audio.base import AudioDecoder, AudioHeader, Samples, check_size


class _CallbackFile:
    """Keeps an error in reading, which a callback from C would otherwise print and drop."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.error: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.error else self._file.readinto(buffer)  # type: ignore[attr-defined]
        except BaseException as error:
            self.error = error
            return 0


class SndfileDecoder(AudioDecoder):
    """It seeks no further than the sample `last_seek`, and decodes its way on from there."""

    def __init__(self, file: BinaryIO, last_seek: int = sys.maxsize) -> None:
        file.seek(0)
        self._last_seek = last_seek
        self._file = _CallbackFile(file)
        with self._explaining():
            self._sound = sound = soundfile.SoundFile(self._file)
        self.header = AudioHeader(sound.samplerate, sound.channels, sound.frames)

    def decode(self, start: int, out: Samples) -> None:
        with self._explaining():
            self._sound.seek(first := min(start, self._last_seek))
            check_size(len(out), count := start - first + out.shape[1])
            values = self._sound.read(count, "float32", always_2d=True)[start - first :]
        if values.shape != out.T.shape:
            raise self.cut_short()
        out[...] = values.T

    def close(self) -> None:
        self._sound.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except soundfile.LibsndfileError as error:
            why = error.error_string.removeprefix("Error : ").rstrip(".")
            cause = DecodeError(f"the file is cut short or damaged ({why})")
            raise self._file.error or cause from None
        if self._file.error:
            raise self._file.error

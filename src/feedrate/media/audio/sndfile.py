"""Decodes with libsndfile: a segment of FLAC, in which it seeks to the sample, and Vorbis."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import soundfile

from feedrate.errors import DecodeError
from feedrate.media.audio.base import AudioDecoder, AudioHeader, Samples

_SKIPPED_AT_ONCE = 2**18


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
    def __init__(self, file: BinaryIO) -> None:
        file.seek(0)
        self._file = _CallbackFile(file)
        with self._explaining():
            self._sound = sound = soundfile.SoundFile(self._file)
        self.header = AudioHeader(sound.samplerate, sound.channels, sound.frames)

    def decode(self, start: int, out: Samples) -> None:
        with self._explaining():
            if self._sound.format == "FLAC":
                self._sound.seek(start)
            else:  # A seek in Vorbis errs in the last page, and in a stream that was trimmed.
                for done in range(0, start, _SKIPPED_AT_ONCE):
                    self._sound.read(min(start - done, _SKIPPED_AT_ONCE), "float32")
            values = self._sound.read(out.shape[1], "float32", always_2d=True)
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

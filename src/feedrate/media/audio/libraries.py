"""The modules that need the extra `audio`, each imported when a file first needs it."""

import contextlib
import functools
from types import ModuleType

from feedrate.errors import InputError
from feedrate.system.extras import import_extra


def ffmpeg() -> ModuleType:
    return _imported("feedrate.media.audio.ffmpeg")


def sndfile() -> ModuleType:
    return _imported("feedrate.media.audio.sndfile")


def soxr() -> ModuleType:
    return _imported("soxr")


def preload() -> None:
    """Import them if they are installed, so that each forked worker need not."""
    with contextlib.suppress(InputError):
        for load in (ffmpeg, sndfile, soxr):
            load()


@functools.cache
def _imported(name: str) -> ModuleType:
    return import_extra(name, "audio", "decoding or resampling audio")

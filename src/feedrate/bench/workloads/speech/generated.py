"""Generated recordings: noise to time, and marked recordings whose tones spell their id and time.

A marked recording is a steady tone, whose pitch is its id, and a sweep, whose pitch is the time.
Some have another sample rate, or two channels whose mean is that signal.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.workloads.media import generated_files
from feedrate.catalog.catalog import Catalog

MARKED_COUNT = 499  # A prime, so that a dropped last batch shows.
_RATE = 16_000
_MARKED_RATES = (_RATE, _RATE, _RATE, 8000, 24_000)
_NOISE_SECONDS = (2, 12)


def noise_recordings(count: int) -> Catalog:
    """Return FLAC files of noise that swells and fades. They compress about as speech does."""
    import soundfile

    def write(path: Path, number: int) -> None:
        rng = np.random.default_rng(number)
        noise = rng.standard_normal(int(rng.uniform(*_NOISE_SECONDS) * _RATE), np.float32)
        swell = np.sin(np.arange(len(noise), dtype=np.float32) * (8 / _RATE)) ** 2
        soundfile.write(path, np.convolve(noise, np.hanning(6), "same") * swell / 50, _RATE)

    return generated_files(f"recordings-{count}.flac", count, write)


def marked_recordings() -> Catalog:
    import soundfile

    def write(path: Path, number: int) -> None:
        rate = _MARKED_RATES[number % len(_MARKED_RATES)]
        signal = marked_signal(number, rate)
        channels = signal[:, None] * ([1.5, 0.5] if number % 7 == 0 else [1])
        soundfile.write(path, channels, rate)

    return generated_files("marked-recordings.flac", MARKED_COUNT, write)


def marked_signal(number: int, rate: int) -> NDArray[np.float64]:
    """Return a marked recording. It fades in and out, so that all resamplers agree on its ends."""
    milliseconds = 100 + number * 157 % 400
    times = np.arange(round(milliseconds * rate / 1000)) / rate
    tones = np.sin(2 * np.pi * np.array([(200 + 3 * number) * times, (2000 + 600 * times) * times]))
    fade = np.minimum(times, milliseconds / 1000 - times).clip(max=0.01) / 0.01
    return np.asarray(0.25 * tones.sum(0) * fade)

"""Generated videos: moving noise to time, and marked videos whose frames spell their id and time.

A marked frame has four level bands. The red and the green of the first are the digits of the
video's id. The greys of the next two are the digits of the frame's number. The last is a ramp from
left to right, which shows the crop. All survive resizing, and being encoded again.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedrate.bench.workloads.media import generated_files
from feedrate.bench.workloads.video.clips import ClipRecipe
from feedrate.catalog.catalog import Catalog

MARKED_COUNT = 67  # A prime, so that a dropped last batch shows at any batch size.
MARKED_STARTS = 36
"""The frames at which a clip of a marked video can start."""
_MARKED_HEIGHT, _MARKED_WIDTH = 96, 128
_MARKED_GOP = 12  # So that a clip needs a seek, and crosses keyframes.
_LEVELS = 30 + 20 * np.arange(10)
_RAMP = (30, 225)
_DISTINCT, _NOISE_FRAMES = 4, 150

Pixels = NDArray[np.uint8]


def noise_videos(count: int, recipe: ClipRecipe) -> Catalog:
    """Return copies of a few videos. At the usual size they are five seconds of 640x360."""
    height, frames = recipe.size * 180 // 224 * 2, max(_NOISE_FRAMES, 2 * recipe.span)
    width = height * 8 // 9 * 2

    def write(path: Path, number: int) -> None:
        if number < _DISTINCT:
            _encode(path, _panning(number, width, height, frames), {})
        else:
            shutil.copyfile(path.with_stem(f"{number % _DISTINCT:05}"), path)

    return generated_files(f"videos-{count}x{frames}x{height}.mp4", count, write)


def marked_videos(recipe: ClipRecipe) -> Catalog:
    frames = recipe.span + MARKED_STARTS - 1

    def write(path: Path, number: int) -> None:
        pictures = (_marked_frame(number, time) for time in range(frames))
        _encode(path, pictures, {"crf": "12", "g": str(_MARKED_GOP), "sc_threshold": "0"})

    return generated_files(f"marked-videos-{frames}.mp4", MARKED_COUNT, write)


@dataclass(frozen=True)
class FrameMarks:
    """What the frames of one clip say. Each array has a value for each frame."""

    files: NDArray[np.int64]
    times: NDArray[np.int64]
    """The frame's number, modulo 100."""
    level_error: float
    """How far the bands are from their levels, on average, out of 255."""
    lefts: NDArray[np.float64]
    """Where the crop begins, as a share of the frame's width."""
    width: float
    """The crop's width, as a share of the one that the recipe asks for."""

    @classmethod
    def of(cls, clip: Pixels) -> "FrameMarks":
        size = clip.shape[-1]
        # Wherever a crop begins, these of its rows lie well inside the four bands.
        rows = clip[:, :, (64 * np.arange(4) + 16) * size // 224].astype(np.float64)
        red, green = np.median(rows[:, :2, 0], axis=-1).T
        levels = np.stack([red, green, *np.median(rows[:, 1, 1:3], axis=-1).T])
        errors = np.abs(levels[..., None] - _LEVELS)
        digits = errors.argmin(-1)
        ramp = (rows[:, 1, 3] - _RAMP[0]) / (_RAMP[1] - _RAMP[0])
        slopes, lefts = np.polyfit(np.linspace(0, 1, size), ramp.T, 1)
        return cls(
            files=10 * digits[0] + digits[1],
            times=10 * digits[2] + digits[3],
            level_error=float(errors.min(-1).mean()),
            lefts=lefts,
            width=float(slopes.mean() / (224 / 256 * _MARKED_HEIGHT / _MARKED_WIDTH)),
        )


def _marked_frame(number: int, time: int) -> Pixels:
    bands = np.empty((4, _MARKED_WIDTH, 3), np.uint8)
    bands[0] = _LEVELS[number // 10], _LEVELS[number % 10], 128
    bands[1], bands[2] = _LEVELS[time // 10 % 10], _LEVELS[time % 10]
    bands[3] = np.linspace(*_RAMP, _MARKED_WIDTH).round()[:, None]
    return bands.repeat(_MARKED_HEIGHT // 4, axis=0)


def _panning(seed: int, width: int, height: int, frames: int) -> Iterable[Pixels]:
    """Two layers of blurred noise that drift apart, so that an encoder has residuals to code."""
    rng, size = np.random.default_rng(seed), (width + frames, height + frames)
    coarse, fine = (
        np.asarray(Image.fromarray(rng.integers(top, size=(n, n, 3), dtype=np.uint8)).resize(size))
        for top, n in ((200, 24), (56, size[0] // 5))
    )
    for time in range(frames):
        yield coarse[:height, time : time + width] + fine[time : time + height, :width]


def _encode(path: Path, pictures: Iterable[Pixels], options: dict[str, str]) -> None:
    """Write H.264 with B-frames, on one thread, so that every node gets the same bytes."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", **options})
        stream.codec_context.thread_count = 1
        for time, pixels in enumerate(pictures):
            if not time:
                stream.height, stream.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())

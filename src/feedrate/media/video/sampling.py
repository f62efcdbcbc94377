"""Chooses the frames of a video's clips."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from feedrate.catalog.texts import Integers
from feedrate.errors import DecodeError, InputError

Start = int | Literal["random", "center"]
Short = Literal["repeat", "loop", "error"]

_MAX_OVERRUN_SECONDS = 2  # Annotations are often rounded to whole seconds.
MAX_FRAMES = 100_000
_ROUNDING_SECONDS = 0.00101  # Matroska and FLV round each frame's time to a millisecond.


@dataclass(frozen=True)
class ClipSampling:
    """The options of `VideoDataset` that choose frames, which it documents."""

    frames: int
    stride: int
    start: Start
    fps: float | None
    spread: bool
    clips: int
    short: Short

    def __post_init__(self) -> None:
        for name in ("frames", "stride", "clips"):
            if not (type(value := getattr(self, name)) is int and 1 <= value <= MAX_FRAMES):
                most = f"{MAX_FRAMES:,}"
                raise InputError(f"{name} must be a whole number from 1 to {most}: {value!r}")
        if self.frames * self.clips > MAX_FRAMES:
            raise InputError(f"frames times clips must be at most {MAX_FRAMES:,}.")
        start, fps = self.start, self.fps
        if start not in ("random", "center") and not (type(start) is int and 0 <= start < 2**31):
            raise InputError(f'start must be "random", "center" or a frame\'s number: {start!r}')
        if fps is not None and not (isinstance(fps, int | float) and 0 < fps < math.inf):
            raise InputError(f"fps must be a number above 0: {fps!r}")
        if self.short not in get_args(Short):
            raise InputError(f'short must be "repeat", "loop" or "error": {self.short!r}')
        if (self.stride != 1) + (fps is not None) + bool(self.spread) > 1:
            raise InputError("stride, fps and spread each set the frames' spacing. Give only one.")
        if self.spread and start not in ("random", "center", 0):
            raise InputError(f'with spread, start must be "random", "center" or 0: {start!r}')

    def choose(self, seconds: NDArray[np.float64], begin: float, end: float) -> Integers:
        """Return the frames' numbers, with a row for each clip. Only "random" draws, from torch.

        `seconds` has each frame's time, and then the video's end. `begin` and `end` bound the part
        to use, unless they are NaN.
        """
        margin = min(_ROUNDING_SECONDS, seconds[-1] / len(seconds) / 4)
        if begin >= seconds[-1] or end > seconds[-1] + _MAX_OVERRUN_SECONDS:
            time = begin if begin >= seconds[-1] else end
            raise DecodeError(
                f"it lasts {seconds[-1]:g} s, but its segment reaches {time:g} s. Give seconds "
                "within this file, or pass segments=False to read whole files"
            )
        times = seconds[:-1]
        first = int(times.searchsorted(begin + margin, "right")) - 1 if begin > 0 else 0
        stop = len(times) if math.isnan(end) else int(times.searchsorted(end - margin))
        part = seconds[first : max(stop, first + 1) + 1]
        if self.spread:
            return first + self._spread(len(part) - 1)
        if self.fps:
            return first + self._spaced(part, np.arange(self.frames) / self.fps, margin)
        return first + self._spaced(np.arange(len(part)), np.arange(self.frames) * self.stride, 0)

    def _spaced(
        self, edges: NDArray[np.number], steps: NDArray[np.number], margin: float
    ) -> Integers:
        """Take the frames that are shown `steps` after each start. `edges` lie between frames."""
        edges, count = edges - edges[0], len(edges) - 1
        fitting = int(edges[:-1].searchsorted(edges[-1] - steps[-1] - margin))
        starts = self._starts(max(fitting - 1, 0))
        if starts[-1] >= fitting:
            self._refuse_if_asked(count)
        starts = starts % count if self.short == "loop" else np.minimum(starts, count - 1)
        places = edges[starts, None] + steps + margin
        places = places % edges[-1] if self.short == "loop" else places
        return edges[:-1].searchsorted(places, "right") - 1  # type: ignore[no-any-return]

    def _starts(self, latest: int) -> Integers:
        if self.start == "random":
            return np.sort(torch.randint(latest + 1, (self.clips,), device="cpu").numpy())
        if self.start == "center":
            return latest * (2 * np.arange(self.clips) + 1) // (2 * self.clips)
        room = max(latest - self.start, 0)
        return self.start + room * np.arange(self.clips) // max(self.clips - 1, 1)

    def _spread(self, count: int) -> Integers:
        """Cut the frames into equal parts, and take one from each."""
        if count < self.frames:
            self._refuse_if_asked(count)
        if self.start == "random":
            shares = torch.rand(self.clips, self.frames, dtype=torch.float64, device="cpu").numpy()
        else:
            shares = (np.arange(self.clips)[:, None] + (self.start == "center") / 2) / self.clips
        edges = np.arange(self.frames + 1) * count // self.frames
        return edges[:-1] + (shares * np.diff(edges)).astype(np.int64)  # type: ignore[no-any-return]

    def _refuse_if_asked(self, count: int) -> None:
        if self.short == "error":
            raise DecodeError(f'its {count:,} frames are too few for a clip, and short is "error"')

"""The recipe, and the plain way to follow it with PyAV. feedrate's decoder has no part in it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.workloads.selection import UnsuitableError
from feedrate.catalog.texts import Integers
from feedrate.errors import RunError
from feedrate.media.video.index import FrameIndex, Orientation

_TURNING = ("transpose=cclock_flip", "vflip", "hflip")
_SEEK_BACK = 16


@dataclass(frozen=True)
class ClipRecipe:
    """Evenly spaced frames, resized to `shorter_side`, and cropped alike to a square."""

    frames: int = 16
    stride: int = 4
    size: int = 224
    is_random: bool = True
    """If not, a clip starts at the first frame, and the crop is at the centre."""

    @property
    def span(self) -> int:
        """The frames from a clip's first to its last."""
        return (self.frames - 1) * self.stride + 1

    @property
    def shorter_side(self) -> int:
        return round(self.size * 256 / 224)

    def __str__(self) -> str:
        return (
            f"{self.frames} frames at stride {self.stride} from a random start, resize to "
            f"{self.shorter_side}, random crop to {self.size}, as uint8"
        )


@dataclass(frozen=True)
class VideoFacts:
    """What a manifest could say of a video. Every loader is given it, and so need not scan."""

    width: int
    height: int
    """As stored, before any rotation."""
    orientation: Orientation
    seconds: NDArray[np.float64]
    """When each frame appears, on the file's own clock."""

    @classmethod
    def of(cls, numbers: Integers) -> "VideoFacts":
        index = FrameIndex.from_array(numbers[1:])
        stream, seconds = index.stream, index.seconds[:-1] + numbers[0] / 1e6
        return cls(stream.width, stream.height, stream.orientation, seconds)

    @property
    def has_constant_rate(self) -> bool:
        """Whether a frame's number gives its time, to within a tenth of a frame."""
        times = self.seconds
        even, step = np.linspace(times[0], times[-1], len(times), retstep=True)
        return not (np.abs(times - even) > step / 10).any()


def inspect_video(recipe: ClipRecipe, _row: int, file: bytes) -> Integers:
    """Return the numbers of a video's `VideoFacts`: its start in microseconds, and its index."""
    import av

    from feedrate.media.video.indexing import index_video

    if len(index := index_video(io.BytesIO(file))) < recipe.span:
        raise UnsuitableError(f"of fewer than {recipe.span} frames")
    with av.open(io.BytesIO(file), "r", metadata_errors="replace") as container:
        stream, *others = container.streams.video
        if any(not each.disposition & av.stream.Disposition.attached_pic for each in others):
            raise UnsuitableError("with several streams, of which libraries choose different ones")
        start = (stream.start_time or 0) * (stream.time_base or 0)
    return np.insert(index.to_array(), 0, round(start * 1e6))


@dataclass(frozen=True)
class ClipDraw:
    """Which frames and which crop make a sample."""

    video: VideoFacts
    frames: range
    top: int
    left: int
    side: int
    """The square of an upright frame that becomes the crop, once it is resized."""
    filters: tuple[str, ...]
    """FFmpeg's filters for the same work. They crop first, and so scale and convert only that."""

    @classmethod
    def of(cls, video: VideoFacts, recipe: ClipRecipe, shares: list[float]) -> "ClipDraw":
        """Place the clip in time, and the crop down and across, by three numbers below 1."""
        size, stored = recipe.size, (video.height, video.width)
        side = round(min(stored) * size / recipe.shorter_side)
        room = (len(video.seconds) - recipe.span, video.height - side, video.width - side)
        start, y, x = (int(share * (n + 1)) for share, n in zip(shares, room, strict=True))
        top, left = (x, y) if video.orientation.swap else (y, x)
        filters = (f"crop={side}:{side}:{x}:{y}", f"scale={size}:{size}:flags=bilinear")
        turning = compress(_TURNING, video.orientation)
        frames = range(start, start + recipe.span, recipe.stride)
        return cls(video, frames, top, left, side, (*filters, "format=rgb24", *turning))

    def crop(self, clip: Any) -> Any:
        """Cut the square out of upright frames, whose last axes are rows and columns."""
        return clip[..., self.top : self.top + self.side, self.left : self.left + self.side]


def decode_clip(path: str, draw: ClipDraw) -> NDArray[np.uint8]:
    """Seek, decode all frames on the way, and return the wanted ones with their channels last."""
    # A seek may land too late, in an open GOP. Where times cannot be trusted, it takes none.
    for target in (draw.frames.start, draw.frames.start - _SEEK_BACK, 0):
        if len(pictures := list(_pictures(path, draw, target))) == len(draw.frames):
            return np.stack(pictures)
    raise RunError(f"PyAV gives too few frames of {path}.")


def _pictures(path: str, draw: ClipDraw, target: int) -> Iterator[Any]:
    import av

    with av.open(path, "r", metadata_errors="replace") as container:
        stream: Any = container.streams.video[0]
        stream.codec_context.thread_count = 1  # The workers take all CPUs already.
        graph = av.filter.Graph()
        graph.threads = 1
        steps = [graph.add(*each.split("=", 1)) for each in draw.filters]
        graph.link_nodes(graph.add_buffer(template=stream), *steps, graph.add("buffersink"))
        graph.configure()
        frames: Iterator[Any] = container.decode(stream)
        wanted, at = draw.frames, 0
        if target > 0:
            seconds, tick = draw.video.seconds, float(stream.time_base)
            container.seek(round(seconds[target] / tick), stream=stream)
            if (first := next(frames, None)) is None or first.pts is None:
                return
            at = int(np.abs(seconds - first.pts * tick).argmin())
            if at > wanted.start:
                return
            frames = chain([first], frames)
        for frame in islice(frames, wanted.start - at, wanted.stop - at, wanted.step):
            graph.vpush(frame)
            yield graph.vpull().to_ndarray()

"""The video workload, and its stand-in."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import numpy as np

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import BATCHES_PER_CPU, WorkloadRequest
from feedrate.bench.workloads.media import SOURCE_OPTIONS, MediaWorkload
from feedrate.bench.workloads.verification import (
    BadBatchError,
    check_tensor,
    distinct,
    identity_faults,
    order_faults,
    verify_one_epoch,
    verify_two_epochs,
)
from feedrate.bench.workloads.video import generated
from feedrate.bench.workloads.video.clips import (
    ClipDraw,
    ClipRecipe,
    VideoFacts,
    decode_clip,
    inspect_video,
)
from feedrate.bench.workloads.video.generated import FrameMarks, Pixels
from feedrate.catalog.names import VIDEOS
from feedrate.catalog.texts import Integers

_BATCH_SIZE = 8
_MOST_GENERATED = 2048
_COMPARED = 8  # Real clips, against PyAV's.
_FIXED = [0, 0.5, 0.5]
_GRID = 8
_THUMBNAIL_ERROR = 12  # Out of 255. Decoders differ by less, even in their colour matrix.
_LEVEL_ERROR = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class VideoWorkload(MediaWorkload):
    """One clip from each video.

    A batch is a pair: a uint8 tensor of shape `(batch, frames, 3, size, size)`, in any layout, and
    an int64 tensor of the samples' indices.

    Example:
        ```python
        draw = data.draw(index)
        clip = data.resize(draw.crop(read_frames(data.path(index), draw.frames)))
        ```
    """

    name = noun = "video"
    file_types = VIDEOS
    kinds = ("video", "dataset")
    libraries = ("av",)
    decoder = "PyAV"
    selecting_options = ("frames", "stride")
    option_names = (*selecting_options, "size", *SOURCE_OPTIONS)

    recipe: ClipRecipe
    thumbnails: Pixels | None = None
    """Of the first few samples' fixed clips. Two copies of FFmpeg thus never meet in a process."""

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        recipe = ClipRecipe(**{k: v for k, v in request.options.items() if k not in SOURCE_OPTIONS})
        batch_size = request.batch_size or _BATCH_SIZE
        usual = max(BATCHES_PER_CPU * request.cpus * batch_size, 128)
        count = int(min(request.samples or usual, _MOST_GENERATED))
        source = cls.source(request, partial(generated.noise_videos, count, recipe))
        inspect = partial(inspect_video, recipe)
        data = cls.of_files(source, request, inspect, usual, recipe=recipe, batch_size=batch_size)
        return replace(data, thumbnails=np.stack(list(data._thumbnails())))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import torch

        clip = decode_clip(self.path(index), self.draw(index))
        return torch.from_numpy(clip).permute(0, 3, 1, 2), index

    def video(self, index: int) -> VideoFacts:
        """Return a video's size, its rotation and its frames' times."""
        return VideoFacts.of(self.facts_of(index))

    def draw(self, index: int) -> ClipDraw:
        """Choose a sample's frames and its crop, with torch's generator."""
        import torch

        shares = torch.rand(3, dtype=torch.float64).tolist() if self.recipe.is_random else _FIXED
        return ClipDraw.of(self.video(index), self.recipe, shares)

    def resize(self, clip: Any) -> Any:
        """Bring a cropped uint8 clip to the recipe's size. Channels last is the quickest."""
        from torchvision.transforms.v2.functional import resize_image

        return resize_image(clip, [self.recipe.size] * 2)

    @property
    def modules(self) -> Sequence[str]:
        return ("torchvision.transforms.v2",)

    @cached_property
    def has_constant_rate(self) -> bool:
        """Whether all videos have one. Only then does a frame's number tell where to seek."""
        return all(self.video(index).has_constant_rate for index in range(len(self)))

    def collate(self, samples: list[tuple[Any, int]]) -> Any:
        """Clips that have their channels last in memory keep them there, which saves a shuffle."""
        if samples[0][0].stride(1) != 1:
            return super().collate(samples)
        clips, indices = super().collate([(c.permute(0, 2, 3, 1), index) for c, index in samples])
        return [clips.permute(0, 1, 4, 2, 3), indices]

    @cached_property
    def batch_bytes(self) -> int:
        return self.batch_size * self.recipe.frames * 3 * self.recipe.size**2

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (2, 8, 16)

    def check_batch(self, batch: Any) -> None:
        count, size = self.check_fields(batch, "clips", "indices"), self.recipe.size
        check_tensor(batch[0], "clips", "uint8", (count, self.recipe.frames, 3, size, size))

    def for_verification(self) -> Self:
        return replace(self, recipe=replace(self.recipe, is_random=False))

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        """Check that each video comes once, and that a few fixed clips look like PyAV's."""
        known = () if self.recipe.is_random or self.thumbnails is None else self.thumbnails

        def compare(batch: Any) -> None:
            for clip, index in zip(batch[0], self.identify(batch), strict=True):
                if index < len(known) and _differ(_thumbnail(clip.cpu().numpy()), known[index]):
                    message = f"the clip of {self.path(index)} is not its own, upright and in RGB"
                    raise BadBatchError("frames", message)

        return verify_one_epoch(loader, self, compare)

    def marked(self) -> "MarkedVideos":
        files = generated.marked_videos(self.recipe)
        return self.stand_in(MarkedVideos, files, partial(inspect_video, self.recipe))

    def _thumbnails(self) -> Iterator[Pixels]:
        for index in range(min(len(self), _COMPARED)):
            draw = ClipDraw.of(self.video(index), self.recipe, _FIXED)
            yield _thumbnail(decode_clip(self.path(index), draw).transpose(0, 3, 1, 2))


class MarkedVideos(VideoWorkload):
    """Generated videos whose frames show their file, their number and their crop."""

    def for_verification(self) -> Self:
        return self

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        return verify_two_epochs(loader, self, self._read, np.concatenate, self._judge)

    def _read(self, batch: Any) -> Any:
        """Check each clip, and return a row of its index, its start and its crop's left edge."""
        rows, steps = [], self.recipe.stride * np.arange(self.recipe.frames)
        for clip, index in zip(batch[0], self.identify(batch), strict=True):
            marks = FrameMarks.of(clip.cpu().numpy())
            start = int(marks.times[0])
            if marks.level_error > _LEVEL_ERROR:
                raise BadBatchError("range", "the frames' colours are not their own, in RGB")
            if (marks.files != self.file_number(index)).any():
                raise BadBatchError("labels", f"sample {index} has frames of another video")
            if start >= generated.MARKED_STARTS or (marks.times != (start + steps) % 100).any():
                message = f"a clip has the frames {marks.times[:16].tolist()}"
                raise BadBatchError("frames", f"{message}, not a stride of {self.recipe.stride}")
            if abs(marks.width - 1) > 0.08:
                raise BadBatchError(
                    "augmentation", "the frames are not resized and cropped as asked"
                )
            if np.ptp(marks.lefts) > 0.05:
                raise BadBatchError("augmentation", "the frames of a clip are not cropped alike")
            rows.append((index, start, round(100 * marks.lefts[0])))
        return np.array(rows)

    def _judge(self, first: Integers, second: Integers) -> list[Fault]:
        ids = first[:, 0], second[:, 0]
        identity = distinct(chain(*(identity_faults(each, self) for each in ids)))
        return identity or [*order_faults(*ids), *_draw_faults(first, second)]


def _draw_faults(first: Integers, second: Integers) -> Iterator[Fault]:
    _, here, there = np.intersect1d(first[:, 0], second[:, 0], return_indices=True)
    _, starts, lefts = np.concatenate([first, second]).T
    # A loader that starts at keyframes has fewer frames to decode.
    if len(set(starts)) < generated.MARKED_STARTS / 2:
        yield Fault("augmentation", "the clips do not start at every frame alike")
    elif lefts.std() < 4:  # Percent of the width. Even draws give 10.
        yield Fault("augmentation", "the clips are not cropped at random")
    elif (first[here, 1] == second[there, 1]).mean() > 0.5:
        yield Fault("augmentation", "each video gives the same clip in every epoch")


def _thumbnail(clip: Pixels) -> Pixels:
    """Average each frame over a coarse grid, which hides how it was resized."""
    cell = clip.shape[-1] // _GRID
    cells = clip[..., : _GRID * cell, : _GRID * cell].reshape(-1, 3, _GRID, cell, _GRID, cell)
    return np.asarray(cells.mean((3, 5)), np.uint8)


def _differ(first: Pixels, second: Pixels) -> bool:
    return bool(np.abs(first.astype(np.int16) - second).mean() > _THUMBNAIL_ERROR)

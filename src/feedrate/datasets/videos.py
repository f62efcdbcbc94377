"""`feedrate.VideoDataset`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, Unpack

from torch.utils.data import default_collate

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.opening import Location
from feedrate.catalog.request import SourceOptions
from feedrate.catalog.segments import segments_of
from feedrate.datasets.indexes import FileIndexes
from feedrate.datasets.media import MediaDataset
from feedrate.media import jit
from feedrate.media.image.transforms.structure import kernels_of
from feedrate.media.mediums.video import MEDIUM, require_pyav
from feedrate.media.video.clips import ClipPipeline, ClipWriter, PendingClip, describe_stages
from feedrate.media.video.index import FrameIndex
from feedrate.media.video.sampling import ClipSampling, Short, Start
from feedrate.protocols.joining import Allocate, allocate_private
from feedrate.storage.location import StorageOptions


class VideoDataset(MediaDataset):
    """A dataset of `(clip, target)` pairs. A clip is uint8 RGB, of time x 3 x height x width.

    Each frame is the one that a decode from the start gives, turned upright. It needs the extra
    `video`.

    Args:
        source: Any source that `ImageDataset` takes, as a path or a URL.
        transform: Gets the whole clip, so one draw serves all its frames. Print the dataset to see
            which of torchvision's v2 steps are fused.
        frames: The number of frames in a clip.
        stride: The step from each of a clip's frames to the next.
        start: Where a clip begins: "random", "center", or a frame's number.
        fps: In place of `stride`, take the frame that is shown every 1 / `fps` seconds.
        spread: In place of `stride`, cut the video into `frames` equal parts, and take a frame from
            each: a random one, the middle one, or with `start=0` the first.
        clips: Give this many clips of each video, stacked, from one pass of the decoder. Unless
            they are random, they are evenly spaced.
        short: What to do where a clip runs past the video's end: "repeat" the last frame, "loop"
            from the first, or raise an "error".
        segments: Whether a manifest's `start` and `end`, in seconds, bound each row's clips.
        target_transform: Gets the target, which by default is a class number.
        where: The samples to keep: `{"label": ["run", "swim"]}`, or a predicate on a dict of a
            sample's metadata.
        cache_dir: A folder to keep samples in, for later epochs and jobs.
        cache_size: The most that the cache may hold, such as "50GB".
        storage_options: An object store's options, such as `{"endpoint_url": ..., "profile": ...}`.
        rescan: Whether to list the source and index its files again, even if they look unchanged.
        **options: `label`, `target`, `classes`, `split` and the other options with which
            `ImageDataset` chooses its targets.

    Example:
        ```python
        steps = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        clips = feedrate.VideoDataset("kinetics/train", steps, frames=16, stride=4)
        clip, label = clips[0]
        ```
    """

    reads_parts = True
    constant_attributes = MediaDataset.constant_attributes | {"_indexes", "_segments", "_sampling"}

    def __init__(
        self,
        source: Location | Catalog,
        transform: Callable[[Any], Any] | None = None,
        frames: int = 16,
        stride: int = 1,
        start: Start = "random",
        *,
        fps: float | None = None,
        spread: bool = False,
        clips: int | None = None,
        short: Short = "repeat",
        segments: bool = True,
        target_transform: Callable[[Any], Any] | None = None,
        where: Where | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        rescan: bool = False,
        **options: Unpack[SourceOptions],
    ) -> None:
        require_pyav()
        self._is_stacked, count = clips is not None, 1 if clips is None else clips
        self._sampling = ClipSampling(frames, stride, start, fps, spread, count, short)
        super().__init__(
            source,
            MEDIUM.file_types,
            options,
            transform=transform,
            target_transform=target_transform,
            where=where,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
            rescan=rescan,
        )
        self._segments = segments_of(self._catalog) if segments else None
        self._indexes = FileIndexes(self._reader, MEDIUM, rescan)
        self._indexes.build(self._rows)
        jit.load(*kernels_of(transform))

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        (opened,) = self._open([index])
        if not self._is_stacked:
            (clip,), target = self._load(*opened, None)
            return clip, target
        clips = ClipWriter(self._sampling.clips, self._sampling.frames, allocate_private)
        target = self._load(*opened, clips)[1]
        return clips.finish(), target

    def __repr__(self) -> str:
        return "\n  ".join([super().__repr__(), *describe_stages(self.transform)])

    def fill_batch(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Decode and transform each frame straight into its place in a batch. See `BatchSource`."""
        return self._fill(keys, allocate, compact=False)

    def fill_compact(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Leave the clips as uint8, if all the steps on floats are fused. See `BatchSource`."""
        return self._fill(keys, allocate, compact=not self._is_stacked)

    def _fill(self, keys: Sequence[int], allocate: Allocate, compact: bool) -> Any:
        count = self._sampling.clips
        clips = ClipWriter(len(keys) * count, self._sampling.frames, allocate, compact)
        targets = [self._load(*opened, clips)[1] for opened in self._open(keys)]
        batch = clips.finish_in_groups(count) if self._is_stacked else clips.finish()
        return [batch, default_collate(targets)]

    def _load(
        self, index: int, row: int, file: BinaryIO, batch: ClipWriter | None
    ) -> tuple[list[Any], Any]:
        """Return a sample's clips and its target. The clips are added to `batch` too."""
        from feedrate.media.video.frames import lazy_frames

        pipeline, clips = ClipPipeline(self.transform), list[Any]()
        begin, end = (math.nan, math.nan) if self._segments is None else self._segments[row]
        with self._naming(index):
            frames = FrameIndex.from_array(self._indexes[row])
            numbers = self._sampling.choose(frames.seconds, begin, end).tolist()
            for pending in list(map(PendingClip, lazy_frames(file, frames, numbers))):
                clips += pipeline.run(pending, batches=[batch] if batch else ())
                if batch:
                    batch.add(clips[-1])
            target = self._target(row)
        return clips, self.target_transform(target) if self.target_transform else target

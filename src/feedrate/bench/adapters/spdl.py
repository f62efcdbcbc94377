"""SPDL: a pipeline of threads or processes over the files in place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from feedrate.bench.adapter import (
    Adapter,
    ImageWorkload,
    LoaderWorkload,
    Settings,
    Space,
    VideoWorkload,
    WrapperAdapter,
    pinned,
)

_SINK = 2  # Batches.
_MARGIN_SECONDS = 0.001
_held: list[Any] = []


def load_batch(indices: list[int]) -> Any:
    """Decode with Pillow, which is quicker than `spdl.io` even where FFmpeg crops and scales."""
    data = _held[-1]
    samples = [data.transform(data.decode(data.read(i)), data.target(i)) for i in indices]
    return data.collate(samples)


def decode_clip(data: VideoWorkload, index: int) -> Any:
    """Demux a clip's stretch alone, and drop the other frames before they are converted.

    `sample_decode_video` is slower, since it converts every frame from the keyframe on.
    """
    import spdl.io

    draw = data.draw(index)
    path, frames = data.path(index), draw.frames
    start, end = draw.video.seconds[[frames[0], frames[-1]]].tolist()

    def decode(window: tuple[float, float] | None, trim: str) -> Any:
        packets = spdl.io.demux_video(path, timestamp=window)
        filters = ",".join([f"trim={trim}", f"framestep={frames.step}", *draw.filters])
        return spdl.io.decode_packets(packets, filter_desc=filters, num_frames=len(frames))

    with contextlib.suppress(RuntimeError):  # A seek may fail, or in an open GOP land too late.
        clip = decode((start, end + _MARGIN_SECONDS), f"start={start - _MARGIN_SECONDS:f}")
        if len(clip) == len(frames):
            return clip
    return decode(None, f"start_frame={frames.start}")


def load_clips(indices: list[int]) -> Any:
    import spdl.io
    import torch

    buffer = spdl.io.convert_frames([decode_clip(_held[-1], index) for index in indices])
    return spdl.io.to_torch(buffer).permute(0, 1, 4, 2, 3), torch.tensor(indices)


def hold(data: ImageWorkload | VideoWorkload) -> None:
    """Keep the workload in this process, so that a batch's message has nothing but indices."""
    import torch

    _held.append(data)
    torch.seed()
    torch.set_num_threads(1)


@dataclass
class SPDLLoader:
    """One pipeline works ahead across the ends of epochs. After a break, it takes a new one."""

    make: Callable[[], Any]
    pipeline: Any = None
    in_epoch: bool = False

    def __iter__(self) -> Iterator[Any]:
        if self.in_epoch:
            self.pipeline.stop()
        if self.in_epoch or self.pipeline is None:
            self.pipeline = self.make()
        self.in_epoch = True
        yield from self.pipeline.get_iterator()
        self.in_epoch = False


class SPDL(Adapter[Any]):
    name = "spdl"
    requires = ("spdl>=0.8,<0.9",)
    modules: ClassVar[Sequence[str]] = ("spdl.pipeline",)
    filters = splits_ranks = True
    load = staticmethod(load_batch)

    def space(self, data: Any) -> Space:
        return {"method": ["thread", "process"], "num_workers": self.worker_counts(data)}

    def queue(self, data: Any, settings: Settings) -> int:
        return int(settings["num_workers"]) + _SINK + 2  # And two between the stages.

    def uses_processes(self, settings: Settings) -> bool:
        return bool(settings["method"] == "process")

    def build(self, data: Any, folder: Path, **settings: Any) -> Iterable[Any]:
        from spdl.pipeline import PipelineBuilder

        workers, pool = settings["num_workers"], None
        if self.uses_processes(settings):
            pool = ProcessPoolExecutor(workers, initializer=hold, initargs=(data,))
            pool.submit(int).result()  # It forks now, before the pipeline has threads.
        else:
            hold(data)
        stages = (
            PipelineBuilder()
            .add_source(data.sampler(), continuous=True)
            .aggregate(data.batch_size)
            .pipe(self.load, concurrency=workers, executor=pool)
        )
        if data.gpu:
            stages = stages.pipe(pinned)
        return SPDLLoader(partial(stages.add_sink(_SINK).build, num_threads=workers))


class SPDLVideo(SPDL):
    name = "spdl-video"
    workloads = ("video",)
    modules = (*SPDL.modules, "spdl.io")
    system_packages = ("ffmpeg",)
    decoder = "spdl.io"
    load = staticmethod(load_clips)


class SPDLOnLoader(WrapperAdapter):
    name, requires, modules = SPDL.name, SPDL.requires, SPDL.modules
    wrapper = "feedrate.bench.wrappers.spdl:SPDLLoader"

    def process_options(self, data: LoaderWorkload) -> dict[str, list[Any]]:
        return {"persistent_workers": [data.facts.can_persist]}

    def queue(self, data: LoaderWorkload, settings: Settings) -> int:
        return int(settings["num_workers"]) + _SINK + 2

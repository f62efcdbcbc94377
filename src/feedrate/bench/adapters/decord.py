"""decord under torch's DataLoader, on the videos in place. decord2 is its maintained fork."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Space, VideoWorkload, loader_over


def load_clip(data: VideoWorkload, index: int) -> Any:
    """torch resizes the crop, which is quicker than having decord resize the whole frame."""
    import decord
    from torch.utils.dlpack import from_dlpack

    draw = data.draw(index)
    frames = decord.VideoReader(data.path(index), num_threads=1).get_batch(list(draw.frames))
    clip = from_dlpack(frames.to_dlpack()).permute(0, 3, 1, 2)
    return data.resize(draw.crop(clip)), index


class Decord(Adapter[VideoWorkload]):
    name = "decord"
    workloads = ("video",)
    requires = ("decord2>=3.4,<4",)
    modules = ("decord",)
    decoder = "decord"
    splits_ranks = True

    def space(self, data: VideoWorkload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: VideoWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return loader_over(data, partial(load_clip, data), **settings)

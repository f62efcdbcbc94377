"""TorchCodec under torch's DataLoader, on the videos in place."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Space, VideoWorkload, loader_over


def load_clip(data: VideoWorkload, seek_mode: str, index: int) -> Any:
    """The decoder crops, and torch resizes, which is quicker than the decoder's own `Resize`."""
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import CenterCrop, RandomCrop

    draw = data.draw(index)
    crop = (RandomCrop if data.recipe.is_random else CenterCrop)((draw.side, draw.side))
    decoder = VideoDecoder(data.path(index), seek_mode=seek_mode, transforms=[crop])
    return data.resize(decoder.get_frames_at(list(draw.frames)).data), index


class TorchCodec(Adapter[VideoWorkload]):
    name = "torchcodec"
    workloads = ("video",)
    requires = ("torchcodec>=1,<2",)
    modules = ("torchcodec.decoders", "torchcodec.transforms")
    system_packages = ("ffmpeg",)
    decoder = "TorchCodec"
    splits_ranks = True

    def space(self, data: VideoWorkload) -> Space:
        # The second spares a scan of each file, and needs a constant frame rate to be exact.
        modes = ["exact", "approximate"] if data.has_constant_rate else ["exact"]
        workers = {"num_workers": self.worker_counts(data), "prefetch_factor": [2, 4]}
        return [{"num_workers": [0], "seek_mode": modes}, workers | {"seek_mode": modes}]

    def build(self, data: VideoWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        seek_mode = settings.pop("seek_mode")
        return loader_over(data, partial(load_clip, data, seek_mode), **settings)

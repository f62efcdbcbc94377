"""LitData: the files as they are, in chunks that it maps from the disk or downloads whole."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from feedrate.bench.adapter import Adapter, ImageWorkload, Space, can_fork

_CHUNK_BYTES = 64_000_000  # As its docs advise.


def stored(data: ImageWorkload, index: int) -> dict[str, Any]:
    return {"image": data.read(index), "target": json.dumps(data.target(index))}


def decode(data: ImageWorkload, file: bytes) -> Any:
    """Decode as for a `litdata.Image`, and with Pillow the files that this cannot read."""
    import torch
    from litdata.streaming.serializers import ImageSerializer

    # It turns a photo as its Exif says, and the boxes would stay behind.
    if data.task != "detection" or b"Exif\0" not in bytes(file):
        with contextlib.suppress(RuntimeError):
            image = ImageSerializer().deserialize(file)
            if image.ndim == 3 and image.dtype == torch.uint8:  # No animation, and not 16 bits.
                return image
    return data.decode(file)


def load_sample(data: ImageWorkload, sample: dict[str, Any]) -> Any:
    return data.transform(decode(data, sample["image"]), json.loads(sample["target"]))


def allow_http(_worker: int = 0) -> None:
    """Its obstore client refuses a plain endpoint, and no public option reaches it."""
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


@dataclass
class RestartAfterBreak:
    """A persistent worker counts only the epochs that it ends, so a break calls for new workers."""

    loader: Any
    broken_off: bool = False

    def __iter__(self) -> Iterator[Any]:
        if self.broken_off:
            self.loader._iterator = None
        self.broken_off = True
        yield from self.loader
        self.broken_off = False


class LitData(Adapter[ImageWorkload]):
    name = "litdata"
    requires = ("litdata>=0.2,<0.3",)
    modules = ("litdata", "obstore")
    environ: ClassVar[Mapping[str, str]] = {"LITDATA_DISABLE_VERSION_CHECK": "1"}
    decoder = "torchvision"
    reads_remote = filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        # Each worker downloads several chunks at once.
        return self.dataloader_space(data, 4 * data.cpus)

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        import litdata

        size = sum(os.path.getsize(data.path(i)) for i in range(len(data)))
        litdata.optimize(
            partial(stored, data),
            inputs=list(range(len(data))),
            output_dir=str(folder),
            chunk_bytes=min(size // len(data.shards()), _CHUNK_BYTES),
            num_workers=1,  # Chunks are then the same on every node, whatever its CPUs.
            keep_data_ordered=True,
            start_method="fork" if can_fork() else "spawn",  # A fork has imported torch already.
            verbose=False,
        )

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        loader: Any = self.build_resumable(data, folder, **settings)
        if data.ranks > 1:
            # It deals out whole batches, which leaves out much of a small set. Steps stay equal.
            loader.dataset.set_batch_size(1)
        return RestartAfterBreak(loader)

    def build_resumable(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        import litdata

        if data.remote and data.remote.endpoint.startswith("http://"):
            allow_http()
            settings["worker_init_fn"] = allow_http
        dataset = litdata.StreamingDataset(
            data.remote.url if data.remote else str(folder),
            cache_dir=tempfile.mkdtemp() if data.remote else None,
            seed=data.seed,
            transform=partial(load_sample, data),
        )
        loader: Iterable[Any] = litdata.StreamingDataLoader(
            dataset.subset(data.kept()) if data.where else dataset,
            batch_size=data.batch_size,
            shuffle=True,  # Not on the dataset, where it would change what the indices mean.
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
        return loader

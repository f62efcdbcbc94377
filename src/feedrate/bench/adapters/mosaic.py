"""Mosaic Streaming: the samples as they are, in MDS shards that it reads in a shuffled order."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from feedrate.bench.adapter import Adapter, ArrayWorkload, ImageWorkload, Space

Data = ImageWorkload | ArrayWorkload

_SHARD_BYTES = 1 << 26  # Its default.


def stored(data: Data, index: int) -> dict[str, Any]:
    if isinstance(data, ArrayWorkload):  # As bytes, which it decodes more quickly than an ndarray.
        return {"record": data.record(index)}
    return {"image": data.read(index), "target": data.target(index)}


def load_batch(data: Data, samples: list[dict[str, Any]]) -> Any:
    if isinstance(data, ArrayWorkload):
        return data.from_records([sample["record"] for sample in samples])
    return data.collate([data.transform(data.decode(s["image"]), s["target"]) for s in samples])


def stream(data: Data, folder: Path) -> Any:
    import streaming

    dataset = streaming.StreamingDataset(
        remote=data.remote.url if data.remote else None,
        local=tempfile.mkdtemp() if data.remote else str(folder),
        batch_size=data.batch_size,
        shuffle=True,
        shuffle_seed=data.seed,
        # Its threads get this far ahead and then sleep for 7 ms, which small samples outrun.
        predownload=max(8 * data.batch_size, 4096) if isinstance(data, ArrayWorkload) else None,
    )
    if data.remote:
        # Forked workers would all talk over the one connection that fetched the index.
        dataset.streams[0]._downloader.clean_up()
    return dataset


def loader_options(data: Data, settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        "batch_size": data.batch_size,
        "collate_fn": partial(load_batch, data),
        "pin_memory": data.gpu,
        "persistent_workers": settings["num_workers"] > 0,
    }


@dataclass
class MapStyleView:
    """It has no filter, but any sample can be asked for. This hides that it is also a stream."""

    dataset: Any

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]


class Mosaic(Adapter[Data]):
    name = "mosaic"
    workloads = ("images", "arrays")
    requires = ("mosaicml-streaming>=0.13,<0.14",)
    modules = ("streaming", "boto3")
    environ: ClassVar[Mapping[str, str]] = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    reads_remote = filters = splits_ranks = True

    def space(self, data: Data) -> Space:
        # A worker downloads one shard at a time.
        return self.dataloader_space(data, len(data.shards()))

    def convert(self, data: Data, folder: Path) -> None:
        import streaming

        limit = min(data.stored_bytes // len(data.shards()), _SHARD_BYTES)
        columns = {name: "json" if name == "target" else "bytes" for name in stored(data, 0)}
        with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=limit) as writer:
            for i in range(len(data)):
                writer.write(stored(data, i))

    def build(self, data: Data, folder: Path, **settings: Any) -> Iterable[Any]:
        import streaming
        from torch.utils.data import DataLoader

        if isinstance(data, ArrayWorkload) and not data.remote:
            indexed = streaming.LocalDataset(str(folder))  # A stream's threads cost 5 times this.
        elif data.where:
            indexed = MapStyleView(stream(data, folder))
        else:
            return self.build_resumable(data, folder, **settings)
        return DataLoader(indexed, sampler=data.sampler(), **loader_options(data, settings))

    def build_resumable(self, data: Data, folder: Path, **settings: Any) -> Iterable[Any]:
        from streaming import StreamingDataLoader

        options = loader_options(data, settings)
        loader: Iterable[Any] = StreamingDataLoader(stream(data, folder), **options)
        return loader

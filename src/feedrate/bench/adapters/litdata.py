"""LitData: chunks that it maps from the disk or downloads whole; or Parquet files in place."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from feedrate.bench.adapter import (
    Adapter,
    ArrayWorkload,
    ImageWorkload,
    Settings,
    Space,
    can_fork,
    file_and_target,
)

Data = ImageWorkload | ArrayWorkload
Options = dict[str, Any]

_CHUNK_BYTES = 64_000_000  # As its docs advise.


def stored(data: ImageWorkload, index: int) -> dict[str, Any]:
    return {"image": data.read(index), "target": json.dumps(data.target(index))}


def records(data: ArrayWorkload, shard: range) -> Iterator[Any]:
    """Its TokensLoader cuts one long array into equal blocks, which suits any row of numbers."""
    for index in shard:
        yield np.frombuffer(data.record(index), np.uint8)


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


def load_rows(data: Data, rows: list[dict[str, Any]]) -> Any:
    """Make a batch of Parquet's rows, which come as Python's own types."""
    import torch

    if isinstance(data, ImageWorkload):
        pairs = map(file_and_target, rows)
        return data.collate([data.transform(decode(data, file), target) for file, target in pairs])
    arrays = {c.name: np.array([row[c.name] for row in rows], c.delivered) for c in data.columns}
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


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


class LitData(Adapter[Data]):
    name = "litdata"
    workloads: ClassVar[Sequence[str]] = ("images", "arrays")
    requires: ClassVar[Sequence[str]] = ("litdata>=0.2,<0.3",)
    modules = ("litdata", "obstore")
    environ: ClassVar[Mapping[str, str]] = {"LITDATA_DISABLE_VERSION_CHECK": "1"}
    decoder = "torchvision"
    reads_remote = filters = splits_ranks = True

    def space(self, data: Data) -> Space:
        counts = self.worker_counts(data, 4 * data.cpus)  # Each downloads several chunks at once.
        processes = {"num_workers": counts, "prefetch_factor": [2, 4]}
        # From a store and under several threads, its TokensLoader at times maps an empty chunk.
        threads = [1] if data.remote and not isinstance(data, ImageWorkload) else counts
        return [{"num_workers": [0]}, {"backend": ["thread"], "num_workers": threads}, processes]

    def uses_processes(self, settings: Settings) -> bool:
        return bool(settings["num_workers"]) and "backend" not in settings

    def convert(self, data: Data, folder: Path) -> None:
        import litdata

        optimize = partial(
            litdata.optimize,
            output_dir=str(folder),
            chunk_bytes=min(data.stored_bytes // len(data.shards()), _CHUNK_BYTES),
            num_workers=1,  # Chunks are then the same on every node, whatever its CPUs.
            keep_data_ordered=True,
            start_method="fork" if can_fork() else "spawn",  # A fork has imported torch already.
            verbose=False,
        )
        with tempfile.TemporaryDirectory() as scratch:
            # It deletes these two folders, which are by default $TMPDIR/chunks and $TMPDIR/data.
            os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{scratch}/chunks"
            os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{scratch}/data"
            if isinstance(data, ImageWorkload):
                optimize(partial(stored, data), list(range(len(data))))
            else:
                optimize(partial(records, data), data.shards(), item_loader=litdata.TokensLoader())

    def reading(self, data: Data, folder: Path, settings: Settings) -> tuple[Options, Options]:
        """Return the dataset's options and the loader's that depend on what is stored."""
        from litdata import TokensLoader

        if isinstance(data, ImageWorkload):
            return {"transform": partial(load_sample, data)}, {"collate_fn": data.collate}
        return {"item_loader": TokensLoader(data.rows.itemsize)}, {"collate_fn": data.from_records}

    def build(self, data: Data, folder: Path, **settings: Any) -> Iterable[Any]:
        loader: Any = self.build_resumable(data, folder, **settings)
        if data.ranks > 1:
            # It deals out whole batches, which leaves out much of a small set. Steps stay equal.
            loader.dataset.set_batch_size(1)
        return RestartAfterBreak(loader)

    def build_resumable(self, data: Data, folder: Path, **settings: Any) -> Iterable[Any]:
        import litdata

        if data.remote and data.remote.endpoint.startswith("http://"):
            allow_http()
            settings["worker_init_fn"] = allow_http
        of_dataset, of_loader = self.reading(data, folder, settings)
        place = {"input_dir": str(folder)}
        if data.remote:
            place = {"input_dir": data.remote.url, "cache_dir": tempfile.mkdtemp()}
        dataset = litdata.StreamingDataset(seed=data.seed, **place | of_dataset)
        loader: Iterable[Any] = litdata.StreamingDataLoader(
            dataset.subset(data.kept()) if data.where else dataset,
            batch_size=data.batch_size,
            shuffle=True,  # Not on the dataset, where it would change what the indices mean.
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **of_loader | settings,
        )
        return loader


class LitDataParquet(LitData):
    name = "litdata-parquet"
    workloads = ("parquet",)
    requires = (*LitData.requires, "polars>1")

    def convert(self, data: Data, folder: Path) -> None:
        import litdata

        data.write_parquet(folder)
        litdata.index_parquet_dataset(str(folder), num_workers=1)
        # It numbers the rows in the order in which the file system lists the files.
        index = json.loads((path := folder / "index.json").read_text())
        index["chunks"].sort(key=lambda chunk: chunk["filename"])
        path.write_text(json.dumps(index))

    def reading(self, data: Data, folder: Path, settings: Settings) -> tuple[Options, Options]:
        from litdata.streaming.item_loader import ParquetLoader

        context = "spawn" if self.uses_processes(settings) else None  # It refuses to fork.
        of_loader = {"collate_fn": partial(load_rows, data), "multiprocessing_context": context}
        of_dataset = {"item_loader": ParquetLoader()}
        if not data.remote:  # It follows no link out of its folder, so it is given the files' own.
            files = next(folder.glob("*.parquet")).resolve().parent
            of_dataset |= {"input_dir": str(files), "index_path": str(folder)}
        return of_dataset, of_loader

"""Hugging Face Datasets: Arrow files, mapped into memory or streamed from S3."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, EpochCounter, ImageWorkload, Space


def file_rows(data: ImageWorkload) -> Iterator[dict[str, Any]]:
    for i in range(len(data)):
        yield {"image": data.read(i), "target": data.target(i)}


def load_batch(data: ImageWorkload, rows: list[dict[str, Any]]) -> Any:
    return data.collate([data.transform(data.decode(row["image"]), row["target"]) for row in rows])


def mapped(data: ImageWorkload, folder: Path) -> Any:
    """This rank's rows. Indices stay in memory, or a later run would find them in the folder."""
    from datasets import load_from_disk
    from datasets.distributed import split_dataset_by_node

    rows = load_from_disk(str(folder))
    if data.where:
        rows = rows.filter(
            lambda targets: [data.keeps(target) for target in targets],
            input_columns="target",
            batched=True,
            keep_in_memory=True,
            new_fingerprint="filtered",  # Or it hashes the function, with all of `data`.
        )
    if data.ranks > 1:
        # A rank gets one stretch of the rows, so they are mixed first, and cut to equal shares.
        rows = rows.shuffle(data.seed, keep_in_memory=True)
        rows = rows.take(len(rows) - len(rows) % data.ranks)
        rows = split_dataset_by_node(rows, data.rank, data.ranks)
    return rows


def streamed(data: ImageWorkload) -> Any:
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node

    assert data.remote
    rows = load_dataset(
        "arrow",
        data_files=f"{data.remote.url}/*.arrow",
        split="train",
        streaming=True,
        cache_dir=tempfile.mkdtemp(),
        storage_options={"endpoint_url": data.remote.endpoint or None},
    )
    if data.where:
        rows = rows.filter(data.keeps, input_columns="target")
    rows = rows.shuffle(data.seed, buffer_size=data.shuffle_buffer)
    return split_dataset_by_node(rows, data.rank, data.ranks) if data.ranks > 1 else rows


@dataclass
class ResumableStream:
    """Only an IterableDataset has a state. With workers, it takes torchdata's loader to save it."""

    data: ImageWorkload
    rows: Any
    epoch: int = 0
    stream: Any = None
    saved: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        # Shuffled before it is made a stream, so that there is no buffer to lose.
        rows = self.rows.shuffle(self.data.seed + self.epoch, keep_in_memory=True)
        self.stream = rows.to_iterable_dataset()
        self.stream.set_epoch(self.epoch)
        if self.saved:
            self.stream.load_state_dict(self.saved)
        self.epoch, self.saved = self.epoch + 1, None
        samples = iter(self.stream)
        while batch := list(itertools.islice(samples, self.data.batch_size)):
            yield load_batch(self.data, batch)

    def state_dict(self) -> Any:
        return self.stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.saved = state["epoch"], state


class Datasets(Adapter[ImageWorkload]):
    name = "datasets"
    requires = ("datasets>=5.2,<6", "s3fs>=2024")
    modules = ("datasets", "datasets.distributed", "s3fs")
    environ = {  # noqa: RUF012
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }
    reads_remote = filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        # A worker with no shard does nothing.
        return self.dataloader_space(data, len(data.shards()))

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        from datasets import Dataset, Features, List, Value

        target = {
            "classification": Value("int64"),
            "detection": List(List(Value("float32"))),
            "segmentation": Value("string"),
        }[data.task]
        features = Features({"image": Value("binary"), "target": target})
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            rows = Dataset.from_generator(
                partial(file_rows, data), features, cache_dir=cache, fingerprint="samples"
            )
            rows.save_to_disk(str(folder), num_shards=len(data.shards()))

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        rows = streamed(data) if data.remote else mapped(data, folder)
        loader = DataLoader(
            rows,
            batch_size=data.batch_size,
            shuffle=not data.remote,
            collate_fn=partial(load_batch, data),
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
        # A stream repeats its order unless it is told the epoch.
        return data.in_step(EpochCounter(loader, rows.set_epoch)) if data.remote else loader

    def build_resumable(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return ResumableStream(data, mapped(data, folder))

"""Hugging Face Datasets: Arrow files that are mapped into memory, or a stream of Arrow or Parquet.

Rows stay in Arrow until they are a batch, which is its quickest format.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from feedrate.bench.adapter import Adapter, ArrowWorkload, EpochCounter, Space, SpeechWorkload


def keeps(data: Any, labels: Any) -> list[bool]:
    return [data.keeps(label) for label in labels.to_pylist()]


def keeps_rows(data: ArrowWorkload, rows: Any) -> list[bool]:
    return keeps(data, rows["label"])


def end_epochs_at_once(_worker: int = 0) -> None:
    """It sleeps 5 s after each epoch of Parquet, which would weigh too much in so short a one."""
    from datasets import config

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def speech_tables(data: SpeechWorkload, shard: range) -> Iterator[Any]:
    import pyarrow

    for start in range(0, len(shard), 256):
        indices = shard[start : start + 256]
        yield pyarrow.table({"audio": list(map(data.read, indices)), "index": list(indices)})


def load_speech(data: SpeechWorkload, rows: Any) -> Any:
    return data.collate([(data.decode(row["audio"]), row["index"]) for row in rows.to_pylist()])


def all_rows(folder: Path) -> Any:
    from datasets import Dataset, concatenate_datasets

    shards = [Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))]
    return concatenate_datasets(shards).with_format("arrow")


def mapped(data: ArrowWorkload, folder: Path) -> Any:
    """This rank's rows. Indices stay in memory, or a later run would find them in the folder."""
    from datasets.distributed import split_dataset_by_node

    rows = all_rows(folder)
    if data.where:
        rows = rows.filter(
            partial(keeps, data),
            input_columns="label",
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


def streamed(data: ArrowWorkload, folder: Path) -> Any:
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node

    end_epochs_at_once()
    kind = next(folder.glob("00000.*")).suffix[1:]
    rows = load_dataset(
        kind,
        data_files=f"{data.remote.url if data.remote else folder}/*.{kind}",
        split="train",
        streaming=True,
        cache_dir=tempfile.mkdtemp(),
        storage_options=data.remote and {"endpoint_url": data.remote.endpoint or None},
    ).with_format("arrow")
    if data.where:
        rows = rows.filter(partial(keeps_rows, data), batched=True)
    rows = rows.shuffle(data.seed, buffer_size=data.shuffle_buffer)
    return split_dataset_by_node(rows, data.rank, data.ranks) if data.ranks > 1 else rows


def load_lists(data: ArrowWorkload, row: Any) -> Any:
    """Make a batch of what a stream's `batch` gives: one row, with a list for each column."""
    import pyarrow

    columns = {name: row[name][0].values for name in row.column_names}
    return data.from_arrow(pyarrow.record_batch(columns))


def torch_loader(data: Any, batches: Any, **settings: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    settings |= {"pin_memory": data.gpu, "persistent_workers": settings["num_workers"] > 0}
    return DataLoader(batches, batch_size=None, **settings)


def stream_loader(data: ArrowWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
    batches = streamed(data, folder).batch(data.batch_size)
    settings |= {"collate_fn": partial(load_lists, data), "worker_init_fn": end_epochs_at_once}
    loader = torch_loader(data, batches, **settings)
    # A stream repeats its order unless it is told the epoch.
    return data.in_step(EpochCounter(loader, batches.set_epoch))


@dataclass
class ResumableStream:
    """Only an IterableDataset has a state. With workers, it takes torchdata's loader to save it."""

    data: ArrowWorkload
    stream_of_epoch: Callable[[int], Any]
    epoch: int = 0
    stream: Any = None
    saved: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self.stream = self.stream_of_epoch(self.epoch).with_format("arrow")
        self.stream.set_epoch(self.epoch)
        if self.saved:
            self.stream.load_state_dict(self.saved)
        self.epoch, self.saved = self.epoch + 1, None
        return map(self.data.from_arrow, self.stream.iter(self.data.batch_size))

    def state_dict(self) -> Any:
        return self.stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.saved = state["epoch"], state


class Datasets(Adapter[Any]):
    name = "datasets"
    workloads: ClassVar[Sequence[str]] = ("arrow", "speech")
    requires = ("datasets>=5.2,<6", "s3fs>=2024")
    modules = ("datasets", "datasets.distributed", "s3fs")
    environ = {  # noqa: RUF012
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }
    reads_remote = filters = splits_ranks = True

    def unsupported(self, data: Any) -> str | None:
        is_stream = data.remote and isinstance(data, SpeechWorkload)
        return "it reads S3 only as a stream, which it cannot bucket" if is_stream else None

    def space(self, data: Any) -> Space:
        # A worker with no shard does nothing.
        return self.dataloader_space(data, len(data.shards()))

    def convert(self, data: Any, folder: Path) -> None:
        from datasets.arrow_writer import ArrowWriter

        is_speech = isinstance(data, SpeechWorkload)
        for number, shard in enumerate(data.shards()):
            with ArrowWriter(path=str(folder / f"{number:05}.arrow")) as writer:
                for table in speech_tables(data, shard) if is_speech else data.arrow_tables(shard):
                    writer.write_table(table)
                writer.finalize()

    def build(self, data: Any, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import BatchSampler, RandomSampler

        if isinstance(data, SpeechWorkload):
            settings |= {"sampler": data.batch_sampler(), "collate_fn": partial(load_speech, data)}
            return torch_loader(data, all_rows(folder), **settings)
        if data.remote:
            return stream_loader(data, folder, **settings)
        rows = mapped(data, folder)
        # It is indexed with a list, and so is not asked for the rows one by one.
        lists = BatchSampler(RandomSampler(rows), data.batch_size, drop_last=False)
        return torch_loader(data, rows, sampler=lists, collate_fn=data.from_arrow, **settings)

    def build_resumable(self, data: Any, folder: Path, **settings: Any) -> Iterable[Any]:
        if isinstance(data, SpeechWorkload):
            return self.build(data, folder, **settings)
        # Shuffled before it is made a stream, so that there is no buffer to lose.
        shuffle = partial(mapped(data, folder).shuffle, keep_in_memory=True)
        return ResumableStream(data, lambda epoch: shuffle(data.seed + epoch).to_iterable_dataset())


class DatasetsStreaming(Datasets):
    name = "datasets-streaming"
    workloads = ("arrow",)

    def convert(self, data: ArrowWorkload, folder: Path) -> None:
        if data.parquet:
            data.write_parquet(folder)
        else:
            super().convert(data, folder)

    def build(self, data: ArrowWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return stream_loader(data, folder, **settings)

    def build_resumable(self, data: ArrowWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return ResumableStream(data, lambda _: streamed(data, folder))

"""Grain: a lazy chain of operations over ArrayRecord shards, or over a mapped file of rows."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import (
    Adapter,
    ArrayWorkload,
    ImageWorkload,
    LoaderWorkload,
    Settings,
    Space,
    WrapperAdapter,
    pinned,
)

Data = ImageWorkload | ArrayWorkload

_BUFFER = 2  # Batches, for each thread or process.


def load_record(data: ImageWorkload, record: bytes) -> Any:
    target, _, file = record.partition(b"\n")
    return data.transform(data.decode(file), json.loads(target))


def load_rows(data: ArrayWorkload, indices: list[int]) -> Any:
    return data.from_rows(data.rows.take(indices))


def batches_of(data: Data, folder: Path, indices: Any) -> Any:
    """Turn a MapDataset of indices into one of batches."""
    import grain

    if isinstance(data, ArrayWorkload):  # It gathers a whole batch from the mapped file.
        return indices.batch(data.batch_size, batch_fn=partial(load_rows, data))
    records = grain.sources.ArrayRecordDataSource(sorted(folder.glob("*.array_record")))
    samples = indices.map(records.__getitem__).map(partial(load_record, data))
    return samples.batch(data.batch_size, batch_fn=data.collate)


def use_one_thread(*_: int) -> None:
    """Keep each of Grain's threads and processes from starting a thread for every CPU."""
    import torch

    torch.set_num_threads(1)


@dataclass
class GrainLoader:
    """Cuts one endless iterator into epochs, since each new iterator spawns its workers anew."""

    batches: Any
    """One epoch, as a MapDataset. Each repeat of it has another order."""
    method: str
    workers: int
    pin: bool
    first: int = 0
    """The batch that the iterator began at, counted through all epochs."""
    position: int = 0
    iterator: Any = None
    restored: bool = False

    def __iter__(self) -> Iterator[Any]:
        steps = len(self.batches)
        abandoned = self.position % steps and not self.restored
        if abandoned or self.iterator is None:
            self._start(self.position + -self.position % steps)
        self.restored = False
        for _ in range(steps - self.position % steps):
            batch = next(self.iterator)
            self.position += 1
            yield pinned(batch) if self.pin else batch

    def state_dict(self) -> dict[str, Any]:
        if self.iterator is None:
            self._start(0)
        return {"first": self.first, "position": self.position, "grain": self.iterator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start(state["first"])
        self.iterator.set_state(state["grain"])
        self.position, self.restored = state["position"], True

    def _start(self, first: int) -> None:
        import grain

        if self.iterator is not None:
            self.iterator.close()
        threads = self.workers if self.method == "thread" else 0
        reading = grain.ReadOptions(threads, prefetch_buffer_size=_BUFFER * threads)
        stream = self.batches.repeat()[first:].to_iter_dataset(reading)
        if self.method == "process":
            processes = grain.MultiprocessingOptions(self.workers, per_worker_buffer_size=_BUFFER)
            stream = stream.mp_prefetch(processes, worker_init_fn=use_one_thread)
        elif threads:
            use_one_thread()
        self.iterator, self.first, self.position = iter(stream), first, first


class Grain(Adapter[Data]):
    name = "grain"
    workloads = ("images", "arrays")
    requires = ("grain>=0.2,<0.3",)
    modules = ("grain", "array_record.python.array_record_module")
    filters = splits_ranks = True

    def space(self, data: Data) -> Space:
        counts = self.worker_counts(data)
        return [{"num_workers": [0]}, {"method": ["thread", "process"], "num_workers": counts}]

    def uses_processes(self, settings: Settings) -> bool:
        return settings.get("method") == "process"

    def queue(self, data: Data, settings: Settings) -> int:
        # A process has a buffer at each end of its pipe, and a batch in hand.
        each = 2 * _BUFFER + 1 if self.uses_processes(settings) else _BUFFER
        return each * int(settings["num_workers"])

    def convert(self, data: Data, folder: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        if isinstance(data, ArrayWorkload):
            data.write_rows(folder)
            return
        for number, shard in enumerate(data.shards()):
            # Random access needs a group for each record, and the images are compressed already.
            path = folder / f"{number:05}.array_record"
            writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
            for i in shard:
                writer.write(json.dumps(data.target(i)).encode() + b"\n" + data.read(i))
            writer.close()

    def build(self, data: Data, folder: Path, **settings: Any) -> Iterable[Any]:
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()  # It expects to run under absl's `app.run`.
        # Its own `filter` would read every record, and leave the ranks with unequal shares.
        kept = data.kept()
        share = slice(data.rank, len(kept) - len(kept) % data.ranks, data.ranks)
        indices = grain.MapDataset.source(kept).shuffle(data.seed).slice(share)
        batches = batches_of(data, folder, indices)
        return GrainLoader(
            batches, settings.get("method", "thread"), settings["num_workers"], data.gpu
        )


class GrainOnLoader(WrapperAdapter):
    name, requires, modules = Grain.name, Grain.requires, ("grain",)
    wrapper = "feedrate.bench.wrappers.grain:GrainLoader"
    lists_keys = pickles_dataset = True

    def queue(self, data: LoaderWorkload, settings: Settings) -> int:
        return (5 if self.uses_processes(settings) else 2) * int(settings["num_workers"])

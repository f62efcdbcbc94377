"""SPDL: a pipeline of threads or processes over the files in place."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import (
    Adapter,
    ImageWorkload,
    LoaderWorkload,
    Settings,
    Space,
    WrapperAdapter,
    pinned,
)

_SINK = 2  # Batches.
_held: list[ImageWorkload] = []


def load_batch(indices: list[int]) -> Any:
    """Decode with Pillow, which is quicker than `spdl.io` even where FFmpeg crops and scales."""
    data = _held[-1]
    samples = [data.transform(data.decode(data.read(i)), data.target(i)) for i in indices]
    return data.collate(samples)


def hold(data: ImageWorkload) -> None:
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


class SPDL(Adapter[ImageWorkload]):
    name = "spdl"
    requires = ("spdl>=0.8,<0.9",)
    modules = ("spdl.pipeline",)
    filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        return {"method": ["thread", "process"], "num_workers": self.worker_counts(data)}

    def queue(self, data: ImageWorkload, settings: Settings) -> int:
        return int(settings["num_workers"]) + _SINK + 2  # And two between the stages.

    def uses_processes(self, settings: Settings) -> bool:
        return bool(settings["method"] == "process")

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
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
            .pipe(load_batch, concurrency=workers, executor=pool)
        )
        if data.gpu:
            stages = stages.pipe(pinned)
        return SPDLLoader(partial(stages.add_sink(_SINK).build, num_threads=workers))


class SPDLOnLoader(WrapperAdapter):
    name, requires, modules = SPDL.name, SPDL.requires, SPDL.modules
    wrapper = "feedrate.bench.wrappers.spdl:SPDLLoader"

    def process_options(self, data: LoaderWorkload) -> dict[str, list[Any]]:
        return {"persistent_workers": [data.facts.can_persist]}

    def queue(self, data: LoaderWorkload, settings: Settings) -> int:
        return int(settings["num_workers"]) + _SINK + 2

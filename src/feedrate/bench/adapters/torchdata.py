"""Torchdata's nodes, which took the place of the DataPipes that the paper measured."""

import multiprocessing
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ImageWorkload, Settings, Space, WrapperAdapter


def load_batch(data: ImageWorkload, indices: list[int]) -> Any:
    import torch

    if multiprocessing.parent_process():
        # Its processes are not seeded, so all would draw the same flips and crops.
        torch.default_generator.manual_seed(hash(tuple(indices)) % 2**32)
    samples = [data.transform(data.decode(data.read(i)), data.target(i)) for i in indices]
    return data.collate(samples)


class Torchdata(Adapter[ImageWorkload]):
    name = "torchdata"
    requires = ("torchdata>=0.11,<0.12",)
    modules = ("torchdata.nodes",)
    filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        counts = self.worker_counts(data)
        return [{"num_workers": [0]}, {"method": ["thread", "process"], "num_workers": counts}]

    def uses_processes(self, settings: Settings) -> bool:
        return settings.get("method") == "process"

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torchdata import nodes

        # Not a sampler of torch's: a thread draws these while workers fork, and a worker that is
        # forked in the middle of a torch call can hang.
        node = nodes.SamplerWrapper(data.sampler())
        # Batching the indices first sends each worker one message a batch, not one a sample.
        node = nodes.Batcher(node, data.batch_size, drop_last=False)
        node = nodes.ParallelMapper(node, partial(load_batch, data), **settings)
        if data.gpu:
            node = nodes.PinMemory(node)
        loader: Iterable[Any] = nodes.Loader(node)
        return loader


class TorchdataOnLoader(WrapperAdapter):
    name, requires, modules = Torchdata.name, Torchdata.requires, Torchdata.modules
    wrapper = "feedrate.bench.wrappers.torchdata:TorchdataLoader"

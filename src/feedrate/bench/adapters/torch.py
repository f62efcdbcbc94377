"""PyTorch's own DataLoader, reading the files in place with Pillow, as `ImageFolder` does."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Space, Workload


class Torch(Adapter[Workload]):
    name = "torch"
    workloads = ("dataset",)
    filters = splits_ranks = True

    def space(self, data: Workload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        dataset: Any = data  # For images, `data[i]` reads a file, decodes it and transforms it.
        return DataLoader(
            dataset,
            batch_size=data.batch_size,
            sampler=data.sampler(),
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )

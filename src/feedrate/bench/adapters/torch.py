"""PyTorch's own DataLoader, reading the files in place with Pillow, as `ImageFolder` does."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Space, Workload


@dataclass
class Images:
    data: Workload

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        image = self.data.decode(self.data.read(index))
        return self.data.transform(image, self.data.target(index))


class Torch(Adapter):
    name = "torch"
    filters = splits_ranks = True

    def space(self, data: Workload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        images: Any = Images(data)
        return DataLoader(
            images,
            batch_size=data.batch_size,
            sampler=data.sampler(),
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )

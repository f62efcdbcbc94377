"""A plain `np.memmap` under PyTorch's DataLoader, from which a whole batch is gathered at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ArrayWorkload, Space


@dataclass
class Rows:
    data: ArrayWorkload

    def __getitems__(self, indices: list[int]) -> Any:
        return self.data.rows.take(indices)


class Memmap(Adapter[ArrayWorkload]):
    name = "memmap"
    workloads = ("arrays",)
    splits_ranks = True

    def space(self, data: ArrayWorkload) -> Space:
        return self.dataloader_space(data)

    def convert(self, data: ArrayWorkload, folder: Path) -> None:
        data.write_rows(folder)

    def build(self, data: ArrayWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        rows: Any = Rows(data)
        collate: Any = data.from_rows
        return DataLoader(
            rows,
            batch_size=data.batch_size,
            sampler=data.sampler(),
            collate_fn=collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )

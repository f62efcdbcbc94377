"""feedrate's DataLoader with `num_workers="auto"`, on the same data set as torch's."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Settings, Workload


@dataclass
class Images:
    data: Workload

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        data = self.data
        return data.transform(data.decode(data.read(index)), data.target(index))


class Feedrate(Adapter):
    name = "feedrate"

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from feedrate.loader.dataloader import DataLoader

        images: Any = Images(data)
        return DataLoader(
            images,
            batch_size=data.batch_size,
            shuffle=True,
            num_workers="auto",
            collate_fn=data.collate if data.task == "detection" else None,
            pin_memory=data.gpu,
            persistent_workers=True,
        )

    def queue(self, data: Workload, settings: Settings) -> int:
        return 2 * data.cpus + 2

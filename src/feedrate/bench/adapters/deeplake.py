"""Deep Lake 4: a columnar store, read row by row under torch's DataLoader."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Space, Workload


def load_row(data: Workload, row: Any) -> Any:
    return data.transform(data.decode(row["image"]), json.loads(row["target"]))


class DeepLake(Adapter):
    name = "deeplake"
    requires = ("deeplake>=4.7,<5",)

    def space(self, data: Workload) -> Space:
        return self.dataloader_space(data)

    def convert(self, data: Workload, folder: Path) -> None:
        import deeplake

        dataset = deeplake.create(str(folder / "lake"))
        dataset.add_column("image", deeplake.types.Bytes())
        dataset.add_column("target", deeplake.types.Text())
        for start in range(0, len(data), 1000):
            rows = range(start, min(start + 1000, len(data)))
            targets = [json.dumps(data.target(i)) for i in rows]
            dataset.append({"image": [data.read(i) for i in rows], "target": targets})
        dataset.commit()

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        import deeplake
        from torch.utils.data import DataLoader

        dataset = deeplake.open_read_only(str(folder / "lake"))
        return DataLoader(
            dataset.pytorch(transform=partial(load_row, data)),
            batch_size=data.batch_size,
            shuffle=True,
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )

"""Deep Lake 4: a columnar store, read row by row under torch's DataLoader."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feedrate.bench.adapter import Adapter, EpochSampler, ImageWorkload, Space


def load_row(data: ImageWorkload, row: Any) -> Any:
    return data.transform(data.decode(row["image"]), json.loads(row["target"]))


def labels_of(target: Any) -> Any:
    if isinstance(target, str):  # A mask, which no query asks about.
        return 0
    return target if isinstance(target, int) else np.array([box[4] for box in target], np.int32)


def condition(data: ImageWorkload) -> str:
    if data.task == "detection":
        return " OR ".join(f"CONTAINS(labels, {label})" for label in data.where)
    return f"labels IN ({', '.join(map(str, data.where))})"


def set_concurrency(threads: int, _worker: int = 0) -> None:
    import deeplake

    deeplake.storage.set_concurrency(threads)


@dataclass
class AsyncRows:
    """For S3. A batch's rows are fetched all at once, where `pytorch()` would wait for each."""

    data: ImageWorkload
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        asked = [self.dataset[column].get_async(indices) for column in ("image", "target")]
        rows = zip(*(future.result() for future in asked), strict=True)
        return [load_row(self.data, {"image": image, "target": target}) for image, target in rows]


class DeepLake(Adapter[ImageWorkload]):
    name = "deeplake"
    requires = ("deeplake>=4.7,<5",)
    modules = ("deeplake",)
    reads_remote = filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        if not data.remote:
            return self.dataloader_space(data)
        threads = {"concurrency": [16, 64]}  # Requests at once, in each process.
        counts = self.worker_counts(data, 4 * data.cpus)
        with_workers = {"num_workers": counts, "prefetch_factor": [2]}
        return [{"num_workers": [0]} | threads, with_workers | threads]

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        import deeplake

        dataset = deeplake.create(str(folder / "lake"))
        dataset.add_column("image", deeplake.types.Bytes())
        dataset.add_column("target", deeplake.types.Text())
        several = deeplake.types.Array("int32", 1)
        dataset.add_column("labels", several if data.task == "detection" else "int32")  # To query.
        for start in range(0, len(data), 1000):
            rows = range(start, min(start + 1000, len(data)))
            images, targets = [data.read(i) for i in rows], [data.target(i) for i in rows]
            texts, labels = list(map(json.dumps, targets)), list(map(labels_of, targets))
            dataset.append({"image": images, "target": texts, "labels": labels})
        dataset.commit()

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        import deeplake
        from torch.utils.data import DataLoader

        if data.remote:
            set_concurrency(threads := settings.pop("concurrency"))
            settings["worker_init_fn"] = partial(set_concurrency, threads)  # A fork resets it.
            creds = {"endpoint_url": data.remote.endpoint}  # It finds the rest in the environment.
            dataset = deeplake.open_read_only(f"{data.remote.url}/lake", creds=creds)
        else:
            dataset = deeplake.open_read_only(str(folder / "lake"))
        if data.where:
            dataset = dataset.query(f"SELECT * WHERE {condition(data)}")
        load = partial(load_row, data)
        rows: Any = AsyncRows(data, dataset) if data.remote else dataset.pytorch(transform=load)
        return DataLoader(
            rows,
            batch_size=data.batch_size,
            sampler=EpochSampler(list(range(len(rows))), data.rank, data.ranks, data.seed),
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )

"""WebDataset: the files as they are, in tar shards that are read from start to end."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, Space, Workload


def load_sample(data: Workload, sample: dict[str, bytes]) -> Any:
    return data.transform(data.decode(sample["image"]), json.loads(sample["json"]))


class WebDataset(Adapter):
    name = "webdataset"
    requires = ("webdataset>=1.0.2,<2",)

    def space(self, data: Workload) -> Space:
        return self.dataloader_space(data)

    def convert(self, data: Workload, folder: Path) -> None:
        import webdataset

        for number, shard in enumerate(data.shards()):
            with open(folder / f"{number:05}.tar", "wb") as file, webdataset.TarWriter(file) as tar:
                for i in shard:
                    target = json.dumps(data.target(i)).encode()
                    tar.write({"__key__": f"{i:09}", "image": data.read(i), "json": target})

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        import webdataset

        shards = [f"file:{path.as_posix()}" for path in sorted(folder.glob("*.tar"))]
        batches = (
            webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False)
            .shuffle(data.shuffle_buffer, initial=data.shuffle_buffer)  # Small, before decoding.
            .map(partial(load_sample, data))
            .batched(data.batch_size, collation_fn=data.collate)
        )
        loader: Iterable[Any] = webdataset.WebLoader(
            batches,
            batch_size=None,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
        return loader

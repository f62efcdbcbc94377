"""WebDataset: the files as they are, in tar shards that are read from start to end."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ImageWorkload, Space


def load_sample(data: ImageWorkload, sample: dict[str, bytes]) -> Any:
    return data.transform(data.decode(sample["image"]), json.loads(sample["json"]))


def is_kept(data: ImageWorkload, sample: dict[str, bytes]) -> bool:
    return data.keeps(json.loads(sample["json"]))


class WebDataset(Adapter[ImageWorkload]):
    name = "webdataset"
    requires = ("webdataset>=1.0.2,<2",)
    modules = ("webdataset",)
    system_packages = ("curl",)  # Only for S3.
    reads_remote = filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        # A worker reads one shard at a time, and one with no shard does nothing.
        return self.dataloader_space(data, len(data.shards()))

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        import webdataset

        for number, shard in enumerate(data.shards()):
            with open(folder / f"{number:05}.tar", "wb") as file, webdataset.TarWriter(file) as tar:
                for i in shard:
                    target = json.dumps(data.target(i)).encode()
                    tar.write({"__key__": f"{i:09}", "image": data.read(i), "json": target})

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        import webdataset

        paths = sorted(folder.glob("*.tar"))
        if data.remote:
            # It streams any URL with curl. `pipe:aws s3 cp` would start Python for each shard.
            shards = data.remote.signed(path.name for path in paths)
        else:
            shards = [f"file:{path.as_posix()}" for path in paths]
        stored = webdataset.WebDataset(
            shards,
            shardshuffle=len(shards),
            detshuffle=True,  # Or the shards come in the same order in every epoch.
            nodesplitter=webdataset.split_by_node if data.ranks > 1 else None,
            empty_check=False,
        )
        if data.where:
            stored = stored.select(partial(is_kept, data))
        batches = (
            stored.shuffle(data.shuffle_buffer, initial=data.shuffle_buffer)  # Before decoding.
            .map(partial(load_sample, data))
            .batched(data.batch_size, collation_fn=data.collate)
        )
        loader = webdataset.WebLoader(
            batches,
            batch_size=None,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
        return data.in_step(loader)

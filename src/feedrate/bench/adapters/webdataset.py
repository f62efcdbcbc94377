"""WebDataset: the files as they are, in tar shards that are read from start to end."""

import json
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ImageWorkload, Space, SpeechWorkload


def load_sample(data: ImageWorkload, sample: dict[str, bytes]) -> Any:
    return data.transform(data.decode(sample["image"]), json.loads(sample["json"]))


def is_kept(data: ImageWorkload, sample: dict[str, bytes]) -> bool:
    return data.keeps(json.loads(sample["json"]))


def stored_sample(data: ImageWorkload | SpeechWorkload, index: int) -> dict[str, Any]:
    if isinstance(data, SpeechWorkload):
        return {"__key__": f"{index:09}", "audio": data.read(index)}
    target = json.dumps(data.target(index)).encode()
    return {"__key__": f"{index:09}", "image": data.read(index), "json": target}


def in_buckets(data: SpeechWorkload, samples: Iterator[dict[str, Any]]) -> Iterator[Any]:
    """It has no bucketing of its own. This sorts a buffer of files, before they are decoded."""
    while pool := {int(s["__key__"]): s["audio"] for s in islice(samples, data.shuffle_buffer)}:
        for indices in data.bucketed(random.sample(list(pool), len(pool))):
            yield data.collate([(data.decode(pool[index]), index) for index in indices])


class WebDataset(Adapter[Any]):
    name = "webdataset"
    workloads = ("images", "speech")
    requires = ("webdataset>=1.0.2,<2",)
    modules = ("webdataset",)
    system_packages = ("curl",)  # Only for S3.
    reads_remote = filters = splits_ranks = True

    def space(self, data: Any) -> Space:
        # A worker reads one shard at a time, and one with no shard does nothing.
        return self.dataloader_space(data, len(data.shards()))

    def convert(self, data: Any, folder: Path) -> None:
        import webdataset

        for number, shard in enumerate(data.shards()):
            with open(folder / f"{number:05}.tar", "wb") as file, webdataset.TarWriter(file) as tar:
                for index in shard:
                    tar.write(stored_sample(data, index))

    def build(
        self, data: ImageWorkload | SpeechWorkload, folder: Path, **settings: Any
    ) -> Iterable[Any]:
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
        if data.where and isinstance(data, ImageWorkload):
            stored = stored.select(partial(is_kept, data))
        if isinstance(data, SpeechWorkload):
            batches = stored.compose(partial(in_buckets, data))
        else:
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

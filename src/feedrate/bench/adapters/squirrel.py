"""Squirrel: gzipped MessagePack shards, read as a stream under torch's DataLoader."""

import random
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ImageWorkload, Space


def shuffled(keys: Iterable[str]) -> Iterator[str]:
    listed = list(keys)
    yield from random.sample(listed, len(listed))


def is_kept(data: ImageWorkload, sample: dict[str, Any]) -> bool:
    return data.keeps(sample["target"])


def load_sample(data: ImageWorkload, sample: dict[str, Any]) -> Any:
    return data.transform(data.decode(sample["image"]), sample["target"])


class Squirrel(Adapter[ImageWorkload]):
    name = "squirrel"
    requires = ("squirrel-core>=0.20,<0.21", "s3fs>=2024")
    modules = ("squirrel.driver", "squirrel.iterstream.torch_composables")
    reads_remote = filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        if not data.remote:
            return self.dataloader_space(data)
        counts = self.worker_counts(data, len(data.shards()))
        ahead = {"prefetch_buffer": [2, 8]}  # Shards that a worker downloads at once.
        with_workers = {"num_workers": counts, "prefetch_factor": [4]}
        return [{"num_workers": [0]} | ahead, with_workers | ahead]

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        from squirrel.driver import MessagepackDriver

        store = MessagepackDriver(str(folder / "shards")).store
        for number, shard in enumerate(data.shards()):
            samples = [{"image": data.read(i), "target": data.target(i)} for i in shard]
            store.set(samples, key=f"{number:05}")

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from squirrel.driver import MessagepackDriver
        from squirrel.iterstream.torch_composables import SplitByRank, SplitByWorker, TorchIterable
        from torch.utils.data import DataLoader

        driver = MessagepackDriver(str(folder / "shards"))
        # Split first: workers that each shuffled all the keys their own way would overlap.
        hooks = [SplitByRank, SplitByWorker, shuffled]
        keys = {"keys_iterable": sorted(driver.keys()), "key_hooks": hooks}
        if data.remote:
            # This driver is first used in the workers, as s3fs does not survive a fork.
            options = {"endpoint_url": data.remote.endpoint}
            driver = MessagepackDriver(f"{data.remote.url}/shards", storage_options=options)
            # The threads of `get_iter` would only make generators, and download nothing.
            shards = driver.get_iter(**keys, flatten=False, max_workers=0)
            ahead = settings.pop("prefetch_buffer")
            stored = shards.async_map(list, ahead, ahead).flatten()
        else:
            stored = driver.get_iter(**keys, max_workers=0)
        if data.where:
            stored = stored.filter(partial(is_kept, data))
        samples = stored.shuffle(data.shuffle_buffer).map(partial(load_sample, data))
        loader = DataLoader(
            samples.compose(TorchIterable, enforce_worker_check=False),
            batch_size=data.batch_size,
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
        return data.in_step(loader)

"""Ray Data: Parquet shards, which the tasks of a local cluster read, shuffle and decode."""

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import numpy as np

from feedrate.bench.adapter import (
    Adapter,
    ArrowWorkload,
    ImageWorkload,
    LoaderWorkload,
    Settings,
    Space,
    WrapperAdapter,
    pinned,
)

_PREFETCH = 2  # Batches.


def load_images(data: ImageWorkload, rows: Any) -> dict[str, Any]:
    images, targets = data.from_arrow(rows)
    views = images if data.recipe.has_several_views else [images]
    columns = {f"view{number}": view.numpy() for number, view in enumerate(views)}
    if data.task != "detection":
        return columns | {"target": targets.numpy()}
    texts = [json.dumps([each["boxes"].tolist(), each["labels"].tolist()]) for each in targets]
    return columns | {"target": np.array(texts)}


def as_tensors(data: ImageWorkload, batch: dict[str, Any]) -> Any:
    import torch

    views = [torch.from_numpy(batch[f"view{number}"]) for number in range(len(data.recipe.sizes))]
    images = views if data.recipe.has_several_views else views[0]
    if data.task != "detection":
        return images, torch.tensor(batch["target"])
    targets = [
        {"boxes": torch.tensor(boxes).reshape(-1, 4), "labels": torch.tensor(labels).long()}
        for boxes, labels in map(json.loads, batch["target"])
    ]
    return images, targets


def keep_rows(data: Any, rows: Any) -> Any:
    return rows.filter([data.keeps(target) for target in rows["label"].to_pylist()])


def warm_up(modules: Sequence[str], rows: Any) -> Any:
    for module in modules:
        importlib.import_module(module)
    return rows


def short_path_to(folder: str) -> str:
    """A socket's path has 107 bytes at most, of which Ray takes 64. On Linux, /proc shortens it."""
    if len(os.fsencode(folder)) <= 40 or sys.platform != "linux":
        return folder
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"


def start_cluster(cpus: int, modules: Sequence[str]) -> tuple[str, str]:
    """Start a local cluster. Return its address, and the home folder that has its token."""
    import ray.data

    # Without this file, it asks three clouds' metadata services where it runs, whatever is off.
    home = os.environ["HOME"] = tempfile.mkdtemp()
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    temp = short_path_to(home)
    started = ray.init("local", num_cpus=cpus, num_gpus=0, include_dashboard=False, _temp_dir=temp)
    # With its newer reader, Ray 2.61 had two thirds of the speed on 2 CPUs.
    ray.data.DataContext.get_current().use_datasource_v2 = False
    # The workers import torch as part of the set-up, and not in the middle of the first epoch.
    ray.data.range(cpus, override_num_blocks=cpus).map_batches(
        partial(warm_up, modules)
    ).materialize()
    return started.address_info["gcs_address"], home


def read(data: ArrowWorkload, folder: Path, node: int, nodes: int) -> Any:
    import ray.data
    from pyarrow.fs import S3FileSystem
    from ray.data.expressions import col

    names = sorted(path.name for path in folder.glob("*.parquet"))[node::nodes]
    rows = ray.data.read_parquet(
        [f"{data.remote.url if data.remote else folder}/{name}" for name in names],
        filesystem=data.remote and S3FileSystem(endpoint_override=data.remote.endpoint or None),
        shuffle="files",
        override_num_blocks=len(names),
    )
    if data.where and data.task == "detection":
        rows = rows.map_batches(partial(keep_rows, data), batch_format="pyarrow")
    elif data.where:
        rows = rows.filter(expr=col("label").is_in(list(data.where)))
    # Not in the iterator's buffer, where a sample is no longer a small file.
    rows = rows.shuffle_batches(data.shuffle_buffer)
    if not isinstance(data, ImageWorkload):  # Numbers cross the object store as they are stored.
        return rows
    load = partial(load_images, data)
    return rows.map_batches(load, batch_size=data.batch_size, batch_format="pyarrow")


def rank_share(data: ArrowWorkload, folder: Path) -> Any:
    """The first rank of each node starts a cluster, and hands the others their iterators."""
    import ray

    here, place = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    if place == 0:
        address, home = start_cluster(here * data.cpus, data.modules)
        rows = read(data, folder, data.rank // here, data.ranks // here)
        shares = rows.streaming_split(here, equal=True)
        data.all_ranks.gather((address, home, cloudpickle.dumps(shares)))
        return shares[0]
    address, os.environ["HOME"], pickled = data.all_ranks.gather(("", "", b""))[data.rank - place]
    ray.init(address)
    return cloudpickle.loads(pickled)[place]


@dataclass
class RayLoader:
    data: ArrowWorkload
    rows: Any

    def __iter__(self) -> Iterator[Any]:
        data = self.data
        batches = partial(self.rows.iter_batches, batch_size=data.batch_size)
        if isinstance(data, ImageWorkload):
            tensors = map(partial(as_tensors, data), batches(prefetch_batches=_PREFETCH))
        else:
            tensors = map(data.from_arrow, batches(batch_format="pyarrow"))
        return map(pinned, tensors) if data.gpu else tensors


class Ray(Adapter[ArrowWorkload]):
    name = "ray"
    workloads = ("arrow",)
    requires = ("ray[data]>=2.61,<3", "pydantic", "aiohttp")  # It imports these two, unlisted.
    modules = ("ray.data",)
    environ: ClassVar[Mapping[str, str]] = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It then listens on loopback, on Linux too.
        "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
        "RAY_kill_idle_workers_interval_ms": "0",  # A new worker would import torch again.
        "OMP_NUM_THREADS": "1",  # As it sets for its tasks, unless they inherit a value.
    }
    reads_remote = filters = splits_ranks = True

    def space(self, data: ArrowWorkload) -> Space:
        return {}  # It runs a task for each CPU.

    def queue(self, data: ArrowWorkload, settings: Settings) -> int:
        return _PREFETCH + data.cpus * -(-len(data.shards()[0]) // data.batch_size)

    def convert(self, data: ArrowWorkload, folder: Path) -> None:
        data.write_parquet(folder)

    def build(self, data: ArrowWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        if data.ranks > 1:
            return data.in_step(RayLoader(data, rank_share(data, folder)))
        start_cluster(data.cpus, data.modules)
        return RayLoader(data, read(data, folder, 0, 1))


class RayOnLoader(WrapperAdapter):
    name, requires, modules, environ = Ray.name, Ray.requires, Ray.modules, Ray.environ
    wrapper = "feedrate.bench.wrappers.ray:RayLoader"
    lists_keys = True

    def unsupported(self, data: LoaderWorkload) -> str | None:
        held = data.facts.handle
        unsendable = held and f"it pickles the dataset for each task, and that holds a {held}"
        return super().unsupported(data) or unsendable or None

    def space(self, data: LoaderWorkload) -> Space:
        return {}  # It runs a task for each CPU.

    def queue(self, data: LoaderWorkload, settings: Settings) -> int:
        return 4 * (data.cpus + 1)  # A task makes four batches.

    def build(self, data: LoaderWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        start_cluster(data.cpus, list(data.modules))
        return super().build(data, folder)

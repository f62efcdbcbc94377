"""The work that every contender is given. An adapter sees it as `data`."""

import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from feedrate.bench.workloads.images.files import BoxTable, ImageFiles
from feedrate.bench.workloads.images.recipe import Recipe
from feedrate.bench.workloads.sampler import EpochSampler
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import any_in_row
from feedrate.catalog.texts import Texts
from feedrate.storage.local import LocalStorage
from feedrate.storage.remote import RemoteStorage
from feedrate.system.plain_data import from_data, to_data

if TYPE_CHECKING:
    import torch

    from feedrate.bench.workloads.images.transforms import Transform

Target = int | list[list[float]]
"""A class number; or for detection, a row of left, top, right, bottom and class for each box."""


@dataclass(frozen=True)
class RemoteLocation:
    """The credentials, the region and the endpoint are also in the usual AWS_ variables."""

    url: str
    """The s3:// folder with what `convert` wrote. If that is nothing, it has the samples."""
    endpoint: str

    def signed(self, names: Iterable[str]) -> list[str]:
        """Presigned URLs of objects in that folder, for a library that speaks only HTTP."""
        from botocore.config import Config
        from botocore.session import Session

        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        config = Config(signature_version="s3v4")
        client = Session().create_client("s3", endpoint_url=self.endpoint, config=config)
        sign = partial(client.generate_presigned_url, "get_object", ExpiresIn=24 * 3600)
        return [sign({"Bucket": bucket, "Key": f"{prefix}/{name}"}) for name in names]


@dataclass(frozen=True, eq=False)
class Workload:
    samples: ImageFiles
    recipe: Recipe
    batch_size: int
    cpus: int
    gpu: bool = False
    """Whether batches go on to a GPU, so that a loader should pin them."""
    shard_count: int = 8
    remote: RemoteLocation | None = None
    where: tuple[int, ...] = ()
    """The classes to keep. With none, all samples are kept."""
    rank: int = 0
    ranks: int = 1
    seed: int = 0
    """For the order. It is the same on all ranks."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def task(self) -> Literal["classification", "detection"]:
        return "detection" if isinstance(self.samples.targets, BoxTable) else "classification"

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * 3 * self.recipe.size**2 * 4

    @property
    def shuffle_buffer(self) -> int:
        """The samples in a shuffle buffer: well under an epoch, as in real training."""
        return min(1000, max(len(self) // 8, 2))

    def path(self, index: int) -> str:
        return self.samples.storage.locate(self.samples.keys[index])

    def object_name(self, index: int) -> str:
        """A sample's name under `remote.url`."""
        suffix = PurePosixPath(self.samples.keys[index]).suffix
        return f"{index:09}{suffix if suffix[1:].isalnum() and suffix.isascii() else ''}"

    def remote_catalog(self) -> Catalog:
        """For our own loader. It lists the objects, as opening a URL does."""
        assert self.remote
        storage, keys = RemoteStorage(f"{self.remote.url}/", {}), range(len(self))
        storage.entries()
        storage.inventory.freeze()
        names = Texts.of(map(self.object_name, keys))
        return replace(self.samples.catalog(), storage=storage, keys=names)

    def read(self, index: int) -> bytes:
        """The image's file, as it is."""
        return self.samples.storage.read(self.samples.keys[index])

    def target(self, index: int) -> Target:
        target: Target = self.samples.targets[index].tolist()
        return target

    def shards(self) -> list[range]:
        """The samples in equal parts, enough of them to keep every worker busy."""
        count = min(len(self), self.shard_count)
        return [range(len(self) * i // count, len(self) * (i + 1) // count) for i in range(count)]

    def keeps(self, target: Target) -> bool:
        """Whether a sample passes the filter. For detection, one of its boxes has to."""
        if not self.where:
            return True
        if self.task == "classification":
            return target in self.where
        return any(int(row[4]) in self.where for row in np.reshape(target, (-1, 5)))

    @property
    def where_labels(self) -> list[str]:
        return [self.samples.classes[number] for number in self.where]

    def kept(self) -> list[int]:
        """The samples that pass the filter, for a library that is given indices."""
        if not self.where:
            return list(range(len(self)))
        if isinstance(targets := self.samples.targets, BoxTable):
            matches = any_in_row(np.isin(targets.rows[:, 4], self.where), targets.offsets)
        else:
            matches = np.isin(targets, self.where)
        return list(np.flatnonzero(matches).tolist())

    def sampler(self) -> EpochSampler:
        """This rank's share of those, in a new order for each epoch."""
        return EpochSampler(self.kept(), self.rank, self.ranks, self.seed)

    def in_step(self, loader: Iterable[Any]) -> Iterable[Any]:
        """For a stream of unknown length: all ranks end an epoch as soon as one of them does."""
        return loader if self.ranks == 1 else _InStep(loader)

    def decode(self, file: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(file))
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")

    def transform(self, image: Any, target: Any) -> "tuple[torch.Tensor, Any]":
        """Apply the recipe to a Pillow image or a uint8 tensor, and to its target."""
        return self._transform(image, target)

    def collate(self, samples: "list[tuple[torch.Tensor, Any]]") -> "tuple[torch.Tensor, Any]":
        """Join transformed samples into the batch that a loader has to deliver."""
        from feedrate.bench.workloads.images.transforms import collate

        return collate(samples)

    @cached_property
    def _transform(self) -> "Transform":
        from feedrate.bench.workloads.images.transforms import Transform

        return Transform(self.recipe)

    def save(self, path: Path) -> None:
        """Without pickle, since a peer's environment may have another NumPy."""
        samples, targets = self.samples, self.samples.targets
        plain = [samples.storage.root, samples.classes, to_data(self.recipe)]
        arrays: dict[str, Any] = {"keys": samples.keys.data, "key_offsets": samples.keys.offsets}
        if isinstance(targets, BoxTable):
            arrays |= {"boxes": targets.rows, "box_offsets": targets.offsets}
        else:
            arrays |= {"labels": targets}
        plain += [self.batch_size, self.cpus, self.gpu, self.shard_count]
        np.savez(path, plain=json.dumps(plain), **arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Workload":
        with np.load(path) as saved:
            root, classes, recipe, *rest = json.loads(str(saved["plain"]))
            keys = Texts(saved["keys"], saved["key_offsets"])
            boxed = "boxes" in saved
            targets = BoxTable(saved["boxes"], saved["box_offsets"]) if boxed else saved["labels"]
        samples = ImageFiles(LocalStorage(root), keys, tuple(classes), targets)
        return cls(samples, from_data(recipe, Recipe), *rest)


@dataclass(frozen=True)
class _InStep:
    loader: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        from feedrate.system.ranks import process_group_ranks

        for batch in self.loader:
            if not process_group_ranks().all_agree(True):
                return
            yield batch
        process_group_ranks().all_agree(False)

"""Hub 2.7.5, the last release before it became Deep Lake: chunks of files, and a shuffle buffer."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from feedrate.bench.adapter import Adapter, ImageWorkload, Settings, Space


def load_row(data: ImageWorkload, row: dict[str, Any]) -> Any:
    if data.task == "segmentation":
        target = row["target"].tobytes().decode()
    else:
        target = row["target"].tolist() if data.task == "detection" else row["target"].item()
    image, target = data.transform(data.decode(row["image"].tobytes()), target)
    # The shuffle buffer takes only tensors and arrays.
    return image, np.array(target) if data.task == "classification" else target


def stored_target(target: Any, task: str) -> Any:
    if task == "segmentation":
        return np.frombuffer(target.encode(), np.uint8)
    numbers = np.array(target, np.float32)
    return numbers.reshape(-1, 5) if task == "detection" else numbers


class Hub(Adapter[ImageWorkload]):
    name = "hub"
    requires = ("hub==2.7.5", "numpy<2", "numcodecs<0.16")
    modules = ("hub", "hub.core.query", "hub.integrations.pytorch.dataset")
    install_hint = "Hub needs NumPy 1, which has no wheels past Python 3.12."
    environ: ClassVar[Mapping[str, str]] = {"BUGGER_OFF": "true"}  # Its telemetry.
    reads_remote = filters = True
    splits_ranks = True  # `pytorch()` finds the process group, and gives each rank an equal part.

    def space(self, data: ImageWorkload) -> Space:
        # In each epoch every worker makes its S3 clients anew, so with more it starts too slowly.
        counts = self.worker_counts(data, 4 * data.cpus)
        return {"num_workers": [0, *counts]}

    def queue(self, data: ImageWorkload, settings: Settings) -> int:
        buffered = data.shuffle_buffer // data.batch_size if settings["num_workers"] else 0
        return super().queue(data, settings) + buffered

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        import hub

        # A worker reads whole chunks, so there must be enough of them.
        sizes = [Path(data.path(i)).stat().st_size for i in range(len(data))]
        chunk = max(min(sum(sizes) // len(data.shards()), 16_000_000), 4 * max(sizes))
        with hub.empty(str(folder / "hub")) as dataset:
            dataset.create_tensor("image", dtype="uint8", max_chunk_size=chunk)
            dataset.create_tensor("target", dtype="uint8" if data.recipe.has_masks else "float32")
            for i in range(len(data)):
                dataset.image.append(np.frombuffer(data.read(i), np.uint8))
                dataset.target.append(stored_target(data.target(i), data.task))

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        import hub

        if data.remote:
            creds = {"endpoint_url": data.remote.endpoint}  # It finds the rest in the environment.
            dataset = hub.load(f"{data.remote.url}/hub", read_only=True, creds=creds)
        else:
            dataset = hub.load(str(folder / "hub"), read_only=True)
        if data.where:
            # In a query, an array equals a number if any of its items does.
            labels = "target[:, 4]" if data.task == "detection" else "target"
            dataset = dataset.filter(f"{labels} in {data.where}", progressbar=False)
        # With workers, the buffer holds transformed samples. Its size is in megabytes.
        buffer_bytes = data.shuffle_buffer * data.batch_bytes // data.batch_size
        loader: Iterable[Any] = dataset.pytorch(
            transform=partial(load_row, data),
            batch_size=data.batch_size,
            shuffle=True,
            buffer_size=max(1, buffer_bytes // 1_000_000),
            collate_fn=data.collate,
            pin_memory=data.gpu,
            return_index=False,
            **settings,
        )
        return loader

"""PyTorch's own DataLoader, reading the files in place with Pillow, PyAV or soundfile."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import (
    Adapter,
    LoaderAdapter,
    LoaderWorkload,
    Settings,
    Space,
    Workload,
    snippets,
)


class Torch(Adapter[Workload]):
    name = "torch"
    workloads = ("dataset", "speech")
    filters = splits_ranks = True

    def space(self, data: Workload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        dataset: Any = data  # For images, `data[i]` reads a file, decodes it and transforms it.
        return DataLoader(
            dataset,
            batch_sampler=data.batch_sampler(),
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )


class Yours(LoaderAdapter):
    """The user's own loader as it is, which the others are measured against."""

    name = "yours"

    def space(self, data: LoaderWorkload) -> Space:
        return {name: [value] for name, value in data.facts.settings.items()}

    def queue(self, data: LoaderWorkload, settings: Settings) -> int:
        is_auto = settings["num_workers"] == "auto"
        return 2 * data.cpus + 2 if is_auto else super().queue(data, settings)

    def build(self, data: LoaderWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        loader: Iterable[Any] = data.loader()
        return loader


class TorchOnLoader(LoaderAdapter):
    name = "torch"

    def space(self, data: LoaderWorkload) -> Space:
        counts = data.safe_counts([0, *self.worker_counts(data)])
        with_workers: dict[str, list[Any]] = {
            "num_workers": [count for count in counts if count],
            "prefetch_factor": [2, 4] if data.facts.takes("prefetch_factor") else [2],
            "persistent_workers": [data.facts.can_persist],
        }
        grids = [{"num_workers": [0] * (0 in counts)}, with_workers]
        return [grid for grid in grids if grid["num_workers"]]

    def unsupported(self, data: LoaderWorkload) -> str | None:
        is_safe = data.safe_counts([0])
        return None if is_safe else "no fixed number of workers was shown to give the same samples"

    def build(self, data: LoaderWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        return data.new_loader(DataLoader, settings)

    def snippet(self, data: LoaderWorkload, settings: Settings) -> str:
        return snippets.for_torch(data.facts, settings)

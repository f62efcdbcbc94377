"""Lance: its own columnar files, from which each batch is one `take` of random rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ArrowWorkload, Space


@dataclass
class Rows:
    """Does what its SafeLanceDataset does, but leaves the rows in Arrow, which is quicker."""

    url: str
    storage_options: dict[str, str] | None

    @cached_property
    def dataset(self) -> Any:
        import lance

        return lance.dataset(self.url, storage_options=self.storage_options)

    def __getitems__(self, indices: list[int]) -> Any:
        return self.dataset.take(indices)


class Lance(Adapter[ArrowWorkload]):
    name = "lance"
    workloads = ("arrow",)
    requires = ("pylance>=15,<16",)
    modules = ("lance", "lance.torch.data")
    reads_remote = filters = splits_ranks = True

    def space(self, data: ArrowWorkload) -> Space:
        return self.dataloader_space(data, 2 * data.cpus)  # One `take` makes many requests at once.

    def convert(self, data: ArrowWorkload, folder: Path) -> None:
        import lance

        tables = data.arrow_tables(range(len(data)))
        batches = chain.from_iterable(table.to_batches() for table in tables)
        lance.write_dataset(batches, str(folder / "rows"), data.to_arrow(range(1)).schema)

    def build(self, data: ArrowWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from lance.torch.data import get_safe_loader

        endpoint = data.remote.endpoint if data.remote else ""
        options = {"endpoint": endpoint, "allow_http": "true"} if endpoint else None
        loader: Iterable[Any] = get_safe_loader(  # Its workers are spawned, and persist.
            Rows(f"{data.remote.url if data.remote else folder}/rows", options),
            batch_size=data.batch_size,
            sampler=data.sampler(),
            collate_fn=data.from_arrow,
            pin_memory=data.gpu,
            **settings,
        )
        return loader

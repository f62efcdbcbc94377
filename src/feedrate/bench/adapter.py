"""The base class for adding a library to the benchmark."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from feedrate.bench.workloads.images.workload import Workload
from feedrate.measure.timing import Settings
from feedrate.measure.torch_loader import queued_batches
from feedrate.tuning.search.space import Space

__all__ = ["Adapter", "Settings", "Space", "Workload"]


class Adapter:
    """How to install one library, convert data for it, and build its loader.

    Only `build` is required. Import the library inside the methods: the class is read before its
    requirements are installed. Each method may be called in another process, so keep no state on
    the instance.

        class Mine(feedrate.Adapter):
            requires = ["mylibrary"]

            def build(self, data, folder):
                import mylibrary

                def load(i):
                    return data.transform(data.decode(data.read(i)), data.target(i))

                for indices in mylibrary.shuffled_batches(len(data), data.batch_size):
                    yield data.collate([load(i) for i in indices])

    `data` has the samples (`read`, `path`, `target`, `shards`) and the work that all loaders share
    (`decode`, `transform`, `collate`). `folder` holds what `convert` wrote.
    """

    name: ClassVar[str] = ""
    """The row's name. By default, the name of the class."""
    requires: ClassVar[Sequence[str]] = ()
    """pip requirements, for an environment of the adapter's own."""
    modules: ClassVar[Sequence[str]] = ()
    """What to import before a run's clock starts."""
    system_packages: ClassVar[Sequence[str]] = ()
    """What it needs beside pip's packages, by their names in Debian."""
    install_hint: ClassVar[str] = ""
    """What to do if installing them fails, such as the system packages to get."""
    environ: ClassVar[Mapping[str, str]] = {}
    """Environment variables for the adapter's processes."""
    decoder: ClassVar[str] = "Pillow"
    """Much of a lead is the decoder's and not the library's, so results name it."""
    reads_remote: ClassVar[bool] = False
    """Whether `build` reads from `data.remote`, when that is not None."""
    filters: ClassVar[bool] = False
    """Whether `build` gives only the classes in `data.where`, when there are any."""
    splits_ranks: ClassVar[bool] = False
    """Whether `build` gives only the share of `data.rank`, among `data.ranks`."""

    def unsupported(self, data: Workload) -> str | None:
        """Why the library cannot do this workload, if it cannot."""
        return None

    def space(self, data: Workload) -> Space:
        """The settings to tune, and their values. By default there are none."""
        return {}

    def convert(self, data: Workload, folder: Path) -> None:
        """Write the samples into an empty folder, if the library has a format of its own."""

    def build(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        """A loader that gives one shuffled epoch each time that it is iterated.

        A batch is `(images, targets)`, as `data.collate` makes it. The settings come as keywords.
        """
        raise NotImplementedError(f"{type(self).__name__} has no build method.")

    def build_resumable(self, data: Workload, folder: Path, **settings: Any) -> Iterable[Any]:
        """The loader whose `state_dict` and `load_state_dict` are tried, if it has them."""
        return self.build(data, folder, **settings)

    def queue(self, data: Workload, settings: Settings) -> int:
        """How many batches the loader works ahead. Timing starts after them."""
        return queued_batches(settings)

    def uses_processes(self, settings: Settings) -> bool:
        """Whether those batches pass through shared memory."""
        return bool(settings.get("num_workers"))

    @staticmethod
    def worker_counts(data: Workload, most: int | None = None) -> list[int]:
        """1, 2, 4 and so on, up to all of the CPUs. Where workers wait for S3, to 16 times that."""
        top = min(16 * data.cpus, max(data.cpus, 64)) if data.remote else data.cpus
        counts = {2**power for power in range(top.bit_length())} | {data.cpus}
        return sorted({min(count, most or count) for count in counts})

    @classmethod
    def dataloader_space(cls, data: Workload, most: int | None = None) -> Space:
        """The usual space under torch's DataLoader, with `most` workers at most."""
        with_workers = {"num_workers": cls.worker_counts(data, most), "prefetch_factor": [2, 4]}
        return [{"num_workers": [0]}, with_workers]

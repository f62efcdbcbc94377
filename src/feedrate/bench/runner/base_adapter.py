"""The base class for adding a library to the benchmark."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from feedrate.bench.workloads.base import Workload
from feedrate.measure.timing import Settings
from feedrate.tuning.search.space import Space

WorkloadT = TypeVar("WorkloadT", bound=Workload)


class Adapter(Generic[WorkloadT]):
    """Tells `feedrate bench` how to install a library, convert data for it, and build its loader.

    Only `build` is required. Import the library inside the methods, since the class is read before
    its requirements are installed. Each method may be called in another process, so keep no state
    on the instance.

    Example:
        ```python
        class Mine(feedrate.Adapter):
            requires = ["mylibrary"]

            def build(self, data, folder):
                import mylibrary

                def load(i):
                    return data.transform(data.decode(data.read(i)), data.target(i))

                for indices in mylibrary.shuffled_batches(len(data), data.batch_size):
                    yield data.collate([load(i) for i in indices])
        ```
    """

    name: ClassVar[str] = ""
    """The loader's name in results. By default it is the name of the class."""
    workloads: ClassVar[Sequence[str]] = ("images",)
    """The kinds of workload that it can run. With "dataset", it uses only `data[i]`."""
    requires: ClassVar[Sequence[str]] = ()
    """The pip requirements, which are installed into an environment of the adapter's own."""
    modules: ClassVar[Sequence[str]] = ()
    """The modules to import before a run's clock starts."""
    system_packages: ClassVar[Sequence[str]] = ()
    """The Debian packages that the library needs."""
    install_hint: ClassVar[str] = ""
    """What the user should do if the installation fails."""
    environ: ClassVar[Mapping[str, str]] = {}
    """Environment variables for the adapter's processes."""
    decoder: ClassVar[str] = ""
    """Its decoder, if not the workload's. Results name it, since much of a lead can be its."""
    reads_remote: ClassVar[bool] = False
    """Whether `build` reads from `data.remote`, when that is not None."""
    filters: ClassVar[bool] = False
    """Whether `build` gives only the classes in `data.where`, when there are any."""
    splits_ranks: ClassVar[bool] = False
    """Whether `build` gives only the share of `data.rank`, among `data.ranks`."""

    def unsupported(self, data: WorkloadT) -> str | None:
        """Return the reason why the library cannot run this workload, or None if it can.

        Args:
            data: The workload. This is also called with `data.remote` set.
        """
        return None

    def space(self, data: WorkloadT) -> Space:
        """Return the values to try for each setting, cheapest first. By default there are none.

        Args:
            data: The workload.
        """
        return {}

    def convert(self, data: WorkloadT, folder: Path) -> None:
        """Write the samples in the library's own format, if it has one. The result is cached.

        Args:
            data: The workload, with no filter.
            folder: An empty folder to write into.
        """

    def build(self, data: WorkloadT, folder: Path, **settings: Any) -> Iterable[Any]:
        """Return a loader that gives one shuffled epoch each time that it is iterated.

        A generator of one epoch will also do. Batches are as `data.collate` makes them, and the
        last one may not be dropped.

        Args:
            data: The workload.
            folder: The folder that `convert` wrote.
            **settings: One point of `space`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no build method.")

    def build_resumable(self, data: WorkloadT, folder: Path, **settings: Any) -> Iterable[Any]:
        """Return the loader whose `state_dict` `--features` tries. By default it is `build`'s.

        Args:
            data: The workload.
            folder: The folder that `convert` wrote.
            **settings: The tuned settings.
        """
        return self.build(data, folder, **settings)

    def snippet(self, data: WorkloadT, settings: Settings) -> str:
        """Return a few lines to paste, which the verdict shows if it recommends this loader.

        Args:
            data: The workload.
            settings: The tuned settings.
        """
        return ""

    def queue(self, data: WorkloadT, settings: Settings) -> int:
        """Return how many batches the loader prefetches. Timing starts after them.

        Args:
            data: The workload.
            settings: One point of `space`. By default it is read as a torch DataLoader's.
        """
        from feedrate.measure.torch_loader import queued_batches  # It imports torch.

        return queued_batches(settings)

    def uses_processes(self, settings: Settings) -> bool:
        """Return whether the prefetched batches pass through shared memory.

        Args:
            settings: One point of `space`.
        """
        return bool(settings.get("num_workers"))

    @staticmethod
    def worker_counts(data: Workload, most: int | None = None) -> list[int]:
        """Return 1, 2, 4 and so on up to the CPUs, or to 16 times that where workers wait for S3.

        Args:
            data: The workload.
            most: The most workers that the library can put to use.
        """
        top = min(16 * data.cpus, max(data.cpus, 64)) if data.remote else data.cpus
        counts = {2**power for power in range(top.bit_length())} | {data.cpus}
        return sorted({min(count, most or count) for count in counts})

    @classmethod
    def dataloader_space(cls, data: Workload, most: int | None = None) -> Space:
        """Return the usual space for torch's DataLoader: `num_workers` and `prefetch_factor`.

        Args:
            data: The workload.
            most: The most workers that the library can put to use.
        """
        with_workers = {"num_workers": cls.worker_counts(data, most), "prefetch_factor": [2, 4]}
        return [{"num_workers": [0]}, with_workers]

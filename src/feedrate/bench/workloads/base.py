"""The workload protocol: everything that a benchmark knows about the work that it times.

A workload is the data, the recipe, the verification and the training step as one object. Adapters
see it as `data`. The runner and the scenarios use only the members of `Workload`.

Invariants, which tests/bench/workloads/test_conformance.py checks for every workload:

- `open` is deterministic: the same request gives the same samples in the same order, on any node.
  `summary.content` changes whenever the samples do, since it names cached conversions.
- Importing the module and calling `open` import no torch. They run in the supervising process.
- The object is immutable, and its own fields are all of its state. `save` and `load` carry them to
  each process, and `dataclasses.replace` gives each scenario and each rank its own copy.
- `collate([data[i] for i in indices])` is a correct batch, and needs no loader library.
- `verify` passes a loader that delivers each kept sample once an epoch, in a new random order and
  with the recipe applied, and fails any other. Where real samples cannot show all of that,
  `marked` gives a stand-in whose samples can.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, get_type_hints

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.result import Fault
from feedrate.bench.workloads.ranks import EpochSampler, InStep
from feedrate.bench.workloads.remote import RemoteLocation
from feedrate.measure.batches import count_bytes, count_samples
from feedrate.notices import Notice
from feedrate.system.plain_data import from_data, to_data

if TYPE_CHECKING:
    from feedrate.system.ranks import Ranks

BATCHES_PER_CPU = 16
"""The batches that an epoch should have for each CPU, to outlast the workers' prefetch queue."""


@dataclass(frozen=True)
class WorkloadRequest:
    """What the command asks of a workload. None stands for the workload's own default."""

    data: str | None = None
    """The `DATA` argument: a name, a path or a URL."""
    samples: float | None = None
    """The samples in an epoch. It is infinite for all of them."""
    batch_size: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The flags that were given and that only some workloads have, such as "size" or "split"."""
    skip_bad: bool = False
    repeat: bool = True
    """Whether a small dataset may be repeated to fill an epoch."""
    cpus: int = 2
    timeout_seconds: float = 120
    """When the user's own code counts as hung, if opening the workload runs it."""


@dataclass(frozen=True)
class DataSummary:
    """What a result says about the samples that were chosen."""

    title: str
    content: str
    """A digest of the samples and their targets."""
    size_bytes: int
    source_samples: int
    """The size of the dataset that they were chosen from."""
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class ModelInfo:
    """The model that can train on a workload's batches."""

    name: str
    """The value of `--model`."""
    title: str
    cpu_seconds: float
    """Roughly what one CPU takes to train on a sample. It only sets forecasts and time limits."""


class TrainingStep(Protocol):
    """Trains on one batch. With several ranks, the runner wraps `model` for DDP."""

    model: Any

    def __call__(self, batch: Any) -> None: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Workload(ABC):
    """The work that every loader of a benchmark is given. It is also a map-style dataset.

    A subclass is a frozen dataclass that sets `name` and implements the abstract methods. Each of
    the other hooks enables one more scenario. `examples/own_workload.py` is a whole workload.

    Example:
        ```python
        class Mine(feedrate.Adapter):
            workloads = ["dataset"]

            def build(self, data, folder):
                from torch.utils.data import DataLoader

                sampler = data.sampler()
                return DataLoader(data, data.batch_size, sampler=sampler, collate_fn=data.collate)
        ```
    """

    name: ClassVar[str]
    """Selects the workload, as in `feedrate bench NAME`."""
    kinds: ClassVar[Sequence[str]] = ("dataset",)
    """The interfaces that it offers. An adapter that lists any of them can run it."""
    option_names: ClassVar[Sequence[str]] = ()
    """The keys of `WorkloadRequest.options` that it takes. Any other is refused."""
    selecting_options: ClassVar[Sequence[str]] = ()
    """Those of `option_names` that select it, whatever `DATA` is."""
    decoder: ClassVar[str] = ""
    """What `data[i]` decodes with. Results credit it, unless an adapter names its own."""
    has_fixed_batch_size: ClassVar[bool] = True
    """If not, `batch_size` is the average, and `batch_sampler` says what makes a batch."""

    # `open` sets these.
    summary: DataSummary
    recipe: Any
    """The work that is done on each sample. Results show its `str`, and caches use its `repr`."""
    batch_size: int

    # The benchmark sets these, for each scenario and each rank.
    cpus: int = 1
    gpu: bool = False
    """Whether batches go on to a GPU, so that a loader should pin them or deliver them there."""
    shard_count: int = 8
    remote: RemoteLocation | None = None
    where: tuple[int, ...] = ()
    """The classes to keep. With none, all samples are kept."""
    rank: int = 0
    ranks: int = 1
    seed: int = 0
    """The seed for the order. It is the same on all ranks."""

    # The data and the recipe.

    @classmethod
    def accepts(cls, data: str) -> bool:
        """Whether `DATA` selects this workload. By default its name does, if no file has it."""
        return data.lower() == cls.name and not Path(data).exists()

    @classmethod
    def recognises(cls, request: WorkloadRequest) -> bool:
        """Whether `DATA` holds this workload's samples. It is asked only if another failed to open.

        So unlike `accepts`, it may take the time to list them.
        """
        return False

    @classmethod
    @abstractmethod
    def open(cls, request: WorkloadRequest) -> "Workload":
        """Find or generate the samples. A mistake in the request raises `InputError`."""

    @abstractmethod
    def __len__(self) -> int:
        """The samples in an epoch, before any filter."""

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """Read one sample from the local disk, and apply the recipe to it."""

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into the batch that a loader has to deliver."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    @property
    def task(self) -> str:
        """What is learnt from the samples, such as "classification"."""
        return self.name

    @property
    def modules(self) -> Sequence[str]:
        """What to import before a run's clock starts."""
        return ()

    @property
    def epoch_length(self) -> int | None:
        """The samples in one of the user's epochs, or None if that is unknown or endless."""
        return self.summary.source_samples

    @property
    def uses_network(self) -> bool:
        """Whether loading a sample needs the network, which peers otherwise go without."""
        return False

    def environ(self) -> dict[str, str]:
        """Return the variables that a loader's processes need. They are written to no file."""
        return {}

    # The size of a batch.

    def batch_length(self, batch: Any) -> int:
        """Count the samples in a batch. The timing loop calls this, so it has to be cheap.

        It is called once for each batch, in order, so it may count from the sampler's keys.
        """
        return count_samples(batch)

    @cached_property
    def batch_bytes(self) -> int:
        """The memory that a full batch takes."""
        return self.batch_size * count_bytes(self.collate([self[0]]))

    @property
    def tokens_per_sample(self) -> int | None:
        """The length of a sample that is a sequence of tokens. Results then show tokens/s."""
        return None

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes to chart, and those of the paper's grid."""
        return (16, 64, 128)

    # The verification. `feedrate.bench.workloads.verification` has checks to build it from.

    @abstractmethod
    def check_batch(self, batch: Any) -> None:
        """Raise `BadBatchError` if a batch has the wrong form, or values that cannot be right."""

    @abstractmethod
    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        """Read whole epochs, and return what is wrong with them. It may raise `BadBatchError`.

        With several ranks, all of them call this at once, each on its own share.
        """

    def for_verification(self) -> "Workload":
        """Return the form in which this is verified, if its own epoch is too long or too random."""
        return self

    @property
    def has_exact_length(self) -> bool:
        """Whether every epoch has `kept_count` samples."""
        return True

    def identify(self, batch: Any) -> Sequence[int]:
        """Return the index of each sample in a batch, judged by its content alone.

        A workload without a `marked` stand-in has to implement this itself.
        """
        raise NotImplementedError(f"the samples of {type(self).__name__} do not show their index.")

    def marked(self) -> "Workload | None":
        """Return a small stand-in with the same recipe, whose samples `identify` can tell apart.

        It is converted and verified before the real data. It has a filter of its own if this does.
        """
        return None

    # The step that consumes batches, for --model.

    @property
    def model(self) -> ModelInfo | None:
        """The model that `training_step` trains, if there is one."""
        return None

    def training_step(self, device: str) -> TrainingStep:
        """Build that model on a device, with random weights."""
        raise NotImplementedError(f"{type(self).__name__} has no model.")

    # Classes, for --where and --shuffle.

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes. A workload that has any also implements `labels`."""
        return ()

    def labels(self) -> NDArray[np.int64]:
        """Return each sample's class number."""
        raise NotImplementedError(f"{type(self).__name__} has no labels.")

    @property
    def usual_filter(self) -> tuple[str, ...]:
        """The classes that the paper's protocol keeps."""
        return self.classes[:2]

    def sorted_by_class(self) -> "Workload | None":
        """Return the same samples stored class by class, in a form that `identify` can read."""
        return None

    # Files, for --cold and --remote.

    def files(self) -> dict[str, str]:
        """Return the path of each file that holds samples, by its object name under `remote`."""
        return {}

    # Variants of a workload that has `identify`, for --features.

    def with_structured_targets(self) -> "Workload | None":
        """Return a variant whose targets have to follow the augmentation, as boxes do."""
        return None

    def with_bad_sample(self, folder: Path) -> "tuple[Workload, str] | None":
        """Return a copy in `folder` in which one sample is damaged, and that sample's name."""
        return None

    # What adapters use, whatever the workload.

    @property
    def shuffle_buffer(self) -> int:
        """The samples in a shuffle buffer: well under an epoch, as in real training."""
        return min(1000, max(len(self) // 8, 2))

    def shards(self) -> list[range]:
        """Split the samples into equal parts, enough of them to keep every worker busy."""
        count = min(len(self), self.shard_count)
        return [range(len(self) * i // count, len(self) * (i + 1) // count) for i in range(count)]

    @property
    def where_labels(self) -> list[str]:
        """The names of the classes that the filter keeps."""
        return [self.classes[number] for number in self.where]

    def kept(self) -> list[int]:
        """Return the indices of the samples that pass the filter."""
        if not self.where:
            return list(range(len(self)))
        return list(np.flatnonzero(np.isin(self.labels(), self.where)).tolist())

    @property
    def kept_count(self) -> int:
        """The number of samples that pass the filter."""
        return len(self.kept()) if self.where else len(self)

    def sampler(self) -> EpochSampler:
        """Return this rank's share of the kept indices, in a new order for each epoch."""
        return EpochSampler(self.kept(), self.rank, self.ranks, self.seed)

    def batch_sampler(self) -> Iterable[list[int]]:
        """Return this rank's batches of indices, which are new for each epoch."""
        from torch.utils.data import BatchSampler

        return BatchSampler(self.sampler(), self.batch_size, drop_last=False)

    @property
    def all_ranks(self) -> "Ranks":
        """The ranks of this run, to exchange values with. Without several, it is this process."""
        from feedrate.system.ranks import process_group_ranks  # It imports torch.

        return process_group_ranks()

    def in_step(self, loader: Iterable[Any]) -> Iterable[Any]:
        """Wrap a stream of unknown length, so that all ranks end an epoch as soon as one does."""
        return loader if self.ranks == 1 else InStep(loader, self.all_ranks.all_agree)

    # The way to other processes.

    def state(self) -> dict[str, Any]:
        """Return the fields by name. Each is a NumPy array, or something that JSON can hold."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Build a workload from its `state`. Tuples and dataclasses come as lists and dicts."""
        types = get_type_hints(cls)
        restored: dict[str, Any] = {
            name: from_data(value, types[name]) if isinstance(value, list | dict) else value
            for name, value in state.items()
        }
        return cls(**restored)

    def save(self, path: Path) -> None:
        """Write the state. It avoids pickle, since a peer's environment may have another NumPy."""
        state = self.state()
        arrays: dict[str, Any] = {k: v for k, v in state.items() if isinstance(v, np.ndarray)}
        plain = to_data({name: value for name, value in state.items() if name not in arrays})
        header = json.dumps([type(self).__module__, type(self).__name__, plain])
        np.savez(path, _header=header, **arrays)

    @staticmethod
    def load(path: str | Path) -> "Workload":
        """Read a workload of any class that `save` wrote."""
        with np.load(path) as saved:
            arrays = dict(saved)
        module, name, plain = json.loads(str(arrays.pop("_header")))
        saved_class: type[Workload] = getattr(import_module(module), name)
        return saved_class.from_state(plain | arrays)

"""Copies of a user's loader whose deliveries can be compared, whatever its samples are.

A known `KeySchedule` takes the sampler's place. A traced copy also fingerprints each sample as
it leaves the dataset and each batch as it leaves the collate function, and sends a `Note` of that
along with the batch. Random augmentation therefore hides neither a sample's key nor a later change.
"""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from feedrate.bench.workloads.own.fingerprints import Fingerprint, digest_of, fingerprint
from feedrate.bench.workloads.verification import BadBatchError
from feedrate.measure.torch_loader import clone, is_stream

Watch = Callable[[], object]
"""Is called in the worker as each batch is made. What it returns goes into the note."""


@dataclass
class KeySchedule:
    """A sampler with given keys for each epoch. An item is a batch's keys, or else one key."""

    epochs: list[list[Any]]
    current: int = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self.epochs[self.current])

    def __len__(self) -> int:
        return len(self.epochs[self.current])

    def each_epoch(self) -> Iterator[int]:
        """Move to each epoch in turn, and yield its length."""
        for number in range(len(self.epochs)):
            self.current = number
            yield len(self)


@dataclass(frozen=True)
class Note:
    """What is known of one delivered batch. Without tracing, that is `batch` alone."""

    batch: Fingerprint
    keys: tuple[int, ...] = ()
    """A digest of each sample's key. A stream has none."""
    samples: tuple[Fingerprint, ...] = ()
    is_intact: bool = True
    """Whether the samples reached the collate function as they left the dataset."""
    watched: Any = None


def scheduled(loader: DataLoader[Any], schedule: KeySchedule) -> DataLoader[Any]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    copy: DataLoader[Any] = clone(loader, None, **{name: schedule}, in_order=True)
    return copy


def traced(loader: DataLoader[Any], watch: Watch | None = None) -> DataLoader[Any]:
    collate = _TracedCollate(loader.collate_fn, loader.batch_sampler is not None, watch)
    # Which samples a stream's `drop_last` drops depends on the number of workers.
    changes = {"drop_last": False} if is_stream(loader) else {"dataset": _Traced(loader.dataset)}
    copy: DataLoader[Any] = clone(loader, collate_fn=collate, in_order=True, **changes)
    return copy


def read_epoch(
    loader: Iterable[Any], *, is_traced: bool, most: int, seconds: float | None = None
) -> tuple[list[Note], bool]:
    """Return the notes of at most `most` batches, and whether the epoch ended there."""
    notes: list[Note] = []
    deadline = None
    with _one_thread():
        for delivered in loader:
            if len(notes) == most or (deadline and time.monotonic() > deadline):
                return notes, False
            notes.append(_opened(delivered) if is_traced else Note(fingerprint(delivered)))
            deadline = deadline or (seconds and time.monotonic() + seconds)
    return notes, True


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Compute as a worker does, since the rounding of a sum depends on the number of threads."""
    before = torch.get_num_threads()
    with threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def _opened(delivered: Any) -> Note:
    if not (isinstance(delivered, tuple | list) and len(delivered) == 2):
        raise BadBatchError("altered", "a batch is not what the collate function returned")
    batch, pickled = delivered
    note: Note | None = pickle.loads(pickled) if isinstance(pickled, bytes) else None
    if note is None or fingerprint(batch) != note.batch:
        raise BadBatchError("altered", "a batch is not what the collate function returned")
    if not note.is_intact:
        raise BadBatchError("altered", "a sample is not what the dataset returned")
    return note


class _Fetched(NamedTuple):
    """One sample, or all that a `__getitems__` returned if that is no list of samples."""

    value: Any
    keys: tuple[int, ...]
    fingerprint: Fingerprint
    is_whole_batch: bool = False


class _Traced(Dataset[_Fetched]):
    """Passes attributes on both ways, since a `worker_init_fn` may set those of its dataset."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_traced"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "_traced" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._traced, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._traced, name, value)

    def __len__(self) -> int:
        return len(self._traced)

    def __getitem__(self, key: Any) -> _Fetched:
        return _fetched(self._traced[key], [key])

    def __getitems__(self, keys: list[Any]) -> list[_Fetched]:
        if not getattr(self._traced, "__getitems__", None):
            return [self[key] for key in keys]
        samples = self._traced.__getitems__(keys)
        if type(samples) is list and len(samples) == len(keys):
            return [_fetched(sample, [key]) for sample, key in zip(samples, keys, strict=True)]
        return [_fetched(samples, keys)._replace(is_whole_batch=True)]


def _fetched(value: Any, keys: list[Any]) -> _Fetched:
    return _Fetched(value, tuple(map(digest_of, keys)), fingerprint(value))


@dataclass(frozen=True)
class _TracedCollate:
    collate: Callable[[Any], Any]
    is_batched: bool
    watch: Watch | None

    def __call__(self, given: Any) -> tuple[Any, bytes]:
        items = given if self.is_batched else [given]
        values = [each.value if isinstance(each, _Fetched) else each for each in items]
        samples = tuple(
            map(fingerprint, values)
        )  # Before the collate function, which may edit them.
        fetched = [each for each in items if isinstance(each, _Fetched)]
        is_one = not self.is_batched or any(each.is_whole_batch for each in fetched)
        batch = self.collate(values[0] if is_one else values)
        note = Note(
            fingerprint(batch),
            tuple(key for each in fetched for key in each.keys),
            samples,
            all(each.fingerprint == now for each, now in zip(fetched, samples, strict=False)),
            self.watch() if self.watch else None,
        )
        return batch, pickle.dumps(note)

"""One pass over a loader's samples, with a digest of each."""

import contextlib
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import xxhash
from torch.utils.data import DataLoader, get_worker_info

from feedrate.checks import replica
from feedrate.errors import summarise
from feedrate.loader.workers.protocol import TimedOut, WorkerDied
from feedrate.system.spawning import start_method
from feedrate.system.usage import own_bytes

MOST_SAMPLES = 2_000_000
MOST_ERRORS = 100
_FIELDS, _DEPTH = 16, 8
_LABELS = ("label", "labels", "target", "class", "cls", "y")


class SampleDigest(NamedTuple):
    fields: tuple[int, ...]
    """A hash of each part of the sample."""
    label: int | str | None


@dataclass
class SamplePass:
    samples: dict[int, list[SampleDigest]] = field(default_factory=dict)
    """The samples of each worker, in its order."""
    errors: list[str] = field(default_factory=list)
    memory: dict[int, list[int]] = field(default_factory=dict)
    """The memory that each worker held, at even intervals."""
    tried: int = 0
    complete: bool = False
    stall: str = ""

    @property
    def all(self) -> list[SampleDigest]:
        return [sample for samples in self.samples.values() for sample in samples]


@dataclass
class _DigestingCollate:
    collate: Any
    batched: bool
    hashes: bool
    memory_due: float = 0

    def __call__(self, samples: Any) -> tuple[int, list[SampleDigest], int]:
        listed = samples if isinstance(samples, list) else []
        digests = [
            SampleDigest(_hashes(each) if self.hashes else (), _label(each)) for each in listed
        ]
        self.collate(samples if self.batched else samples[0])
        worker, held = get_worker_info(), 0
        if worker and time.monotonic() >= self.memory_due:
            held, self.memory_due = own_bytes(psutil.Process()), time.monotonic() + 0.1
        return worker.id if worker else 0, digests, held


def read_stream(loader: DataLoader[Any], workers: int, seconds: float) -> SamplePass:
    done, deadline = SamplePass(), time.monotonic() + seconds
    digest = _DigestingCollate(loader.collate_fn, loader.batch_size is not None, hashes=True)
    batches = _iterate(replica.with_collate(loader, digest, workers, seconds), done)
    with contextlib.closing(batches):
        for batch in batches:
            if isinstance(batch, Exception):
                done.errors.append(summarise(batch))
            else:
                done.tried += len(batch[1])
            if done.errors or done.tried > MOST_SAMPLES or time.monotonic() > deadline:
                break
    return done


def read_indexed(loader: DataLoader[Any], keys: list[list[Any]], seconds: float) -> SamplePass:
    """The samples of a batch that fails are loaded again one by one, to find all the bad ones."""
    done, deadline = SamplePass(), time.monotonic() + seconds
    failed = _read(loader, keys, done, deadline)
    complete, tried = done.complete, done.tried
    singles = [[key] for batch, _ in failed for key in batch]
    named = _read(loader, singles, done, deadline + seconds / 4) if singles else []
    bad = {repr(batch[0]) for batch, _ in named}
    done.errors += [reason for _, reason in named]
    done.errors += [why for batch, why in failed if not any(repr(key) in bad for key in batch)]
    done.complete, done.tried = complete, tried
    return done


def _read(
    loader: DataLoader[Any], keys: list[list[Any]], done: SamplePass, deadline: float
) -> list[tuple[list[Any], str]]:
    digest = _DigestingCollate(loader.collate_fn, loader.batch_sampler is not None, hashes=False)
    # In a worker, a sample that hangs or ends its process can be named.
    workers = loader.num_workers or int(start_method(None) == "fork")
    copy = replica.with_collate(loader, digest, workers, deadline - time.monotonic(), keys)
    failed, waiting = [], deque(keys)
    with contextlib.closing(_iterate(copy, done)) as batches:
        for batch in batches:
            its_keys = waiting.popleft()
            done.tried += len(its_keys)
            if isinstance(batch, Exception):
                failed.append((its_keys, summarise(batch)))
            if waiting and (len(failed) >= MOST_ERRORS or time.monotonic() > deadline):
                break
    return failed


def _iterate(loader: DataLoader[Any], done: SamplePass) -> Any:
    """Yield each batch, or the error that it raised."""
    batches: Any = iter(loader)
    try:
        while True:
            try:
                worker, samples, held = batch = next(batches)
            except StopIteration:
                done.complete = True
                return
            except TimedOut as error:
                done.stall = str(error).splitlines()[0]
                return
            except WorkerDied as error:
                done.errors.append(summarise(error))
                return
            except Exception as error:
                yield error
            else:
                done.samples.setdefault(worker, []).extend(samples)
                done.memory.setdefault(worker, []).extend([held] * bool(held))
                yield batch
    finally:
        batches._shutdown_workers()


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    parts: Iterable[Any] = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, tuple | list | Mapping) and len(value) <= _FIELDS and depth < _DEPTH:
        for part in parts:
            yield from _leaves(part, depth + 1)
    else:
        yield value


def _hashes(sample: Any) -> tuple[int, ...]:
    return tuple(xxhash.xxh3_64_intdigest(_bytes(leaf)) for leaf in _leaves(sample))


def _bytes(leaf: Any) -> Any:
    with contextlib.suppress(Exception):
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return leaf.tobytes()
        if isinstance(leaf, list | tuple):
            return b"".join(bytes(_bytes(each)) for each in leaf)
        return pickle.dumps(leaf)
    return repr(leaf).encode()


def _label(sample: Any) -> int | str | None:
    if isinstance(sample, Mapping):
        label = next((sample[name] for name in _LABELS if name in sample), None)
    else:
        label = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    if isinstance(label, torch.Tensor | np.ndarray) and label.ndim == 0:
        label = label.item()
    return int(label) if isinstance(label, Integral) else label if isinstance(label, str) else None

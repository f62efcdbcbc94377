"""Reads one worker's pass over an IterableDataset, and tracks it by its state or by a digest."""

import marshal
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from feedrate.loader import rng, state_hooks
from feedrate.loader.fetch.naming import annotate
from feedrate.loader.inspection.traits import shuffles_itself
from feedrate.loader.jobs import NoBatch, WorkerProgress
from feedrate.loader.rng import GLOBALS
from feedrate.loader.transport import serialization
from feedrate.loader.transport.serialization import bytes_of, is_plain


class StreamReader:
    """Reads a stream from the state in `resume`, or from its beginning if there is none."""

    def __init__(self, dataset: Any, run: int, resume: WorkerProgress | None) -> None:
        self.run, self.samples = run, 0
        self._dataset, self._resume = dataset, resume or WorkerProgress()
        self._iterator: Iterator[Any] | None = None
        self._holders: list[Any] = []
        self._batches = self._resume.batches if self._resume.state else 0
        self._digest = 0
        self._start_rng = self._resume.start_rng

    @staticmethod
    def redraws_order(dataset: Any, resume: WorkerProgress | None) -> bool:
        """Return whether the stream resumes from a state, and may shuffle as it is opened."""
        return bool(resume and resume.state and resume.batches) and shuffles_itself(dataset)

    @classmethod
    def rewinds_rng(cls, dataset: Any, resume: WorkerProgress | None) -> bool:
        """Return whether `open` sets the global generators back to where the pass first began."""
        if resume is None or resume.start_rng is None:
            return False
        return resume.state is None or cls.redraws_order(dataset, resume)

    def open(self, *, is_seeded: bool) -> None:
        """Start the pass. As in torchdata, the dataset gets its state before its iterator does."""
        if is_seeded:
            self._start_rng = None
        elif not self._start_rng:
            self._start_rng = rng.pack(rng.capture(GLOBALS))
        elif self.rewinds_rng(self._dataset, self._resume):
            rng.restore(GLOBALS, rng.unpack(self._start_rng))
        states = serialization.decode(self._resume.state) if self._resume.state else []
        dataset = self._dataset if state_hooks.has_hooks(self._dataset) else None
        state_hooks.load_states([dataset], states[:1])
        iterator = iter(self._dataset)
        own_iterator = iterator if state_hooks.has_hooks(iterator) else None
        if self._resume.batches:  # Between epochs, only the dataset's state bears on the next.
            state_hooks.load_states([own_iterator], states[1:])
        self._iterator, self._holders = iterator, [dataset, own_iterator]

    def take(self) -> Any:
        """Return the next sample, or `NoBatch.ENDED`."""
        if self._iterator is None:
            return NoBatch.ENDED
        try:
            sample = next(self._iterator)
        except StopIteration:
            self._iterator, sample = None, NoBatch.ENDED
        except Exception as error:
            annotate(error, f"while loading sample {self.samples} of the stream.")
            raise
        if not self.samples and self._resume.state:
            state_hooks.forget_loaded_state(self._dataset)
        self.samples += 1
        return sample

    def progress(self, batch: Any) -> WorkerProgress:
        """Count the outcome of one job, and return where the stream stands after it."""
        state = digest = None
        if batch is not NoBatch.ENDED:
            self._batches += 1
        if any(each is not None for each in self._holders):
            state = serialization.encode(state_hooks.read_states(self._holders))[0]
        elif batch is not NoBatch.ENDED:
            digest = self._digest = extend_digest(self._digest, batch)
        return WorkerProgress(self._batches, self._iterator is None, state, digest, self._start_rng)


_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_DEPTH = 12
_MARSHAL_VERSION = 2  # Later ones write an object differently if something else refers to it.


def extend_digest(digest: int, batch: Any) -> int:
    """Add a batch to a running hash, which is the same in every process.

    The result fits a signed 64-bit integer, so that any checkpoint format can hold it.
    """
    hasher = xxhash.xxh3_64(seed=digest)
    _feed(hasher, batch, _MOST_DEPTH)
    return hasher.intdigest() >> 1


def _feed(hasher: xxhash.xxh3_64, value: Any, depth: int) -> None:
    """Hash a value.

    One whose contents are out of reach, such as a tensor on a GPU, adds nothing.
    """
    if type(value) in _SCALARS:
        hasher.update(marshal.dumps(value, _MARSHAL_VERSION))
    elif isinstance(value, torch.Tensor):
        if is_plain(value):
            hasher.update(bytes_of(value))
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        hasher.update(bytes_of(value))
    elif isinstance(value, Image.Image):
        hasher.update(value.tobytes())
    elif type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value)):
        hasher.update(marshal.dumps(value, _MARSHAL_VERSION))
    elif depth:
        for part in _parts(value):
            _feed(hasher, part, depth - 1)


def _parts(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, list | tuple):
        return value
    held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    # A dictionary that was filled from a set has another order in each process.
    return [held[name] for name in sorted(held, key=str)]

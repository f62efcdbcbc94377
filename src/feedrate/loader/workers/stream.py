"""One pass of one worker over an IterableDataset, and how far it has come."""

from collections.abc import Iterator
from typing import Any

from feedrate.loader.inspection.traits import shuffles_itself
from feedrate.loader.order import hooks, rng
from feedrate.loader.order.rng import GLOBALS
from feedrate.loader.transport import serialization
from feedrate.loader.workers.digest import extend_digest
from feedrate.loader.workers.failures import annotate
from feedrate.loader.workers.protocol import NoBatch, WorkerProgress


class StreamReader:
    """With a state in `resume` it goes on from there. Otherwise it starts at the beginning."""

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
        """Whether it resumes from a state, and may shuffle as it is opened."""
        return bool(resume and resume.state and resume.batches) and shuffles_itself(dataset)

    @classmethod
    def rewinds_rng(cls, dataset: Any, resume: WorkerProgress | None) -> bool:
        """Whether opening it sets the global generators back to where the pass first began."""
        if resume is None or resume.start_rng is None:
            return False
        return resume.state is None or cls.redraws_order(dataset, resume)

    def open(self, *, is_seeded: bool) -> None:
        """The dataset gets its state before `iter`, and the iterator after, as in torchdata."""
        if is_seeded:
            self._start_rng = None
        elif not self._start_rng:
            self._start_rng = rng.pack(rng.capture(GLOBALS))
        elif self.rewinds_rng(self._dataset, self._resume):
            rng.restore(GLOBALS, rng.unpack(self._start_rng))
        states = serialization.decode(self._resume.state) if self._resume.state else []
        dataset = self._dataset if hooks.has_hooks(self._dataset) else None
        hooks.load_states([dataset], states[:1])
        iterator = iter(self._dataset)
        own_iterator = iterator if hooks.has_hooks(iterator) else None
        if self._resume.batches:  # Between epochs, only the dataset's state bears on the next.
            hooks.load_states([own_iterator], states[1:])
        self._iterator, self._holders = iterator, [dataset, own_iterator]

    def take(self) -> Any:
        """The next sample, or `NoBatch.ENDED`."""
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
            hooks.forget_loaded_state(self._dataset)
        self.samples += 1
        return sample

    def progress(self, batch: Any) -> WorkerProgress:
        """Count the outcome of one job, and return where the stream stands after it."""
        state = digest = None
        if batch is not NoBatch.ENDED:
            self._batches += 1
        if any(each is not None for each in self._holders):
            state = serialization.encode(hooks.read_states(self._holders))[0]
        elif batch is not NoBatch.ENDED:
            digest = self._digest = extend_digest(self._digest, batch)
        return WorkerProgress(self._batches, self._iterator is None, state, digest, self._start_rng)

"""Makes one batch from a job, in a worker or in the main process.

For indexed data, `Fetcher._load_keys` takes the first of these ways that applies:

1. one gather for each tensor, if the dataset is tensors in memory (`gather.py`);
2. the dataset's `fill_batch`, if it is a `feedrate.BatchSource`;
3. its `__getitems__`, and then `collate_fn`;
4. its `__getitem__` for each key, and then `collate_fn`.

The first two need the default `collate_fn`. One of feedrate's own may fill the batch in their
place. For a stream, `Fetcher._load_stream` takes the next samples from a `StreamReader`.
"""

import contextlib
import threading
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

from feedrate.errors import Outage, summarise
from feedrate.loader import rng, state_hooks
from feedrate.loader.config import FetchSpec
from feedrate.loader.fetch.gather import Gather, collates_by_default, fills_deterministically
from feedrate.loader.fetch.naming import annotate, name_batch, name_sample
from feedrate.loader.fetch.seeding import OwnedGenerators, RowBackup
from feedrate.loader.fetch.stream import StreamReader
from feedrate.loader.jobs import BatchJob, BatchResult, Missing, NoBatch, WorkerProgress
from feedrate.loader.rng import GLOBALS, Seeds
from feedrate.loader.state_hooks import state_holder
from feedrate.loader.subsets import unwrap
from feedrate.loader.transport import serialization
from feedrate.loader.transport.buffers import Arena
from feedrate.loader.transport.collate import BufferCollator
from feedrate.protocols.batch_source import can_fill, fill
from feedrate.protocols.collating import InPlaceCollate
from feedrate.protocols.joining import allocate_private
from feedrate.protocols.tracked_keys import NO_SAMPLE, TrackedKeys
from feedrate.torch_internals import set_worker_seed

_UNSEEDED = object()
_REMEDY = 'Mend it, or pass on_error="skip".'


class Stopped(BaseException):
    """Raised inside a batch for which the loader has no more use."""


class Fetcher:
    """Makes the batches of one copy of a dataset.

    Args:
        arena: Where to put large tensors. With none, torch collates as it would.
        current_sample: A cell for the index, within its batch, of the sample being loaded.
        has_own_copy: Whether the dataset is a worker's copy, whose state each result must carry.
    """

    def __init__(
        self,
        spec: FetchSpec,
        arena: Arena | None,
        current_sample: MutableSequence[int] | memoryview,
        *,
        has_own_copy: bool = False,
    ) -> None:
        self.stopping = False
        self.gate: threading.Event | None = None
        """If there is one, loading pauses between samples until it is set."""
        self._spec, self._arena, self._current_sample = spec, arena, current_sample
        self._collates_by_default = collates_by_default(spec)
        self._collator = BufferCollator(arena) if arena and self._collates_by_default else None
        self._in_place = InPlaceCollate.of(spec.collate) if spec.batched else None
        self._allocate = arena.empty if arena else allocate_private
        self._stateful = state_holder(spec.dataset) if has_own_copy else None
        self._generators: OwnedGenerators | None = None
        self._has_loaded = self._has_collated = False
        self._skipped: list[str] = []
        self._missing: list[Missing | None] = []
        self._is_stream = spec.is_stream
        self._stream: StreamReader | None = None
        self._gather = Gather.of(spec)
        self._fills = bool(self._in_place) or (self._collates_by_default and can_fill(spec.dataset))
        self._fills_unseeded = fills_deterministically(spec)
        self._keys_in_fill: Sequence[Any] = ()

    @property
    def draws_nothing(self) -> bool:
        """Whether the next batch is known to draw no random number."""
        return self._gather is not None or self._fills_unseeded

    def refresh(self) -> None:
        """Follow the loop if it has swapped the tensors. Call it where the dataset is no copy."""
        if self._gather and not self._gather.is_current(self._spec.dataset):
            self._gather = Gather.of(self._spec)

    def generators(self, seeds: Seeds) -> OwnedGenerators:
        self._generators = self._generators or OwnedGenerators(self._spec, seeds)
        return self._generators

    def open_stream(self, job: BatchJob) -> StreamReader:
        self._stream = StreamReader(self._spec.dataset, job.run, job.resume)
        self._stream.open(is_seeded=job.seeds is not None)
        return self._stream

    def attempt(self, job: BatchJob) -> BatchResult:
        """Make the job's batch. An error is returned in the result, and not raised."""
        if probe := self._spec.probe:
            keys = [None] * (self._spec.batch_size or 1) if job.keys is None else job.keys
            result: BatchResult = probe(lambda: self._attempt(job), keys)
            return result
        return self._attempt(job)

    def _attempt(self, job: BatchJob) -> BatchResult:
        self._skipped, self._missing = [], []
        result = BatchResult()
        try:
            result.batch = self._load_stream(job) if self._is_stream else self._load_keys(job)
            result.skipped = tuple(self._skipped)
        except Exception as error:
            result.error = error
            self._missing.append(Missing.behind(error))
        finally:
            self._current_sample[0] = NO_SAMPLE
        result.missing = tuple(filter(None, self._missing))
        try:
            result.progress = self._progress(result)
        except Exception as error:
            annotate(error, "while reading the dataset's state_dict().")
            result.error = result.error or error
        try:
            return result
        finally:
            del result  # An error's traceback refers to this frame, which would make a cycle.

    def _progress(self, result: BatchResult) -> WorkerProgress | None:
        if self._stream:
            return self._stream.progress(result.batch)
        if self._stateful is None:
            return None
        return WorkerProgress(
            state=serialization.encode(state_hooks.read_states([self._stateful]))[0]
        )

    def _seed(self, job: BatchJob, position: int | None = None) -> None:
        if job.seeds:
            self._pause_or_stop()
            position = job.position if position is None else position
            rng.seed_globals(job.seeds, position)
            self.generators(job.seeds).seed(job.seeds, position)

    def _has_new_generators(self, job: BatchJob) -> bool:
        return job.seeds is not None and self.generators(job.seeds).find_new()

    def _load_keys(self, job: BatchJob) -> Any:
        if self.draws_nothing:
            gather = self._gather
            batch = gather.load(job.keys, self._arena) if gather else self.fill(job.keys)
            if batch is not None:
                return batch
            job = job._replace(seeds=None)
        if job.resume and job.resume.state:
            holder = state_holder(self._spec.dataset)
            state_hooks.load_states([holder], serialization.decode(job.resume.state))
        if job.seeds:  # A dataset may seed itself from it.
            set_worker_seed(job.seeds.torch + job.position)
        # Looked up for each batch, since with no workers the loop may replace a subset's indices.
        spec = self._spec
        self._dataset, self._maps = unwrap(spec.dataset) if spec.batched else (spec.dataset, [])
        backup = self._back_up(job)
        batch = self._load(job, checks_generators=True)
        if batch is not _UNSEEDED and not self._has_new_generators(job):
            return batch
        # It drew from a generator that was made after the others were seeded.
        if backup:
            backup.restore()
        return self._load(job, checks_generators=False)

    def _back_up(self, job: BatchJob) -> RowBackup | None:
        """Save the rows of the first batch, which is the likeliest to create a generator."""
        is_first, self._has_loaded = not self._has_loaded, True
        if not (is_first and job.seeds and self.generators(job.seeds).may_make_one):
            return None
        keys = job.keys if self._spec.batched else [job.keys]
        with contextlib.suppress(LookupError, TypeError):  # Loading will name the key.
            return RowBackup(self._dataset, [self._inner_key(key) for key in keys])
        return None

    def _load(self, job: BatchJob, *, checks_generators: bool) -> Any:
        self._seed(job)
        self._skipped, keys, spec = [], job.keys, self._spec
        if not spec.batched:
            samples = self._get_one_by_one([keys], self._get_item)
        else:
            if self._fills:
                if (batch := self.fill(keys)) is not None:
                    return batch
                self._seed(job)  # An attempt that failed by chance must not show in the draws.
            if getattr(self._dataset, "__getitems__", None):
                samples = self._get_all_at_once(keys)
            else:
                keys = keys if isinstance(keys, list | tuple) else list(keys)
                samples = self._get_one_by_one(keys, self._get_item, self._collator)
        if self._skipped and not samples:
            return NoBatch.ALL_SKIPPED
        if checks_generators and self._has_new_generators(job):
            return _UNSEEDED
        return self._collate_seeded(job, samples, lambda: name_batch(keys))

    def _inner_key(self, key: Any) -> Any:
        for indices in self._maps:
            key = indices[key]
        return key

    def _get_item(self, key: Any) -> Any:
        return self._dataset[self._inner_key(key) if self._maps else key]

    def fill(self, keys: Any) -> Any:
        """Return the batch that the dataset fills itself, or None if it declines or fails."""
        try:
            self._keys_in_fill = tracked = TrackedKeys(keys, self._reach)
            if self._in_place:
                return self._in_place.fill_batch(self._spec.dataset, tracked, self._allocate)
            return fill(self._spec.dataset, tracked, self._allocate, self._spec.compact)
        except Exception:
            return None  # Loading sample by sample will find the one that is to blame.
        finally:
            self._keys_in_fill = ()

    def sample_in_fill(self) -> tuple[Any, Any] | None:
        """Return the dataset and the key that `fill` has reached. Any thread may ask."""
        keys, index = self._keys_in_fill, self._current_sample[0]
        return (self._spec.dataset, keys[index]) if 0 <= index < len(keys) else None

    def _reach(self, index: int) -> None:
        self._current_sample[0] = index
        self._pause_or_stop()

    def _pause_or_stop(self) -> None:
        if self.gate:
            self.gate.wait()
        if self.stopping:
            raise Stopped

    def _get_one_by_one(
        self, keys: Any, load: Callable[[Any], Any], collator: BufferCollator | None = None
    ) -> list[Any]:
        samples = []
        if collator:
            collator.begin(len(keys))
        for index, key in enumerate(keys):
            self._reach(index)
            try:
                sample = load(key)
            except Exception as error:
                if _is_no_fault_of_the_sample(error):
                    raise
                name = name_sample(self._spec.dataset, key)
                if not self._spec.skip_errors:
                    annotate(error, f"while loading {name}. {_REMEDY}")
                    raise
                self._skipped.append(f"{name}: {summarise(error)}")
                self._missing.append(Missing.behind(error))
            else:
                samples.append(collator.place(sample) if collator else sample)
        return samples

    def _get_all_at_once(self, keys: Any) -> Any:
        def load(some: Any) -> Any:
            return self._dataset.__getitems__([*map(self._inner_key, some)] if self._maps else some)

        try:
            return load(keys)
        except Exception as error:
            if _is_no_fault_of_the_sample(error):
                raise
            bad = []
            self._pause_or_stop()
            with rng.preserved(GLOBALS):  # The search must not show in later batches.
                for key in keys:
                    try:
                        load([key])
                    except Outage:
                        raise
                    except Exception as own:
                        name = name_sample(self._spec.dataset, key)
                        bad.append((key, f"{name}: {summarise(own)}"))
                        self._missing.append(Missing.behind(own))
                        if not self._spec.skip_errors:
                            break
            if not (bad and self._spec.skip_errors):
                name = name_sample(self._spec.dataset, bad[0][0]) if bad else name_batch(keys)
                annotate(error, f"while loading {name}. {_REMEDY if bad else ''}".strip())
                raise
        self._skipped = [reason for _, reason in bad]
        good = [key for key in keys if not any(key is each for each, _ in bad)]
        return load(good) if good else []

    def _load_stream(self, job: BatchJob) -> Any:
        stream = self._stream if self._stream and self._stream.run == job.run else None
        if not job.seeds:
            return self._read_batch(job, stream or self.open_stream(job), [])
        generators = self.generators(job.seeds)
        if stream is None:
            generators.begin_stream(job.seeds)
        with generators.streaming():
            self._seed(job)
            if stream:
                return self._read_batch(job, stream, [])
            if not StreamReader.redraws_order(self._spec.dataset, job.resume):
                return self._read_batch(job, self.open_stream(job), [])
            # It must draw the same order as when it was first opened, by this worker's first job.
            self._seed(job, job.worker)
            stream = self.open_stream(job)
            sample = stream.take()
            self._seed(job)
            return self._read_batch(job, stream, [] if sample is NoBatch.ENDED else [sample])

    def _read_batch(self, job: BatchJob, stream: StreamReader, samples: list[Any]) -> Any:
        size, first, collator = self._spec.batch_size or 1, stream.samples, self._collator
        if collator:
            collator.begin(size)
            samples = [collator.place(sample) for sample in samples]
        while len(samples) < size and (sample := stream.take()) is not NoBatch.ENDED:
            self._pause_or_stop()
            samples.append(collator.place(sample) if collator else sample)
        if not samples or (self._spec.drop_last and len(samples) < size):
            return NoBatch.ENDED
        # A stream cannot be read again, so a generator made just now is seeded from the next batch.
        self._has_new_generators(job)
        return self._collate_seeded(job, samples, lambda: f"the stream's samples from {first} on")

    def _collate_seeded(self, job: BatchJob, samples: Any, name: Callable[[], str]) -> Any:
        """Collate, and collate again if the function's first call has created a generator."""
        self._pause_or_stop()
        if self._has_collated or self._collates_by_default or not job.seeds:
            return self._collate(samples, name)
        generators = self.generators(job.seeds)
        refs = GLOBALS | generators.refs()
        before = rng.capture(refs)
        batch = self._collate(_copy_containers(samples), name)
        self._has_collated = True
        if not generators.find_new():
            return batch
        generators.seed(job.seeds, job.position)
        rng.restore(refs, before)
        return self._collate(samples, name)

    def _collate(self, samples: Any, name: Callable[[], str]) -> Any:
        self._current_sample[0] = NO_SAMPLE
        try:
            if self._collator:
                return self._collator.collate(samples)
            if self._in_place:
                return self._in_place.collate(samples, self._allocate)
            return self._spec.collate(samples if self._spec.batched else samples[0])
        except Exception as error:
            annotate(error, f"while collating {name()}.")
            raise


def needs_cuda(error: BaseException | None) -> bool:
    """Return whether an error comes from using CUDA in a worker.

    torch has no exception type for that, so this has to read the message.
    """
    signs = ("Cannot re-initialize CUDA", "CUDA error: initialization", "ErrorInitializationError")
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    return any(sign in str(each.args) for each in seen for sign in signs)


def _is_no_fault_of_the_sample(error: Exception) -> bool:
    return isinstance(error, Outage) or needs_cuda(error)


def _copy_containers(value: Any, depth: int = 3) -> Any:
    """Copy the dicts and lists of samples, because collate functions often pop from them."""
    if type(value) is dict and depth:
        return {name: _copy_containers(item, depth - 1) for name, item in value.items()}
    if type(value) in (list, tuple) and depth:
        return type(value)([_copy_containers(item, depth - 1) for item in value])
    return value

"""Makes one batch, in a worker or in the caller's own thread.

Our own data sets have two private hooks. `_fill_batch(keys, allocate)` returns a collated batch
whose tensors it got from `allocate(shape, dtype)`, or None to leave the batch to `__getitem__`.
The place that its latest loop over `keys` has reached names the sample after a crash or a stall.
`_expect_keys(keys)` is told of each batch `_samples_ahead` samples early, in the process that will
make it, and perhaps in another thread.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any

import torch

from feedrate.errors import Outage, summarise
from feedrate.loader.config import FetchSpec
from feedrate.loader.order.rng import GLOBALS, preserved, seed_batch
from feedrate.loader.transport.buffers import Arena
from feedrate.loader.transport.collate import BufferCollator
from feedrate.loader.workers.failures import annotate, name_batch, name_sample
from feedrate.loader.workers.gather import Gather, collates_by_default, unwrap
from feedrate.loader.workers.protocol import NO_SAMPLE, Job, NoBatch, Result


def samples_ahead(spec: FetchSpec) -> int:
    """Asked of the class, since a wrapper that passes attributes on may have other keys."""
    dataset = unwrap(spec.dataset)[0]
    return int(dataset._samples_ahead) if hasattr(type(dataset), "_expect_keys") else 0


def expect(spec: FetchSpec, keys: Any) -> None:
    """Whatever is wrong with the keys will show when their batch is made."""
    dataset, maps = unwrap(spec.dataset)
    with contextlib.suppress(Exception):
        keys = keys if spec.batched else [keys]
        for indices in maps:
            keys = [indices[key] for key in keys]
        dataset._expect_keys(keys)


class Stopped(BaseException):
    """The loader has no more use for this batch."""


class _Followed(list[Any]):
    """Keys that tell how far a loop over them has come."""

    def __init__(self, keys: Iterable[Any], reach: Callable[[int], None]) -> None:
        super().__init__(keys)
        self._reach = reach

    def __iter__(self) -> Iterator[Any]:
        for place, key in enumerate(super().__iter__()):
            self._reach(place)
            yield key


class Fetcher:
    def __init__(
        self, spec: FetchSpec, arena: Arena | None, place: MutableSequence[int] | memoryview
    ) -> None:
        """`place[0]` follows the sample at hand. With no arena, torch collates as it would."""
        self.stopping = False
        self.gather = Gather.of(spec)
        self._spec, self._arena, self._place = spec, arena, place
        self._dataset, self._maps = unwrap(spec.dataset) if spec.batched else (spec.dataset, [])
        by_default = collates_by_default(spec)
        self._collator = BufferCollator(arena) if arena and by_default else None
        self._fill = getattr(type(self._dataset), "_fill_batch", None) if by_default else None
        self._allocate = arena.empty if arena else _allocate
        self._skipped: list[str] = []
        self._stream: Iterator[Any] | None = None
        self._run: int | None = None
        self._streamed = 0

    def open_stream(self, run: int) -> None:
        self._run, self._stream, self._streamed = run, None, 0
        self._stream = iter(self._spec.dataset)

    def attempt(self, job: Job) -> Result:
        if probe := self._spec.probe:
            keys = [None] * (self._spec.batch_size or 1) if job.keys is None else job.keys
            result: Result = probe(lambda: self._attempt(job), keys)
            return result
        return self._attempt(job)

    def _attempt(self, job: Job) -> Result:
        self._skipped = []
        try:
            batch = self.gather.load(job.keys, self._arena) if self.gather else None
            if batch is None:
                if job.seeds and not self.gather:
                    seed_batch(job.seeds, job.position)
                is_stream = self._spec.is_stream
                batch = self._from_stream(job) if is_stream else self._from_keys(job.keys)
            return Result(batch, skipped=tuple(self._skipped))
        except Exception as error:
            return Result(error=error)
        finally:
            self._place[0] = NO_SAMPLE

    def _from_keys(self, keys: Any) -> Any:
        if not self._spec.batched:
            samples = self._each([keys], self._item)
        else:
            if self._fill and (batch := self._filled(keys, self._fill)) is not None:
                return batch
            if getattr(self._dataset, "__getitems__", None):
                samples = self._all_at_once(keys)
            else:
                keys = keys if isinstance(keys, list | tuple) else list(keys)
                samples = self._each(keys, self._item, self._collator)
        if self._skipped and not samples:
            return NoBatch.ALL_SKIPPED
        return self._collate(samples, lambda: name_batch(keys))

    def _inner(self, key: Any) -> Any:
        for indices in self._maps:
            key = indices[key]
        return key

    def _item(self, key: Any) -> Any:
        return self._dataset[self._inner(key) if self._maps else key]

    def _filled(self, keys: Any, fill: Callable[..., Any]) -> Any:
        """After a failure, the plain way finds the sample that is to blame."""
        try:
            inner = _Followed(map(self._inner, keys), self._reach)
            return fill(self._dataset, inner, self._allocate)
        except Exception:
            return None

    def _reach(self, place: int) -> None:
        self._place[0] = place
        if self.stopping:
            raise Stopped

    def _each(
        self, keys: Any, load: Callable[[Any], Any], collator: BufferCollator | None = None
    ) -> list[Any]:
        samples = []
        if collator:
            collator.begin(len(keys))
        for place, key in enumerate(keys):
            self._reach(place)
            try:
                sample = load(key)
            except Outage:
                raise
            except Exception as error:
                name = name_sample(self._spec.dataset, key)
                if not self._spec.skip_errors:
                    annotate(error, f"while loading {name}. {_REMEDY}")
                    raise
                self._skipped.append(f"{name}: {summarise(error)}")
            else:
                samples.append(collator.place(sample) if collator else sample)
        return samples

    def _all_at_once(self, keys: Any) -> Any:
        def load(some: Any) -> Any:
            return self._dataset.__getitems__([*map(self._inner, some)] if self._maps else some)

        try:
            return load(keys)
        except Outage:
            raise
        except Exception as error:
            bad = []
            with preserved(GLOBALS):  # The search must not show in later batches.
                for key in keys:
                    try:
                        load([key])
                    except Outage:
                        raise
                    except Exception as own:
                        bad.append(
                            (key, f"{name_sample(self._spec.dataset, key)}: {summarise(own)}")
                        )
                        if not self._spec.skip_errors:
                            break
            if not (bad and self._spec.skip_errors):
                name = name_sample(self._spec.dataset, bad[0][0]) if bad else name_batch(keys)
                annotate(error, f"while loading {name}. {_REMEDY if bad else ''}".strip())
                raise
        self._skipped = [reason for _, reason in bad]
        good = [key for key in keys if not any(key is each for each, _ in bad)]
        return load(good) if good else []

    def _from_stream(self, job: Job) -> Any:
        if job.run != self._run:
            self.open_stream(job.run)
        size, samples, first = self._spec.batch_size or 1, list[Any](), self._streamed
        if self._collator:
            self._collator.begin(size)
        while self._stream is not None and len(samples) < size:
            if self.stopping:
                raise Stopped
            try:
                sample = next(self._stream)
            except StopIteration:
                self._stream = None
            except Exception as error:
                annotate(error, f"while loading sample {self._streamed} of the stream.")
                raise
            else:
                samples.append(self._collator.place(sample) if self._collator else sample)
                self._streamed += 1
        if not samples or (self._spec.drop_last and len(samples) < size):
            return NoBatch.ENDED
        return self._collate(samples, lambda: f"the stream's samples from {first} on")

    def _collate(self, samples: Any, name: Callable[[], str]) -> Any:
        self._place[0] = NO_SAMPLE
        try:
            if self._collator:
                return self._collator.collate(samples)
            return self._spec.collate(samples if self._spec.batched else samples[0])
        except Exception as error:
            annotate(error, f"while collating {name()}.")
            raise


_REMEDY = 'Mend it, or pass on_error="skip".'


def _allocate(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")

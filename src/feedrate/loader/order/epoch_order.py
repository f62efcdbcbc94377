"""Begins an epoch, and then says which keys and which seeds each of its batches has.

With a number of workers, the sampler and the generators are used exactly when torch uses them. With
"auto", an epoch follows from its number and from the generators as the first epoch found them.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any

from feedrate.loader.config import LoaderConfig
from feedrate.loader.order import samplers
from feedrate.loader.order.checkpoint import Cursor, Delivered, Origin, Progress, checksum
from feedrate.loader.order.keys import END, SamplerError, SamplerPass
from feedrate.loader.order.rng import (
    GLOBALS,
    States,
    capture,
    derive_seed,
    draw_seed,
    epoch_seeds,
    preserved,
    reseed_from,
    restore,
    skip_seeds,
)
from feedrate.loader.workers.protocol import Job
from feedrate.measure.ranks import rank

_MOST_SKIPPED_EPOCHS = 1_000_000
_RUNS = itertools.count()


class EpochOrder:
    def __init__(self, config: LoaderConfig, progress: Progress, *, new_workers: bool) -> None:
        self._config, self._progress, self.run = config, progress, next(_RUNS)
        self._keys = keys = SamplerPass(config.sampler, config.generator)
        self.by_position = config.auto or progress.origin is not None
        saved = progress.cursor if progress.resuming else None
        if saved and saved.is_midway:
            self.cursor = replace(saved)
            self._resume(progress, saved)
        else:
            self.cursor = Cursor(progress.epoch, capture(keys.own), keys.moments)
            if self.by_position:
                self._begin_from_origin(progress)
            else:
                self._begin_as_torch(progress, new_workers)
        if self.cursor.mark.position < config.offset:
            self.cursor.mark = Delivered(config.offset)
        self.seed = progress.seed or 0
        self._seeds = epoch_seeds(self.seed, progress.epoch, rank()) if self.by_position else None
        if self.by_position:  # A data set may seed itself from `get_worker_info().seed`.
            self.seed = derive_seed("workers", self.seed, progress.epoch, rank())
        progress.cursor, progress.resuming, progress.epoch = self.cursor, False, progress.epoch + 1

        self._first = self._announced = self.cursor.mark.position
        self._reads_ahead = self.by_position or samplers.avoids_global_rng(config.sampler)

    def job(self, position: int) -> Job | SamplerError | None:
        """None past the end."""
        if self._config.is_stream:
            return Job(self.run, position, None, self._seeds)
        keys = self._keys.get(index := position - self._config.offset)
        if not self.by_position:
            self._keys.commit(index)
        if keys is END:
            return None
        return keys if type(keys) is SamplerError else Job(self.run, position, keys, self._seeds)

    def upcoming(self, job: Job, samples: int) -> Iterator[tuple[int, Any]]:
        """The positions and keys from a job's on, for so many samples. Each is given once.

        It looks less far at first, so that workers who are hired soon after get their share.
        """
        size = len(job.keys) if self._config.spec.batched and isinstance(job.keys, Sized) else 1
        ahead = min(-(-samples // max(size, 1)), 2 + job.position - self._first)
        ahead *= self._reads_ahead
        if ahead and not self._keys.is_isolated:
            self._keys.isolate()
        self._announced = max(self._announced, job.position)
        while (position := self._announced) <= job.position + ahead:
            keys = self._keys.get(position - self._config.offset)
            if keys is END or type(keys) is SamplerError:
                return
            self._announced += 1
            if position not in self.cursor.mark.beyond:
                yield position, keys

    def after(self, position: int) -> Delivered:
        """The mark that holds once a batch is delivered. Its draws take effect now."""
        if self._progress.cursor and not self._progress.resuming:
            self._progress.cursor = self.cursor  # Back from an iterator that took a peek.
        done, beyond, last_keys = self.cursor.mark
        if self._config.is_stream:
            return Delivered(done + 1)
        if position != done:
            return Delivered(done, beyond | {position}, last_keys)
        while done == position or done in beyond:
            last_keys = self._keys.get(index := done - self._config.offset)
            self._keys.commit(index)
            self._keys.forget(index - 1)
            done += 1
        return Delivered(
            done, beyond and frozenset(each for each in beyond if each > done), last_keys
        )

    def finish(self) -> None:
        self._keys.commit(self.cursor.mark.position - self._config.offset)
        self.cursor.finished = True

    def _begin_as_torch(self, progress: Progress, new_workers: bool) -> None:
        if new_workers:
            self._keys.open()
            progress.seed = draw_seed(self._config.generator)
        if self._config.workers:
            self._keys.open()  # torch opens the sampler twice, and an eager one can tell.

    def _begin_from_origin(self, progress: Progress) -> None:
        keys, generator = self._keys, self._config.generator
        first = progress.origin is None and progress.epoch == 0
        plain_shuffle = samplers.is_plain_shuffle(self._config.sampler)
        progress.origin = progress.origin or Origin.now(plain_shuffle=plain_shuffle)
        keys.shares_callers_stream = first = first and not progress.origin.is_apart
        if progress.seed is None:
            with preserved(GLOBALS | keys.own):
                restore(GLOBALS, progress.origin.states)
                progress.seed = draw_seed(generator)
        keys.start = self._start_of(progress.epoch, progress.origin)
        with contextlib.nullcontext() if first else preserved(GLOBALS):
            restore(GLOBALS, keys.start)
            keys.open()
            draw_seed(generator)
            keys.get(0)
            keys.isolate()
        if not first:  # The caller's generator moves on as it does under torch.
            skip_seeds(self._global_draws())

    def _start_of(self, epoch: int, origin: Origin) -> States:
        """`shuffle=True` finds what it would under torch, if only the loader drew numbers."""
        with preserved(GLOBALS):
            restore(GLOBALS, origin.states)
            as_torch = samplers.is_plain_shuffle(self._config.sampler) and not origin.is_apart
            if as_torch and epoch <= _MOST_SKIPPED_EPOCHS:
                skip_seeds(epoch * self._global_draws())
            elif epoch or origin.is_apart:
                for name in GLOBALS:
                    reseed_from(name, origin.states[name], epoch)
            return capture(GLOBALS)

    def _global_draws(self) -> int:
        return (self._config.generator is None) + samplers.is_plain_shuffle(self._config.sampler)

    def _resume(self, progress: Progress, saved: Cursor) -> None:
        keys, done = self._keys, saved.mark.position
        keys.moments = saved.moments
        if progress.origin is None and self.by_position:
            progress.origin = Origin(capture(GLOBALS))
        if progress.origin:
            keys.start = self._start_of(saved.epoch, progress.origin)
            keys.shares_callers_stream = saved.epoch == 0
        count = 0 if self._config.is_stream else max(0, done - self._config.offset)
        last = keys.replay(count, isolate=self.by_position)
        self.cursor.mark = saved.mark._replace(last_keys=None if last is END else last)
        goes_by_time = samplers.listeners(self._config.sampler)
        if count and not goes_by_time and saved.saved_checksum not in (None, checksum(last)):
            warnings.warn(
                f"the sampler gives another order than it did before the checkpoint. The epoch "
                f"goes on at batch {done:,}, so some samples will come twice in it and some not "
                "at all. Seed the sampler, or let it draw from a generator.",
                RuntimeWarning,
                stacklevel=2,
            )

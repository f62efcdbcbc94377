"""Hands one epoch's batches to the training loop.

It takes each result from the scheduler, counts skipped samples, moves the batch to the device, and
records the timings.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

from feedrate.errors import RunError
from feedrate.loader.autoscaler import Autoscaler
from feedrate.loader.bursts import QUICK_SECONDS, Burst, suits_bursts
from feedrate.loader.config import LoaderConfig
from feedrate.loader.device import PendingCopy, finish_copy, start_copy
from feedrate.loader.jobs import BatchJob, BatchResult, NoBatch
from feedrate.loader.order import samplers
from feedrate.loader.order.epoch_order import EpochOrder
from feedrate.loader.order.indexed import IndexedOrder
from feedrate.loader.order.sampler_pass import SamplerError
from feedrate.loader.order.streamed import CannotResume
from feedrate.loader.scheduler import Scheduler
from feedrate.loader.stats import EpochStats
from feedrate.loader.workers.protocol import TimedOut, WorkerDied
from feedrate.system.ranks import world_size

_WARNED_SKIPS = 10


class TooManySkipped(RunError):
    """The data is worse than `on_error="skip"` was allowed to hide."""


class EpochRunner:
    """Runs one epoch. `on_end` is told whether the epoch ran to its end or failed."""

    def __init__(
        self,
        config: LoaderConfig,
        order: EpochOrder,
        scheduler: Scheduler,
        autoscaler: Autoscaler | None,
        stats: EpochStats,
        on_end: Callable[[bool], None],
    ) -> None:
        self._stats = stats
        self._config, self._order, self._scheduler = config, order, scheduler
        self._autoscaler, self._on_end = autoscaler, on_end
        self._device = config.device
        self._is_over, self._is_resumed = False, order.is_midway
        self._delivered_at: float | None = None
        self._adaptive_samplers = samplers.adaptive_layers(config.sampler)
        self._good_keys: list[Any] = []
        self._substitutes: dict[int, int] = {}
        self._counted_position = -1
        self._suits_bursts, self._is_quick = suits_bursts(config), False
        self._burst, self._burst_size = Burst(), 1

    def next(self) -> Any:
        if self._burst or (self._is_quick and self._begin_burst()):
            delivered, batch = self._burst[0]
            self._stats.batches += 1
            self._order.commit_unscheduled(delivered)
            del self._burst[0]  # As in `Scheduler.deliver`, Ctrl-C cannot strike after the commit.
            return batch
        scheduler = self._scheduler
        while not self._is_over:
            try:
                if (due := scheduler.next_result()) is None:
                    self._finish()
                    break
                job, result = due
                del due
                if self._config.spec.skip_errors and self._sends_substitute(job, result):
                    continue
                delivered = self._order.after(job, result)
                scheduler.fill(delivering=True)
                batch = self._on_device(job, result) if self._device else result.batch
                self._count(result)
                scheduler.deliver(job.position, delivered)
            except TimedOut:
                raise
            except (WorkerDied, TooManySkipped, CannotResume):
                self._end(is_complete=False)
                raise
            except BaseException:
                scheduler.interrupt()
                raise
            if result.error is not None:
                try:
                    if isinstance(result.error, StopIteration) and not self._config.is_stream:
                        # The training loop would take it for the end of the epoch.
                        raise RuntimeError(f"StopIteration: {result.error}") from result.error
                    raise result.error
                finally:
                    del result, job  # Or the traceback would keep the workers alive in a cycle.
            if batch is not NoBatch.ALL_SKIPPED:
                return batch
        raise StopIteration

    def _begin_burst(self) -> bool:
        if self._is_over or not (burst := self._scheduler.next_burst()):
            return False
        self._record_period()
        self._burst, self._burst_size = burst, len(burst)
        return True

    def _finish(self) -> None:
        if self._stats.skipped and not self._stats.batches and not self._is_resumed:
            raise TooManySkipped("no sample of this epoch can be loaded.")
        self._order.finish()
        if self._autoscaler:
            self._autoscaler.end()
        self._end(is_complete=True)

    def _end(self, *, is_complete: bool) -> None:
        self._is_over = True
        self._scheduler.clear()
        self._on_end(is_complete)

    def _record_period(self) -> None:
        """Record the time since the last call. Of a burst, the autoscaler hears as of one batch."""
        stats, now = self._stats, time.perf_counter()
        waited, batches = self._scheduler.take_waited_seconds(), self._burst_size
        if self._delivered_at is not None:
            period = now - self._delivered_at
            stats.seconds += period
            stats.waited_seconds += waited
            self._is_quick = self._suits_bursts and period < QUICK_SECONDS * batches
            for sampler in self._adaptive_samplers:
                sampler.record_step(period, waited)
            if self._autoscaler:
                self._autoscaler.record_step(max(period - waited, 0.0) / batches, waited / batches)
        self._delivered_at, self._burst_size = now, 1

    def _count(self, result: BatchResult) -> None:
        scheduler, stats = self._scheduler, self._stats
        self._record_period()
        stats.batches += result.error is None and result.batch is not NoBatch.ALL_SKIPPED
        stats.workers, stats.prefetch, _ = scheduler.target
        stats.replaced_workers = scheduler.replaced_workers
        if (length := self._config.stated_length) is not None and stats.batches == length + 1:
            warnings.warn(
                f"Length of IterableDataset {type(self._config.dataset).__name__} was reported to "
                f"be {length}, but it has given more. Does each worker read all of it?",
                stacklevel=2,
            )

    def _on_device(self, job: BatchJob, result: BatchResult) -> Any:
        """Return this batch on the device, and start to copy the next one there."""
        assert self._device
        for each in (result, self._scheduler.following(job)):
            if each and each.error is None and type(each.batch) not in (PendingCopy, NoBatch):
                each.batch = start_copy(each.batch, self._device)
        is_pending = type(result.batch) is PendingCopy
        return finish_copy(result.batch, self._device) if is_pending else result.batch

    def _sends_substitute(self, job: BatchJob, result: BatchResult) -> bool:
        """Count the skipped samples, and return whether other keys were sent for an empty batch.

        That happens only under several ranks, where one that gave a batch fewer would leave the
        others waiting for it.
        """
        assert isinstance(self._order, IndexedOrder)
        position, tries = job.position, self._substitutes.pop(job.position, 0)
        if not tries and position != self._counted_position:
            self._counted_position = position
            for reason in result.skipped:
                self._note_skip(reason.removesuffix("."))
        if result.batch is not NoBatch.ALL_SKIPPED:
            self._good_keys = self._good_keys if result.error else [job.keys]
            return False
        if world_size() == 1 and not samplers.is_sharded(self._config.sampler):
            return False
        if self._good_keys:
            keys = self._good_keys.pop()
        elif (later := self._order.job(position + tries + 1)) and type(
            later.keys
        ) is not SamplerError:
            keys = later.keys
        else:
            raise TooManySkipped(f"no sample of batch {position} or of any after it can be loaded.")
        self._substitutes[position] = tries + 1
        self._scheduler.retry(job._replace(keys=keys, resume=None))
        return True

    def _note_skip(self, reason: str) -> None:
        self._stats.skipped += 1
        if self._stats.skipped > self._config.max_skipped:
            raise TooManySkipped(
                f"more than max_skipped={self._config.max_skipped} samples of this epoch cannot be "
                f"loaded. The latest is {reason}. Mend the data, or raise max_skipped."
            )
        if self._stats.skipped <= _WARNED_SKIPS:
            more = " Any more are only counted." * (self._stats.skipped == _WARNED_SKIPS)
            warnings.warn(f"skipped {reason}.{more}", RuntimeWarning, stacklevel=2)

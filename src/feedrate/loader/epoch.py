"""Hands one epoch's batches to the caller, and keeps count."""

import time
import warnings
from typing import Any

from feedrate.errors import RunError
from feedrate.loader.autoscaler import Autoscaler
from feedrate.loader.config import LoaderConfig
from feedrate.loader.device import DeviceCopier, PendingCopy
from feedrate.loader.order import samplers
from feedrate.loader.order.epoch_order import EpochOrder
from feedrate.loader.scheduler import Scheduler, TimedOut
from feedrate.loader.stats import EpochStats
from feedrate.loader.workers.pool import WorkerDied, WorkerPool
from feedrate.loader.workers.protocol import Job, NoBatch, Result
from feedrate.measure.ranks import ranks

_WARNED_SKIPS = 10


class Epoch:
    def __init__(
        self,
        config: LoaderConfig,
        order: EpochOrder,
        crew: WorkerPool,
        autoscaler: Autoscaler | None,
        meter: EpochStats,
    ) -> None:
        self._config, self._order, self._crew, self._meter = config, order, crew, meter
        self._controller = autoscaler.controller if autoscaler else None
        self._copier = DeviceCopier(config.device) if config.device is not None else None
        self._over, self._resumed = False, order.cursor.is_midway
        self._delivered_at: float | None = None
        self._listeners = samplers.listeners(config.sampler)
        self._good_keys: list[Any] = []
        self._stand_ins: dict[int, int] = {}
        self._to_drop = order.cursor.mark.position if config.is_stream else 0
        if self._to_drop:
            message = f"to resume a stream, its first {self._to_drop:,} batches are read again."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._scheduler = Scheduler(config, order, crew, autoscaler)

    def next(self) -> Any:
        scheduler = self._scheduler
        while not self._over:
            try:
                position = scheduler.take()
                if position is None:
                    if self._meter.skipped and not self._meter.batches and not self._resumed:
                        raise TooManySkipped("no sample of this epoch can be loaded.")
                    self._order.finish()
                    self._end(dismiss=not self._config.persistent)
                    break
                result = scheduler.arrived[position]
                if self._config.spec.skip_errors and self._stands_in(position, result):
                    continue
                scheduler.fill(leaving=position)
                if result.batch is NoBatch.ENDED or self._to_drop:
                    self._to_drop -= self._to_drop and result.batch is not NoBatch.ENDED
                    del scheduler.sent[position], scheduler.arrived[position]
                    continue
                batch = self._moved(position, result) if self._copier else result.batch
                self._count(result)
                mark = self._order.after(position)
            except TimedOut:
                raise
            except (WorkerDied, TooManySkipped):
                self._end(dismiss=True)
                raise
            except BaseException:
                scheduler.abandon()
                raise
            # Python acts on Ctrl-C only at calls and loops, and there is none from here to the
            # caller. So a batch that counts as delivered has been.
            self._order.cursor.mark = mark
            del scheduler.sent[position], scheduler.arrived[position]
            if result.error is not None:
                try:
                    raise result.error
                finally:
                    del result  # Or the traceback would keep the workers alive in a cycle.
            if batch is not NoBatch.ALL_SKIPPED:
                return batch
        raise StopIteration

    def _end(self, *, dismiss: bool) -> None:
        self._over = True
        self._scheduler.arrived.clear()
        if dismiss:
            self._crew.dismiss()

    def _count(self, result: Result) -> None:
        scheduler, meter, now = self._scheduler, self._meter, time.perf_counter()
        if self._delivered_at is not None:
            waited, period = scheduler.waited_seconds, now - self._delivered_at
            meter.seconds += period
            meter.waited_seconds += waited
            for listener in self._listeners:
                listener._record_batch(period, waited)
            if self._controller:
                self._controller.totals.stepped(max(period - waited, 0.0), waited)
        self._delivered_at, scheduler.waited_seconds = now, 0.0
        meter.batches += result.error is None and result.batch is not NoBatch.ALL_SKIPPED
        meter.workers, meter.prefetch = scheduler.workers, scheduler.depth
        meter.replaced_workers = self._crew.replaced
        if (length := self._config.stated_length) is not None and meter.batches == length + 1:
            warnings.warn(
                f"Length of IterableDataset {type(self._config.dataset).__name__} was reported to "
                f"be {length}, but it has given more. Does each worker read all of it?",
                stacklevel=2,
            )

    def _moved(self, position: int, result: Result) -> Any:
        """This batch on the device, with the next on its way there."""
        assert self._copier
        following = self._scheduler.due(besides=position)
        for each in (result, None if following is None else self._scheduler.arrived[following]):
            if each and each.error is None and type(each.batch) not in (PendingCopy, NoBatch):
                each.batch = self._copier.start(each.batch)
        return (
            self._copier.finish(result.batch) if type(result.batch) is PendingCopy else result.batch
        )

    def _stands_in(self, position: int, result: Result) -> bool:
        """Count what was skipped. Whether other keys were sent in place of a batch with none left.

        A rank that gave one batch fewer would leave the others waiting for it.
        """
        job, tries = self._scheduler.sent[position], self._stand_ins.pop(position, 0)
        skipped, result.skipped = result.skipped, ()
        for reason in () if tries else skipped:
            self._note_skip(reason)
        if result.batch is not NoBatch.ALL_SKIPPED:
            self._good_keys = self._good_keys if result.error else [job.keys]
            return False
        if ranks() == 1 and not samplers.is_sharded(self._config.sampler):
            return False
        if self._good_keys:
            keys = self._good_keys.pop()
        elif isinstance(later := self._order.job(position + tries + 1), Job):
            keys = later.keys
        else:
            raise TooManySkipped(f"no sample of batch {position} or of any after it can be loaded.")
        self._stand_ins[position] = tries + 1
        self._scheduler.redo(job._replace(keys=keys))
        return True

    def _note_skip(self, reason: str) -> None:
        self._meter.skipped += 1
        if self._meter.skipped > self._config.max_skipped:
            raise TooManySkipped(
                f"more than max_skipped={self._config.max_skipped} samples of this epoch cannot be "
                f"loaded. The latest is {reason}. Mend the data, or raise max_skipped."
            )
        if self._meter.skipped <= _WARNED_SKIPS:
            more = " Any more are only counted." * (self._meter.skipped == _WARNED_SKIPS)
            warnings.warn(f"skipped {reason}.{more}", RuntimeWarning, stacklevel=2)


class TooManySkipped(RunError):
    """The data is worse than `on_error="skip"` was allowed to hide."""

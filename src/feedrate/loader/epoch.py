"""Hands one epoch's batches to the caller, and keeps count."""

import time
import warnings
from typing import Any

from feedrate.errors import RunError
from feedrate.loader import samplers
from feedrate.loader.crew import Crew, WorkerDied
from feedrate.loader.device import Mover, Moving
from feedrate.loader.governor import Governor
from feedrate.loader.jobs import Job, Nothing, Result
from feedrate.loader.meter import Meter
from feedrate.loader.order import Order
from feedrate.loader.plan import Plan
from feedrate.loader.supply import Supply, TimedOut
from feedrate.measure.ranks import ranks

_WARNED_SKIPS = 10


class Epoch:
    def __init__(
        self, plan: Plan, order: Order, crew: Crew, governor: Governor | None, meter: Meter
    ) -> None:
        self._plan, self._order, self._crew, self._meter = plan, order, crew, meter
        self._controller = governor.controller if governor else None
        self._mover = Mover(plan.device) if plan.device is not None else None
        self._over, self._resumed = False, order.cursor.is_midway
        self._delivered_at: float | None = None
        self._listeners = samplers.listeners(plan.sampler)
        self._good_keys: list[Any] = []
        self._stand_ins: dict[int, int] = {}
        self._to_drop = order.cursor.mark.position if plan.is_stream else 0
        if self._to_drop:
            message = f"to resume a stream, its first {self._to_drop:,} batches are read again."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._supply = Supply(plan, order, crew, governor)

    def next(self) -> Any:
        supply = self._supply
        while not self._over:
            try:
                position = supply.take()
                if position is None:
                    if self._meter.skipped and not self._meter.batches and not self._resumed:
                        raise TooManySkipped("no sample of this epoch can be loaded.")
                    self._order.finish()
                    self._end(dismiss=not self._plan.persistent)
                    break
                result = supply.arrived[position]
                if self._plan.source.skip_errors and self._stands_in(position, result):
                    continue
                supply.fill(leaving=position)
                if result.batch is Nothing.ENDED or self._to_drop:
                    self._to_drop -= self._to_drop and result.batch is not Nothing.ENDED
                    del supply.sent[position], supply.arrived[position]
                    continue
                batch = self._moved(position, result) if self._mover else result.batch
                self._count(result)
                mark = self._order.after(position)
            except TimedOut:
                raise
            except (WorkerDied, TooManySkipped):
                self._end(dismiss=True)
                raise
            except BaseException:
                supply.abandon()
                raise
            # Python acts on Ctrl-C only at calls and loops, and there is none from here to the
            # caller. So a batch that counts as delivered has been.
            self._order.cursor.mark = mark
            del supply.sent[position], supply.arrived[position]
            if result.error is not None:
                try:
                    raise result.error
                finally:
                    del result  # Or the traceback would keep the workers alive in a cycle.
            if batch is not Nothing.ALL_SKIPPED:
                return batch
        raise StopIteration

    def _end(self, *, dismiss: bool) -> None:
        self._over = True
        self._supply.arrived.clear()
        if dismiss:
            self._crew.dismiss()

    def _count(self, result: Result) -> None:
        supply, meter, now = self._supply, self._meter, time.perf_counter()
        if self._delivered_at is not None:
            waited, period = supply.waited_seconds, now - self._delivered_at
            meter.seconds += period
            meter.waited_seconds += waited
            for listener in self._listeners:
                listener._hear_of_batch(period, waited)
            if self._controller:
                self._controller.tally.stepped(max(period - waited, 0.0), waited)
        self._delivered_at, supply.waited_seconds = now, 0.0
        meter.batches += result.error is None and result.batch is not Nothing.ALL_SKIPPED
        meter.workers, meter.prefetch = supply.workers, supply.depth
        meter.replaced_workers = self._crew.replaced
        if (length := self._plan.stated_length) is not None and meter.batches == length + 1:
            warnings.warn(
                f"Length of IterableDataset {type(self._plan.dataset).__name__} was reported to "
                f"be {length}, but it has given more. Does each worker read all of it?",
                stacklevel=2,
            )

    def _moved(self, position: int, result: Result) -> Any:
        """This batch on the device, with the next on its way there."""
        assert self._mover
        following = self._supply.due(besides=position)
        for each in (result, None if following is None else self._supply.arrived[following]):
            if each and each.error is None and type(each.batch) not in (Moving, Nothing):
                each.batch = self._mover.start(each.batch)
        return self._mover.finish(result.batch) if type(result.batch) is Moving else result.batch

    def _stands_in(self, position: int, result: Result) -> bool:
        """Count what was skipped. Whether other keys were sent in place of a batch with none left.

        A rank that gave one batch fewer would leave the others waiting for it.
        """
        job, tries = self._supply.sent[position], self._stand_ins.pop(position, 0)
        skipped, result.skipped = result.skipped, ()
        for reason in () if tries else skipped:
            self._note_skip(reason)
        if result.batch is not Nothing.ALL_SKIPPED:
            self._good_keys = self._good_keys if result.error else [job.keys]
            return False
        if ranks() == 1 and not samplers.is_sharded(self._plan.sampler):
            return False
        if self._good_keys:
            keys = self._good_keys.pop()
        elif isinstance(later := self._order.job(position + tries + 1), Job):
            keys = later.keys
        else:
            raise TooManySkipped(f"no sample of batch {position} or of any after it can be loaded.")
        self._stand_ins[position] = tries + 1
        self._supply.redo(job._replace(keys=keys))
        return True

    def _note_skip(self, reason: str) -> None:
        self._meter.skipped += 1
        if self._meter.skipped > self._plan.max_skipped:
            raise TooManySkipped(
                f"more than max_skipped={self._plan.max_skipped} samples of this epoch cannot be "
                f"loaded. The latest is {reason}. Mend the data, or raise max_skipped."
            )
        if self._meter.skipped <= _WARNED_SKIPS:
            more = " Any more are only counted." * (self._meter.skipped == _WARNED_SKIPS)
            warnings.warn(f"skipped {reason}.{more}", RuntimeWarning, stacklevel=2)


class TooManySkipped(RunError):
    """The data is worse than `on_error="skip"` was allowed to hide."""

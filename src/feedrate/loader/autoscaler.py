"""Tells the controller what the machine and the data set allow. It lasts from epoch to epoch."""

import math
import multiprocessing
import statistics
import threading
import time
import warnings
from collections.abc import Iterator

import psutil

from feedrate.loader.config import LoaderConfig
from feedrate.loader.controller import Controller, ResourceBudget
from feedrate.loader.costs import BatchCost
from feedrate.loader.workers.dispatcher import Dispatcher
from feedrate.loader.workers.fetch import samples_ahead
from feedrate.loader.workers.gather import Gather
from feedrate.measure.cgroup import ControlGroups
from feedrate.measure.machine import describe_machine
from feedrate.measure.watchdog import free_memory_bytes
from feedrate.units import format_bytes

_TICK_SECONDS = 0.1
_QUICK_BATCH_SECONDS = 0.02  # Under this, the time to hand a worker its next job would show.
_FILES_A_WORKER = 4


class Autoscaler:
    def __init__(self, config: LoaderConfig) -> None:
        self._machine = describe_machine(with_gpus=False)
        self._groups = ControlGroups()
        # Batches are promised well ahead, so a second worker would be slow to take its share.
        pair = samples_ahead(config.spec) and self._machine.cpus > 1 and config.max_memory is None
        self.controller = Controller(workers=0 if Gather.of(config.spec) else 2 if pair else 1)
        self.needs_worker = False
        """Whether loading in the caller's process has turned out to be unsafe."""
        self.cap = math.inf
        """The workers that there were when no more could be started."""
        self.start_seconds = 0.0
        self.most = 0
        self.due = 0.0
        self._fewest = 0
        self._worker_bytes: int | None = None
        self._ready_seconds, self._handover_seconds = 0.0, ResourceBudget.handover_seconds
        self._warm_cpu_seconds = math.inf
        self._warned = False

    def begin(self, config: LoaderConfig) -> None:
        self._config, gather = config, Gather.of(config.spec)
        files = (self._machine.open_files or 4096) // 2 // _FILES_A_WORKER
        self.most = min(config.max_workers or max(64, 4 * self._machine.cpus), files, 1024)
        # Only a worker can be timed out, and a data set may count on its worker_init_fn. Loading
        # in a side thread would reseed the generators under the main one.
        aside = threading.current_thread() is not threading.main_thread()
        self._fewest = int(
            bool(
                config.timeout
                or ((config.spec.init or aside) and not gather and not config.threads)
            )
        )
        if samples_ahead(config.spec):  # Its threads would compete with the step for the GIL.
            self._fewest = 1
        if config.is_stream:
            # Each worker would read all of it, and each epoch would read a fresh copy.
            one_shot = any(
                isinstance(each, Iterator)
                for each in getattr(config.dataset, "__dict__", {}).values()
            )
            self._fewest = self.most = 0 if one_shot or isinstance(config.dataset, Iterator) else 1
        childless = multiprocessing.current_process().daemon and not config.threads
        if (
            childless
            or config.max_workers == 0
            or (gather and not all(t.is_cpu for t in gather.tensors))
        ):
            self.most = 0
        self.steer(None)

    def record(self, cost: BatchCost) -> None:
        """A cold batch is no guide. Taken at its word, it deepens the queue, and so makes more."""
        if not cost.is_cold:
            self._warm_cpu_seconds = cost.cpu_seconds
        elif (extra := cost.cpu_seconds - self._warm_cpu_seconds) > 0:
            cost = cost._replace(
                seconds=max(cost.seconds - extra, self._warm_cpu_seconds),
                cpu_seconds=self._warm_cpu_seconds,
            )
        self.controller.totals.loaded(cost)

    def steer(self, pool: Dispatcher | None, *, blocked: bool = False) -> None:
        budget = self._budget(pool, measures_memory=blocked)
        self.controller.decide(budget)
        if blocked:
            self.controller.unblock(budget)
        if pool:
            pool.jobs_per_worker = 2 if self.controller.recent.load < _QUICK_BATCH_SECONDS else 1
        self.due = time.perf_counter() + _TICK_SECONDS

    def _budget(self, pool: Dispatcher | None, *, measures_memory: bool) -> ResourceBudget:
        config, slots = self._config, pool.slots() if pool else []
        sizes = [
            slot.worker.memory_bytes() if measures_memory else slot.memory_bytes for slot in slots
        ]
        known = [size for size in sizes if size is not None]
        if known:
            self._worker_bytes = max(known)
        if pool and pool.ready_seconds and not config.threads:
            self._ready_seconds = pool.ready_seconds
            usual = statistics.median(pool.handovers.copy())
            self._handover_seconds = max(2 * usual, ResourceBudget.handover_seconds)
        most = int(min(self.most, self.cap))
        if self._worker_bytes is None:  # One worker first, to learn what one holds.
            most = min(most, max(1, self.controller.workers))
        return ResourceBudget(
            cpus=self._machine.cpus,
            fewest=min(most, self._fewest or int(self.needs_worker)),
            most=most,
            memory_bytes=self._memory(
                sum(known) + len(slots) * self.controller.recent.largest_bytes
            ),
            worker_bytes=self._worker_bytes or 0,
            handover_seconds=self._handover_seconds,
            start_seconds=0 if config.persistent else self.start_seconds,
            ready_seconds=0 if config.persistent else self._ready_seconds,
            epoch_batches=config.batches or math.inf,
            starting=not all(slot.ready for slot in slots),
        )

    def _memory(self, held: int) -> float:
        """Half of what would be free without us, and no more than `max_memory` leaves."""
        allowed = (held + free_memory_bytes(self._groups) / self._machine.local_ranks) / 2
        if (limit := self._config.max_memory) is None:
            return allowed
        caller = psutil.Process().memory_info().rss
        if caller > limit and not self._warned:
            self._warned = True
            warnings.warn(
                f"this process holds {format_bytes(caller)}, which leaves no room for workers "
                f"under max_memory={format_bytes(limit)}. The limit is for both together.",
                RuntimeWarning,
                stacklevel=2,
            )
        return min(allowed, limit - caller)

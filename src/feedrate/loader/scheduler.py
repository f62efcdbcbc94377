"""Keeps an epoch's jobs in flight, and returns their results in order.

The scheduler alone holds the jobs and their results, and it alone starts and stops workers. It asks
the order for jobs, and the autoscaler for numbers. All that it holds can be rebuilt from the
order's cursor, so every mishap has one remedy: end the workers, rewind, and draw the jobs again.
"""

import time
import warnings
from collections.abc import Callable
from typing import Literal

from feedrate.errors import RunError
from feedrate.loader.autoscaler import Autoscaler, ScalingTarget
from feedrate.loader.bursts import Burst, load_burst
from feedrate.loader.config import LoaderConfig
from feedrate.loader.jobs import BatchJob, BatchResult, NoBatch
from feedrate.loader.order.epoch_order import EpochOrder
from feedrate.loader.order.indexed import IndexedOrder
from feedrate.loader.order.progress import Delivered
from feedrate.loader.order.sampler_pass import SamplerError
from feedrate.loader.placement import Placement
from feedrate.loader.workers.dispatcher import Completed
from feedrate.loader.workers.inline import InlineWorker
from feedrate.loader.workers.isolation import TorchModes
from feedrate.loader.workers.pool import LostJobs, WorkerPool
from feedrate.loader.workers.process import CannotSend
from feedrate.loader.workers.protocol import TimedOut, WorkerDied

STALL_SECONDS = 60.0
_NO_WORKERS = ScalingTarget(0, 0, 0)

WorkerObstacle = Literal["needs CUDA", "cannot be sent"]
"""The reason why a dataset turned out not to load in workers."""


class Stalled(RuntimeWarning):
    """No batch has come for a long time."""


class Scheduler:
    """Schedules the jobs of one epoch.

    Args:
        autoscaler: The autoscaler under "auto", and otherwise None.
        obstacle: The obstacle that an earlier epoch has found, if any.
        report_obstacle: Is called with an obstacle that this epoch finds.
    """

    def __init__(
        self,
        config: LoaderConfig,
        placement: Placement,
        modes: TorchModes,
        order: EpochOrder,
        pool: WorkerPool,
        autoscaler: Autoscaler | None,
        obstacle: WorkerObstacle | None,
        report_obstacle: Callable[[WorkerObstacle], None],
    ) -> None:
        self._config, self._placement, self._modes = config, placement, modes
        self._order, self._pool, self._autoscaler = order, pool, autoscaler
        self._obstacle, self._report_obstacle = obstacle, report_obstacle
        self._pending: dict[
            int, BatchJob
        ] = {}  # Drawn and not yet delivered, in the order of drawing.
        self._results: dict[int, BatchResult] = {}
        self._fatal_errors: dict[int, RunError] = {}
        self._inline: InlineWorker | None = None
        prefetch = config.prefetch_factor
        self._target = ScalingTarget(config.workers, config.workers * prefetch, prefetch)
        self._samples_ahead = config.spec.samples_ahead
        self._waited_seconds = 0.0
        self._is_interrupted = False
        self._inline_batches_left = self._backoff = 0
        most, is_short = config.workers, False
        if autoscaler:
            is_short = autoscaler.expects_short_epoch(config)
            keeps_workers = config.persistent or pool.is_running
            cluster = pool.status().cluster
            most = autoscaler.begin(config, placement, keeps_workers=keeps_workers, cluster=cluster)
        pool.begin(config, placement, modes, seed=order.seed, most=most, is_short=is_short)

    @property
    def target(self) -> ScalingTarget:
        return self._target

    @property
    def replaced_workers(self) -> int:
        return self._pool.replaced

    def start(self) -> None:
        self._rescale()
        is_as_torch = not (self._order.is_midway or self._order.is_seeded)
        if self._config.is_stream and not self._target.workers and is_as_torch:
            self._inline_worker().open_stream(self._order.run)
        self.fill()

    def next_result(self) -> tuple[BatchJob, BatchResult] | None:
        """Wait for the batch that is due, and return it with its job, or None at the end.

        It stays due until `deliver` or `retry`.
        """
        if self._is_interrupted:
            self._recover()
        elif self._placement.is_movable and self._pool.has_outdated_copies():
            self._follow_change()
        while True:
            if self._autoscaler and self._autoscaler.is_due:
                self._rescale()
            if self._target.workers:
                self.fill()
            else:
                self._load_inline()
            if not self._pending:
                return None
            if self._pool.is_running:
                self._collect(wait=False)
            if (position := self._due()) is None:
                self._wait()
                continue
            job, result = self._pending[position], self._results[position]
            if result.batch is NoBatch.NEEDS_CUDA:
                self._move_to_main_process("needs CUDA")
            elif self._order.absorb(job, result):
                del self._pending[position], self._results[position]
            else:
                return job, result

    def next_burst(self) -> Burst | None:
        """Load the next few batches together, if nothing else is under way or due."""
        order, autoscaler = self._order, self._autoscaler
        is_busy = self._pending or self._target.workers or self._pool.is_running
        if is_busy or self._is_interrupted or (autoscaler and autoscaler.is_due):
            return None
        assert isinstance(order, IndexedOrder)
        if not (self._inline and (loaded := load_burst(order, self._inline))):
            return None
        burst, cost = loaded
        self._waited_seconds += cost.seconds * len(burst)
        if autoscaler:
            autoscaler.record_load(cost)
        return burst

    def following(self, job: BatchJob) -> BatchResult | None:
        """Return the result that is due after this job's, if it has arrived."""
        position = self._due(besides=job.position)
        return None if position is None else self._results[position]

    def fill(self, *, delivering: bool = False) -> None:
        """Draw jobs until the queue is full, not counting one that is being delivered."""
        while self._target.workers and len(self._pending) - delivering < self._target.depth:
            if (job := self._draw()) is None:
                if len(self._pending) == delivering:
                    self._pool.mark_drained()
                return
            if job.position not in self._results:
                self._pool.submit(job)

    def retry(self, job: BatchJob) -> None:
        """Replace the result that is due by that of another job for the same position."""
        self._pending[job.position] = job
        del self._results[job.position]
        if self._pool.is_running:
            self._pool.submit(job)

    def deliver(self, position: int, delivered: Delivered) -> None:
        # Python acts on Ctrl-C only as a function begins, in a loop, or after a call into C. There
        # is none of those after the commit, so a batch that counts as delivered has been.
        self._order.commit(delivered)
        del self._pending[position], self._results[position]

    def take_waited_seconds(self) -> float:
        """Return the time that the loop has waited for batches since the last call."""
        waited, self._waited_seconds = self._waited_seconds, 0.0
        return waited

    def interrupt(self) -> None:
        """End the workers after Ctrl-C, wherever it struck. The next call starts others."""
        self._is_interrupted = True
        self._pool.close()

    def clear(self) -> None:
        self._results.clear()
        self._inline = None

    def _due(self, besides: int | None = None) -> int | None:
        for position in self._pending if self._config.in_order else self._results:
            if position != besides:
                return position if position in self._results else None
        return None

    def _draw(self) -> BatchJob | None:
        if (job := self._order.draw(self._pending.values())) is None:
            return None
        self._pending[job.position] = job
        if type(job.keys) is SamplerError:
            self._results[job.position] = BatchResult(error=job.keys.error)
        elif job.position in self._fatal_errors:
            self._results[job.position] = BatchResult(error=self._fatal_errors[job.position])
        elif self._samples_ahead:
            for later in self._order.upcoming(job, self._samples_ahead):
                if self._pool.is_running and not self._config.threads:
                    self._pool.announce(later.position, later.keys, later.worker)
                else:
                    self._config.spec.read_ahead(later.keys)
        return job

    def _load_inline(self) -> None:
        if self._pool.is_running:
            if self._pending:  # The last worker stays until the jobs under way are in.
                return
            self._pool.close()
        job = next(iter(self._pending.values()), None) or self._draw()
        if job is None or job.position in self._results:
            return
        self._results[job.position] = result = self._inline_worker().load(job)
        self._inline_batches_left = max(0, self._inline_batches_left - 1)
        assert result.cost
        self._waited_seconds += result.cost.seconds
        if self._autoscaler:
            self._autoscaler.record_load(result.cost)

    def _inline_worker(self) -> InlineWorker:
        copies = self._obstacle != "needs CUDA"
        self._inline = self._inline or InlineWorker(self._config, self._modes, copies=copies)
        return self._inline

    def _rescale(self, *, blocked: bool = False) -> None:
        if self._autoscaler:
            status, most = self._pool.status(measure_memory=blocked), self._order.most_ahead
            target = self._autoscaler.decide(status, most=most, blocked=blocked)
            self._target = _NO_WORKERS if self._inline_batches_left else target
            self._pool.hold_cpus(self._autoscaler.cpu_plan)
        self._resize()

    def _resize(self) -> None:
        count = self._target.workers or int(self._pool.is_running and bool(self._pending))
        if not count:
            return
        was_running = self._pool.is_running
        if count > self._pool.size and not self._pool.can_grow():
            count = max(self._pool.size, self._placement.fewest)
            self._target = self._target._replace(workers=count)
        if count > (room := self._pool.room()):
            count, self._target = room, self._target._replace(workers=room)
        try:
            self._pool.resize(count, max(self._target.jobs_per_worker, 1))
        except (CannotSend, OSError) as error:
            self._go_on_with_fewer(error)
            return
        if not was_running:  # A job may have been drawn for the main process, and not done.
            self._inline = None
            self._submit_again([*self._pending.values()])

    def _go_on_with_fewer(self, error: Exception) -> None:
        count, placement = self._pool.size, self._placement
        is_unsendable = isinstance(error, CannotSend) and not count
        is_enough = placement.is_movable or count >= placement.fewest
        if self._autoscaler is None or not (is_unsendable or is_enough):
            raise error
        warnings.warn(f"going on with {count} workers: {error}", RuntimeWarning, stacklevel=2)
        self._autoscaler.cap(count)
        if count:
            self._target = self._target._replace(workers=count)
        else:
            self._move_to_main_process("cannot be sent" if is_unsendable else None)

    def _move_to_main_process(self, obstacle: WorkerObstacle | None) -> None:
        """Load in the main process from now on. Batches that workers made ahead are made again."""
        self._pool.close()
        self._placement, self._target = Placement.fixed(0), _NO_WORKERS
        if self._autoscaler:
            self._autoscaler.begin(self._config, self._placement, keeps_workers=False)
        if obstacle:
            self._obstacle = obstacle
            self._report_obstacle(obstacle)
        self._rewind()

    def _follow_change(self) -> None:
        """Drop the workers' copies of a movable dataset, which the loop has just changed.

        After each change the main process loads more batches itself, so that a change at every step
        does not restart the workers at every step.
        """
        self._pool.close()
        self._inline_batches_left, self._backoff = self._backoff, 2 * self._backoff + 8
        self._restart()

    def _recover(self) -> None:
        if self._config.is_stream and not (self._config.auto and self._placement.fewest):
            raise WorkerDied(
                "the epoch was interrupted, and its stream cannot go on where it was. Start "
                "a new epoch, or resume this one with state_dict() and load_state_dict()."
            )
        self._restart()
        self._is_interrupted = False

    def _restart(self) -> None:
        self._pool.kill_workers()
        self._rewind()
        self._rescale()

    def _rewind(self) -> None:
        self._pending.clear()
        self.clear()
        self._order.rewind(self._placement)

    def _submit_again(self, jobs: list[BatchJob]) -> None:
        for job in jobs:
            if job.position in self._fatal_errors:
                self._results[job.position] = BatchResult(error=self._fatal_errors[job.position])
            elif job.position not in self._results:
                self._pool.submit(job)

    def _collect(self, *, wait: bool) -> bool:
        """Return whether anything has arrived."""
        events = self._pool.collect(wait=wait)
        for event in events:
            if isinstance(event, LostJobs):
                self._replace_worker(event)
            elif self._is_pending(event.job):  # Or it is from an epoch that was cut short.
                self._take_in(event)
        return any(isinstance(event, Completed) for event in events)

    def _is_pending(self, job: BatchJob) -> bool:
        return self._pending.get(job.position) is job

    def _take_in(self, event: Completed) -> None:
        job, result = event
        if result.batch is NoBatch.STALE:
            self._restart()
            return
        self._results[job.position] = result
        if self._autoscaler and result.cost and result.batch is not NoBatch.ENDED:
            self._autoscaler.record_load(result.cost)

    def _replace_worker(self, lost: LostJobs) -> None:
        if lost.error and self._is_pending(lost.jobs[0]):
            self._fatal_errors[lost.jobs[0].position] = lost.error
        if self._placement.takes_turns:  # Its successor must go on from its last delivered batch.
            self._restart()
        elif self._pool.is_running:
            self._submit_again(list(filter(self._is_pending, lost.jobs)))
            self._resize()

    def _wait(self) -> None:
        """Block until a result is due, or no job is in flight any more."""
        started = quiet_since = time.perf_counter()
        warn_at, unblock_at = started + STALL_SECONDS, started + 1
        timeout, autoscaler = self._config.timeout, self._autoscaler
        while self._pending and self._pool.is_running and self._due() is None:
            if self._collect(wait=True):
                quiet_since = time.perf_counter()
            now = time.perf_counter()
            if timeout and now - quiet_since >= timeout:
                raise TimedOut(f"DataLoader timed out after {timeout} seconds. {self._stall()}")
            if now >= warn_at:
                warn_at = now + 4 * (now - started)
                message = f"no batch for {now - started:.0f} s. {self._stall()}"
                warnings.warn(message, Stalled, stacklevel=2)
            if autoscaler and autoscaler.is_due:
                if blocked := autoscaler.is_overdue(now - quiet_since) and now >= unblock_at:
                    unblock_at = now + 1
                self._rescale(blocked=blocked)
                self.fill()
        self._waited_seconds += time.perf_counter() - started

    def _stall(self) -> str:
        awaited = (job for job in self._pending.values() if job.position not in self._results)
        return self._pool.describe_stall(next(awaited, None))

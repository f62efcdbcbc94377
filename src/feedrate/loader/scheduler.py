"""Keeps jobs under way, and comes up with the result that is due next.

`sent` has every job that is drawn and not yet delivered. That is enough to start afresh, so after
Ctrl-C, wherever it struck, the workers are dismissed and the next call hires others.
"""

import time
import warnings
from collections import Counter

from feedrate.errors import RunError
from feedrate.loader.autoscaler import Autoscaler
from feedrate.loader.config import LoaderConfig
from feedrate.loader.order.epoch_order import EpochOrder
from feedrate.loader.order.keys import SamplerError
from feedrate.loader.workers.fetch import expect, samples_ahead
from feedrate.loader.workers.inline import InlineWorker
from feedrate.loader.workers.pool import WorkerDied, WorkerPool
from feedrate.loader.workers.process import CannotSend
from feedrate.loader.workers.protocol import Job, NoBatch, Result

STALL_SECONDS = 60.0


class TimedOut(RunError):
    """The batch may still come."""


class Scheduler:
    def __init__(
        self,
        config: LoaderConfig,
        order: EpochOrder,
        crew: WorkerPool,
        autoscaler: Autoscaler | None,
    ) -> None:
        self.sent: dict[int, Job] = {}
        self.arrived: dict[int, Result] = {}
        self.waited_seconds = 0.0
        self.workers, self.depth = config.workers, config.workers * config.prefetch_factor
        self._config, self._order, self._crew, self._autoscaler = config, order, crew, autoscaler
        self._next = 0 if config.is_stream else order.cursor.mark.position
        self._exhausted = False
        self._inline: InlineWorker | None = None
        self._owners: dict[int, int] = {}
        self._ended: set[int] = set()
        self._abandoned = False
        self._samples_ahead = samples_ahead(config.spec)
        if autoscaler:
            autoscaler.begin(config)
        crew.begin(config, order.seed, autoscaler.most if autoscaler else config.workers)
        if autoscaler:
            self._obey(autoscaler)
        elif config.workers:
            crew.staff(config.workers)
        elif config.is_stream and not order.by_position:
            self._inline = InlineWorker(config)  # torch opens a stream now, on the caller's seeds.
            self._inline.fetcher.open_stream(order.run)
        self.fill()

    def take(self) -> int | None:
        """The position of the next result, which stays in `arrived`. None at the end."""
        if self._abandoned:
            self._start_afresh()
        if (autoscaler := self._autoscaler) and time.perf_counter() >= autoscaler.due:
            autoscaler.steer(self._crew.pool)
            self._obey(autoscaler)
        if self.workers:
            self.fill()
        elif not self.sent:
            self._load_here()
        if not self.sent:
            return None
        if self._crew.pool:
            self._collect(wait=False)
        due = self.due()
        return self._await() if due is None else due

    def due(self, besides: int | None = None) -> int | None:
        for position in self.sent if self._config.in_order else self.arrived:
            if position != besides:
                return position if position in self.arrived else None
        return None

    def fill(self, leaving: int | None = None) -> None:
        """Draw jobs until the queue is full, not counting one that is being delivered."""
        if not self.workers:
            return
        if self._config.is_stream:
            self._fill_streams(leaving)
            return
        while len(self.sent) - (leaving is not None) < self.depth and (job := self._draw()):
            if job.position not in self.arrived:
                self._submit(job)

    def redo(self, job: Job) -> None:
        self.sent[job.position] = job
        del self.arrived[job.position]
        if self._crew.pool:
            self._submit(job)
        else:
            self._run_here(job)

    def abandon(self) -> None:
        self._abandoned = True
        if not self._config.is_stream:
            self._inline = None
        self._crew.dismiss()

    def _start_afresh(self) -> None:
        if self._config.is_stream and self.sent:
            raise WorkerDied(
                "the epoch was interrupted, and its stream cannot go on where it was. Start "
                "a new epoch, or resume this one with state_dict() and load_state_dict()."
            )
        if self.workers:
            self._crew.staff(self.workers)
        for job in [job for job in self.sent.values() if job.position not in self.arrived]:
            (self._submit if self.workers else self._run_here)(job)
        self._abandoned = False

    def _draw(self) -> Job | None:
        while self._next in self._order.cursor.mark.beyond:
            self._next += 1
        position = self._next
        job = None if self._exhausted else self._order.job(position)
        if job is None:
            self._exhausted = True
            return None
        if isinstance(job, SamplerError):
            self.arrived[position] = Result(error=job.error)
            job = Job(self._order.run, position, None, None)
        elif self._samples_ahead:
            self._announce(job)
        self.sent[position], self._next = job, position + 1
        return job

    def _announce(self, job: Job) -> None:
        for position, keys in self._order.upcoming(job, self._samples_ahead):
            if self._crew.pool and not self._config.threads:
                self._crew.pool.assign(position, keys, self._fixed_worker(position))
            else:
                expect(self._config.spec, keys)

    def _submit(self, job: Job) -> None:
        assert self._crew.pool
        number = self._owners.get(job.position, self._fixed_worker(job.position))
        self._crew.pool.submit(job, number)

    def _fixed_worker(self, position: int) -> int | None:
        """torch's workers each have their own random stream, so each must get the same batches."""
        config = self._config
        return position % config.workers if config.in_order and not config.auto else None

    def _fill_streams(self, leaving: int | None) -> None:
        """Each worker has a stream of its own. Equal shares make the workers take turns."""
        self._owners = {at: self._owners[at] for at in self.sent if at != leaving}
        shares = Counter(self._owners.values())
        while going := [number for number in range(self.workers) if number not in self._ended]:
            number = min(going, key=shares.__getitem__)
            if shares[number] >= self.depth // self.workers or not (job := self._draw()):
                return
            shares[number] += 1
            self._owners[job.position] = number
            self._submit(job)

    def _load_here(self) -> None:
        if self._crew.pool:
            self._crew.dismiss()
        if (job := self._draw()) and job.position not in self.arrived:
            self._run_here(job)

    def _run_here(self, job: Job) -> None:
        self._inline = self._inline or InlineWorker(self._config)
        result = self._inline.load(job)
        assert result.cost
        self.waited_seconds += result.cost.seconds
        if autoscaler := self._autoscaler:
            autoscaler.record(result.cost)
            if (result.error or result.skipped) and self._try_a_worker(autoscaler):
                self._submit(job)
                return
        self._exhausted |= result.batch is NoBatch.ENDED
        self.arrived[job.position] = result

    def _try_a_worker(self, autoscaler: Autoscaler) -> bool:
        """After a failure here, since some data sets work only in a worker."""
        if not (self._inline and self._inline.fetcher.gather):
            autoscaler.needs_worker = True
            autoscaler.steer(None)
            self._obey(autoscaler)
        return self.workers > 0

    def _obey(self, autoscaler: Autoscaler) -> None:
        self.workers, self.depth = autoscaler.controller.workers, autoscaler.controller.depth
        # With no workers wanted, one stays until the jobs under way are in.
        count = self.workers or int(self._crew.pool is not None and bool(self.sent))
        if not count:
            return
        if self.workers:
            self._inline = None
        before, started = self._crew.size, time.perf_counter()
        try:
            self._crew.staff(count)
        except (CannotSend, OSError) as error:
            self._stop_hiring(autoscaler, error)
        else:
            if (hired := self._crew.size - before) > 0:  # Ending one takes about as long again.
                autoscaler.start_seconds = 2 * (time.perf_counter() - started) / hired

    def _stop_hiring(self, autoscaler: Autoscaler, error: Exception) -> None:
        autoscaler.cap = count = self._crew.size
        warnings.warn(f"going on with {count} workers: {error}", RuntimeWarning, stacklevel=2)
        autoscaler.steer(self._crew.pool)
        self.workers, self.depth = autoscaler.controller.workers, autoscaler.controller.depth
        if not count:
            self._crew.dismiss()
            self._start_afresh()

    def _collect(self, *, wait: bool) -> bool:
        arrivals = self._crew.collect(wait=wait)
        for job, result in arrivals:
            if self.sent.get(job.position) is not job:  # From an epoch that was cut short.
                continue
            self.arrived[job.position] = result
            if result.batch is NoBatch.ENDED:
                self._ended.add(self._owners.get(job.position, 0))
            elif (autoscaler := self._autoscaler) and result.cost:
                autoscaler.record(result.cost)
                autoscaler.needs_worker |= result.left_traces
        return bool(arrivals)

    def _await(self) -> int:
        started = quiet_since = time.perf_counter()
        warn_at, unblock_at = started + STALL_SECONDS, started + 1
        timeout, autoscaler = self._config.timeout, self._autoscaler
        while (position := self.due()) is None:
            if self._collect(wait=True):
                quiet_since = time.perf_counter()
            now = time.perf_counter()
            if timeout and now - quiet_since >= timeout:
                raise TimedOut(f"DataLoader timed out after {timeout} seconds. {self._stall()}")
            if now >= warn_at:
                warn_at = now + 4 * (now - started)
                message = f"no batch for {now - started:.0f} s. {self._stall()}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            if autoscaler and now >= autoscaler.due:
                slow = now - quiet_since > max(1, 4 * autoscaler.controller.recent.load)
                if blocked := slow and now >= unblock_at:
                    unblock_at = now + 1
                autoscaler.steer(self._crew.pool, blocked=blocked)
                self._obey(autoscaler)
                self.fill()
        self.waited_seconds += time.perf_counter() - started
        return position

    def _stall(self) -> str:
        awaited = next(job for job in self.sent.values() if job.position not in self.arrived)
        return self._crew.describe_stall(awaited)

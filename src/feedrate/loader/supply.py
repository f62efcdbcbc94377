"""Keeps jobs under way, and comes up with the result that is due next.

`sent` has every job that is drawn and not yet delivered. That is enough to start afresh, so after
Ctrl-C, wherever it struck, the workers are dismissed and the next call hires others.
"""

import time
import warnings
from collections import Counter

from feedrate.errors import RunError
from feedrate.loader.crew import Crew, WorkerDied
from feedrate.loader.fetch import expect, samples_ahead
from feedrate.loader.governor import Governor
from feedrate.loader.inline import Inline
from feedrate.loader.jobs import Job, Nothing, Result
from feedrate.loader.keys import Broken
from feedrate.loader.order import Order
from feedrate.loader.plan import Plan
from feedrate.loader.process import CannotSend

STALL_SECONDS = 60.0


class TimedOut(RunError):
    """The batch may still come."""


class Supply:
    def __init__(self, plan: Plan, order: Order, crew: Crew, governor: Governor | None) -> None:
        self.sent: dict[int, Job] = {}
        self.arrived: dict[int, Result] = {}
        self.waited_seconds = 0.0
        self.workers, self.depth = plan.workers, plan.workers * plan.prefetch_factor
        self._plan, self._order, self._crew, self._governor = plan, order, crew, governor
        self._next = 0 if plan.is_stream else order.cursor.mark.position
        self._exhausted = False
        self._inline: Inline | None = None
        self._owners: dict[int, int] = {}
        self._ended: set[int] = set()
        self._abandoned = False
        self._samples_ahead = samples_ahead(plan.source)
        if governor:
            governor.begin(plan)
        crew.begin(plan, order.seed, governor.most if governor else plan.workers)
        if governor:
            self._obey(governor)
        elif plan.workers:
            crew.staff(plan.workers)
        elif plan.is_stream and not order.by_position:
            self._inline = Inline(plan)  # torch opens a stream now, on the caller's seeds.
            self._inline.fetcher.open_stream(order.run)
        self.fill()

    def take(self) -> int | None:
        """The position of the next result, which stays in `arrived`. None at the end."""
        if self._abandoned:
            self._start_afresh()
        if (governor := self._governor) and time.perf_counter() >= governor.due:
            governor.steer(self._crew.pool)
            self._obey(governor)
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
        for position in self.sent if self._plan.in_order else self.arrived:
            if position != besides:
                return position if position in self.arrived else None
        return None

    def fill(self, leaving: int | None = None) -> None:
        """Draw jobs until the queue is full, not counting one that is being delivered."""
        if not self.workers:
            return
        if self._plan.is_stream:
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
        if not self._plan.is_stream:
            self._inline = None
        self._crew.dismiss()

    def _start_afresh(self) -> None:
        if self._plan.is_stream and self.sent:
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
        if isinstance(job, Broken):
            self.arrived[position] = Result(error=job.error)
            job = Job(self._order.run, position, None, None)
        elif self._samples_ahead:
            self._announce(job)
        self.sent[position], self._next = job, position + 1
        return job

    def _announce(self, job: Job) -> None:
        for position, keys in self._order.upcoming(job, self._samples_ahead):
            if self._crew.pool and not self._plan.threads:
                self._crew.pool.promise(position, keys, self._fixed_worker(position))
            else:
                expect(self._plan.source, keys)

    def _submit(self, job: Job) -> None:
        assert self._crew.pool
        number = self._owners.get(job.position, self._fixed_worker(job.position))
        self._crew.pool.submit(job, number)

    def _fixed_worker(self, position: int) -> int | None:
        """torch's workers each have their own random stream, so each must get the same batches."""
        plan = self._plan
        return position % plan.workers if plan.in_order and not plan.auto else None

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
        self._inline = self._inline or Inline(self._plan)
        result = self._inline.load(job)
        assert result.cost
        self.waited_seconds += result.cost.seconds
        if governor := self._governor:
            governor.record(result.cost)
            if (result.error or result.skipped) and self._try_a_worker(governor):
                self._submit(job)
                return
        self._exhausted |= result.batch is Nothing.ENDED
        self.arrived[job.position] = result

    def _try_a_worker(self, governor: Governor) -> bool:
        """After a failure here, since some data sets work only in a worker."""
        if not (self._inline and self._inline.fetcher.gather):
            governor.needs_worker = True
            governor.steer(None)
            self._obey(governor)
        return self.workers > 0

    def _obey(self, governor: Governor) -> None:
        self.workers, self.depth = governor.controller.workers, governor.controller.depth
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
            self._stop_hiring(governor, error)
        else:
            if (hired := self._crew.size - before) > 0:  # Ending one takes about as long again.
                governor.hire_seconds = 2 * (time.perf_counter() - started) / hired

    def _stop_hiring(self, governor: Governor, error: Exception) -> None:
        governor.cap = count = self._crew.size
        warnings.warn(f"going on with {count} workers: {error}", RuntimeWarning, stacklevel=2)
        governor.steer(self._crew.pool)
        self.workers, self.depth = governor.controller.workers, governor.controller.depth
        if not count:
            self._crew.dismiss()
            self._start_afresh()

    def _collect(self, *, wait: bool) -> bool:
        arrivals = self._crew.collect(wait=wait)
        for job, result in arrivals:
            if self.sent.get(job.position) is not job:  # From an epoch that was cut short.
                continue
            self.arrived[job.position] = result
            if result.batch is Nothing.ENDED:
                self._ended.add(self._owners.get(job.position, 0))
            elif (governor := self._governor) and result.cost:
                governor.record(result.cost)
                governor.needs_worker |= result.left_traces
        return bool(arrivals)

    def _await(self) -> int:
        started = quiet_since = time.perf_counter()
        warn_at, unblock_at = started + STALL_SECONDS, started + 1
        timeout, governor = self._plan.timeout, self._governor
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
            if governor and now >= governor.due:
                slow = now - quiet_since > max(1, 4 * governor.controller.recent.load)
                if blocked := slow and now >= unblock_at:
                    unblock_at = now + 1
                governor.steer(self._crew.pool, blocked=blocked)
                self._obey(governor)
                self.fill()
        self.waited_seconds += time.perf_counter() - started
        return position

    def _stall(self) -> str:
        awaited = next(job for job in self.sent.values() if job.position not in self.arrived)
        return self._crew.describe_stall(awaited)

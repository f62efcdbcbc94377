"""The workers of one iterator: hiring them, waiting for them, and what to do when one dies."""

import queue
import signal
import threading
import warnings
from collections import Counter

from feedrate.errors import RunError
from feedrate.loader import threadlimits
from feedrate.loader.device import attendant
from feedrate.loader.failures import name_exit, name_work
from feedrate.loader.jobs import Job, Result, Worker
from feedrate.loader.plan import Plan
from feedrate.loader.pool import Arrival, Death, Pool
from feedrate.loader.process import ProcessWorker
from feedrate.loader.thread import ThreadWorker
from feedrate.loader.worker import Role
from feedrate.tuning.stock.spawning import start_method

_POLL_SECONDS = 0.1
_KILLED = -getattr(signal, "SIGKILL", 9)
_MOST_FAILED_STARTS = 5
_MOST_DEATHS_A_BATCH = 8


class WorkerDied(RunError):
    """The epoch cannot go on."""


class Crew:
    def __init__(self) -> None:
        self.pool: Pool | None = None
        self.replaced = 0
        self._strikes: Counter[tuple[int, ...]] = Counter()
        self._hires: Counter[int] = Counter()
        self._failed_starts = 0

    def begin(self, plan: Plan, seed: int, most: int) -> None:
        self._plan, self._seed, self._most = plan, seed, most
        self.replaced = 0
        self._strikes.clear()
        self._hires.clear()
        if self.pool:
            self.pool.withdraw()

    @property
    def size(self) -> int:
        return len(self.pool.seats()) if self.pool else 0

    def staff(self, count: int) -> None:
        if self.pool is None:
            plan = self._plan
            self.pool = Pool(self._hire, attendant(plan.pin, plan.device), weigh=plan.auto)
            self.pool.share = 1 if plan.auto else plan.prefetch_factor
        self.pool.resize(count, self._most)

    def dismiss(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()

    def collect(self, *, wait: bool) -> list[Arrival]:
        """What has arrived, perhaps after a short wait."""
        arrivals: list[Arrival] = []
        while (pool := self.pool) and (wait or not pool.events.empty()):
            try:
                event = pool.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                for seat in pool.seats():
                    seat.worker.check()
                break
            if isinstance(event, Arrival):
                self._failed_starts = 0
                arrivals.append(event)
            else:
                arrivals += self._mourn(event, pool)
            wait = False
        return arrivals

    def describe_stall(self, awaited: Job) -> str:
        seats = self.pool.seats() if self.pool else []
        # If no worker has the batch yet, those that are in its way are to blame.
        for seat in sorted(
            seats, key=lambda seat: not any(job is awaited for job in list(seat.jobs))
        ):
            for job in list(seat.jobs)[:1]:
                work = name_work(self._plan.source, job, seat.worker.sample())
                return f"{seat.worker.name} is stuck at {work}:\n{seat.worker.stack()}"
        for seat in seats:
            if not seat.ready:
                return f"{seat.worker.name} has not finished starting:\n{seat.worker.stack()}"
        return "No worker has the batch."

    def _hire(self, number: int) -> Worker:
        plan = self._plan
        if plan.threads:
            return ThreadWorker(number, plan.source)
        threadlimits.libraries()
        self._hires[number] += 1
        role = Role(
            number,
            self._most,
            # One that takes another's place must not repeat its draws.
            self._seed + self._most * (self._hires[number] - 1 if plan.auto else 0),
            auto=plan.auto,
            scout=plan.auto and number == 0 and not plan.is_stream,
            dies_with_thread=threading.current_thread() is threading.main_thread()
            and start_method(plan.context) != "forkserver",
        )
        return ProcessWorker(plan.context, role, plan.source)

    def _mourn(self, death: Death, pool: Pool) -> list[Arrival]:
        """Have its jobs done again if that is safe. A job that kills again fails."""
        plan, jobs = self._plan, list(death.jobs)
        if death.cause:
            raise WorkerDied(f"lost contact with {death.name}: {death.cause}") from death.cause
        what = f"{death.name} exited unexpectedly, {name_exit(death.exit_code)}"
        if not death.was_ready:
            what += ", as it started"
            self._failed_starts += 1
        elif jobs:
            what += f", while loading {name_work(plan.source, jobs[0], death.sample)}"
        hint = " It may have run out of memory." if death.exit_code == _KILLED else ""
        if not plan.auto or plan.is_stream or self._failed_starts >= _MOST_FAILED_STARTS:
            raise WorkerDied(f"{what}.{hint}")
        failed = []
        if jobs and self._is_deadly(jobs[0], death):
            error = RunError(f"{what}. It has ended a worker before.{hint} Mend or remove it.")
            failed.append(Arrival(jobs.pop(0), Result(error=error)))
        for job in jobs:
            pool.submit(job)
        self.replaced += 1
        if not failed:
            warnings.warn(
                f"{what}. It is replaced, and no batch is lost.", RuntimeWarning, stacklevel=2
            )
        return failed

    def _is_deadly(self, job: Job, death: Death) -> bool:
        """SIGKILL mostly comes from outside, and may hit one slow sample twice by chance."""
        batch, sample = (job.run, job.position), (job.run, job.position, death.sample)
        self._strikes.update([batch, sample])
        allowed = 3 if death.exit_code == _KILLED else 1
        return self._strikes[sample] > allowed or self._strikes[batch] >= _MOST_DEATHS_A_BATCH

"""The workers of one iterator: hiring them, waiting for them, and what to do when one dies."""

import queue
import signal
import threading
import warnings
from collections import Counter

from feedrate.errors import RunError
from feedrate.loader.config import LoaderConfig
from feedrate.loader.device import make_pin_fn
from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.dispatcher import Completed, Dispatcher, WorkerExit
from feedrate.loader.workers.failures import name_exit, name_work
from feedrate.loader.workers.process import ProcessWorker
from feedrate.loader.workers.protocol import Job, Result, Worker
from feedrate.loader.workers.server import WorkerSpec
from feedrate.loader.workers.thread import ThreadWorker
from feedrate.measure.spawning import start_method

_POLL_SECONDS = 0.1
_KILLED = -getattr(signal, "SIGKILL", 9)
_MOST_FAILED_STARTS = 5
_MOST_DEATHS_A_BATCH = 8


class WorkerDied(RunError):
    """The epoch cannot go on."""


class WorkerPool:
    def __init__(self) -> None:
        self.pool: Dispatcher | None = None
        self.replaced = 0
        self._strikes: Counter[tuple[int, ...]] = Counter()
        self._hires: Counter[int] = Counter()
        self._failed_starts = 0

    def begin(self, config: LoaderConfig, seed: int, most: int) -> None:
        self._config, self._seed, self._most = config, seed, most
        self.replaced = 0
        self._strikes.clear()
        self._hires.clear()
        if self.pool:
            self.pool.cancel_waiting()

    @property
    def size(self) -> int:
        return len(self.pool.slots()) if self.pool else 0

    def staff(self, count: int) -> None:
        if self.pool is None:
            config = self._config
            self.pool = Dispatcher(
                self._start_worker,
                make_pin_fn(config.pin, config.device),
                measures_memory=config.auto,
            )
            self.pool.jobs_per_worker = 1 if config.auto else config.prefetch_factor
        self.pool.resize(count, self._most)

    def dismiss(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()

    def collect(self, *, wait: bool) -> list[Completed]:
        """What has arrived, perhaps after a short wait."""
        arrivals: list[Completed] = []
        while (pool := self.pool) and (wait or not pool.events.empty()):
            try:
                event = pool.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                for slot in pool.slots():
                    slot.worker.check()
                break
            if isinstance(event, Completed):
                self._failed_starts = 0
                arrivals.append(event)
            else:
                arrivals += self._mourn(event, pool)
            wait = False
        return arrivals

    def describe_stall(self, awaited: Job) -> str:
        slots = self.pool.slots() if self.pool else []
        # If no worker has the batch yet, those that are in its way are to blame.
        for slot in sorted(
            slots, key=lambda slot: not any(job is awaited for job in list(slot.jobs))
        ):
            for job in list(slot.jobs)[:1]:
                work = name_work(self._config.spec, job, slot.worker.sample())
                return f"{slot.worker.name} is stuck at {work}:\n{slot.worker.stack()}"
        for slot in slots:
            if not slot.ready:
                return f"{slot.worker.name} has not finished starting:\n{slot.worker.stack()}"
        return "No worker has the batch."

    def _start_worker(self, number: int) -> Worker:
        config = self._config
        if config.threads:
            return ThreadWorker(number, config.spec)
        threadlimits.libraries()
        self._hires[number] += 1
        role = WorkerSpec(
            number,
            self._most,
            # One that takes another's place must not repeat its draws.
            self._seed + self._most * (self._hires[number] - 1 if config.auto else 0),
            auto=config.auto,
            scout=config.auto and number == 0 and not config.is_stream,
            dies_with_thread=threading.current_thread() is threading.main_thread()
            and start_method(config.context) != "forkserver",
        )
        return ProcessWorker(config.context, role, config.spec)

    def _mourn(self, death: WorkerExit, pool: Dispatcher) -> list[Completed]:
        """Have its jobs done again if that is safe. A job that kills again fails."""
        config, jobs = self._config, list(death.jobs)
        if death.cause:
            raise WorkerDied(f"lost contact with {death.name}: {death.cause}") from death.cause
        what = f"{death.name} exited unexpectedly, {name_exit(death.exit_code)}"
        if not death.was_ready:
            what += ", as it started"
            self._failed_starts += 1
        elif jobs:
            what += f", while loading {name_work(config.spec, jobs[0], death.sample)}"
        hint = " It may have run out of memory." if death.exit_code == _KILLED else ""
        if not config.auto or config.is_stream or self._failed_starts >= _MOST_FAILED_STARTS:
            raise WorkerDied(f"{what}.{hint}")
        failed = []
        if jobs and self._is_deadly(jobs[0], death):
            error = RunError(f"{what}. It has ended a worker before.{hint} Mend or remove it.")
            failed.append(Completed(jobs.pop(0), Result(error=error)))
        for job in jobs:
            pool.submit(job)
        self.replaced += 1
        if not failed:
            warnings.warn(
                f"{what}. It is replaced, and no batch is lost.", RuntimeWarning, stacklevel=2
            )
        return failed

    def _is_deadly(self, job: Job, death: WorkerExit) -> bool:
        """SIGKILL mostly comes from outside, and may hit one slow sample twice by chance."""
        batch, sample = (job.run, job.position), (job.run, job.position, death.sample)
        self._strikes.update([batch, sample])
        allowed = 3 if death.exit_code == _KILLED else 1
        return self._strikes[sample] > allowed or self._strikes[batch] >= _MOST_DEATHS_A_BATCH

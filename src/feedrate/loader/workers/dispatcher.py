"""Hands jobs to workers, and queues their results.

Each worker has a thread here that waits for its results and gives it its next job, so work goes on
while the training loop runs a step. Only the loop's thread starts workers, and it alone reads
`events`. Nothing here refers to the iterator, so dropping that can close the pool.
"""

import heapq
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedrate.loader.fetch.naming import annotate
from feedrate.loader.interrupts import interrupts_deferred
from feedrate.loader.jobs import BatchJob, BatchResult
from feedrate.loader.workers.protocol import Worker

_GRACE_SECONDS = 2.0  # To finish the sample at hand, before a worker is killed.
_MEMORY_CPU_SHARE = 0.005  # The share of one CPU for reading all workers' memory.


class Completed(NamedTuple):
    job: BatchJob
    result: BatchResult


class WorkerExit(NamedTuple):
    """A worker has ended without being told to."""

    number: int
    name: str
    exit_code: int | None
    jobs: tuple[BatchJob, ...]
    sample: int
    was_ready: bool
    cause: Exception | None
    """The error in the main process, if the worker was not to blame."""


@dataclass
class WorkerSlot:
    """What the dispatcher tracks of one worker."""

    number: int
    worker: Worker
    started_at: float
    jobs: deque[BatchJob] = field(default_factory=deque)
    queued: deque[BatchJob] = field(default_factory=deque)
    """The jobs that are meant for this worker, until it is ready."""
    assigned: dict[int, Any] = field(default_factory=dict)
    """The keys of the batches that it reads ahead for, by position, until it has their jobs."""
    turn: int = -1
    """The ticket of its latest assignment. Workers take turns, to make neighbours at once."""
    ready: bool = False
    retiring: bool = False
    memory_bytes: int | None = None
    memory_due: float = 0.0

    @property
    def backlog(self) -> int:
        return len(self.jobs) + len(self.queued) + len(self.assigned)


class Dispatcher:
    def __init__(
        self,
        start_worker: Callable[[int], Worker],
        make_pin_fn: Callable[[], Callable[[BatchResult], None]],
        measures_memory: bool,
    ) -> None:
        """Each worker's receiver thread calls `make_pin_fn`, and applies that to its results."""
        self.events: queue.SimpleQueue[Completed | WorkerExit] = queue.SimpleQueue()
        self._jobs_per_worker = 1
        self.ready_seconds = 0.0
        """How long the latest worker took to start."""
        self.handovers: deque[float] = deque([0.0], maxlen=15)
        """The CPU time of this process for each of the latest results."""
        self._start_worker, self._make_pin_fn = start_worker, make_pin_fn
        self._measures_memory = measures_memory
        self._lock = threading.RLock()
        self._slots: dict[int, WorkerSlot] = {}
        self._threads: list[threading.Thread] = []
        self._waiting: list[tuple[int, int, BatchJob]] = []
        self._tickets = itertools.count()

    def slots(self) -> list[WorkerSlot]:
        with self._lock:
            return list(self._slots.values())

    def resize(self, count: int, most: int) -> None:
        """Start or retire workers, numbered under `most`. One that retires first ends its jobs."""
        with self._lock:
            staying = [slot for slot in self._slots.values() if not slot.retiring]
            for slot in self._slots.values():
                if slot.retiring and slot.backlog and len(staying) < count:  # Not yet told to stop.
                    slot.retiring = False
                    staying.append(slot)
                    self._dispatch()
            for slot in sorted(staying, key=lambda slot: slot.number)[count:]:
                slot.retiring = True
                if not slot.backlog:
                    slot.worker.stop()
            # One that is retiring still has its memory, so it counts.
            missing = max(0, count - len(self._slots))
            numbers = [number for number in range(most) if number not in self._slots][:missing]
        for number in numbers:
            with interrupts_deferred():  # Or we could lose track of the process.
                started_at = time.perf_counter()
                slot = WorkerSlot(number, self._start_worker(number), started_at)
                thread = threading.Thread(target=self._serve, args=(slot,), daemon=True)
                thread.name = f"feedrate worker {number}"
                with self._lock:
                    self._slots[number] = slot
                    self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()

    def submit(self, job: BatchJob) -> None:
        """Send a job to the worker that it names or was assigned to, or else to a free one."""
        number = job.worker
        with self._lock:
            for each in self._slots.values():
                if job.position in each.assigned:
                    number = each.number
                    del each.assigned[job.position]
            if number is None:
                heapq.heappush(self._waiting, (job.position, next(self._tickets), job))
                self._dispatch()
            elif slot := self._slots.get(number):  # Otherwise its death is among the events.
                if slot.ready:
                    self._send(slot, job)
                else:
                    slot.queued.append(job)

    def assign(self, position: int, keys: Any, number: int | None = None) -> None:
        """Tell a worker of a job that will be its own, so that it can read ahead."""
        with self._lock:
            slots = [
                slot
                for slot in self._slots.values()
                if not slot.retiring and number in (None, slot.number)
            ]
            if slot := min(slots, key=lambda slot: (not slot.ready, slot.turn), default=None):
                slot.assigned[position], slot.turn = keys, next(self._tickets)
                if slot.ready:
                    slot.worker.read_ahead(keys)

    def cancel_waiting(self) -> None:
        """Drop the jobs that no worker has yet."""
        with self._lock:
            self._waiting.clear()
            for slot in self._slots.values():
                had_assigned, slot.assigned = bool(slot.assigned), {}
                if had_assigned and slot.retiring and not slot.backlog:
                    slot.worker.stop()

    def set_jobs_per_worker(self, count: int) -> None:
        """Set how many a worker holds at once, of the jobs that any worker may do."""
        self._jobs_per_worker = count

    def close(self, *, grace: bool) -> None:
        """End all workers. With `grace`, each may finish its current sample and exit by itself."""
        with interrupts_deferred():
            with self._lock:
                self._waiting.clear()
                slots, threads = self.slots(), self._threads
                for slot in slots:
                    slot.retiring = True
                    (slot.worker.stop if slot.ready and grace else slot.worker.kill)()
            # The garbage collector may call this in one of our threads, which may hold the lock.
            if threading.current_thread() not in threads:
                _join(threads, _GRACE_SECONDS)
            for slot in self.slots():
                slot.worker.kill()
            if threading.current_thread() not in threads:
                _join(threads, _GRACE_SECONDS)

    def _dispatch(self) -> None:
        while self._waiting:
            open_slots = (slot for slot in self._slots.values() if slot.ready and not slot.retiring)
            slot = min(open_slots, key=lambda slot: len(slot.jobs), default=None)
            if slot is None or len(slot.jobs) >= self._jobs_per_worker:
                return
            self._send(slot, heapq.heappop(self._waiting)[2])

    def _send(self, slot: WorkerSlot, job: BatchJob) -> None:
        try:
            slot.worker.send(job)
        except Exception as error:
            annotate(error, "while sending the sampler's keys to a worker.")
            self.events.put(Completed(job, BatchResult(error=error)))
        else:
            slot.jobs.append(job)

    def _serve(self, slot: WorkerSlot) -> None:
        cause = None
        try:
            finish = self._make_pin_fn()
            if slot.worker.await_ready():
                self._mark_ready(slot)
                while self._receive_one(slot, finish):
                    pass
        except Exception as error:
            cause = error
            slot.worker.kill()
        code = slot.worker.exit_code()
        with self._lock:
            del self._slots[slot.number]
            if slot.jobs or slot.queued or not slot.retiring:
                jobs, sample = (*slot.jobs, *slot.queued), slot.worker.sample()
                who = slot.number, slot.worker.name
                self.events.put(WorkerExit(*who, code, jobs, sample, slot.ready, cause))

    def _mark_ready(self, slot: WorkerSlot) -> None:
        with self._lock:
            slot.ready, self.ready_seconds = True, time.perf_counter() - slot.started_at
            if slot.assigned:
                for keys in (*(job.keys for job in slot.queued), *slot.assigned.values()):
                    slot.worker.read_ahead(keys)
            while slot.queued:
                self._send(slot, slot.queued.popleft())
            self._dispatch()

    def _receive_one(self, slot: WorkerSlot, finish: Callable[[BatchResult], None]) -> bool:
        cpu = time.thread_time()
        if (result := slot.worker.receive()) is None:
            return False
        with self._lock:
            job = slot.jobs.popleft()
            if slot.retiring and not slot.backlog:
                slot.worker.stop()
            self._dispatch()
        self.handovers.append(time.thread_time() - cpu)
        result.worker = slot.number
        finish(result)
        self.events.put(Completed(job, result))
        del result
        if self._measures_memory and time.monotonic() >= slot.memory_due:
            cpu = time.thread_time()
            slot.memory_bytes = slot.worker.memory_bytes()
            pause = (time.thread_time() - cpu) * len(self._slots) / _MEMORY_CPU_SHARE
            slot.memory_due = time.monotonic() + max(0.5, pause)
        return True


def _join(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))

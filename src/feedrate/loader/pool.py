"""Workers and their jobs.

Each worker has a thread here that waits for its results and gives it its next job, so work goes on
while the caller is busy with a step. Only the caller's thread starts workers, and it alone reads
`events`. Nothing here refers to the iterator, so dropping that can close the pool.
"""

import contextlib
import heapq
import itertools
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedrate.loader.failures import annotate
from feedrate.loader.jobs import Job, Result, Worker

_GRACE_SECONDS = 2.0  # To finish the sample at hand, before a worker is killed.
_WEIGHING_DUTY = 0.005  # The share of one CPU for reading all workers' memory.


class Arrival(NamedTuple):
    job: Job
    result: Result


class Death(NamedTuple):
    name: str
    exit_code: int | None
    jobs: tuple[Job, ...]
    sample: int
    was_ready: bool
    cause: Exception | None
    """What went wrong on our side, if the worker was not to blame."""


@dataclass
class Seat:
    number: int
    worker: Worker
    started_at: float
    jobs: deque[Job] = field(default_factory=deque)
    held_back: deque[Job] = field(default_factory=deque)
    """Its own jobs, until it is ready."""
    promised: dict[int, Any] = field(default_factory=dict)
    """The keys of the batches that it reads ahead for, by position, until it has their jobs."""
    turn: int = -1
    """Of its latest promise. They go round, since only neighbouring batches are made at once."""
    ready: bool = False
    leaving: bool = False
    memory_bytes: int | None = None
    weighing_due: float = 0.0

    @property
    def backlog(self) -> int:
        return len(self.jobs) + len(self.held_back) + len(self.promised)


class Pool:
    def __init__(
        self,
        hire: Callable[[int], Worker],
        attend: Callable[[], Callable[[Result], None]],
        weigh: bool,
    ) -> None:
        """`attend` is called in each worker's thread, and gives what to do there with a result."""
        self.events: queue.SimpleQueue[Arrival | Death] = queue.SimpleQueue()
        self.share = 1
        """The jobs that a worker holds at once, of those that are for any worker."""
        self.ready_seconds = 0.0
        """How long the latest worker took to start."""
        self.handovers: deque[float] = deque([0.0], maxlen=15)
        """The CPU time of this process for each of the latest results."""
        self._hire, self._attend, self._weigh = hire, attend, weigh
        self._lock = threading.RLock()
        self._seats: dict[int, Seat] = {}
        self._threads: list[threading.Thread] = []
        self._waiting: list[tuple[int, int, Job]] = []
        self._tickets = itertools.count()
        self._owner = os.getpid()

    def seats(self) -> list[Seat]:
        with self._lock:
            return list(self._seats.values())

    def resize(self, count: int, most: int) -> None:
        """Numbers stay under `most`. A worker that is let go first finishes its jobs."""
        with self._lock:
            staying = [seat for seat in self._seats.values() if not seat.leaving]
            for seat in self._seats.values():
                if seat.leaving and seat.backlog and len(staying) < count:  # Not yet told to stop.
                    seat.leaving = False
                    staying.append(seat)
                    self._dispatch()
            for seat in sorted(staying, key=lambda seat: seat.number)[count:]:
                seat.leaving = True
                if not seat.backlog:
                    seat.worker.stop()
            # One that is leaving still has its memory, so it counts.
            missing = max(0, count - len(self._seats))
            numbers = [number for number in range(most) if number not in self._seats][:missing]
        for number in numbers:
            with _interrupts_deferred():
                started_at = time.perf_counter()
                seat = Seat(number, self._hire(number), started_at)
                thread = threading.Thread(target=self._serve, args=(seat,), daemon=True)
                thread.name = f"feedrate worker {number}"
                with self._lock:
                    self._seats[number] = seat
                    self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()

    def submit(self, job: Job, number: int | None = None) -> None:
        """To one worker; or to the one that it was promised to, or the next that is free."""
        with self._lock:
            for each in self._seats.values():
                if job.position in each.promised:
                    number = each.number
                    del each.promised[job.position]
            if number is None:
                heapq.heappush(self._waiting, (job.position, next(self._tickets), job))
                self._dispatch()
            elif seat := self._seats.get(number):  # Otherwise its death is among the events.
                if seat.ready:
                    self._send(seat, job)
                else:
                    seat.held_back.append(job)

    def promise(self, position: int, keys: Any, number: int | None = None) -> None:
        """Tell a worker of a job that will be its own, so that it can read ahead."""
        with self._lock:
            seats = [
                seat
                for seat in self._seats.values()
                if not seat.leaving and number in (None, seat.number)
            ]
            if seat := min(seats, key=lambda seat: (not seat.ready, seat.turn), default=None):
                seat.promised[position], seat.turn = keys, next(self._tickets)
                if seat.ready:
                    seat.worker.expect(keys)

    def withdraw(self) -> None:
        """Drop the jobs that no worker has yet."""
        with self._lock:
            self._waiting.clear()
            for seat in self._seats.values():
                had_promises, seat.promised = bool(seat.promised), {}
                if had_promises and seat.leaving and not seat.backlog:
                    seat.worker.stop()

    def close(self) -> None:
        if os.getpid() != self._owner:  # A fork has inherited us.
            return
        with _interrupts_deferred():
            with self._lock:
                self._waiting.clear()
                seats, threads = self.seats(), self._threads
                for seat in seats:
                    seat.leaving = True
                    (seat.worker.stop if seat.ready else seat.worker.kill)()
            # The garbage collector may call this in one of our threads, which may hold the lock.
            if threading.current_thread() not in threads:
                _join(threads, _GRACE_SECONDS)
            for seat in self.seats():
                seat.worker.kill()
            if threading.current_thread() not in threads:
                _join(threads, _GRACE_SECONDS)

    def _dispatch(self) -> None:
        while self._waiting:
            open_seats = (seat for seat in self._seats.values() if seat.ready and not seat.leaving)
            seat = min(open_seats, key=lambda seat: len(seat.jobs), default=None)
            if seat is None or len(seat.jobs) >= self.share:
                return
            self._send(seat, heapq.heappop(self._waiting)[2])

    def _send(self, seat: Seat, job: Job) -> None:
        try:
            seat.worker.send(job)
        except Exception as error:
            annotate(error, "while sending the sampler's keys to a worker.")
            self.events.put(Arrival(job, Result(error=error)))
        else:
            seat.jobs.append(job)

    def _serve(self, seat: Seat) -> None:
        cause = None
        try:
            finish = self._attend()
            if seat.worker.await_ready():
                self._welcome(seat)
                while self._pass_on(seat, finish):
                    pass
        except Exception as error:
            cause = error
            seat.worker.kill()
        code = seat.worker.exit_code()
        with self._lock:
            del self._seats[seat.number]
            if seat.jobs or seat.held_back or not seat.leaving:
                jobs, sample = (*seat.jobs, *seat.held_back), seat.worker.sample()
                self.events.put(Death(seat.worker.name, code, jobs, sample, seat.ready, cause))

    def _welcome(self, seat: Seat) -> None:
        with self._lock:
            seat.ready, self.ready_seconds = True, time.perf_counter() - seat.started_at
            if seat.promised:
                for keys in (*(job.keys for job in seat.held_back), *seat.promised.values()):
                    seat.worker.expect(keys)
            while seat.held_back:
                self._send(seat, seat.held_back.popleft())
            self._dispatch()

    def _pass_on(self, seat: Seat, finish: Callable[[Result], None]) -> bool:
        cpu = time.thread_time()
        if (result := seat.worker.receive()) is None:
            return False
        with self._lock:
            job = seat.jobs.popleft()
            if seat.leaving and not seat.backlog:
                seat.worker.stop()
            self._dispatch()
        self.handovers.append(time.thread_time() - cpu)
        finish(result)
        self.events.put(Arrival(job, result))
        del result
        if self._weigh and time.monotonic() >= seat.weighing_due:
            cpu = time.thread_time()
            seat.memory_bytes = seat.worker.memory_bytes()
            pause = (time.thread_time() - cpu) * len(self._seats) / _WEIGHING_DUTY
            seat.weighing_due = time.monotonic() + max(0.5, pause)
        return True


def _join(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C in the middle of starting or ending a process would lose track of it."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if caught:
            usual(*caught[0])

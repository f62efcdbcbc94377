"""Runs a store's requests on threads, retries failures, and adapts how many are in flight."""

import errno
import itertools
import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from feedrate.errors import Outage
from feedrate.storage.per_process import per_process
from feedrate.storage.stores.base import TransientError
from feedrate.storage.traffic import TrafficCounters
from feedrate.units import format_count, format_seconds

Value = TypeVar("Value")
Item = TypeVar("Item")
_QueuedCall = Callable[[], None]

_MIN_BACKOFF, _MAX_BACKOFF = 0.05, 2.0
_FIRST_CONTACT_SECONDS = 3  # A store that has never answered is most likely a typo.
_NOTICEABLE_PAUSE = 10  # Training seems to hang, so the reason is logged.
_IDLE_SECONDS = 2.0
_INITIAL_LIMIT, _MIN_LIMIT_WHEN_SLOW = 64, 8
_CONGESTION_FACTOR, _SLACK_SECONDS = (
    3,
    0.05,
)  # Latency past this multiple means a full link.
_PERIOD_SECONDS = 10
_jitter = random.SystemRandom()  # The global generator is the user's.


class _Pause(NamedTuple):
    until: float
    reason: str


class RequestPool:
    """The threads and the retry policy for one store. Each process has its own threads."""

    def __init__(
        self, counters: TrafficCounters, max_requests: int, retry_for: float, timeout: float
    ) -> None:
        self._counters, self._max_requests = counters, max_requests
        self._retry_for, self._timeout = retry_for, timeout
        self._has_answered = False

    def make(self, request: Callable[[], Value]) -> Value:
        """Make a request in this thread, retrying on `TransientError` for up to `retry_for`.

        That time counts from the start of an outage, so all waiting requests give up together.
        """
        pool, started = self._pool(), time.monotonic()
        for attempt in itertools.count(1):
            self._wait_for_retry_after(pool, started)
            began = time.monotonic()
            self._counters.add(requests=1, retries=attempt > 1)
            try:
                value = request()
            except TransientError as failure:
                self._has_answered |= failure.retry_after > 0
                since = pool.record_failure(began, failure, self._timeout + 2 * _MAX_BACKOFF)
                waited = time.monotonic() - min(started, since)
                never_answered = not self._has_answered and waited >= _FIRST_CONTACT_SECONDS
                if never_answered or waited >= self._retry_for:
                    spent = f"{format_count(attempt, 'attempt')} and {format_seconds(waited)}"
                    raise Outage(errno.EIO, f"{failure}, after {spent}") from None
                longest = min(_MIN_BACKOFF * 2 ** min(attempt - 1, 10), _MAX_BACKOFF)
                time.sleep(_jitter.uniform(0, longest))
            else:
                self._has_answered = True
                pool.record_success(began)
                return value
        raise AssertionError

    def start(self, tasks: Iterable[_QueuedCall], *, urgent: bool) -> None:
        """Queue tasks for the threads, at the front if `urgent`. A task must not raise."""
        self._pool().add(list(tasks), urgent)

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """Call a function on each item concurrently, and return the results in order."""

        def task_for(item: Item, future: Future[Value]) -> _QueuedCall:
            return lambda: resolve(future, lambda: function(item))

        pairs = [(item, Future[Value]()) for item in items]
        self.start(itertools.starmap(task_for, pairs), urgent=False)
        try:
            return [future.result() for _, future in pairs]
        finally:
            for _, future in pairs:
                future.cancel()

    def _wait_for_retry_after(self, pool: "_ThreadPool", started: float) -> None:
        """Wait out any Retry-After, which holds back all of this process's requests."""
        while (now := time.monotonic()) < (pause := pool.pause).until:
            left = pause.until - now
            if max(left, now - started) > self._retry_for:
                asked = f"and asks for a pause of {format_seconds(left)}"
                raise Outage(errno.EIO, f"{pause.reason}, {asked}. To wait, raise retry_for")
            time.sleep(left + _jitter.uniform(0, _MIN_BACKOFF))

    def _pool(self) -> "_ThreadPool":
        return per_process(self, "pool", lambda: _ThreadPool(ConcurrencyLimit(self._max_requests)))


def resolve(future: Future[Value], work: Callable[[], Value]) -> None:
    """Do `work` and put its outcome in `future`, unless that has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            value = work()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(value)


class ConcurrencyLimit:
    """How many requests to keep in flight.

    The limit rises while requests are queued, and falls when latency grows or the store throttles.
    """

    def __init__(self, max_requests: int) -> None:
        self._max_requests, self._size = max_requests, float(min(_INITIAL_LIMIT, max_requests))
        self._mean_latency = 0.0
        self._min_latencies = [
            math.inf,
            math.inf,
        ]  # In this period, and in the one before.
        self._period = 0

    @property
    def size(self) -> int:
        return int(self._size)

    def record_success(self, seconds: float, now: float, *, backlog: bool) -> None:
        if (period := int(now // _PERIOD_SECONDS)) != self._period:
            self._min_latencies, self._period = [math.inf, self._min_latencies[0]], period
        self._min_latencies[0] = min(self._min_latencies[0], seconds)
        self._mean_latency += (seconds - self._mean_latency) / 16
        if self._mean_latency > _CONGESTION_FACTOR * min(self._min_latencies) + _SLACK_SECONDS:
            # More would only hold up the batch that is due first.
            self._size -= 0.25 * (self._size > _MIN_LIMIT_WHEN_SLOW + 0.25)
        elif backlog:
            self._size = min(self._size + 0.5, self._max_requests)

    def record_throttling(self) -> None:
        """Lower the limit by nine successes' worth, so it shrinks once a tenth are throttled."""
        self._size = max(self._size - 4.5, 1)


class _ThreadPool:
    """One process's threads. They end when idle, so that a later fork finds none."""

    def __init__(self, limit: ConcurrencyLimit) -> None:
        self._limit, self._tasks = limit, deque[_QueuedCall]()
        self._changed = threading.Condition()
        self._threads = self._idle = 0
        self._outage: tuple[float, float] | None = None
        """The times of the first and the latest failure since the last success."""
        self.pause = _Pause(-math.inf, "")

    def add(self, tasks: list[_QueuedCall], urgent: bool) -> None:
        with self._changed:
            if urgent:
                self._tasks.extendleft(reversed(tasks))
            else:
                self._tasks.extend(tasks)
            self._changed.notify(len(tasks))
        self._add_thread()

    def record_success(self, began: float) -> None:
        now = time.monotonic()
        with self._changed:
            self._outage = None
            self._limit.record_success(now - began, now, backlog=bool(self._tasks))

    def record_failure(self, began: float, failure: TransientError, longest_gap: float) -> float:
        """Record a failure, and return the time at which the outage began."""
        with self._changed:
            resume_at = time.monotonic() + failure.retry_after
            if failure.retry_after >= _NOTICEABLE_PAUSE and self.pause.until < began:
                pause = format_seconds(failure.retry_after)
                logging.getLogger("feedrate").warning(
                    "%s, and asks for a pause of %s.", failure, pause
                )
            if failure.retry_after:
                self.pause = max(self.pause, _Pause(resume_at, str(failure)))
            if failure.throttled:
                self._limit.record_throttling()
            first, latest = self._outage or (began, began)
            self._outage = (first if began - latest < longest_gap else began, resume_at)
            return self._outage[0]

    def _add_thread(self) -> None:
        """Start at most one thread, which starts the next, so that the caller is not held up."""
        with self._changed:
            if len(self._tasks) <= self._idle or self._threads >= self._limit.size:
                return
            self._threads += 1
        try:
            threading.Thread(target=self._work, name="feedrate request", daemon=True).start()
        except RuntimeError:  # The system allows no more.
            with self._changed:
                self._threads -= 1
                if not self._threads:
                    raise

    def _work(self) -> None:
        while task := self._next():
            self._add_thread()
            task()
            del task

    def _next(self) -> _QueuedCall | None:
        with self._changed:
            if self._threads <= self._limit.size:
                self._idle += 1
                self._changed.wait_for(lambda: self._tasks, _IDLE_SECONDS)
                self._idle -= 1
                if self._tasks:
                    return self._tasks.popleft()
            self._threads -= 1
            return None

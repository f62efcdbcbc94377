"""Makes requests side by side and in the order given, and repeats those that fail."""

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
from feedrate.storage.counters import Counters
from feedrate.storage.process import own
from feedrate.storage.stores.base import TransientError
from feedrate.storage.window import Window
from feedrate.units import format_count, format_seconds

Value = TypeVar("Value")
Item = TypeVar("Item")
Task = Callable[[], None]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_FIRST_CONTACT_SECONDS = 3  # A store that has never answered is most likely a typing error.
_NOTICEABLE_PAUSE = 10  # Training seems to hang, so the reason is logged.
_IDLE_SECONDS = 2.0
_jitter = random.SystemRandom()  # The global generator is the user's.


class _Pause(NamedTuple):
    until: float
    reason: str


class Requests:
    def __init__(self, counters: Counters, most: int, retry_for: float, timeout: float) -> None:
        self._counters, self._most = counters, most
        self._retry_for, self._timeout = retry_for, timeout
        self._answered = False

    def make(self, request: Callable[[], Value]) -> Value:
        """In this thread. In an outage all give up together, however long each has waited."""
        pool, started = self._pool(), time.monotonic()
        for tries in itertools.count(1):
            self._wait_as_asked(pool, started)
            began = time.monotonic()
            self._counters.add(requests=1, retries=tries > 1)
            try:
                value = request()
            except TransientError as failure:
                self._answered |= failure.retry_after > 0
                since = pool.failed(began, failure, self._timeout + 2 * _LONGEST_PAUSE)
                waited = time.monotonic() - min(started, since)
                is_unknown = not self._answered and waited >= _FIRST_CONTACT_SECONDS
                if is_unknown or waited >= self._retry_for:
                    spent = f"{format_count(tries, 'attempt')} and {format_seconds(waited)}"
                    raise Outage(errno.EIO, f"{failure}, after {spent}") from None
                longest = min(_FIRST_PAUSE * 2 ** min(tries - 1, 10), _LONGEST_PAUSE)
                time.sleep(_jitter.uniform(0, longest))
            else:
                self._answered = True
                pool.answered(began)
                return value
        raise AssertionError

    def start(self, tasks: Iterable[Task], *, urgent: bool) -> None:
        """A task must raise nothing."""
        self._pool().add(list(tasks), urgent)

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        def task_for(item: Item, future: Future[Value]) -> Task:
            return lambda: resolve(future, lambda: function(item))

        pairs = [(item, Future[Value]()) for item in items]
        self.start(itertools.starmap(task_for, pairs), urgent=False)
        try:
            return [future.result() for _, future in pairs]
        finally:
            for _, future in pairs:
                future.cancel()

    def _wait_as_asked(self, pool: "_ThreadPool", started: float) -> None:
        """One reply's Retry-After holds back every request of this process to the store."""
        while (now := time.monotonic()) < (pause := pool.pause).until:
            left = pause.until - now
            if max(left, now - started) > self._retry_for:
                asked = f"and asks for a pause of {format_seconds(left)}"
                raise Outage(errno.EIO, f"{pause.reason}, {asked}. To wait, raise retry_for")
            time.sleep(left + _jitter.uniform(0, _FIRST_PAUSE))

    def _pool(self) -> "_ThreadPool":
        return own(self, "pool", lambda: _ThreadPool(Window(self._most)))


def resolve(future: Future[Value], work: Callable[[], Value]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            value = work()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(value)


class _ThreadPool:
    """One process's threads. They end when idle, so a later fork finds none."""

    def __init__(self, window: Window) -> None:
        self._window, self._tasks = window, deque[Task]()
        self._changed = threading.Condition()
        self._threads = self._idle = 0
        self._outage: tuple[float, float] | None = None
        """The first and the latest failure since a request last went well."""
        self.pause = _Pause(-math.inf, "")

    def add(self, tasks: list[Task], urgent: bool) -> None:
        with self._changed:
            if urgent:
                self._tasks.extendleft(reversed(tasks))
            else:
                self._tasks.extend(tasks)
            self._changed.notify(len(tasks))
        self._add_thread()

    def answered(self, began: float) -> None:
        now = time.monotonic()
        with self._changed:
            self._outage = None
            self._window.answered(now - began, now, backlog=bool(self._tasks))

    def failed(self, began: float, failure: TransientError, longest_gap: float) -> float:
        """When the outage began."""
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
                self._window.throttled()
            first, latest = self._outage or (began, began)
            self._outage = (first if began - latest < longest_gap else began, resume_at)
            return self._outage[0]

    def _add_thread(self) -> None:
        """Add only one, which adds the next, so that the caller is not held up."""
        with self._changed:
            if len(self._tasks) <= self._idle or self._threads >= self._window.size:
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

    def _next(self) -> Task | None:
        with self._changed:
            if self._threads <= self._window.size:
                self._idle += 1
                self._changed.wait_for(lambda: self._tasks, _IDLE_SECONDS)
                self._idle -= 1
                if self._tasks:
                    return self._tasks.popleft()
            self._threads -= 1
            return None

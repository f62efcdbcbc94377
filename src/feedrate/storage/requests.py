"""Makes requests side by side and in the order given, and repeats those that fail."""

import errno
import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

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
_IDLE_SECONDS = 2.0
_jitter = random.SystemRandom()  # The global generator is the user's.


class Requests:
    def __init__(self, counters: Counters, most: int, patience: float, timeout: float) -> None:
        self._counters, self._most = counters, most
        self._patience, self._timeout = patience, timeout
        self._answered = False

    def make(self, request: Callable[[], Value]) -> Value:
        """In this thread. In an outage all give up together, however long each has waited."""
        crew, started = self._crew(), time.monotonic()
        for tries in itertools.count(1):
            began = time.monotonic()
            self._counters.add(requests=1, retries=tries > 1)
            try:
                value = request()
            except TransientError as failure:
                since = crew.failed(began, failure.throttled, self._timeout + 2 * _LONGEST_PAUSE)
                waited, patience = time.monotonic() - min(started, since), self._patience
                if waited >= (
                    patience if self._answered else min(patience, _FIRST_CONTACT_SECONDS)
                ):
                    spent = f"{format_count(tries, 'attempt')} and {format_seconds(waited)}"
                    raise Outage(errno.EIO, f"{failure}, after {spent}") from None
                longest = min(_FIRST_PAUSE * 2 ** min(tries - 1, 10), _LONGEST_PAUSE)
                time.sleep(_jitter.uniform(0, longest))
            else:
                self._answered = True
                crew.answered(began)
                return value
        raise AssertionError

    def start(self, tasks: Iterable[Task], *, urgent: bool) -> None:
        """A task must raise nothing."""
        self._crew().add(list(tasks), urgent)

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        def task_for(item: Item, future: Future[Value]) -> Task:
            return lambda: settle(future, lambda: function(item))

        pairs = [(item, Future[Value]()) for item in items]
        self.start(itertools.starmap(task_for, pairs), urgent=False)
        try:
            return [future.result() for _, future in pairs]
        finally:
            for _, future in pairs:
                future.cancel()

    def _crew(self) -> "_Crew":
        return own(self, "crew", lambda: _Crew(Window(self._most)))


def settle(future: Future[Value], work: Callable[[], Value]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            value = work()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(value)


class _Crew:
    """One process's threads. They end when idle, so a later fork finds none."""

    def __init__(self, window: Window) -> None:
        self._window, self._tasks = window, deque[Task]()
        self._changed = threading.Condition()
        self._threads = self._idle = 0
        self._outage: tuple[float, float] | None = None
        """The first and the latest failure since a request last went well."""

    def add(self, tasks: list[Task], urgent: bool) -> None:
        with self._changed:
            if urgent:
                self._tasks.extendleft(reversed(tasks))
            else:
                self._tasks.extend(tasks)
            self._changed.notify(len(tasks))
        self._hire()

    def answered(self, began: float) -> None:
        now = time.monotonic()
        with self._changed:
            self._outage = None
            self._window.answered(now - began, now, backlog=bool(self._tasks))

    def failed(self, began: float, throttled: bool, longest_gap: float) -> float:
        """When the outage began."""
        with self._changed:
            if throttled:
                self._window.throttled()
            first, latest = self._outage or (began, began)
            self._outage = (first if began - latest < longest_gap else began, time.monotonic())
            return self._outage[0]

    def _hire(self) -> None:
        """Only one, which hires the next, so that the caller is not held up."""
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
            self._hire()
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

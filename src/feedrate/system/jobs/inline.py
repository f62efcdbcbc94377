"""Runs a job in this process, under the same limits as a supervised one.

This is for a user's own step, for a process that has started CUDA, and for systems without a safe
fork. A thread watches, and a signal breaks the job off. A crash of a worker is survived; a crash of
this process cannot be.
"""

import _thread
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.plain_data import to_data
from feedrate.system.processes import (
    PROCESS_GONE,
    end_processes,
    is_forkserver,
    is_resource_tracker,
    process_tree,
)
from feedrate.system.watchdog import Watchdog

_BREAK = signal.SIGTERM if sys.platform == "win32" else signal.SIGUSR2


class _JobInterrupted(BaseException):
    """Not an `Exception`, so that a dataset which swallows errors lets it through."""


def run_inline(
    job: Callable[[], object], limits: JobLimits, *, only_workers: bool = False
) -> Outcome:
    """Run a job here. If it fails, the processes that it started are ended.

    `only_workers` spares those that `multiprocessing` did not start, such as a step's own helpers.
    """
    monitor = _Monitor(limits, only_workers)
    with _handling(_BREAK, monitor.interrupt), contextlib.ExitStack() as afterwards:
        try:
            with monitor:
                value = job()
            return Outcome(to_data(value), peak_memory_bytes=monitor.watchdog.peak_bytes)
        except BaseException as error:
            if sys.platform != "win32":
                # torch answers a worker's death with an exception, wherever we happen to be. Keep
                # it quiet until the loader, which the traceback still holds, has been collected.
                afterwards.enter_context(_handling(signal.SIGCHLD, signal.SIG_DFL))
            afterwards.callback(gc.collect)
            monitor.end_workers()
            if not isinstance(error, Exception | _JobInterrupted):
                raise
            return monitor.failure or Outcome.of_error(error)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Postpone the interruption of the running job until the end of this block."""
    if sys.platform == "win32":
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {_BREAK})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class _Monitor:
    def __init__(self, limits: JobLimits, only_workers: bool) -> None:
        self._only_workers = only_workers
        self.failure: Outcome | None = None
        self._limits = limits
        self._older = set(process_tree(os.getpid()))
        self.watchdog = Watchdog(
            lambda: [psutil.Process(), *self._started()], limits.max_memory_bytes
        )
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def end_workers(self) -> None:
        workers = [
            p
            for child in multiprocessing.active_children()
            if child.pid
            for p in process_tree(child.pid)
        ]
        end_processes(p for p in self._started() if p in workers or not self._only_workers)

    def _started(self) -> list[psutil.Process]:
        """The processes that the job started, less the helpers that multiprocessing keeps."""
        found = []
        for process in set(process_tree(os.getpid())) - self._older:
            with contextlib.suppress(*PROCESS_GONE):
                helper = is_resource_tracker(process) or is_forkserver(process)
                if not (helper and process.ppid() == os.getpid()):
                    found.append(process)
        return found

    def interrupt(self, *_: object) -> None:
        if self.failure and not self._done.is_set():
            raise _JobInterrupted

    def _watch(self) -> None:
        deadline = time.monotonic() + self._limits.timeout_seconds
        while not self.failure:
            if self._done.wait(self.watchdog.pause_seconds):
                return
            if overflow := self.watchdog.check():
                self.failure = Outcome(None, "memory-limit", overflow, self.watchdog.peak_bytes)
            elif time.monotonic() > deadline:
                self.failure = Outcome.of_timeout(self._limits)
        while True:
            self._break_off()
            if self._done.wait(1):  # The signal may have landed in a finaliser, which drops it.
                return

    def _break_off(self) -> None:
        if not self._on_main_thread:  # Signals reach only that one. Dead workers are noticed too.
            self.end_workers()
        elif sys.platform == "win32":
            _thread.interrupt_main(_BREAK)
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, _BREAK)


@contextlib.contextmanager
def _handling(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

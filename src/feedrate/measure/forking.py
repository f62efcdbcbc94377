"""Forking a process that has used OpenMP.

After a fork, GNU OpenMP waits for ever on the threads that did not come along.
"""

import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from threadpoolctl import ThreadpoolController


def can_stop_openmp_threads() -> bool:
    """The old libgomp that comes with torch 2.6 has no call for it."""
    return all(_pauses())


def stop_openmp_threads() -> None:
    """They start again by themselves when they are next needed, here and in a child."""
    for pause in filter(None, _pauses()):
        pause(1)


def fork(in_child: Callable[[], None]) -> int:
    """Gives the child's id. `in_child` must not return."""

    child: Future[int] = Future()

    def start() -> None:
        try:
            if (pid := os.fork()) == 0:
                in_child()
            child.set_result(pid)
        except Exception as error:
            child.set_exception(error)

    stop_openmp_threads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A DataLoader forks just the same.
        if can_stop_openmp_threads():
            start()
        else:
            # OpenMP's threads belong to the one that used them. An executor's thread would not do:
            # the child's own children would try to join it as they exit, and fail.
            threading.Thread(target=start).start()
        return child.result()


def _pauses() -> list[Any]:
    libraries = ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [getattr(each.dynlib, "omp_pause_resource_all", None) for each in libraries]

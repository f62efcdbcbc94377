"""Forking a process that has used OpenMP.

After a fork, GNU OpenMP waits for ever on the threads that did not come along.
"""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

    def start() -> int:
        if (pid := os.fork()) == 0:
            in_child()
        return pid

    stop_openmp_threads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A DataLoader forks just the same.
        if can_stop_openmp_threads():
            return start()
        with ThreadPoolExecutor(1) as fresh:  # OpenMP's threads belong to the one that used them.
            return fresh.submit(start).result()


def _pauses() -> list[Any]:
    libraries = ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [getattr(each.dynlib, "omp_pause_resource_all", None) for each in libraries]

"""Holds OpenMP, BLAS and OpenCV to one thread while a batch is made.

Workers side by side gain nothing from more. And a sum over two threads differs in its last bits
from a sum over one, so a batch would depend on where it was made.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from threadpoolctl import ThreadpoolController


def libraries() -> list[Any]:
    """Return the loaded thread pools. A call before a fork spares each worker the slow search."""
    return _libraries(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _libraries(_loaded_modules: int) -> list[Any]:
    return list(ThreadpoolController().lib_controllers)


def limit_process() -> None:
    for library in libraries():
        library.set_num_threads(1)
        # In a fork, that call starts OpenBLAS's threads, and each would spin for 0.1 s.
        if stop_threads := getattr(library.dynlib, "blas_thread_shutdown_", None):
            stop_threads()
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(1)


def limit_thread(found: list[Any]) -> None:
    """Limit OpenMP in this thread. torch would undo that at its first use here, so use it first."""
    torch.get_num_threads()
    for library in found:
        if library.user_api == "openmp":
            library.set_num_threads(1)


@contextlib.contextmanager
def limited(found: list[Any]) -> Iterator[None]:
    before = [(library, library.get_num_threads() or 1) for library in found]
    try:
        for library, _ in before:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in before:
            library.set_num_threads(count)

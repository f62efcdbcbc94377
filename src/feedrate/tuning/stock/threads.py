"""Sets the number of threads in each worker, for which DataLoader has no argument."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits

from feedrate.measure.forking import stop_openmp_threads


@dataclass(frozen=True)
class WorkerThreads:
    """A `worker_init_fn` for torch, BLAS, OpenMP and OpenCV. The user's own comes after it."""

    count: int
    then: Callable[[int], None] | None

    def __post_init__(self) -> None:
        if self.count > 1:
            _make_forks_safe()

    def __call__(self, worker: int) -> None:
        threadpool_limits(self.count)
        torch.set_num_threads(self.count)
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(self.count)
        if self.then:
            self.then(worker)


@functools.cache
def _make_forks_safe() -> None:
    """A forked worker with several threads would otherwise hang, once this process has used any."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=stop_openmp_threads)

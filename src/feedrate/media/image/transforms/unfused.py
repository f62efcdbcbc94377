"""Times the steps that run as they are, and names them once if they take most of the time.

The timings are kept here, and not in the dataset. A dataset that changes as it loads would make
the loader restart its workers in every epoch.
"""

import contextlib
import functools
import itertools
import logging
import mmap
import threading
import time
from collections import Counter
from collections.abc import Iterator

from torch.utils.data import get_worker_info

from feedrate.report.text import printable
from feedrate.system.ranks import rank

_WARM_UP_SAMPLES, _TIMED_SAMPLES = 2, 32
_NAMED_SHARE = 0.1  # A step with less of the time is left out.

_NUMBERS = itertools.count()
_IS_JUDGED = mmap.mmap(-1, mmap.PAGESIZE)
"""A flag for each transform's number. Forked workers share it, so a later one does not repeat."""


class _OwnTime(threading.local):
    seconds = 0.0


_OWN = _OwnTime()


def new_number() -> int:
    """Return a number that stands for one dataset's transforms."""
    return next(_NUMBERS) % len(_IS_JUDGED)


@contextlib.contextmanager
def not_counted() -> Iterator[None]:
    """Mark fused work that happens inside an unfused step, such as a decode that it sets off."""
    started = step_clock()
    yield
    _OWN.seconds = time.perf_counter() - started


def step_clock() -> float:
    """Return the time in seconds, on a clock that stands still during `not_counted` work."""
    return time.perf_counter() - _OWN.seconds


def is_timed(number: int) -> bool:
    return not _IS_JUDGED[number]


def record(number: int, seconds: float, unfused: list[tuple[str, float]]) -> None:
    """Add one sample's whole time, and the name and the time of each of its unfused steps."""
    worker, tally = get_worker_info(), _tally(number)
    if worker and worker.id:
        return
    tally.samples += 1
    if tally.samples > _WARM_UP_SAMPLES:
        tally.seconds += seconds
        for name, step_seconds in unfused:
            tally.steps[name] += step_seconds  # type: ignore[assignment]
    if tally.samples == _WARM_UP_SAMPLES + _TIMED_SAMPLES:
        _IS_JUDGED[number] = 1
        if tally.steps.total() > tally.seconds / 2 and not rank():
            logging.getLogger("feedrate").warning("%s", tally.describe())


class _Tally:
    def __init__(self) -> None:
        self.samples, self.seconds, self.steps = 0, 0.0, Counter[str]()

    def describe(self) -> str:
        shares = [(name, seconds / self.seconds) for name, seconds in self.steps.most_common()]
        named = [each for each in shares if each[1] >= _NAMED_SHARE] or shares[:3]
        listed = ", ".join(f"{printable(name)} ({share:.0%})" for name, share in named)
        return (
            f"Steps that feedrate cannot fuse take {self.steps.total() / self.seconds:.0%} of the "
            f"time to decode and transform an image, so expect little gain: {listed}."
        )


@functools.lru_cache(256)
def _tally(number: int) -> _Tally:
    return _Tally()

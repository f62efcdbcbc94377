"""`feedrate.tune`."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import psutil
from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure.machine import describe_machine
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.usage import memory_bytes
from feedrate.records.tuning import Tuning
from feedrate.tuning.dataloader import rebuild
from feedrate.tuning.grid import Space
from feedrate.tuning.request import Request
from feedrate.tuning.state import random_state_kept
from feedrate.tuning.stock import tune_dataloader
from feedrate.tuning.subject import Subject
from feedrate.units import format_bytes, parse_bytes, parse_seconds


class Tuned(Tuning):
    """A tuning that can build the loader which it describes."""

    _build: Callable[[], Any]

    def __init__(self, tuning: Tuning, build: Callable[[], Any]) -> None:
        super().__init__(*(getattr(tuning, each.name) for each in fields(tuning)))
        self._build = build

    def loader(self) -> Any:
        """The loader that was tuned, rebuilt with the chosen settings."""
        return self._build()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the record alone, and not the user's data set."""
        return Tuning, tuple(getattr(self, each.name) for each in fields(self))


def tune(
    loader: DataLoader[Any] | Callable[..., Iterable[Any]],
    *,
    step: float | str | Callable[[Any], object] | None = None,
    budget: float | str | None = 60,
    strategy: str = "grid",
    space: Space | None = None,
    max_memory: int | str | None = None,
    timeout: float | str | None = None,
    fresh: bool = False,
    progress: bool = True,
) -> Tuned:
    """Find the fastest settings for a loader, by trying them.

    Args:
        loader: A DataLoader, which is left as it is. Or a function that builds any loader from
            keyword settings, together with `space`.
        step: What consumes each batch: nothing, an emulated step of so many seconds, or a callable.
            A callable really runs, in this process. One with an optimiser in it trains the model.
        budget: How long to take. None lets the search finish.
        strategy: "grid" is DPT's search over workers and prefetch factor.
        space: The values to try for each setting, such as `{"num_workers": [2, 4, 8]}`.
        max_memory: The most that this process and a trial's workers may hold together.
        timeout: When a trial counts as hung. By default a quarter of the budget, or at least 10 s.
        fresh: Measure again, even if a result is remembered.
        progress: Whether to report each trial on standard error.
    """
    started = time.monotonic()
    if strategy != "grid":
        raise InputError(f'strategy must be "grid": {strategy!r}')
    seconds = math.inf if budget is None else parse_seconds(budget, "budget")
    if step is not None and not callable(step):
        step = EmulatedStep(parse_seconds(step, "step", allow_zero=True))
    guard = _guard(seconds, timeout, max_memory)
    request = Request(describe_machine(), step, guard, started + seconds, progress)

    with random_state_kept():
        if isinstance(loader, DataLoader):
            tuning = tune_dataloader(loader, space, request, fresh=fresh)
            return Tuned(tuning, lambda: rebuild(loader, tuning.kwargs))
        if not callable(loader) or space is None:
            raise InputError(
                f"cannot tune a {type(loader).__name__}. Wrap a data set in a DataLoader, or "
                'pass a function that builds a loader: tune(build, space={"threads": [1, 2]}).'
            )
        tuning = request.search(Subject(lambda settings: loader(**settings)), space, {})
        return Tuned(tuning, lambda: loader(**tuning.settings))


def _guard(budget: float, timeout: float | str | None, max_memory: int | str | None) -> Guard:
    usual = min(max(budget / 4, 10), 600)
    seconds = usual if timeout is None else parse_seconds(timeout, "timeout")
    if max_memory is None:
        return Guard(seconds)
    limit, held = parse_bytes(max_memory, "max_memory"), memory_bytes([psutil.Process()])
    if held > limit:
        raise InputError(f"max_memory includes this process, which holds {format_bytes(held)}.")
    return Guard(seconds, limit)

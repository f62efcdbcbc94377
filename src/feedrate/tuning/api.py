"""`feedrate.tune`."""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import fields
from itertools import islice
from numbers import Integral
from typing import Any, cast

import psutil
from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure.machine import describe_machine
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.usage import memory_bytes
from feedrate.records.tuning import Tuning
from feedrate.report.progress import Progress
from feedrate.tuning.factory import tune_factory
from feedrate.tuning.ranks import meeting
from feedrate.tuning.request import Request
from feedrate.tuning.search.space import Space
from feedrate.tuning.state import random_state_kept
from feedrate.tuning.stock.candidates import ALLOWABLE, Wishes
from feedrate.tuning.stock.dataloader import rebuild
from feedrate.tuning.stock.tuner import tune_dataloader
from feedrate.units import format_bytes, parse_bytes, parse_seconds

_MOST_BATCH_SIZES = 16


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
    strategy: str = "auto",
    space: Space | None = None,
    batch_sizes: Iterable[int] | None = None,
    allow: str | Iterable[str] = (),
    max_memory: int | str | None = None,
    timeout: float | str | None = None,
    fresh: bool = False,
    progress: bool = True,
) -> Tuned:
    """Find the cheapest settings at which a loader is as fast as it can be.

    Args:
        loader: A DataLoader, which is left as it is. Or a function that builds any loader from
            keyword settings, together with `space`.
        step: What consumes each batch: nothing, an emulated step of so many seconds, or a callable.
            A callable really runs, in this process. One with an optimiser in it trains the model.
        budget: The longest that it may take. None lets the search finish.
        strategy: "auto" predicts the best settings from a probe, and races the likely ones. "grid"
            is DPT's search over workers and prefetch factor.
        space: The values to try for each setting, such as `{"num_workers": [2, 4, 8]}`.
        batch_sizes: The batch sizes that may be chosen. By default the batch size stays.
        allow: Settings that may be chosen although they change the samples or their order:
            "persistent_workers", "in_order", and an IterableDataset's "num_workers".
        max_memory: The most that this process and a trial's workers may hold together.
        timeout: When a trial counts as hung. By default a quarter of the budget, or at least 10 s.
        fresh: Measure again, even if a result is remembered.
        progress: Whether to report each trial on standard error.
    """
    started = time.monotonic()
    if strategy not in ("auto", "grid"):
        raise InputError(f'strategy must be "auto" or "grid": {strategy!r}')
    seconds = math.inf if budget is None else parse_seconds(budget, "budget")
    own_step = callable(step) and not isinstance(step, EmulatedStep)
    if step is not None and not callable(step):
        step = EmulatedStep(parse_seconds(step, "step", allow_zero=True))
    guard, wishes = _guard(seconds, timeout, max_memory), _wishes(space, allow, batch_sizes)
    if not isinstance(loader, DataLoader) and (not callable(loader) or space is None):
        raise InputError(
            f"cannot tune a {type(loader).__name__}. Wrap a data set in a DataLoader, or "
            'pass a function that builds a loader: tune(build, space={"threads": [1, 2]}).'
        )
    if (wishes.allow or wishes.batch_sizes) and (
        strategy == "grid" or not isinstance(loader, DataLoader)
    ):
        raise InputError(
            'batch_sizes and allow are for a DataLoader and strategy="auto". A function that '
            "builds a loader can take any setting, through `space`."
        )

    with (
        random_state_kept(),
        warnings.catch_warnings(),
        # Nodes must not differ in what could change their number of batches.
        meeting(guard.timeout_seconds, own_step=own_step, all_nodes=wishes != Wishes()) as ranks,
        Progress(enabled=progress and ranks.rank == 0) as shown,
    ):
        # torch's advice against more workers than CPUs is what the trials put to the test.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if ranks.size > 1 or ranks.notices:
            started = time.monotonic()  # The wait for other ranks is not ours to shorten.
        request = Request(strategy, describe_machine(), ranks, step, guard, seconds, started, shown)
        if isinstance(loader, DataLoader):
            tuning = tune_dataloader(loader, wishes, request, fresh=fresh)
            return Tuned(tuning, lambda: rebuild(loader, tuning.settings))
        tuning = tune_factory(loader, cast(Space, space), request)
        return Tuned(tuning, lambda: loader(**tuning.settings))


def _wishes(
    space: Space | None, allow: str | Iterable[str], batch_sizes: Iterable[int] | None
) -> Wishes:
    names = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    if unknown := [name for name in names if name not in ALLOWABLE]:
        raise InputError(
            f"allow takes {', '.join(ALLOWABLE)}, and batch sizes go in batch_sizes: {unknown[0]!r}"
        )
    sizes = list(islice(batch_sizes, 100)) if isinstance(batch_sizes, Iterable) else []
    whole = all(isinstance(n, Integral) and not isinstance(n, bool) and n > 0 for n in sizes)
    if batch_sizes is not None and not (whole and 0 < len(sizes) <= _MOST_BATCH_SIZES):
        raise InputError(
            f"batch_sizes must list 1 to {_MOST_BATCH_SIZES} whole numbers above 0, such as "
            f"[64, 128]: {batch_sizes!r}"
        )
    return Wishes(space, tuple(sorted(set(names))), tuple(sorted(set(map(int, sizes)))))


def _guard(budget: float, timeout: float | str | None, max_memory: int | str | None) -> Guard:
    usual = min(max(budget / 4, 10), 600)
    seconds = usual if timeout is None else parse_seconds(timeout, "timeout")
    if max_memory is None:
        return Guard(seconds)
    limit, held = parse_bytes(max_memory, "max_memory"), memory_bytes([psutil.Process()])
    if held > limit:
        raise InputError(f"max_memory includes this process, which holds {format_bytes(held)}.")
    return Guard(seconds, limit)

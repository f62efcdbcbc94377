"""`feedrate.tune`."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, cast

import psutil

from feedrate.errors import InputError
from feedrate.measure.frameworks import notices_on_arguments
from feedrate.measure.session import Session, open_session, parse_step
from feedrate.measure.timing import Settings
from feedrate.measure.torch_loader import rebuild
from feedrate.measure.trials import LoaderUnderTest
from feedrate.measure.user_loader import find_loader
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.usage import memory_bytes
from feedrate.tuning.auto import Candidates, tune_by_racing
from feedrate.tuning.candidates import ALLOWABLE, SearchOptions
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.result import OWN_SETTINGS, Tuning
from feedrate.tuning.search.space import Space, points_of
from feedrate.tuning.torch_tuner import tune_dataloader
from feedrate.tuning.trials import run_search
from feedrate.units import format_bytes, parse_bytes, parse_seconds

_MOST_BATCH_SIZES = 16


class Tuned(Tuning):
    """What `tune` returns: a `Tuning` that can also build the tuned loader."""

    _build: Callable[[], Any]

    def __init__(self, tuning: Tuning, build: Callable[[], Any]) -> None:
        super().__init__(*(getattr(tuning, each.name) for each in fields(tuning)))
        self._build = build

    def loader(self) -> Any:
        """Return a copy of the loader that was tuned, with the chosen settings, in its wrappers."""
        return self._build()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the record alone, and not the user's dataset."""
        return Tuning, tuple(getattr(self, each.name) for each in fields(self))


def tune(
    loader: Any,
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
        loader: A DataLoader, which is left as it is. Or a wrapper around one, a
            LightningDataModule or a Trainer. Or a function that builds any loader from keyword
            settings, together with `space`.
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

    Returns:
        The chosen settings, with the trials behind them. It prints as a report.

    Example:
        ```python
        best = feedrate.tune(loader, step="50ms")
        print(best.kwargs)  # {'num_workers': 6, 'prefetch_factor': 2}
        loader = best.loader()
        ```
    """
    if strategy not in ("auto", "grid"):
        raise InputError(f'strategy must be "auto" or "grid": {strategy!r}')
    seconds = math.inf if budget is None else parse_seconds(budget, "budget")
    consumer, limits = parse_step(step), _limits(seconds, timeout, max_memory)
    options = _options(space, allow, batch_sizes)
    own = find_loader(loader)
    if own is None and (not callable(loader) or space is None):
        raise InputError(
            f"cannot tune a {type(loader).__name__}. Wrap a dataset in a DataLoader, or "
            'pass a function that builds a loader: tune(build, space={"threads": [1, 2]}).'
        )
    if (options.allow or options.batch_sizes) and (strategy == "grid" or own is None):
        raise InputError(
            'batch_sizes and allow are for a DataLoader and strategy="auto". A function that '
            "builds a loader can take any setting, through `space`."
        )

    with open_session(
        consumer,
        seconds,
        limits,
        rendezvous_seconds=limits.timeout_seconds,
        # Nodes must not differ in what could change their number of batches.
        all_nodes=options != SearchOptions(),
        progress=progress,
    ) as session:
        if own:
            tuning = tune_dataloader(own.loader, strategy, options, session, fresh=fresh)
            unpassable = notices_on_arguments(tuning.kwargs, own.framework)
            notices = (*own.notices, *tuning.notices, *unpassable)
            tuning = replace(tuning, notices=notices, framework=own.framework)
            return Tuned(tuning, lambda: own.rewrap(rebuild(own.loader, tuning.settings)))
        tuning = _tune_factory(loader, strategy, cast(Space, space), session)
        return Tuned(tuning, lambda: loader(**tuning.settings))


def _tune_factory(
    factory: Callable[..., Iterable[Any]], strategy: str, space: Space, session: Session
) -> Tuning:
    """Tune any other loader, through a function that builds it from keyword settings."""
    loader = LoaderUnderTest(lambda settings: factory(**settings))
    if strategy == "grid":
        return run_search(session, loader, partial(tune_on_grid, space=space, baselines={}))
    points = points_of(space)
    candidates = Candidates(points, _own_defaults(factory, points))
    race = partial(tune_by_racing, candidates=candidates, timeout=session.limits.timeout_seconds)
    return run_search(session, loader, race)


def _own_defaults(factory: Callable[..., object], points: list[Settings]) -> dict[str, Settings]:
    """A function's default arguments are the user's own settings, if it has one for each."""
    try:
        parameters = inspect.signature(factory).parameters
        own = {name: parameters[name].default for point in points for name in point}
    except (ValueError, KeyError):
        return {}
    complete = all(value is not inspect.Parameter.empty for value in own.values())
    return {OWN_SETTINGS: own} if complete else {}


def _options(
    space: Space | None, allow: str | Iterable[str], batch_sizes: Iterable[int] | None
) -> SearchOptions:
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
    return SearchOptions(space, tuple(sorted(set(names))), tuple(sorted(set(map(int, sizes)))))


def _limits(budget: float, timeout: float | str | None, max_memory: int | str | None) -> JobLimits:
    usual = min(max(budget / 4, 10), 600)
    seconds = usual if timeout is None else parse_seconds(timeout, "timeout")
    if max_memory is None:
        return JobLimits(seconds)
    limit, held = parse_bytes(max_memory, "max_memory"), memory_bytes([psutil.Process()])
    if held > limit:
        raise InputError(f"max_memory includes this process, which holds {format_bytes(held)}.")
    return JobLimits(seconds, limit)

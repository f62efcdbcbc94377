"""Turns a benchmark's options into those for the user's own loader, or for their own transform."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from feedrate.bench.adapters import BASELINE
from feedrate.bench.runner.nodes import under_torchrun
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.workloads.own import snapshot
from feedrate.bench.workloads.own.facts import CapturedFacts
from feedrate.bench.workloads.own.store import open_store
from feedrate.errors import InputError

WithLoader = Callable[[Callable[[Any], CapturedFacts]], CapturedFacts]
"""Finds the `UserLoader`, and calls its argument with it. That may be in another process."""


@contextlib.contextmanager
def on_own_loader(
    options: BenchOptions, with_loader: WithLoader, main_file: str | None = None
) -> Iterator[BenchOptions]:
    """Yield the options that rank the libraries on a loader, against that loader as it is."""
    _refuse_scenarios(options)
    with open_store() as address:
        snapshot.note_origin(address, main_file)
        facts = with_loader(partial(_capture, address))
        yield replace(_with(options, loader=(address, facts)), baseline=BASELINE)


@contextlib.contextmanager
def on_own_transform(
    options: BenchOptions, load: Callable[[], Any], main_file: str | None = None
) -> Iterator[BenchOptions]:
    """Yield the options that rank the image loaders on the transform that `load` returns."""
    with open_store() as address:
        snapshot.note_origin(address, main_file)
        transform = load()
        views = transform if isinstance(transform, list) else [transform]
        if not (views and all(map(callable, views))):
            raise InputError(
                f"the transform is a {type(transform).__name__}. Give a function of a Pillow "
                "image, or a list with one for each view."
            )
        saved = snapshot.save(address, transform, {"transform": transform})
        yield _with(options, transform=(address, saved.libraries))


def _with(options: BenchOptions, **given: Any) -> BenchOptions:
    """Nothing is resumed, since no digest could cover all that the user's code depends on."""
    request = replace(
        options.workload,
        options={**options.workload.options, **given},
        timeout_seconds=options.timeout_seconds,
    )
    return replace(options, workload=request, resumable=False)


def _capture(address: str, loader: Any) -> CapturedFacts:
    from feedrate.bench.workloads.own.capture import capture  # It imports torch.

    return capture(loader, address)


def _refuse_scenarios(options: BenchOptions) -> None:
    request = options.workload
    asked = {
        **dict.fromkeys(request.options, True),
        "samples": request.samples,
        "skip_bad": request.skip_bad,
        "batch_sizes": options.batch_sizes,
        "model": options.model,
        "cold": options.cold,
        "remote": options.links,
        "where": options.where,
        "ranks": options.ranks > 1,
        "shuffle": options.shuffle,
        "features": options.features,
        "preset": options.paper,
    }
    if given := [name for name, value in asked.items() if value]:
        raise InputError(
            f"--{given[0].replace('_', '-')} is for data that feedrate reads itself, and your own "
            "loader runs as it is. Leave it out."
        )
    if under_torchrun():
        raise InputError("your own loader is benchmarked in one process. Leave torchrun out.")

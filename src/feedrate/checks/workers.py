"""Faults in what workers inherit: generators, epochs, open files, Python objects, and code."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import xxhash
from torch.utils.data import DataLoader, get_worker_info

from feedrate.checks import dataset_state, replica
from feedrate.checks.passes import SamplePass
from feedrate.checks.result import Finding
from feedrate.loader import dataloader
from feedrate.loader.rng import GLOBALS, capture
from feedrate.measure.torch_loader import batches_of_keys, is_auto, is_stream, worker_parts
from feedrate.system.spawning import start_method, unimportable, unpicklable
from feedrate.units import format_bytes

_MUCH_BYTES = 50_000_000
_KEYS = 4
_GLOBAL_NAMES = {"torch": "torch.rand", "numpy": "np.random", "python": "random"}


class _WorkerState(NamedTuple):
    """A worker's dataset, after a batch."""

    worker: int
    states: dict[str, int]
    values: dict[str, Any]
    handles: dict[str, int]


@dataclass
class _StateCollate:
    with_globals: bool

    def __call__(self, _: Any) -> _WorkerState:
        worker: Any = get_worker_info()
        states = dataset_state.generator_states(worker.dataset)
        if self.with_globals:
            states |= {_GLOBAL_NAMES[name]: repr(s) for name, s in capture(GLOBALS).items()}
        return _WorkerState(
            worker.id,
            {name: xxhash.xxh3_64_intdigest(state.encode()) for name, state in states.items()},
            dataset_state.plain_values(worker.dataset),
            {name: id(each) for name, each in dataset_state.handles(worker.dataset).items()},
        )


def check_worker_state(loader: DataLoader[Any], seconds: float) -> list[Finding]:
    """Look inside two workers, after giving them the same few keys twice in each of two epochs."""
    count = loader.num_workers if is_stream(loader) else min(loader.num_workers, 2)
    keys = None
    if not is_stream(loader):
        keys = [next(batches_of_keys(loader), [])[:_KEYS]] * (2 * count)
    copy = replica.with_collate(loader, _StateCollate(not is_auto(loader)), count, seconds, keys)
    handles = dataset_state.handles(loader.dataset)
    epochs: list[list[_WorkerState]] = []
    told: list[dict[str, Any]] = []
    with _positions_kept(handles) as moved:
        for epoch in range(2):
            replica.set_epoch(loader, epoch)
            told.append(dataset_state.plain_values(loader.dataset))
            epochs.append(list(islice(copy, 2 * count)))
    if not all(epochs):
        return []
    found = list(_repeated(*epochs))
    if loader.persistent_workers and not is_auto(loader):
        found += _stale(told[0], told[1], epochs[1][0].values)
    if replica.forks_workers(loader):
        found += _shared(handles, epochs[0][0].handles, moved)
    return found


def _repeated(first: list[_WorkerState], second: list[_WorkerState]) -> Iterator[Finding]:
    ours = [each for each in first if each.worker == first[0].worker]
    other = next((each for each in first if each.worker != first[0].worker), None)
    for name, state in first[0].states.items() if len(ours) > 1 else ():
        # One that is not used, or that is seeded from each key, ends the same way twice.
        if ours[1].states.get(name, state) == state:
            continue
        where = ["in every worker"] * bool(other and other.states.get(name) == state)
        where += ["in every epoch"] * (second[0].states.get(name) == state)
        if where:
            fix = "Draw from torch's or NumPy's global generator, or seed this one in each worker"
            if name in _GLOBAL_NAMES.values():
                fix = "torch seeds it in each worker. Remove your own seeding, or take the seed"
            yield Finding(
                "repeated-randomness",
                f"`{name}` gives the same numbers {' and '.join(where)}.",
                f"{fix} from torch.utils.data.get_worker_info().seed.",
            )


def _stale(before: dict[str, Any], after: dict[str, Any], seen: dict[str, Any]) -> list[Finding]:
    changed = [name for name in after if before.get(name) != after[name] != seen.get(name)]
    return [
        Finding(
            "stale-epoch",
            f"After set_epoch(1), `{name}` is {after[name]!r}, but the persistent workers still "
            f"have {seen.get(name)!r}.",
            "Pass persistent_workers=False, keep the epoch in a multiprocessing.Value, or use "
            'feedrate.DataLoader with num_workers="auto".',
        )
        for name in changed[:1]
    ]


def _shared(handles: dict[str, Any], seen: dict[str, int], moved: set[str]) -> Iterator[Finding]:
    for name, handle in handles.items():
        # A file that is read by offset, or through a map, has no position to fight over.
        harmless = isinstance(handle, io.IOBase) and name not in moved
        if seen.get(name) == id(handle) and not harmless:
            evidence = ", and reading in them moved its position here" * (name in moved)
            yield Finding(
                "shared-handle",
                f"`{name}`, a {type(handle).__name__}, is open when the workers are forked. They "
                f"all use that same one{evidence}.",
                "Keep the path, and open it in the worker: at its first use, or in worker_init_fn.",
            )


@contextlib.contextmanager
def _positions_kept(handles: dict[str, Any]) -> Iterator[set[str]]:
    """Restore the files' positions afterwards, and fill the set with those that had moved."""
    places, moved = {}, set[str]()
    for name, handle in handles.items():
        with contextlib.suppress(OSError):
            if isinstance(handle, io.IOBase):
                places[name] = handle.fileno(), os.lseek(handle.fileno(), 0, os.SEEK_CUR)
    try:
        yield moved
    finally:
        for name, (descriptor, place) in places.items():
            if os.lseek(descriptor, 0, os.SEEK_CUR) != place:
                moved.add(name)
                os.lseek(descriptor, place, os.SEEK_SET)


def unpicklable_parts(loader: DataLoader[Any]) -> list[Finding]:
    if not (name := unpicklable(worker_parts(loader))):
        return []
    fix = "Make it in the worker: at its first use, or in worker_init_fn."
    return [Finding("unpicklable", f"`{name}` cannot be sent to {_name_workers(loader)}.", fix)]


def unimportable_code(loader: DataLoader[Any]) -> list[Finding]:
    if isinstance(loader, dataloader.DataLoader):  # Our own loader sends lambdas too.
        return []
    fix = "Define it at the top of a module, or use feedrate.DataLoader, which sends it."
    return [
        Finding(
            "unpicklable",
            f"`{part}` needs `{names[0]}`, which {_name_workers(loader)} cannot import.",
            fix,
        )
        for part, value in worker_parts(loader).items()
        if (names := unimportable(value))
    ]


def _name_workers(loader: DataLoader[Any]) -> str:
    return f"workers that start by {start_method(loader.multiprocessing_context)}"


def memory_growth(loader: DataLoader[Any], done: SamplePass) -> list[Finding]:
    sizes_held = max(done.memory.values(), key=lambda sizes: sizes[-1:], default=[])
    sizes = [
        (dataset_state.object_bytes(each), name, each)
        for name, each in dataset_state.walk(loader.dataset)
    ]
    size, name, items = max(sizes, key=lambda entry: entry[0])
    whole = sum(entry[0] for entry in sizes)
    grew = sizes_held[-1] - sizes_held[0] if sizes_held else 0
    if whole >= _MUCH_BYTES and replica.forks_workers(loader):
        seen = f" One grew by {format_bytes(grew)} during this check." * (grew > 0)
        message = (
            f"`{name}` holds {len(items):,} Python objects, about {format_bytes(size)}. Reading "
            f"one changes its reference count, so each worker comes to copy them all.{seen}"
        )
        return [Finding("memory-growth", message, "Keep them in a NumPy array, a tensor or Arrow.")]
    # The first quarter is for caches and buffers to fill.
    quarters = (
        [sizes_held[(len(sizes_held) - 1) * n // 4] for n in (1, 2, 3, 4)]
        if len(sizes_held) > 4
        else []
    )
    rises = [later - earlier for earlier, later in pairwise(quarters)]
    if rises and sum(rises) >= _MUCH_BYTES and min(rises) > sum(rises) / 10 and loader.num_workers:
        message = f"A worker grew steadily, by {format_bytes(grew)} over {done.tried:,} samples."
        fix = "Look for a cache or a list that loading adds to. Each worker fills one of its own."
        return [Finding("memory-growth", message, fix)]
    return []

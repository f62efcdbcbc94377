"""Faults in what workers inherit: generators, epochs, connections, Python objects, and code."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import xxhash
from torch.utils.data import DataLoader, get_worker_info

from feedrate.checks import dataset_state, replica
from feedrate.checks.passes import Reader, SamplePass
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
    """A worker's dataset and collate function, after a batch."""

    worker: int
    states: dict[str, int]
    collated: set[str]
    """The generators that collating has changed."""
    values: dict[str, Any]
    connections: dict[str, int]


@dataclass
class _StateCollate:
    collate: Any
    batched: bool
    with_globals: bool

    def __call__(self, samples: Any) -> _WorkerState:
        worker: Any = get_worker_info()
        before = self._states(worker.dataset)
        with contextlib.suppress(Exception):  # It may refuse a batch this small.
            self.collate(samples if self.batched else samples[0])
        states = self._states(worker.dataset)
        connections = dataset_state.connections(worker.dataset, self.collate)
        return _WorkerState(
            worker.id,
            states,
            {name for name, state in states.items() if before.get(name) != state},
            dataset_state.plain_values(worker.dataset),
            {name: id(each) for name, each in connections.items()},
        )

    def _states(self, dataset: Any) -> dict[str, int]:
        states = dataset_state.generator_states(dataset, self.collate)
        if self.with_globals:
            states |= {_GLOBAL_NAMES[name]: repr(s) for name, s in capture(GLOBALS).items()}
        return {name: xxhash.xxh3_64_intdigest(state.encode()) for name, state in states.items()}


def check_worker_state(reader: Reader, seconds: float) -> tuple[list[Finding], list[str]]:
    """Look inside two workers in two epochs. Each gets the same few keys twice, and then others.

    Return the findings, and the names of the connections that the workers have inherited.
    """
    loader = reader.loader
    count = loader.num_workers if is_stream(loader) else min(loader.num_workers, 2)
    keys, batches, other_keys = None, 2 * count, False
    if not is_stream(loader):
        first = [batch[:_KEYS] for batch in islice(batches_of_keys(loader), 2)]
        other_keys = len(first) == 2 and repr(first[0]) != repr(first[1])
        keys = first[:1] * batches + first[1:]
        batches = len(keys)
    batched = (loader.batch_size if is_stream(loader) else loader.batch_sampler) is not None
    report = _StateCollate(loader.collate_fn, batched, not is_auto(loader))
    copy = replica.with_collate(loader, report, count, seconds, keys)
    epochs: list[list[_WorkerState]] = []
    told: list[dict[str, Any]] = []
    for epoch in range(2):
        replica.set_epoch(loader, epoch)
        told.append(dataset_state.plain_values(loader.dataset))
        with reader.files.lent():
            states: Any = iter(copy)
            epochs.append([])
            try:
                epochs[-1] += islice(states, batches)
            finally:
                if epoch or not loader.persistent_workers or len(epochs[-1]) < batches:
                    states._shutdown_workers()
    if not all(epochs):
        return [], []
    found = list(_repeated(*epochs, is_stream=is_stream(loader), other_keys=other_keys))
    if loader.persistent_workers and not is_auto(loader):
        found += _stale(told[0], told[1], epochs[1][0].values)
    ours = dataset_state.connections(loader.dataset, loader.collate_fn)
    shared = [name for name, each in ours.items() if epochs[0][0].connections.get(name) == id(each)]
    return found, shared


def _repeated(
    first: list[_WorkerState], second: list[_WorkerState], *, is_stream: bool, other_keys: bool
) -> Iterator[Finding]:
    ours = [each for each in first if each.worker == first[0].worker]
    other = next((each for each in first if each.worker != first[0].worker), None)
    by_place: dict[tuple[str, str], list[str]] = {}
    for name, state in first[0].states.items() if len(ours) > 1 else ():
        if ours[1].states.get(name, state) != state:
            where = ["in every worker"] * bool(other and other.states.get(name) == state)
            where += ["in every epoch"] * (second[0].states.get(name) == state)
        else:
            # One that is not used, or that is seeded from each key, ends the same way twice too.
            saw_others = is_stream or (other_keys and len(ours) > 2)
            is_reset = name in ours[0].collated and ours[-1].states.get(name) == state
            where = ["for every batch, since collate_fn seeds it"] * (saw_others and is_reset)
        if where:
            fix = _seeding_fix(name, may_shard=is_stream and name not in ours[0].collated)
            by_place.setdefault((" and ".join(where), fix), []).append(name)
    for (place, fix), names in by_place.items():
        who = f"`{names[0]}` gives" if len(names) == 1 else f"`{names[0]}` and `{names[1]}` give"
        more = f" So do {len(names) - 2} more." * (len(names) > 2)
        yield Finding("repeated-randomness", f"{who} the same numbers {place}.{more}", fix)


def _seeding_fix(name: str, *, may_shard: bool) -> str:
    fix = "Draw from torch's or NumPy's global generator, or seed this one once in each worker"
    if name in _GLOBAL_NAMES.values():
        fix = "torch seeds it in each worker. Remove your own seeding, or take the seed"
    caveat = (
        " But if it orders the samples before the workers split them, all need the same seed, or "
        "samples are lost: then change the seed with the epoch alone."
    )
    return f"{fix} from torch.utils.data.get_worker_info().seed.{caveat * may_shard}"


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

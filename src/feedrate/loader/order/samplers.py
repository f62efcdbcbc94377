"""What can be known of a sampler by looking at it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from feedrate.loader.rng import StateRef, is_generator, state_ref
from feedrate.protocols.samplers import AdaptiveSampler, SeededSampler

_TORCH = (
    *(data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler, list, tuple, range),
)
_FRAMEWORKS = {
    "accelerate": ("BatchSamplerShard", "SkipBatchSampler", "SeedableRandomSampler"),
    "lightning": ("DistributedSamplerWrapper",),
    "lightning_fabric": ("DistributedSamplerWrapper",),
    "transformers": ("LengthGroupedSampler",),
}
_MOST_WRAPPERS = 16


def layers(sampler: Any) -> list[Any]:
    """Return a sampler and those that it wraps, from the outside in."""
    found = [sampler]
    for layer in found:
        for name, value in _attributes(layer):
            inner = isinstance(value, data.Sampler) or name.endswith("sampler")
            if inner and len(found) < _MOST_WRAPPERS and not any(value is each for each in found):
                found += [] if value is None else [value]
    return found


def state_refs(sampler: Any, generator: torch.Generator | None) -> dict[str, StateRef]:
    """Return the generators and the epoch counters that a sampler's order may depend on."""
    refs: dict[str, StateRef] = {}
    seen = {id(torch.default_generator)}

    def add(name: str, ref: StateRef) -> None:
        refs[f"{name}.{len(refs)}" if name in refs else name] = ref

    for layer in layers(sampler):
        for name, value in _attributes(layer):
            if _is_epoch(name, value):
                add(
                    "sampler.epoch",
                    StateRef(*(partial(f, layer, name) for f in (getattr, setattr))),
                )
            elif is_generator(value) and id(value) not in seen:
                seen.add(id(value))
                add(f"sampler.{name}", state_ref(value))
    if generator is not None and id(generator) not in seen:
        add("loader.generator", state_ref(generator))
    return refs


def avoids_global_rng(sampler: Any) -> bool:
    """Return whether a sampler is known to leave the global generators alone after one batch."""
    return all(map(_is_known, layers(sampler)))


def ignores_the_loop(sampler: Any) -> bool:
    """Return whether its keys are known not to depend on how far ahead of the loop it runs."""
    return all(_is_known(layer) and type(layer) is not list for layer in layers(sampler))


def adaptive_layers(sampler: Any) -> list[AdaptiveSampler]:
    return [layer for layer in layers(sampler) if isinstance(layer, AdaptiveSampler)]


def is_plain_shuffle(sampler: Any) -> bool:
    """Return whether a sampler takes exactly one number an epoch from torch's global generator."""
    *outer, inner = layers(sampler)
    shuffles = type(inner) is data.RandomSampler and inner.generator is None
    return shuffles and all(isinstance(layer, data.BatchSampler) for layer in outer)


def is_one_shot(sampler: Any) -> bool:
    return any(isinstance(layer, Iterator) for layer in layers(sampler))


def is_sharded(sampler: Any) -> bool:
    return any(getattr(layer, "num_replicas", 1) != 1 for layer in layers(sampler))


def is_from(value: Any, *names: str) -> bool:
    """Return whether a value is of one of those framework classes, without importing them."""
    kind = type(value)
    known = _FRAMEWORKS.get(kind.__module__.partition(".")[0], ())
    return kind.__name__ in known and (not names or kind.__name__ in names)


def read_indices(sampler: Any) -> dict[str, Any]:
    """Copy the whole numbers, and the lists of them, that a sampler of the user's holds.

    One that shuffles its own list in place, or counts its passes, carries these to the next epoch.
    """
    found = ((key, _plain(vars(layer)[name])) for key, layer, name in _index_places(sampler))
    return {key: value for key, value in found if value is not None}


def write_indices(sampler: Any, values: dict[str, Any]) -> None:
    for key, layer, name in _index_places(sampler):
        if key in values:
            vars(layer)[name] = _written(vars(layer)[name], values[key])


def hold_the_same(first: Any, second: Any) -> bool:
    """Return whether two values from `read_indices` differ at most in the order of their items."""
    return type(first) is int or sorted(_flat(first)) == sorted(_flat(second))


def _index_places(sampler: Any) -> Iterator[tuple[str, Any, str]]:
    for layer in layers(sampler):
        for name, value in () if _is_known(layer) else _attributes(layer):
            if name not in ("data_source", "dataset") and not _is_epoch(name, value):
                yield f"{type(layer).__name__}.{name}", layer, name


def _plain(value: Any) -> Any:
    """Copy whole numbers, and lists, arrays and dictionaries of them. Return None for all else."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "iu" else None
    if isinstance(value, torch.Tensor):
        return value.tolist() if value.dtype in (torch.int32, torch.int64) else None
    if isinstance(value, dict):
        items = _plain(list(value.values()))
        return None if items is None else dict(zip(map(str, value), items, strict=True))
    if type(value) is list:
        if set(map(type, value)) <= {int}:
            return value.copy()
        items = [] if _plain(value[0]) is None else list(map(_plain, value))
        return items if items and None not in items else None
    return int(value) if type(value) is int or isinstance(value, np.integer) else None


def _written(current: Any, saved: Any) -> Any:
    """Return the saved value, with the types of the current one."""
    if isinstance(current, np.ndarray):
        return np.array(saved, current.dtype)
    if isinstance(current, torch.Tensor):
        return current.new_tensor(saved)
    if isinstance(current, dict) and isinstance(saved, dict):
        return current | {
            k: _written(v, saved[str(k)]) for k, v in current.items() if str(k) in saved
        }
    if type(saved) is list:
        like = current[0] if current else None
        return saved.copy() if type(like) is int else [_written(like, each) for each in saved]
    return saved


def _flat(value: Any) -> Iterator[int]:
    for item in value.values() if isinstance(value, dict) else value:
        yield from [item] if type(item) is int else _flat(item)


def _is_known(layer: Any) -> bool:
    return type(layer) in _TORCH or isinstance(layer, SeededSampler) or is_from(layer)


def _is_epoch(name: str, value: Any) -> bool:
    return name.lstrip("_") == "epoch" and type(value) is int


def _attributes(layer: Any) -> list[tuple[str, Any]]:
    return list(getattr(layer, "__dict__", {}).items())

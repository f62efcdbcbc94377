"""What can be known of a sampler by looking at it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils import data

from feedrate.loader.order.rng import StateRef, state_ref

_TAME = (
    *(data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler, list, tuple, range),
)
_MOST_WRAPPERS = 16


def layers(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, from the outside in."""
    found = [sampler]
    for layer in found:
        for name, value in _attributes(layer):
            inner = isinstance(value, data.Sampler) or name.endswith("sampler")
            if inner and len(found) < _MOST_WRAPPERS and not any(value is each for each in found):
                found += [] if value is None else [value]
    return found


def state_refs(sampler: Any, generator: torch.Generator | None) -> dict[str, StateRef]:
    """The generators and the epoch counters that a sampler's order may depend on."""
    refs: list[StateRef | None] = []
    seen = {id(torch.default_generator)}
    for layer in layers(sampler):
        for name, value in _attributes(layer):
            if name.lstrip("_") == "epoch" and type(value) is int:
                refs.append(StateRef(partial(getattr, layer, name), partial(setattr, layer, name)))
            elif id(value) not in seen:
                seen.add(id(value))
                refs.append(state_ref(value))
    if id(generator) not in seen:
        refs.append(state_ref(generator))
    return {str(number): ref for number, ref in enumerate(filter(None, refs))}


def avoids_global_rng(sampler: Any) -> bool:
    """Whether it is known to leave the global generators alone after its first batch."""
    return all(
        type(each) in _TAME or hasattr(each, "_avoids_global_rng") for each in layers(sampler)
    )


def listeners(sampler: Any) -> list[Any]:
    """Those of ours that adapt to how long batches take."""
    return [layer for layer in layers(sampler) if hasattr(type(layer), "_record_batch")]


def is_plain_shuffle(sampler: Any) -> bool:
    """Whether it takes exactly one number an epoch from torch's global generator."""
    *outer, inner = layers(sampler)
    shuffles = type(inner) is data.RandomSampler and inner.generator is None
    return shuffles and all(isinstance(layer, data.BatchSampler) for layer in outer)


def is_one_shot(sampler: Any) -> bool:
    return any(isinstance(layer, Iterator) for layer in layers(sampler))


def is_sharded(sampler: Any) -> bool:
    return any(getattr(layer, "num_replicas", 1) != 1 for layer in layers(sampler))


def _attributes(layer: Any) -> list[tuple[str, Any]]:
    return list(getattr(layer, "__dict__", {}).items())

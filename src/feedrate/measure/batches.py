"""Counts and converts what is in a batch of unknown structure."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from typing import Any

_MAX_DEPTH = 16
_SCALARS = frozenset({int, float, str, bytes, bool, type(None)})


def count_samples(batch: Any) -> int:
    """Guess from a batch's shape. Where the loader's keys are known, `sample_counter` is exact."""
    for _ in range(_MAX_DEPTH):
        if (shape := getattr(batch, "shape", None)) is not None:
            return int(shape[0]) if len(shape) else 1
        if isinstance(batch, tuple | list):
            if not batch or not _is_column(batch[0]) or _is_list_of_samples(batch):
                return len(batch)
            batch = batch[0]
        elif isinstance(batch, Mapping) and batch:
            batch = next(iter(batch.values()))
        elif isinstance(batch, Sized) and not isinstance(batch, str | bytes):
            return len(batch)
        else:
            batch = next(arrays_in(batch), None)
            if batch is None:
                break
    return 1


def _is_column(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping) or len(getattr(value, "shape", ())) > 0


def _is_list_of_samples(batch: tuple[Any, ...] | list[Any]) -> bool:
    """Fields such as (images, labels) are few and differ in shape. Samples are many, or alike."""
    if len(batch) > 8 or all(isinstance(item, Mapping) for item in batch):
        return True
    ranks = {len(getattr(item, "shape", ())) for item in batch}
    if len(ranks) == 1 and 0 not in ranks and len({item.shape[0] for item in batch}) > 1:
        return True  # Fields would be equally long.
    return ranks == {3} and all(item.shape[0] in (1, 3) for item in batch)


def count_bytes(batch: Any) -> int:
    return sum(_size(array) for array in arrays_in(batch))


def _size(array: Any) -> int:
    try:
        return int(array.nbytes)
    except (AttributeError, RuntimeError):  # A sparse tensor has none.
        return 0


def arrays_in(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Every tensor and array in a nest of tuples, lists, mappings and plain objects."""
    if hasattr(batch, "shape"):
        yield batch
    elif depth < _MAX_DEPTH:
        if not isinstance(batch, tuple | list | Mapping):
            # An object may point back at a whole dataset, so it is not followed far.
            batch, depth = getattr(batch, "__dict__", ()), max(depth, _MAX_DEPTH - 3)
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from arrays_in(item, depth + 1)


def map_batch(batch: Any, convert: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Convert each leaf in a nest of tuples, lists, mappings and dataclasses.

    A container in which something changes is copied, and keeps its type unless it is a mapping that
    cannot be changed. Any other object stays as it is.
    """
    if type(batch) in _SCALARS:
        return batch
    if is_leaf(batch):
        return convert(batch)
    if isinstance(batch, list | tuple):
        old = list(batch)
    elif isinstance(batch, Mapping):
        old = list(batch.values())
    elif dataclasses.is_dataclass(type(batch)):
        old = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    else:
        return batch
    new = [map_batch(each, convert, is_leaf) for each in old]
    return batch if all(map(operator.is_, new, old)) else _refilled(batch, new)


def _refilled(container: Any, values: list[Any]) -> Any:
    if isinstance(container, list | tuple):
        kind = type(container)
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if isinstance(container, MutableMapping):
        twin = copy.copy(container)
        # Iterating over a TensorDict gives its rows.
        for name, value in zip(list(container.keys()), values, strict=True):
            twin[name] = value
        return twin
    if isinstance(container, Mapping):
        return dict(zip(container, values, strict=True))
    twin = copy.copy(container)
    for field, value in zip(dataclasses.fields(container), values, strict=True):
        object.__setattr__(twin, field.name, value)
    return twin

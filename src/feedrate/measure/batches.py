"""Counts the samples and the bytes of a batch of unknown structure."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

_MAX_DEPTH = 16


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

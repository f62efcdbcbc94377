"""Calls the `state_dict` and `load_state_dict` of datasets, samplers and their iterators."""

import inspect
from collections.abc import Iterable
from typing import Any

from feedrate.loader.inspection import graph
from feedrate.loader.inspection.traits import is_hugging_face
from feedrate.loader.subsets import unwrap


def has_hooks(value: Any) -> bool:
    """Return whether an object has a `state_dict` that the loader can call and rely on.

    In some libraries it needs arguments that only their own loader knows.
    """
    kind = type(value)
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except TypeError:
        return False
    return not _drops_its_buffer(value)


def read_states(holders: Iterable[Any]) -> list[Any]:
    """Return each holder's state. None stands for an object without hooks, in both lists."""
    return [None if each is None else each.state_dict() for each in holders]


def load_states(holders: Iterable[Any], states: Iterable[Any]) -> None:
    for holder, state in zip(holders, states, strict=False):
        if holder is not None and state is not None:
            holder.load_state_dict(state)


def carries_over(dataset: Any) -> bool:
    """Return whether a dataset's state at the end of an epoch bears on the next.

    A Hugging Face stream's state is only a position. Loaded at the end, it gives an empty epoch.
    """
    return not is_hugging_face(dataset, "IterableDataset")


def forget_loaded_state(dataset: Any) -> None:
    """Keep a Hugging Face stream from starting every later pass at the position that was loaded."""
    if is_hugging_face(dataset, "IterableDataset"):
        dataset.load_state_dict(None)


def _drops_its_buffer(dataset: Any) -> bool:
    """Return whether it is a shuffled Hugging Face stream, whose state omits the buffered rows."""
    return is_hugging_face(dataset, "IterableDataset") and any(
        type(node.value).__name__ == "BufferShuffledExamplesIterable"
        for node in graph.walk({"dataset": dataset})
    )


def state_holder(dataset: Any) -> Any:
    """Return the dataset, or the one under its subsets, if it has `state_dict`. Otherwise None."""
    return next(filter(has_hooks, (dataset, unwrap(dataset)[0])), None)

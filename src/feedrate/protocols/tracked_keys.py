"""Tells which sample of a batch is being loaded, so that a crash or a stall can name it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

NO_SAMPLE = -1
"""Stands for a position in a batch while no single sample is being loaded."""


class TrackedKeys(list[Any]):
    """A batch's keys, which report the position that a loop over them has reached."""

    def __init__(self, keys: Iterable[Any], on_reach: Callable[[int], None]) -> None:
        super().__init__(keys)
        self.on_reach = on_reach

    def __iter__(self) -> Iterator[Any]:
        for position, key in enumerate(super().__iter__()):
            self.on_reach(position)
            yield key
        self.on_reach(NO_SAMPLE)


def tracked_like(outer: Sequence[Any], inner: list[Any], *, start: int = 0) -> list[Any]:
    """Return the inner keys, tracked as the outer ones from position `start` on, if those are."""
    if not isinstance(outer, TrackedKeys):
        return inner
    report = outer.on_reach
    if not start:
        return TrackedKeys(inner, report)
    return TrackedKeys(inner, lambda at: report(at if at == NO_SAMPLE else start + at))

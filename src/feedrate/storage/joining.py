"""Turns ranges that lie close together into one request."""

from collections.abc import Sequence
from typing import NamedTuple

Range = tuple[str, int, int]
"""A key, an offset and a size."""

GAP_BYTES = 8192  # It spans the headers and the label between two images in a tar file.
_LARGEST_BYTES = 4_000_000  # Past this, requests side by side are faster than one.


class Joined(NamedTuple):
    key: str
    start: int
    end: int
    places: list[int]
    """Of the ranges that it covers."""


def join(ranges: Sequence[Range], gap: int) -> list[Joined]:
    """In the order in which they are first needed."""
    joined: list[Joined] = []
    for place in sorted(range(len(ranges)), key=ranges.__getitem__):
        key, start, size = ranges[place]
        last = joined[-1] if joined and joined[-1].key == key else None
        if last and start <= last.end + gap and start + size - last.start <= _LARGEST_BYTES:
            last.places.append(place)
            joined[-1] = last._replace(end=max(last.end, start + size))
        else:
            joined.append(Joined(key, start, start + size, [place]))
    return sorted(joined, key=lambda each: min(each.places))

"""Packs whole documents into sequences, with little padding and few separate reads."""

from typing import Any

import numpy as np
from numba import types

from feedrate.catalog.texts import Integers
from feedrate.media.jit import kernel
from feedrate.media.text.sequences import NUMBERS

_WRITTEN = types.int64[::1]
_WORTH_SCATTERING = 0.003  # The share of sequences that it must save.


def fit_documents(sizes: Integers, length: int) -> tuple[Integers, Integers]:
    """Return the documents in their packed order, and where in it each sequence ends.

    Taking documents in their stored order makes a sequence two or three reads. Where they are
    nearly as long as a sequence, that leaves gaps, and taking the longest first does better. Sizes
    must be from 1 to `length`.
    """
    order, ends = _fill_in_turn(sizes, length)
    by_size = np.argsort(-sizes, kind="stable")
    tighter, stops = _fill_in_turn(sizes[by_size], length)
    if len(stops) >= len(ends) * (1 - _WORTH_SCATTERING):
        return order, ends
    # Sequences go where their first document lay, or an unshuffled epoch would go long to short.
    tighter, counts = by_size[tighter], np.diff(stops, prepend=0)
    firsts = tighter[stops - counts]
    return tighter[firsts.repeat(counts).argsort(kind="stable")], counts[firsts.argsort()].cumsum()


def _fill_in_turn(sizes: Integers, length: int) -> tuple[Integers, Integers]:
    count = len(sizes)
    first_of_size, (next_of_size, order, ends) = (
        np.full(length + 1, count, np.int64),
        np.empty((3, count), np.int64),
    )
    is_placed = np.zeros(count + 1, bool)
    return order, ends[: _fill(sizes, first_of_size, next_of_size, is_placed, order, ends)]


@kernel((NUMBERS, _WRITTEN, _WRITTEN, types.bool_[::1], _WRITTEN, _WRITTEN))
def _fill(
    sizes: Any, first_of_size: Any, next_of_size: Any, is_placed: Any, order: Any, ends: Any
) -> int:
    """Fill each sequence with the next documents while they fit, then with the longest that do."""
    count, length = len(sizes), len(first_of_size) - 1
    for document in range(count - 1, -1, -1):
        next_of_size[document] = first_of_size[sizes[document]]
        first_of_size[sizes[document]] = document
    oldest = placed = sequences = 0
    while placed < count:
        room = longest = length
        while placed < count:
            document = oldest
            if sizes[document] > room:
                longest = min(longest, room)
                while longest and first_of_size[longest] == count:
                    longest -= 1
                if not longest:
                    break
                document = first_of_size[longest]
            # Whichever way it was chosen, it is the oldest of its size.
            first_of_size[sizes[document]] = next_of_size[document]
            order[placed], is_placed[document] = document, True
            placed, room = placed + 1, room - sizes[document]
            while is_placed[oldest]:
                oldest += 1
        ends[sequences] = placed
        sequences += 1
    return sequences

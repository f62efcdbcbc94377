"""A seeded permutation of any size, of which any entry can be computed by itself.

It is a Feistel network on the row and the column of a nearly square grid. An entry that falls in
one of the grid's few spare cells goes through the network again. Stored checkpoints rely on the
values, so they must never change.
"""

from typing import Any

import numpy as np
from numba import types

from feedrate.catalog.texts import Integers
from feedrate.media.jit import helper, kernel

_INTEGERS = types.Array(types.int64, 1, "A", readonly=True)
_DOUBLE_ROUNDS, _LEAST_SIDE = 4, 8  # With less of either, small permutations are visibly biased.


def permute(positions: Integers, count: int | Integers, seed: int | Integers) -> Integers:
    """Return the entries at those positions of a permutation of `range(count)`.

    The count and the seed are below 2**62. Either can be given for each position.
    """
    counts, seeds = (np.array(each, np.int64, ndmin=1) for each in (count, seed))
    _permute(positions, counts, seeds, entries := np.empty(len(positions), np.int64))
    return entries


@helper()
def scramble(seed: Any, number: Any) -> Any:
    """Return the 64 random bits that SplitMix64 gives at that place of the stream of a seed."""
    bits = np.uint64(seed) + (np.uint64(number) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper()
def _shifted(value: Any, side: Any, key: Any, number: Any) -> Any:
    """Add a random amount to a coordinate, modulo its side. This needs no division."""
    amount = ((scramble(key, number) >> np.uint64(32)) * np.uint64(side)) >> np.uint64(32)
    value += np.int64(amount)
    return value - side if value >= side else value


@kernel((_INTEGERS, _INTEGERS, _INTEGERS, types.int64[::1]))
def _permute(positions: Any, counts: Any, seeds: Any, entries: Any) -> None:
    count = height = width = 0
    for at, entry in enumerate(positions):
        wanted = counts[min(at, len(counts) - 1)]
        if wanted != count:
            count, height = wanted, max(int(np.sqrt(wanted)), _LEAST_SIDE)
            width = max(-(-count // height), _LEAST_SIDE)
        if not 0 <= entry < count:
            raise IndexError("there is no such position.")
        key = scramble(seeds[min(at, len(seeds) - 1)], 0)
        row, column = entry // width, entry % width
        while True:
            for turn in range(_DOUBLE_ROUNDS):
                row = _shifted(row, height, key, (2 * turn) << 32 | column)
                column = _shifted(column, width, key, (2 * turn + 1) << 32 | row)
            if row * width + column < count:
                break
        entries[at] = row * width + column

"""Interleaves the draws from several sources evenly, and computes any position by itself.

The sources are the leaves of a binary tree. Each node cuts its positions into as many equal windows
as its smaller child has draws, and gives that child one position in each. So any prefix is less
than one draw off its share. The position in a window is random, or else ranks that take every
second sample might each see only one source.

It is a Huffman tree, so the errors of a source's ancestors reach it in shares that fall at least
as the Fibonacci numbers grow. Their sum is under 3.4 draws, however many sources there are.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from feedrate.catalog.texts import Integers
from feedrate.datasets.ordering.permutation import scramble
from feedrate.media.jit import helper, kernel

MAX_LENGTH = 2**48
_TREE, _NUMBERS = types.int64[:, ::1], types.int64[::1]
_COUNT, _SMALLER, _LARGER, _PARENT = range(4)
_NONE = -1


class MixSchedule:
    """Source `s` has `counts[s]` positions. Its draws are numbered in the order of those."""

    def __init__(self, counts: Sequence[int], seed: int) -> None:
        nodes = [[count, _NONE, _NONE, _NONE] for count in counts]
        roots = sorted((count, number) for number, count in enumerate(counts) if count)
        while len(roots) > 1:
            (few, smaller), (many, larger) = heapq.heappop(roots), heapq.heappop(roots)
            nodes[smaller][_PARENT] = nodes[larger][_PARENT] = len(nodes)
            heapq.heappush(roots, (few + many, len(nodes)))
            nodes.append([few + many, smaller, larger, _NONE])
        self._tree, self._root, self._seed = np.array(nodes, np.int64), roots[0][1], seed

    def draws_at(self, positions: Integers) -> tuple[Integers, Integers]:
        """Return each position's source, and the number of its draw from that source."""
        sources, draws = np.empty_like(positions), positions.copy()
        _descend(self._tree, self._root, self._seed, sources, draws)
        return sources, draws

    def positions_of(self, sources: Integers, draws: Integers) -> Integers:
        """The inverse of `draws_at`."""
        _ascend(self._tree, self._seed, sources, positions := draws.copy())
        return positions


@helper()
def _scaled(number: Any, factor: Any, less: Any, divisor: Any) -> Any:
    """Return (number * factor - less) // divisor, though the product may not fit in 64 bits.

    The estimate is nearly right, so its remainder is small, and survives the wrapping around.
    """
    estimate = np.int64(np.float64(number) * factor / divisor)
    product = np.uint64(number) * np.uint64(factor) - np.uint64(estimate) * np.uint64(divisor)
    return estimate + (np.int64(product) - less) // divisor


@helper()
def _chosen_in(window: Any, tree: Any, node: Any, seed: Any) -> Any:
    """Return the position that a node's smaller child has in a window."""
    count, few = tree[node, _COUNT], tree[tree[node, _SMALLER], _COUNT]
    start, stop = _scaled(window, count, 0, few), _scaled(window + 1, count, 0, few)
    return start + np.int64(scramble(scramble(seed, node), window) % np.uint64(stop - start))


@kernel((_TREE, types.int64, types.int64, _NUMBERS, _NUMBERS))
def _descend(tree: Any, root: int, seed: int, sources: Any, numbers: Any) -> None:
    """Turn positions into draws, and write their sources."""
    for at in range(len(numbers)):
        node, position = root, numbers[at]
        if not 0 <= position < tree[root, _COUNT]:
            raise IndexError("there is no such position.")
        while tree[node, _SMALLER] != _NONE:
            smaller = tree[node, _SMALLER]
            window = _scaled(position + 1, tree[smaller, _COUNT], 1, tree[node, _COUNT])
            chosen = _chosen_in(window, tree, node, seed)
            if position == chosen:
                node, position = smaller, window
            else:
                node, position = tree[node, _LARGER], position - window - (position > chosen)
        sources[at], numbers[at] = node, position


@kernel((_TREE, types.int64, _NUMBERS, _NUMBERS))
def _ascend(tree: Any, seed: int, sources: Any, numbers: Any) -> None:
    """Turn draws from those sources into positions."""
    for at in range(len(numbers)):
        child, position = sources[at], numbers[at]
        while tree[child, _PARENT] != _NONE:
            node = tree[child, _PARENT]
            smaller = tree[node, _SMALLER]
            if child == smaller:
                position = _chosen_in(position, tree, node, seed)
            else:
                window = _scaled(position + 1, tree[smaller, _COUNT], 1, tree[child, _COUNT])
                position += window + (position + window >= _chosen_in(window, tree, node, seed))
            child = node
        numbers[at] = position

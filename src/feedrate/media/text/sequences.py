"""Kernels that write sequences of tokens into a batch.

A batch is described by a table of pieces. A piece is a run of tokens in one file, and has four
numbers: the file, its first token there, its number of tokens, and its place in the flattened
batch. The pieces of a sequence are in the order of their places, and cover it without a gap.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from feedrate.media.jit import Kernel, kernel

Pieces = NDArray[np.int64]
FILE, START, COUNT, PLACE = range(4)
PADDING = -1
"""The file of a piece that fills up a sequence."""
IGNORED = -100
"""The label that torch's and transformers' losses leave out."""

NUMBERS = types.Array(types.int64, 1, "C", readonly=True)
TABLE = types.Array(types.int64, 2, "C", readonly=True)
FLAGS = types.uint8[::1]
_BATCH = types.int64[::1]
_BLOCK, _STRIDE = 64, 256


@functools.cache
def token_copier(dtype: np.dtype[Any]) -> Kernel:
    """Return the kernel `_copy_tokens` for one stored type, since a job needs no other."""
    tokens = types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)
    return Kernel(_copy_tokens, ((tokens, types.int64, TABLE, types.int64, _BATCH),))


def _copy_tokens(tokens: Any, file: int, pieces: Any, pad: int, batch: Any) -> tuple[int, int]:
    """Write the pieces of one file and the padding. Return bounds on the tokens that were read."""
    lowest = highest = tokens.dtype.type(0)
    for number, piece in enumerate(pieces):
        into = batch[piece[PLACE] : piece[PLACE] + piece[COUNT]]
        if piece[FILE] == PADDING:
            for at in range(len(into)):
                into[at] = pad
        elif piece[FILE] == file:
            run = tokens[piece[START] : piece[START] + piece[COUNT]]
            # The processor cannot foresee where a shuffle goes next.
            upcoming = pieces[min(number + 1, len(pieces) - 1), START]
            for first in range(0, len(run), _STRIDE):
                for at in range(first, first + _STRIDE, 64 // tokens.itemsize):
                    _prefetch(tokens, upcoming + at)
                for at in range(np.uint64(first), np.uint64(min(first + _STRIDE, len(run)))):
                    into[at] = run[at]
            for at in range(len(run)):  # Apart, this works on the narrow type.
                lowest, highest = min(lowest, run[at]), max(highest, run[at])
    return np.int64(lowest), np.int64(highest)  # type: ignore[return-value]


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load an item into the processor's cache. An index out of range does no harm."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, arguments[1:]), cgutils.voidptr_t)
        options = [cgutils.int32_t(each) for each in (0, 3, 1)]  # To read, into all levels, data.
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(each.type for each in options)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *options])

    return types.void(array, index), emit


@kernel((_BATCH, TABLE, FLAGS, types.int64, types.int64, _BATCH, _BATCH))
def separate_documents(
    tokens: Any, pieces: Any, starts: Any, length: int, end_token: int, positions: Any, labels: Any
) -> None:
    """Write the positions and the labels that keep a batch's documents apart.

    A document starts with a sequence, after `end_token`, and at each place that is flagged in
    `starts`. Its positions count from 0, and its first token has no label, since nothing before it
    may be attended to. Padding is a document with no labels. A token that is stored as its bitwise
    complement has no label either, and is restored here.
    """
    following = 0
    for piece in pieces:
        place, end = piece[PLACE], piece[PLACE] + piece[COUNT]
        if piece[FILE] == PADDING:
            for at in range(place, end):
                positions[at], labels[at] = at - place, IGNORED
            continue
        if place % length == 0:
            following = 0
        # Most blocks lie inside a document, and can be written many tokens at a time.
        for first in range(place, end, _BLOCK):
            block = range(np.uint64(first), np.uint64(min(first + _BLOCK, end)))
            is_plain = following != 0
            for at in block:
                positions[at], labels[at] = following + np.int64(at) - first, tokens[at]
                is_plain &= (starts[at] == 0) & (tokens[at] >= 0) & (tokens[at] != end_token)
            if is_plain:
                following += min(_BLOCK, end - first)
                continue
            for at in block:
                token, position = tokens[at], 0 if starts[at] else following
                positions[at] = position
                labels[at] = IGNORED if position == 0 or token < 0 else token
                tokens[at] = max(token, ~token)
                following = 0 if tokens[at] == end_token else position + 1

"""A bilinear resize, antialiased as Pillow's is, that computes only the requested region.

Rows are blended first, since that is a plain vector loop. Columns are then blended for four rows at
once, with one pixel in each vector. Values stay floats between the passes, where Pillow rounds
them.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedrate.media.jit import PIXELS, helper, kernel

_ROWS = 4
_AXIS = (types.float64, types.float64, types.int64, types.int64, types.int64)
_FAST = {"contract", "nnan", "ninf", "nsz"}


@helper()
def _weights(
    start: float, length: float, size: int, first: int, count: int, limit: int, antialias: bool
) -> Any:
    """Return each output's first input, its zero-padded weights, and the most taps of any."""
    step = length / size
    reach = max(step, 1.0) if antialias else 1.0
    low = min(max(math.floor(start), 0), limit - 1)
    high = max(min(math.ceil(start + length), limit), low + 1)
    starts = np.empty(count, np.int64)
    weights = np.zeros((count, math.ceil(2 * reach) + 1), np.float32)
    taps = 1
    for out in range(count):
        centre = start + (first + out + 0.5) * step
        begin = starts[out] = min(max(math.floor(centre - reach + 0.5), low), high - 1)
        used = min(min(math.floor(centre + reach + 0.5), high) - begin, weights.shape[1])
        total, taps = 0.0, max(taps, used)
        for tap in range(used):
            weights[out, tap] = max(1 - abs(begin + tap + 0.5 - centre) / reach, 1e-9)
            total += weights[out, tap]
        for tap in range(used):
            weights[out, tap] /= total
    return starts, weights, taps


@intrinsic  # type: ignore[untyped-decorator]
def _blend_pixel(_: Any, rows: Any, at: Any, weights: Any, x: Any, taps: Any, out: Any) -> Any:
    """For each of the rows: `out[row, 3x:][:4] = sum(weights[x, t] * rows[row, at + 3t:][:4])`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, number = ir.VectorType(ir.FloatType(), 4), ir.IntType(64)

        def place(argument: int, row: Any, column: Any, kind: Any = vector) -> Any:
            array = context.make_array(signature.args[argument])
            array = array(context, builder, arguments[argument])
            offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
            return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())

        _, at, _, x, taps, _ = arguments
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, taps) as loop:
            weight = builder.load(place(2, x, loop.index, ir.FloatType()))
            weight = builder.insert_element(vector(None), weight, number(0))
            weight = builder.shuffle_vector(weight, weight, ir.VectorType(ir.IntType(32), 4)(None))
            column = builder.add(at, builder.mul(loop.index, number(3)))
            for row, total in enumerate(sums):
                pixel = builder.load(place(0, number(row), column), align=4)
                term = builder.fmul(pixel, weight, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in enumerate(sums):
            target = place(5, number(row), builder.mul(x, number(3)))
            builder.store(builder.load(total), target, align=4)
        return context.get_dummy_value()

    return types.void(rows, types.int64, weights, types.int64, types.int64, out), generate


@helper(_nrt=False, fastmath=_FAST)
def _blend_rows(source: Any, top: int, weights: Any, taps: int, span: Any, out: Any) -> None:
    """Blend input rows three at a time. One pass is enough unless the image shrinks by a third."""
    (begin, end), last = span, len(source) - 1
    for tap in range(0, taps, 3):
        a = source[min(top + tap, last), begin:end]
        b = source[min(top + tap + 1, last), begin:end]
        c = source[min(top + tap + 2, last), begin:end]
        u = weights[tap]
        v = weights[tap + 1] if tap + 1 < taps else np.float32(0)
        w = weights[tap + 2] if tap + 2 < taps else np.float32(0)
        if tap:
            for x in range(len(a)):
                out[x] += u * np.float32(a[x]) + v * np.float32(b[x]) + w * np.float32(c[x])
        else:
            for x in range(len(a)):
                out[x] = u * np.float32(a[x]) + v * np.float32(b[x]) + w * np.float32(c[x])


@helper(_nrt=False, fastmath=_FAST)
def _round(values: Any, out: Any) -> None:
    for x in range(len(out)):
        out[x] = np.int32(values[x] + np.float32(0.5))


@kernel(types.uint8[:, :, ::1](PIXELS, *[types.Tuple(_AXIS)] * 2, types.boolean))
def resample(pixels: Any, down: Any, across: Any, antialias: bool) -> Any:
    """Resize a region of `pixels`.

    `down` and `across` each describe an axis: the start and length of the input, its size after
    resizing, and the first index and the count of the outputs that are wanted. `pixels` need only
    hold the inputs of those outputs, so a start may be negative.
    """
    height, width, _ = pixels.shape
    tops, row_weights, row_taps = _weights(*down, height, antialias)
    lefts, weights, taps = _weights(*across, width, antialias)
    source = pixels.reshape(height, 3 * width)
    out = np.empty((len(tops), 3 * len(lefts)), np.uint8)
    span = 3 * lefts[0], 3 * min(lefts[-1] + taps, width)
    tall = np.zeros((_ROWS, 3 * (lefts[-1] - lefts[0] + taps) + 1), np.float32)
    done = np.empty((_ROWS, 3 * len(lefts) + 1), np.float32)
    for y in range(0, len(tops), _ROWS):
        rows = min(_ROWS, len(tops) - y)
        for row in range(rows):
            _blend_rows(source, tops[y + row], row_weights[y + row], row_taps, span, tall[row])
        for x in range(len(lefts)):
            _blend_pixel(tall, 3 * lefts[x] - span[0], weights, x, taps, done)
        for row in range(rows):
            _round(done[row], out[y + row])
    return out.reshape(len(tops), len(lefts), 3)

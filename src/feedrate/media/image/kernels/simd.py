"""The vector operations of the resizes and warps, which Numba would leave scalar.

No bounds are checked here. An offset counts elements from the start of a contiguous array.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedrate.media.vectors import Vector, pointers

LANES = 16


@intrinsic  # type: ignore[untyped-decorator]
def weighted_sum(
    _: Any, source: Any, at: Any, stride: Any, weights: Any, taps: Any, bits: Any, out: Any, to: Any
) -> Any:
    """Write `sum(weights[t] * source[at + t * stride :]) / 2**bits` to `out[to:]`, for 16 pixels.

    The result is rounded and clipped to a byte.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        source, at, stride, weights, taps, bits, out, to = pointers(context, builder, *call)

        def place(array: Any, start: Any, part: int) -> Any:
            return builder.gep(array, [builder.add(start, start.type(part * LANES))])

        # Levels are summed around 128, so that weights of 24 bits fit a signed sum.
        bias = builder.shl(bits.type(1 - 256), builder.sub(bits, bits.type(1)))
        start = Vector(builder, ir.VectorType(bits.type, LANES)(None)) + bias
        sums = [cgutils.alloca_once_value(builder, start.value) for _ in range(3)]
        with cgutils.for_range(builder, taps) as tap:
            weight = builder.load(builder.gep(weights, [tap.index]))
            row = builder.add(at, builder.mul(tap.index, stride))
            for part, total in enumerate(sums):
                levels = Vector.load(builder, place(source, row, part), LANES).to(32)
                builder.store((Vector(builder, builder.load(total)) + levels * weight).value, total)
        for part, total in enumerate(sums):
            levels = (Vector(builder, builder.load(total)) >> bits).clamped(-128, 127)
            (levels.to(8, "trunc") ^ 128).store(place(out, to, part))
        return context.get_dummy_value()

    index = types.int64
    return types.void(source, index, index, weights, index, types.int32, out, index), generate


@intrinsic  # type: ignore[untyped-decorator]
def transpose(_: Any, source: Any, at: Any, rows: Any, out: Any, to: Any, out_rows: Any) -> Any:
    """Transpose 16 x 16 bytes from `source[at:]` to `out[to:]`.

    `rows` and `out_rows` hold the offset of each of the block's rows.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        source, at, rows, out, to, out_rows = pointers(context, builder, *call)

        def place(array: Any, start: Any, offsets: Any, row: int) -> Any:
            offset = builder.load(builder.gep(offsets, [start.type(row)]))
            return builder.gep(array, [builder.add(start, offset)])

        block = [Vector.load(builder, place(source, at, rows, row), LANES) for row in range(LANES)]
        halves = [[first + n // 2 + n % 2 * LANES for n in range(LANES)] for first in (0, 8)]
        for _ in range(4):  # Each round interleaves the bytes of rows that lie eight apart.
            pairs = zip(block[:8], block[8:], strict=True)
            block = [a.pick(half, b) for a, b in pairs for half in halves]
        for row, levels in enumerate(block):
            levels.store(place(out, to, out_rows, row))
        return context.get_dummy_value()

    return types.void(source, types.int64, rows, out, types.int64, out_rows), generate


@intrinsic  # type: ignore[untyped-decorator]
def copy_pixel(_: Any, source: Any, at: Any, out: Any, to: Any) -> Any:
    """Copy the pixel at `source[at:]` to `out[to:]`, and the byte after it."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        source, at, out, to = pointers(context, builder, *call)
        Vector.load(builder, builder.gep(source, [at]), 4).store(builder.gep(out, [to]))
        return context.get_dummy_value()

    return types.void(source, types.int64, out, types.int64), generate


def _between(points: list[Vector], position: Any) -> Vector:
    """Interpolate one, two or four points, with Pillow's polynomials in Pillow's order."""
    if len(points) == 1:
        return points[0]
    share = points[0].like(position)
    if len(points) == 2:
        return points[0] + (points[1] - points[0]) * share
    a, b, c, d = points
    return b + (c - a + ((a - b) * 2 + c - d + (b - a - c + d) * share) * share) * share


@intrinsic  # type: ignore[untyped-decorator]
def interpolate(
    _: Any, source: Any, rows: Any, columns: Any, shares: Any, out: Any, to: Any
) -> Any:
    """Interpolate one pixel in doubles, first along each row, and write four bytes to `out[to:]`.

    `rows` and `columns` are tuples of offsets into `source`: one for no interpolation, two for
    linear, or four for cubic. `shares` says how far past the middle pair's first the point lies,
    down and across. The result is clipped, and rounded down.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        source, *tuples, out, to = pointers(context, builder, *call)
        rows, columns, (down, across) = (cgutils.unpack_tuple(builder, each) for each in tuples)

        def pixel(row: Any, column: Any) -> Vector:
            place = builder.gep(source, [builder.add(row, column)])
            return Vector.load(builder, place, 4).to(32).to_doubles()

        lines = [_between([pixel(row, column) for column in columns], across) for row in rows]
        levels = _between(lines, down).to(32, "fptosi").clamped(0, 255)
        levels.to(8, "trunc").store(builder.gep(out, [to]))
        return context.get_dummy_value()

    return types.void(source, rows, columns, shares, out, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` in single precision, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(*[types.float32] * 3), generate

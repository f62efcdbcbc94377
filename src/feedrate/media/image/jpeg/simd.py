"""The inverse DCT, the chroma filter and the colour conversion, as portable LLVM vectors.

Numba leaves such short loops scalar. The integers and the rounding are those of libjpeg's accurate
inverse DCT and its triangle filter, so the pixels are the same. No bounds are checked here.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedrate.media.vectors import Vector, pointers

PLANE_ROWS = 32
"""Each component has a plane of samples: a ring of this many rows, which stays in the cache."""
STEP = 16
"""The number of pixels that `write_rgb` converts."""

_ORDER = np.argsort([0, 4, 2, 6, 1, 3, 5, 7])
PLACES = (_ORDER[:, None] // 2 * 16 + _ORDER[:, None] % 2 + 2 * _ORDER).ravel()
"""Where `write_block` wants each coefficient, row by row: beside the one it is summed with."""

_ODD_WAVES = [  # The odd frequencies at each of the first four samples. The others mirror these.
    [11363, 9633, 6437, 2260],
    [9633, -2259, -11362, -6436],
    [6437, -11362, 2261, 9633],
    [2260, -6436, 9633, -11363],
]


def _idct(pairs: list[Vector], offset: int, shift: int) -> list[Vector]:
    """Turn four pairs of frequencies into eight samples in each lane, and add `offset`."""
    both = pairs[0].viewed(32)
    flat = (both * 2**16 >> 3) + ((offset << shift) + (1 << (shift - 1)))
    plus, minus = flat + (both >> 16) * 8192, flat - (both >> 16) * 8192
    first, second = pairs[1].dot(10703, 4433), pairs[1].dot(4433, -10704)
    evens = [plus + first, minus + second, minus - second, plus - first]
    odds = [pairs[2].dot(a, b) + pairs[3].dot(c, d) for a, b, c, d in _ODD_WAVES]
    halves = list(zip(evens, odds, strict=True))
    samples = [even + odd for even, odd in halves] + [even - odd for even, odd in halves[::-1]]
    return [each >> shift for each in samples]


def _narrowed(vectors: list[Vector], low: int, high: int) -> list[Vector]:
    """Clamp each two vectors into one of half the bits, with their halves in turns, as x86 does."""
    kind = vectors[0].value.type
    half = kind.count // 2
    lanes = [part * half + lane for part in (0, 2, 1, 3) for lane in range(half)]
    return [
        one.then(other).pick(lanes).clamped(low, high).to(kind.element.width // 2, "trunc")
        for one, other in zip(vectors[::2], vectors[1::2], strict=True)
    ]


def _transposed(rows: list[Vector]) -> list[Vector]:
    """Turn `_narrowed` rows into one vector for each pair of columns."""
    a, b, c, d = (each.viewed(32) for each in rows)
    even = [0, 2, 8, 10, 4, 6, 12, 14]
    return [
        a.pick(lanes, b)
        .pick([*range(half, half + 4), *range(half + 8, half + 12)], c.pick(lanes, d))
        .viewed(16)
        for half in (0, 4)
        for lanes in (even, [lane + 1 for lane in even])
    ]


@intrinsic  # type: ignore[untyped-decorator]
def clear_block(_: Any, coefficients: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> Any:
        cgutils.memset(builder, pointers(context, builder, *call)[0], ir.IntType(64)(128), 0)
        return context.get_dummy_value()

    return types.void(coefficients), generate


@intrinsic  # type: ignore[untyped-decorator]
def write_block(_: Any, coefficients: Any, steps: Any, plane: Any, at: Any, stride: Any) -> Any:
    """Write a block's samples into `plane` from `at` on.

    Return whether libjpeg-turbo's 16 bits could overflow on it. No real image comes near that.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        coefficients, steps, plane, at, stride = pointers(context, builder, *call)

        def part(array: Any, number: int) -> Vector:
            return Vector.load(builder, builder.gep(array, [at.type(16 * number)]), 16)

        pairs = [part(coefficients, n) * part(steps, n).to(16) for n in range(4)]
        rows = _narrowed(_idct(pairs, 0, 11), -(2**15), 2**15 - 1)
        columns = _narrowed(_idct(_transposed(rows), 128, 18), -(2**15), 2**15 - 1)
        by_rows = [half + y + 4 * x for half in (0, 16) for y in range(4) for x in range(4)]
        left, right = (each.pick(by_rows).viewed(32) for each in _narrowed(columns, 0, 255))
        for y in range(8):
            start = builder.gep(plane, [builder.add(at, builder.mul(stride, at.type(y)))])
            left.pick([y, 8 + y], right).store(start)
        a, b, c, d = (each + 2**14 for each in rows)
        outside = builder.icmp_signed("<", (a | b | c | d).value, a.like(0).value)
        return cgutils.is_not_null(builder, builder.bitcast(outside, ir.IntType(16)))

    return types.boolean(coefficients, steps, plane, types.int64, types.int64), generate


def _doubled(rows: list[list[Vector]], column: Any, last: Any, is_tall: Any) -> list[Vector]:
    """Filter eight blue and eight red samples to 16 each.

    `rows` has the near and the far row, from the column before, at and after `column`.
    """
    before, middle, after = (near * 3 + far for near, far in rows)
    columns = middle.like(column) + [*range(8)] * 2
    before = columns.where("==", 0, middle, before)  # An edge is its own neighbour.
    after = columns.where("==", last, middle, after)
    tall = middle.like(is_tall)  # 4:2:0 adds 8 and 7 to round, and 4:2:2 adds 4 and 8.
    even, odd = (middle * 3 + before + tall * 4 + 4) >> 4, (middle * 3 + after - tall + 8) >> 4
    return [even.pick((at + x // 2 + 16 * (x % 2) for x in range(16)), odd) for at in (0, 8)]


def _scaled(chroma: Vector, factor: int) -> Vector:
    """Multiply by `factor` / 2 ** 16, and round."""
    return (((chroma * 2).to(32, "sext") * factor >> 16).to(16, "trunc") + 1) >> 1


@intrinsic  # type: ignore[untyped-decorator]
def write_rgb(
    _: Any, planes: Any, luma: Any, near: Any, far: Any, x: Any, layout: Any, out: Any, at: Any
) -> Any:
    """Convert `STEP` pixels from the even column `x` on, and write them from `out[at]` on.

    `luma` is the offset of their row in `planes`. `near` and `far` are those of the two closest
    rows of blue chroma. `layout` has the planes' stride, whether the chroma's width is halved,
    its last column, whether its height is halved, and its last row.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        planes, luma, near, far, x, layout, out, at = pointers(context, builder, *call)
        stride, is_wide, last, is_tall, _ = cgutils.unpack_tuple(builder, layout)
        column, distance = builder.lshr(x, is_wide), builder.mul(stride, x.type(PLANE_ROWS))

        def samples(row: Any, offset: int, count: int) -> list[Vector]:
            blue = builder.gep(planes, [builder.add(builder.add(row, column), x.type(offset))])
            return [Vector.load(builder, at, count) for at in (blue, builder.gep(blue, [distance]))]

        slots = [cgutils.alloca_once(builder, ir.VectorType(ir.IntType(16), STEP)) for _ in "br"]
        with builder.if_else(cgutils.is_not_null(builder, is_wide)) as (halved, whole):
            with halved:
                rows = [
                    [Vector.then(*samples(row, offset, 8)).to(16) for row in (near, far)]
                    for offset in (-1, 0, 1)
                ]
                for slot, each in zip(slots, _doubled(rows, column, last, is_tall), strict=True):
                    each.store(slot)
            with whole:
                for slot, each in zip(slots, samples(near, 0, STEP), strict=True):
                    each.to(16).store(slot)
        blue, red = (Vector(builder, builder.load(slot)) - 128 for slot in slots)
        grey = Vector.load(builder, builder.gep(planes, [builder.add(luma, x)]), STEP).to(16)
        # Each factor is split into a whole number and a part that fits in 16 bits.
        pairs = [[at + n // 8 * 8 + n % 8 // 2 + 16 * (n % 2) for n in range(16)] for at in (0, 4)]
        greens = [(blue.pick(lanes, red).dot(-22554, 18734) + 2**15) >> 16 for lanes in pairs]
        (green,) = _narrowed(greens, -(2**15), 2**15 - 1)
        r, g, b = (
            (grey + each).clamped(0, 255).to(8, "trunc")
            for each in (_scaled(red, 26345) + red, green - red, _scaled(blue, -14942) + blue * 2)
        )
        rgb = r.then(g).pick((n // 3 + STEP * (n % 3) for n in range(3 * STEP)), b.then(b))
        rgb.store(builder.gep(out, [at]))
        return context.get_dummy_value()

    offsets = [types.int64] * 4
    return types.void(planes, *offsets, types.UniTuple(types.int64, 5), out, types.int64), generate

"""The inverse DCT and the chroma filter of `batch_decoder`, as LLVM vectors of eight values.

Numba leaves such short loops scalar. The inverse DCT has the integers and the rounding of libjpeg's
accurate one. Each of its two passes is a product with `_BASIS`. The first is summed as the
coefficients arrive, so zeros cost nothing.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedrate.media.jit import helper

BLOCK_SIZE = 64
"""The length of `block_sums`: the first pass's int32 sums by column, all 0 between blocks."""
MAX_MAGNITUDE = 5800
"""The largest sum of a block's absolute coefficients that cannot overflow libjpeg's 16 bits."""

_HALVES = [
    [8192, 8192, 8192, 8192],
    [11363, 9633, 6437, 2260],
    [10703, 4433, -4433, -10703],
    [9633, -2259, -11362, -6436],
    [8192, -8192, -8192, 8192],
    [6437, -11362, 2261, 9633],
    [4433, -10704, 10704, -4433],
    [2260, -6436, 9633, -11363],
]
_BASIS = np.array(
    [[*half, *(each * (-1) ** wave for each in half[::-1])] for wave, half in enumerate(_HALVES)],
    np.int32,
)
_INT = ir.IntType(32)
_VECTOR, _BYTES = ir.VectorType(_INT, 8), ir.VectorType(ir.IntType(8), 8)


def _vector_pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, vector: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), vector.as_pointer())


def _broadcast(builder: Any, vector: Any, lane: int) -> Any:
    return builder.shuffle_vector(vector, vector, _VECTOR([lane] * 8))


@intrinsic  # type: ignore[untyped-decorator]
def _add_scaled_basis(
    _: Any, block_sums: Any, column: Any, basis: Any, row: Any, factor: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = _vector_pointer(
            context, builder, signature.args[0], arguments[0], arguments[1], _VECTOR
        )
        wave = _vector_pointer(
            context, builder, signature.args[2], arguments[2], arguments[3], _VECTOR
        )
        factors = _broadcast(
            builder, builder.insert_element(_VECTOR(None), arguments[4], _INT(0)), 0
        )
        more = builder.mul(builder.load(wave, align=4), factors)
        builder.store(builder.add(builder.load(total, align=4), more), total, align=4)
        return context.get_dummy_value()

    return types.void(block_sums, types.int64, basis, types.int64, types.int32), generate


@helper(_nrt=False, forceinline=True)
def add_coefficient(block_sums: Any, place: int, coefficient: int) -> int:
    """Add the coefficient at row-major `place` to the first pass, and return its magnitude."""
    _add_scaled_basis(block_sums, 8 * (place & 7), _BASIS, place & 56, coefficient)
    return abs(coefficient)


@intrinsic  # type: ignore[untyped-decorator]
def finish_idct(_: Any, block_sums: Any, columns: Any, plane: Any, at: Any, stride: Any) -> Any:
    """Run the second pass, and write the block into `plane` from `at` on. No bounds are checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block_sums, columns, plane, at, stride = arguments

        def write(count: int) -> None:
            rows = [_VECTOR([(128 << 18) + (1 << 17)] * 8)] * 8
            for column in range(count):
                place = _vector_pointer(
                    context, builder, signature.args[0], block_sums, at.type(8 * column), _VECTOR
                )
                total = builder.add(builder.load(place, align=4), _VECTOR([1 << 10] * 8))
                total = builder.ashr(total, _VECTOR([11] * 8))
                builder.store(_VECTOR(None), place, align=4)
                wave = _VECTOR(_BASIS[column].tolist())
                for y, row in enumerate(rows):
                    rows[y] = builder.add(row, builder.mul(_broadcast(builder, total, y), wave))
            for y, row in enumerate(rows):
                row = builder.ashr(row, _VECTOR([18] * 8))
                for test, limit in (("<", _VECTOR([0] * 8)), (">", _VECTOR([255] * 8))):
                    row = builder.select(builder.icmp_signed(test, row, limit), limit, row)
                start = builder.add(at, builder.mul(stride, at.type(y)))
                place = _vector_pointer(context, builder, signature.args[2], plane, start, _BYTES)
                builder.store(builder.trunc(row, _BYTES), place, align=1)

        with builder.if_else(builder.icmp_signed("<=", columns, columns.type(4))) as (few, all_):
            with few:
                write(4)
            with all_:
                write(8)
        return context.get_dummy_value()

    return types.void(block_sums, types.int64, plane, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def blend_chroma_rows(_: Any, plane: Any, near: Any, far: Any, sums: Any, at: Any) -> Any:
    """Write `3 * plane[near:] + plane[far:]` to `sums[at:]`: eight values, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        plane, near, far, sums, at = arguments
        shorts = ir.VectorType(ir.IntType(16), 8)
        places = [
            _vector_pointer(context, builder, signature.args[0], plane, p, _BYTES)
            for p in (near, far)
        ]
        near, far = (builder.zext(builder.load(place, align=1), shorts) for place in places)
        total = builder.add(builder.mul(near, shorts([3] * 8)), far)
        builder.store(
            total, _vector_pointer(context, builder, signature.args[3], sums, at, shorts), align=2
        )
        return context.get_dummy_value()

    return types.void(plane, types.int64, types.int64, sums, types.int64), generate

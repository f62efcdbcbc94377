"""Vector operations that Numba would leave scalar, in portable LLVM. None of them checks bounds.

An offset counts the elements from the start of a contiguous array, whatever its shape.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
_INT = ir.IntType(32)
_BYTES, _SUMS = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(_INT, LANES)
_PIXEL, _DOUBLES = ir.VectorType(ir.IntType(8), 4), ir.VectorType(ir.DoubleType(), 4)


class _Arguments:
    """An intrinsic's arguments, with loads and stores for those that are arrays."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self._builder = builder
        self.values = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def load(self, data: Any, at: Any, kind: Any) -> Any:
        return self._builder.load(self._pointer(data, at, kind), align=1)

    def store(self, data: Any, at: Any, value: Any) -> None:
        self._builder.store(value, self._pointer(data, at, value.type), align=1)

    def _pointer(self, data: Any, at: Any, kind: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(data, [at]), kind.as_pointer())


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, lanes)(None))


def _clamp(builder: Any, values: Any, low: int, high: int) -> Any:
    for test, limit in (("<", values.type(low)), (">", values.type(high))):
        values = builder.select(builder.icmp_signed(test, values, limit), limit, values)
    return values


@intrinsic  # type: ignore[untyped-decorator]
def weighted_sum(
    _: Any, source: Any, at: Any, stride: Any, weights: Any, taps: Any, bits: Any, out: Any, to: Any
) -> Any:
    """Write `sum(weights[t] * source[at + t * stride :]) / 2**bits` to `out[to:]`, for 16 pixels.

    The result is rounded and clipped to a byte.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        memory = _Arguments(context, builder, *call)
        source, at, stride, weights, taps, bits, out, to = memory.values
        # Levels are summed around 128, so that weights of 24 bits fit a signed sum.
        start = _splat(builder, builder.shl(_INT(1 - 256), builder.sub(bits, _INT(1))), LANES)
        sums = {part * LANES: cgutils.alloca_once_value(builder, start) for part in range(3)}
        with cgutils.for_range(builder, taps) as tap:
            weight = _splat(builder, memory.load(weights, tap.index, _INT), LANES)
            row = builder.add(at, builder.mul(tap.index, stride))
            for offset, total in sums.items():
                levels = memory.load(source, builder.add(row, row.type(offset)), _BYTES)
                term = builder.mul(builder.zext(levels, _SUMS), weight)
                builder.store(builder.add(builder.load(total), term), total)
        for offset, total in sums.items():
            levels = builder.ashr(builder.load(total), _splat(builder, bits, LANES))
            levels = builder.trunc(_clamp(builder, levels, -128, 127), _BYTES)
            memory.store(out, builder.add(to, to.type(offset)), builder.xor(levels, _BYTES(128)))
        return context.get_dummy_value()

    index = types.int64
    return types.void(source, index, index, weights, index, types.int32, out, index), generate


@intrinsic  # type: ignore[untyped-decorator]
def transpose(_: Any, source: Any, at: Any, rows: Any, out: Any, to: Any, out_rows: Any) -> Any:
    """Transpose 16 x 16 bytes from `source[at:]` to `out[to:]`.

    `rows` and `out_rows` hold the offset of each of the block's rows.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        memory = _Arguments(context, builder, *call)
        source, at, rows, out, to, out_rows = memory.values

        def offset(start: Any, offsets: Any, row: int) -> Any:
            return builder.add(start, memory.load(offsets, start.type(row), start.type))

        block = [memory.load(source, offset(at, rows, row), _BYTES) for row in range(LANES)]
        halves = [_SUMS([first + n // 2 + n % 2 * LANES for n in range(LANES)]) for first in (0, 8)]
        for _ in range(4):  # Each round interleaves the bytes of rows that lie eight apart.
            pairs = zip(block[:8], block[8:], strict=True)
            block = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
        for row, levels in enumerate(block):
            memory.store(out, offset(to, out_rows, row), levels)
        return context.get_dummy_value()

    return types.void(source, types.int64, rows, out, types.int64, out_rows), generate


@intrinsic  # type: ignore[untyped-decorator]
def copy_pixel(_: Any, source: Any, at: Any, out: Any, to: Any) -> Any:
    """Copy the pixel at `source[at:]` to `out[to:]`, and the byte after it."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        memory = _Arguments(context, builder, *call)
        source, at, out, to = memory.values
        memory.store(out, to, memory.load(source, at, _INT))
        return context.get_dummy_value()

    return types.void(source, types.int64, out, types.int64), generate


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
        memory = _Arguments(context, builder, *call)
        source, *tuples, out, to = memory.values
        rows, columns, shares = (cgutils.unpack_tuple(builder, each) for each in tuples)
        down, across = (_splat(builder, share, 4) for share in shares)
        add, sub, whole = builder.fadd, builder.fsub, ir.VectorType(_INT, 4)

        def between(points: list[Any], share: Any) -> Any:
            terms = points[:1]
            if len(points) == 2:
                terms = [sub(points[1], points[0]), points[0]]
            elif len(points) == 4:
                a, b, c, d = points
                square = sub(add(builder.fmul(_DOUBLES(2), sub(a, b)), c), d)
                terms = [add(sub(sub(b, a), c), d), square, sub(c, a), b]
            value = terms[0]
            for term in terms[1:]:
                value = add(term, builder.fmul(share, value))
            return value

        def pixel(row: Any, column: Any) -> Any:
            levels = memory.load(source, builder.add(row, column), _PIXEL)
            return builder.sitofp(builder.zext(levels, whole), _DOUBLES)

        lines = [between([pixel(row, column) for column in columns], across) for row in rows]
        levels = _clamp(builder, builder.fptosi(between(lines, down), whole), 0, 255)
        memory.store(out, to, builder.trunc(levels, _PIXEL))
        return context.get_dummy_value()

    return types.void(source, rows, columns, shares, out, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` in single precision, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float32(*[types.float32] * 3), generate

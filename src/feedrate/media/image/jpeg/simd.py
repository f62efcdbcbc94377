"""The inverse DCT, the chroma filter and the colour conversion, as portable LLVM vectors.

Numba leaves such short loops scalar. The integers and the rounding are those of libjpeg's accurate
inverse DCT and its triangle filter, so the pixels are the same. No bounds are checked here.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

STEP = 16
"""The number of pixels that `write_rgb` converts."""

_ODD_WAVES = [  # Each odd frequency at the first four samples. The other four mirror them.
    [11363, 9633, 6437, 2260],
    [9633, -2259, -11362, -6436],
    [6437, -11362, 2261, 9633],
    [2260, -6436, 9633, -11363],
]


class _Vector:
    """An LLVM vector of integers, with operators that emit its instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def load(cls, builder: Any, pointer: Any, count: int) -> "_Vector":
        kind = ir.VectorType(pointer.type.pointee, count)
        return cls(builder, builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1))

    def store(self, pointer: Any) -> None:
        place = self.builder.bitcast(pointer, self.value.type.as_pointer())
        self.builder.store(self.value, place, align=1)

    def like(self, other: Any) -> "_Vector":
        """Make a vector of this type from a number, a list of numbers or an LLVM scalar."""
        kind, builder = self.value.type, self.builder
        if isinstance(other, _Vector):
            return other
        if isinstance(other, int | list):
            return _Vector(
                builder, kind(other if isinstance(other, list) else [other] * kind.count)
            )
        one = builder.insert_element(
            kind(None), builder.trunc(other, kind.element), kind.element(0)
        )
        return _Vector(builder, one).pick([0] * kind.count)

    def _emit(self, instruction: str, other: Any) -> "_Vector":
        emit = getattr(self.builder, instruction)
        return _Vector(self.builder, emit(self.value, self.like(other).value))

    def __add__(self, other: Any) -> "_Vector":
        return self._emit("add", other)

    def __sub__(self, other: Any) -> "_Vector":
        return self._emit("sub", other)

    def __mul__(self, other: Any) -> "_Vector":
        return self._emit("mul", other)

    def __or__(self, other: Any) -> "_Vector":
        return self._emit("or_", other)

    def __rshift__(self, other: int) -> "_Vector":
        return self._emit("ashr", other)

    def to(self, bits: int, cast: str = "zext") -> "_Vector":
        kind = ir.VectorType(ir.IntType(bits), self.value.type.count)
        return _Vector(self.builder, getattr(self.builder, cast)(self.value, kind))

    def pick(self, lanes: Iterable[int], other: "_Vector | None" = None) -> "_Vector":
        """Gather lanes from this vector, followed by another."""
        order = list(lanes)
        mask = ir.VectorType(ir.IntType(32), len(order))(order)
        return _Vector(
            self.builder, self.builder.shuffle_vector(self.value, (other or self).value, mask)
        )

    def then(self, other: "_Vector") -> "_Vector":
        return self.pick(range(2 * self.value.type.count), other)

    def where(self, test: str, limit: Any, then: Any, otherwise: "_Vector") -> "_Vector":
        """Choose lane by lane, by comparing this vector with a limit."""
        chosen = self.builder.icmp_signed(test, self.value, self.like(limit).value)
        picked = self.builder.select(chosen, otherwise.like(then).value, otherwise.value)
        return _Vector(self.builder, picked)

    def clamped(self) -> "_Vector":
        low = self.where("<", 0, 0, self)
        return low.where(">", 255, 255, low)


def _pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return the arguments, with each array as a pointer to its first item."""
    return [
        context.make_array(kind)(context, builder, each).data
        if isinstance(kind, types.Array)
        else each
        for kind, each in zip(signature.args, arguments, strict=True)
    ]


def _idct(waves: list[_Vector], offset: int, shift: int) -> list[_Vector]:
    """Turn eight frequencies into eight samples in each lane. `offset` is added before rounding."""
    flat = waves[0] * 8192 + ((offset << shift) + (1 << shift - 1))
    outer, inner = flat + waves[4] * 8192, flat - waves[4] * 8192
    first, second = waves[2] * 10703 + waves[6] * 4433, waves[2] * 4433 + waves[6] * -10704
    evens = [outer + first, inner + second, inner - second, outer - first]
    terms = [[waves[1 + 2 * n] * wave[at] for n, wave in enumerate(_ODD_WAVES)] for at in range(4)]
    pairs = [(even, a + b + c + d) for even, (a, b, c, d) in zip(evens, terms, strict=True)]
    samples = [even + odd for even, odd in pairs] + [even - odd for even, odd in pairs[::-1]]
    return [each >> shift for each in samples]


def _transposed(rows: list[_Vector]) -> list[_Vector]:
    """Transpose 8 x 8 values, in three rounds of the shuffles that processors have."""
    for distance, lanes, shift in (
        (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], 2),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
    ):
        rows = [
            rows[n & ~distance].pick(
                [lane + shift * bool(n & distance) for lane in lanes], rows[n | distance]
            )
            for n in range(8)
        ]
    return [rows[n] for n in (0, 2, 1, 3, 4, 6, 5, 7)]


@intrinsic  # type: ignore[untyped-decorator]
def clear_block(_: Any, coefficients: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> Any:
        cgutils.memset(builder, _pointers(context, builder, *call)[0], ir.IntType(64)(128), 0)
        return context.get_dummy_value()

    return types.void(coefficients), generate


@intrinsic  # type: ignore[untyped-decorator]
def write_block(_: Any, coefficients: Any, steps: Any, plane: Any, at: Any, stride: Any) -> Any:
    """Write a block's samples into `plane` from `at` on.

    Return whether libjpeg-turbo's 16 bits could overflow on it. No real image comes near that.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        coefficients, steps, plane, at, stride = _pointers(context, builder, *call)

        def row(array: Any, y: int) -> _Vector:
            return _Vector.load(builder, builder.gep(array, [at.type(8 * y)]), 8)

        waves = [(row(coefficients, y) * row(steps, y).to(16)).to(32, "sext") for y in range(8)]
        halfway = _idct(waves, 0, 11)
        columns = _idct(_transposed(halfway), 128, 18)
        bytes_ = [each.clamped() for each in columns]
        left, right = (
            a | b * 2**8 | c * 2**16 | d * 2**24 for a, b, c, d in (bytes_[:4], bytes_[4:])
        )
        for y in range(8):
            start = builder.gep(plane, [builder.add(at, builder.mul(stride, at.type(y)))])
            left.pick([y, 8 + y], right).store(start)
        spread = halfway[0] + 2**14
        for each in halfway[1:]:
            spread |= each + 2**14
        outside = builder.icmp_unsigned(">=", spread.value, spread.like(2**15).value)
        return cgutils.is_not_null(builder, builder.bitcast(outside, ir.IntType(8)))

    return types.boolean(coefficients, steps, plane, types.int64, types.int64), generate


def _doubled(builder: Any, near: Any, far: Any, column: Any, last: Any, is_tall: Any) -> _Vector:
    """Filter eight chroma samples to 16. `near` and `far` point at them in two rows."""

    def blended(offset: int) -> _Vector:
        rows = [builder.gep(row, [column.type(offset)]) for row in (near, far)]
        return _Vector.load(builder, rows[0], 8).to(16) * 3 + _Vector.load(builder, rows[1], 8).to(
            16
        )

    middle = blended(0)
    columns = middle.like(column) + list(range(8))
    before = columns.where("==", 0, middle, blended(-1))  # An edge is its own neighbour.
    after = columns.where("==", last, middle, blended(1))
    tall = middle.like(is_tall)  # 4:2:0 adds 8 and 7 to round, and 4:2:2 adds 4 and 8.
    even, odd = middle * 3 + before + (tall * 4 + 4), middle * 3 + after - (tall - 8)
    return even.pick((x // 2 + 8 * (x % 2) for x in range(STEP)), odd) >> 4


@intrinsic  # type: ignore[untyped-decorator]
def write_rgb(
    _: Any, planes: Any, luma: Any, near: Any, far: Any, x: Any, shape: Any, out: Any, at: Any
) -> Any:
    """Convert `STEP` pixels from the even column `x` on, and write them from `out[at]` on.

    `luma` is the offset of their row in `planes`. `near` and `far` are those of the two closest
    rows of blue chroma. `shape` holds the distance from there to the red, the last column of
    chroma, and whether its width and its height are halved.
    """

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        planes, luma, near, far, x, shape, out, at = _pointers(context, builder, *call)
        distance, last, is_wide, is_tall = cgutils.unpack_tuple(builder, shape)
        column = builder.lshr(x, is_wide)

        def chroma(plane: Any) -> _Vector:
            rows = [builder.gep(plane, [builder.add(row, column)]) for row in (near, far)]
            samples = cgutils.alloca_once(builder, ir.VectorType(ir.IntType(16), STEP))
            with builder.if_else(cgutils.is_not_null(builder, is_wide)) as (halved, whole):
                with halved:
                    _doubled(builder, rows[0], rows[1], column, last, is_tall).store(samples)
                with whole:
                    _Vector.load(builder, rows[0], STEP).to(16).store(samples)
            return (_Vector(builder, builder.load(samples)) - 128).to(32, "sext")

        blue, red = chroma(planes), chroma(builder.gep(planes, [distance]))
        grey = _Vector.load(builder, builder.gep(planes, [builder.add(luma, x)]), STEP).to(16)
        r, g, b = (
            (grey + (each + 2**15 >> 16).to(16, "trunc")).clamped().to(8, "trunc")
            for each in (red * 91881, blue * -22554 + red * -46802, blue * 116130)
        )
        rgb = r.then(g).pick((n // 3 + STEP * (n % 3) for n in range(3 * STEP)), b.then(b))
        rgb.store(builder.gep(out, [at]))
        return context.get_dummy_value()

    offsets = [types.int64] * 4
    return types.void(planes, *offsets, types.UniTuple(types.int64, 4), out, types.int64), generate

"""Writes the vector code of an intrinsic as arithmetic. It is portable LLVM, with no checks."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types

_INT = ir.IntType(32)


class Vector:
    """An LLVM vector of integers or doubles, with operators that emit its instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def load(cls, builder: Any, pointer: Any, count: int) -> "Vector":
        kind = ir.VectorType(pointer.type.pointee, count)
        return cls(builder, builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1))

    def store(self, pointer: Any) -> None:
        place = self.builder.bitcast(pointer, self.value.type.as_pointer())
        self.builder.store(self.value, place, align=1)

    def like(self, other: Any) -> "Vector":
        """Make a vector of this type from a number, a list of numbers or an LLVM scalar."""
        kind, builder = self.value.type, self.builder
        if isinstance(other, Vector):
            return other
        if isinstance(other, int | list):
            return Vector(builder, kind(other if isinstance(other, list) else [other] * kind.count))
        # `trunc` leaves a value alone that has the type already.
        one = builder.insert_element(kind(None), builder.trunc(other, kind.element), _INT(0))
        return Vector(builder, one).pick([0] * kind.count)

    def _emit(self, instruction: str, other: Any) -> "Vector":
        is_float = isinstance(self.value.type.element, ir.DoubleType)
        emit = getattr(self.builder, f"f{instruction}" if is_float else instruction)
        return Vector(self.builder, emit(self.value, self.like(other).value))

    def __add__(self, other: Any) -> "Vector":
        return self._emit("add", other)

    def __sub__(self, other: Any) -> "Vector":
        return self._emit("sub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self._emit("mul", other)

    def __or__(self, other: Any) -> "Vector":
        return self._emit("or_", other)

    def __xor__(self, other: Any) -> "Vector":
        return self._emit("xor", other)

    def __rshift__(self, other: Any) -> "Vector":
        return self._emit("ashr", other)

    def to(self, bits: int, cast: str = "zext") -> "Vector":
        kind = ir.VectorType(ir.IntType(bits), self.value.type.count)
        return Vector(self.builder, getattr(self.builder, cast)(self.value, kind))

    def to_doubles(self) -> "Vector":
        kind = ir.VectorType(ir.DoubleType(), self.value.type.count)
        return Vector(self.builder, self.builder.sitofp(self.value, kind))

    def pick(self, lanes: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Gather lanes from this vector, followed by another."""
        order = list(lanes)
        mask = ir.VectorType(_INT, len(order))(order)
        return Vector(
            self.builder, self.builder.shuffle_vector(self.value, (other or self).value, mask)
        )

    def then(self, other: "Vector") -> "Vector":
        return self.pick(range(2 * self.value.type.count), other)

    def where(self, test: str, limit: Any, then: Any, otherwise: "Vector") -> "Vector":
        """Choose lane by lane, by comparing this vector with a limit."""
        chosen = self.builder.icmp_signed(test, self.value, self.like(limit).value)
        picked = self.builder.select(chosen, otherwise.like(then).value, otherwise.value)
        return Vector(self.builder, picked)

    def clamped(self, low: int, high: int) -> "Vector":
        raised = self.where("<", low, low, self)
        return raised.where(">", high, high, raised)

    def viewed(self, bits: int) -> "Vector":
        kind = self.value.type
        count = kind.count * kind.element.width // bits
        return Vector(
            self.builder, self.builder.bitcast(self.value, ir.VectorType(ir.IntType(bits), count))
        )

    def dot(self, first: int, second: int) -> "Vector":
        """Weigh each pair of 16-bit lanes, and sum it in 32 bits: one instruction on x86."""
        products = self.to(32, "sext") * ([first, second] * 8)
        return products.pick(range(0, 16, 2)) + products.pick(range(1, 16, 2))


def pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return the arguments, with each array as a pointer to its first item."""
    return [
        context.make_array(kind)(context, builder, each).data
        if isinstance(kind, types.Array)
        else each
        for kind, each in zip(signature.args, arguments, strict=True)
    ]

"""Thrift's compact protocol, in which Parquet writes its footer and its page headers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedrate.catalog.columnar.base import Damaged

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
_MAX_DEPTH = 32

Struct = dict[int, Any]
"""A struct's values by their field numbers."""
Encoded = tuple[int, bytes]
"""A value's type and its bytes."""


class ThriftReader:
    """Reads values from a position on. It raises `IndexError` if the bytes end too soon."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def varint(self) -> int:
        data, position, value = self.data, self.position, 0
        for shift in range(0, 70, 7):
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                self.position = position
                return value
        raise Damaged("a number in its metadata is too long")

    def fields(self) -> Iterator[tuple[int, int]]:
        """Yield the number and the type of each field of a struct. The caller reads its value."""
        number = 0
        while byte := self._byte():
            number = number + (byte >> 4) if byte >> 4 else self.value(I16)
            yield number, byte & 0x0F

    def list_header(self) -> tuple[int, int]:
        """Return a list's length, and the type of its items."""
        byte = self._byte()
        return self.varint() if byte >> 4 == 15 else byte >> 4, byte & 0x0F

    def struct(self, depth: int = 0) -> Struct:
        return {number: self.value(kind, depth + 1) for number, kind in self.fields()}

    def value(self, kind: int, depth: int = 0) -> Any:
        if I16 <= kind <= I64:
            return (zigzag := self.varint()) >> 1 ^ -(zigzag & 1)
        if kind in (TRUE, FALSE):
            return kind == TRUE
        if depth > _MAX_DEPTH:
            raise Damaged("its metadata nests too deeply")
        if kind == STRUCT:
            return self.struct(depth)
        if kind in (LIST, SET):
            count, kind = self.list_header()
            kind = BYTE if kind in (TRUE, FALSE) else kind
            return [self.value(kind, depth + 1) for _ in range(count)]
        if kind not in (BYTE, DOUBLE, BINARY):
            raise Damaged("its metadata is malformed")
        size = self.varint() if kind == BINARY else 8 if kind == DOUBLE else 1
        self.position += size
        if self.position > len(self.data):
            raise IndexError
        return self.data[self.position - size : self.position]

    def _byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]


def i32(value: int) -> Encoded:
    return I32, _varint(value << 1)


def i64(value: int) -> Encoded:
    return I64, _varint(value << 1)


def binary(value: bytes) -> Encoded:
    return BINARY, _varint(len(value)) + value


def list_of(items: Sequence[Encoded]) -> Encoded:
    """Encode a list that is not empty."""
    return LIST, bytes([0xF0 | items[0][0]]) + _varint(len(items)) + b"".join(b for _, b in items)


def struct(fields: Mapping[int, Encoded]) -> Encoded:
    parts = (bytes([kind]) + _varint(number << 1) + body for number, (kind, body) in fields.items())
    return STRUCT, b"".join(parts) + b"\0"


def _varint(value: int) -> bytes:
    if value < 0:
        raise Damaged("its metadata has a negative size")
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

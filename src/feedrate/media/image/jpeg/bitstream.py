"""Reads and writes Huffman-coded JPEG data at any bit offset, with byte stuffing removed.

Every access is checked, so damage raises IndexError or ValueError. Whole words are loaded, so an
array needs `PADDING_BYTES` past its last bit.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic

from feedrate.media.jit import helper

PADDING_BYTES = 8
DC_TABLE = bytes([0, 1, 5, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, *range(12)])
"""Table K.3 of the standard. A file's own table may lack a code that a spliced scan needs."""

_WORD = ir.IntType(64)


def _word_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _WORD.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.bswap(builder.load(_word_at(context, builder, *call), align=1))

    return types.uint64(data, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _store(_: Any, data: Any, at: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _word_at(context, builder, signature, arguments)
        builder.store(builder.bswap(arguments[2]), place, align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.uint64), generate


# Counting references to the arrays would cost more than these functions do.
@helper(_nrt=False)
def peek(data: Any, bit: int) -> Any:
    """Return a word whose top 57 bits or more are those from `bit` on."""
    if not 0 <= bit >> 3 <= len(data) - PADDING_BYTES:
        raise IndexError
    return _load(data, bit >> 3) << np.uint64(bit & 7)


@helper(_nrt=False)
def put(out: Any, bit: int, word: Any, count: int) -> int:
    """Write the top `count` bits of a word (56 at most), and return the next bit offset.

    The rest of the eight bytes is overwritten too.
    """
    if not 0 <= bit >> 3 <= len(out) - PADDING_BYTES:
        raise IndexError
    before = np.uint64(out[bit >> 3] & (0xFF00 >> (bit & 7))) << np.uint64(56)
    _store(out, bit >> 3, before | word >> np.uint64(bit & 7))
    return bit + count


@helper(_nrt=False)
def copy(data: Any, start: int, end: int, out: Any, bit: int) -> int:
    """Copy the bits from `start` to `end`, and return the next bit offset in `out`."""
    for at in range(start, end, 56):
        bit = put(out, bit, peek(data, at), min(56, end - at))
    return bit


@helper(_nrt=False)
def stuff(data: Any, count: int, out: Any, at: int) -> int:
    """Append `count` bytes with a zero after each 0xFF, and return the next byte offset."""
    ones, done = np.uint64(0x0101010101010101), 0
    while done < count:
        word = peek(data, 8 * done)
        put(out, 8 * at, word, 0)
        full = ((word & ones * np.uint64(0x7F)) + ones) & word & ones * np.uint64(0x80)
        before: Any = np.int64(leading_zeros(full)) // 8
        if not full and done + 8 <= count:
            done, at = done + 8, at + 8
        elif done + before >= count:
            return at + count - done
        else:
            done, at = done + before + 1, at + before + 2
            put(out, 8 * (at - 1), np.uint64(0), 0)
    return at


@helper(_nrt=False, boundscheck=True)
def read_symbol(word: Any, header: Any, table: int) -> Any:
    """Decode the symbol at the top of a word, with the Huffman table at offset `table`.

    Return the symbol and the length of its code.
    """
    top = np.int64(word >> np.uint64(48))
    first = before = np.int64(0)
    for length in range(1, 17):
        count, code = np.int64(header[table + length - 1]), top >> (16 - length)
        if code - first < count:
            return np.int64(header[table + 16 + before + code - first]), length
        first, before = (first + count) << 1, before + count
    raise ValueError


@helper(_nrt=False)
def read_dc(data: Any, bit: int, header: Any, table: int) -> Any:
    """Return a block's DC difference, and the bit at which its AC coefficients begin."""
    word = peek(data, bit)
    size, length = read_symbol(word, header, table)
    if size > 11:
        raise ValueError
    value = np.int64(word >> np.uint64(64 - length - size)) & ((1 << size) - 1)
    return value if 2 * value >= 1 << size else value + 1 - (1 << size), bit + length + size


@helper(_nrt=False)
def write_dc(out: Any, bit: int, difference: int) -> int:
    """Write a DC difference with the codes of `DC_TABLE`, and return the next bit offset."""
    size = 0
    while abs(difference) >> size:
        size += 1
    length = 2 if size == 0 else max(3, size - 2)
    code = 0 if size == 0 else size + 1 if size < 6 else (1 << length) - 2
    value = (difference - (difference < 0)) & ((1 << size) - 1)
    word = np.uint64(code << size | value) << np.uint64(64 - length - size)
    put(out, bit, word, 0)
    return bit + length + size


@helper(_nrt=False)
def skip_ac(data: Any, bit: int, header: Any, table: int) -> int:
    """Return the bit offset just past a block's AC coefficients."""
    place = 1
    while place < 64:
        symbol, length = read_symbol(peek(data, bit), header, table)
        bit += length + (symbol & 15)
        if symbol & 15 == 0 and symbol != 0xF0:
            break
        place += (symbol >> 4) + 1
    return bit

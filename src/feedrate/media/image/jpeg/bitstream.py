"""Reads and writes a JPEG's scan at any bit offset, with its byte stuffing removed.

Every access is checked, so damage raises IndexError. Whole words are loaded, so an array needs
`PADDING_BYTES` past its last bit.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic

from feedrate.media.jit import helper

PADDING_BYTES = 8

_WORD = ir.IntType(64)


def _word_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Point at the eight bytes that begin with the one that holds a bit."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    at = builder.lshr(arguments[1], _WORD(3))
    is_outside = builder.icmp_signed(">", at, builder.sub(array.nitems, _WORD(PADDING_BYTES)))
    with cgutils.if_unlikely(builder, is_outside):
        context.call_conv.return_user_exc(builder, IndexError)
    return builder.bitcast(builder.gep(array.data, [at]), _WORD.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def peek(_: Any, data: Any, bit: Any) -> Any:
    """Return a word whose top 57 bits or more are those from `bit` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.load(_word_at(context, builder, signature, arguments), align=1)
        return builder.shl(builder.bswap(word), builder.and_(arguments[1], _WORD(7)))

    return types.uint64(data, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def put(_: Any, out: Any, bit: Any, word: Any, count: Any) -> Any:
    """Write the top `count` bits of a word (56 at most), and return the next bit offset.

    The rest of the eight bytes is overwritten too.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, bit, word, count = arguments
        place, used = _word_at(context, builder, signature, arguments), builder.and_(bit, _WORD(7))
        first = builder.load(builder.bitcast(place, ir.IntType(8).as_pointer()))
        before = builder.and_(builder.zext(first, _WORD), builder.lshr(_WORD(0xFF00), used))
        builder.store(builder.or_(before, builder.bswap(builder.lshr(word, used))), place, align=1)
        return builder.add(bit, count)

    return types.int64(out, types.int64, types.uint64, types.int64), generate


@helper(_nrt=False)
def copy(data: Any, start: int, end: int, out: Any, bit: int) -> Any:
    """Copy the bits from `start` to `end`, and return the next bit offset in `out`."""
    while end - start > 56:
        bit, start = put(out, bit, peek(data, start), 56), start + 56
    return put(out, bit, peek(data, start), end - start)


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


@intrinsic  # type: ignore[untyped-decorator]
def copy_until_ff(_: Any, data: Any, at: Any, out: Any, to: Any) -> Any:
    """Copy bytes up to the next 0xFF, which must not be the last byte, and return their number.

    `at` must lie in `data` or at its end, `to` must not exceed it, and `out` must be as long.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, out = (
            context.make_array(signature.args[n])(context, builder, arguments[n]) for n in (0, 2)
        )
        start = builder.gep(data.data, [arguments[1]])
        kind = ir.FunctionType(start.type, [start.type, ir.IntType(32), _WORD])
        memchr = cgutils.get_or_insert_function(builder.module, kind, "memchr")
        left = builder.sub(data.nitems, arguments[1])
        found = builder.call(memchr, [start, ir.IntType(32)(0xFF), left])
        count = builder.sub(builder.ptrtoint(found, _WORD), builder.ptrtoint(start, _WORD))
        is_last = builder.icmp_signed("==", count, builder.sub(left, _WORD(1)))
        with cgutils.if_unlikely(builder, builder.or_(cgutils.is_null(builder, found), is_last)):
            context.call_conv.return_user_exc(builder, IndexError)
        cgutils.raw_memcpy(builder, builder.gep(out.data, [arguments[3]]), start, count, 1)
        return count

    return types.int64(data, types.int64, out, types.int64), generate

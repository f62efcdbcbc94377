"""Decodes the Huffman codes of a scan. Damage raises IndexError or ValueError.

A scan is read in *runs*. A run is some consecutive MCUs whose first bit and previous DC values are
known, so it can be read without those before it: a restart interval, a row of tiles, or a file.
"""

import functools
import math
from typing import Any

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from feedrate.media.image.jpeg import bitstream, header
from feedrate.media.jit import BYTES, helper, kernel

FIRST_BIT, END_BIT, FIRST_MCU, END_MCU, MARKER, DCS = range(6)
"""The columns of an array of runs. Each of the three components has a column from `DCS` on."""
RUN_COLUMNS = DCS + 3
ROWS = types.int64[:, ::1]
COEFFICIENTS = 65
"""A block's 64, and one more that takes what falls outside."""

# A lookup has an entry for each value of the next 11 bits, which stands for one coefficient or two.
# Where a longer code begins, its `length` is 0 and its `distance` is not. A second part then has
# the entry, by the lowest 12 of the next 16 bits. Those tell such codes apart, since there are at
# most 256, side by side, and each spans at most 16 values. Where no code begins, all fields are 0.
_SHORT_BITS, _REST_BITS, _SHORT, _LONG = 11, 5, 2048, 4096
_LOOKUP_SIZE = _SHORT + _LONG
_ENTRY = np.dtype(
    [
        ("length", np.uint8),  # Of all its codes and values, in bits.
        ("distance", np.uint8),  # From the coefficient before, to its last one.
        ("mask", np.uint16),  # Of its last value, which may reach past the 11 bits.
        ("first_length", np.uint8),
        ("first_distance", np.uint8),
        ("first_value", np.int16),  # If there is one coefficient, its real value overwrites this.
    ]
)
LOOKUPS = numba.from_dtype(_ENTRY)[::1]
_END_OF_BLOCK = 128  # A distance that no run of zeros can reach.
_BOTH = 1 | 1 << 32  # A factor that puts a length or a distance into both of its fields.
_PLACES = np.concatenate([header.ZIGZAG, np.full(192, 64)]).astype(np.uint8)


def _symbol_entries() -> NDArray[np.int64]:
    """Return the entry of each DC and AC symbol without its code's length, or 0 if it is bad."""
    zeros, size = np.divmod(np.arange(256), 16)
    distance = np.where((size == 0) & (zeros != 15), _END_OF_BLOCK, zeros + 1)
    dc, ac = ((size | each << 8) * _BOTH | (2**size - 1) << 16 for each in (1, distance))
    return np.concatenate([dc * (zeros == 0), ac])


_SYMBOLS = _symbol_entries()


@functools.lru_cache(8)
def lookups(tables: tuple[bytes, ...]) -> NDArray[np.void]:
    """Return the lookups of `Coding.huffman`, end to end."""
    entries = np.zeros(len(tables) * _LOOKUP_SIZE, np.int64)
    fill_lookups(np.frombuffer(b"".join(tables), np.uint8), entries)
    return entries.view(_ENTRY)


@kernel(types.void(BYTES, types.int64[::1]), _nrt=False)
def fill_lookups(tables: Any, entries: Any) -> None:
    """Write each `_ENTRY` as one integer, with its first field lowest. `code` has 16 bits."""
    table = lookup = 0
    while table < len(tables):
        is_ac, symbol, code, bits = tables[table] >> 4, table + 17, 0, 0
        while bits < 16:
            bits += 1
            end, span = symbol + tables[table + bits], 1 << (16 - bits)
            while symbol < end:
                entry = _SYMBOLS[np.uint64(256 * is_ac + tables[symbol])]
                if not entry or code + span >= 1 << 16:  # No code may be all ones.
                    raise ValueError
                entry += bits * _BOTH
                at, count = lookup + (code >> _REST_BITS), span >> _REST_BITS
                if not count:
                    entries[at] = 1 << 8
                    at, count = lookup + _SHORT + (code & (_LONG - 1)), span
                while count:
                    count -= 1
                    entries[np.uint64(at + count)] = entry
                symbol, code = symbol + 1, code + span
        # Join each AC entry to the one that follows it, where that one's code fits too. Its index
        # ends in more zeros, so in this order it has not been joined yet.
        at = step = 1
        while is_ac and step < _SHORT:
            first = entries[np.uint64(lookup + at)]
            length, mask = first & 63, first >> 16 & 0xFFFF
            second = entries[np.uint64(lookup + ((at << length) & (_SHORT - 1)))]
            overhang = ((1 << (length + (second & 63))) - 1) >> _SHORT_BITS  # As a mask.
            fits = overhang <= (second >> 16) & 0xFFFF
            if fits & (length * (second & 63) > 0) & (first >> 8 & _END_OF_BLOCK == 0):
                value = (at >> (_SHORT_BITS - length)) & mask
                value = value if 2 * value > mask else value - mask
                joined = (first & 0xFFFF_0000_FFFF) + (second & 0xFFFF_FFFF)
                entries[np.uint64(lookup + at)] = joined | value << 48
            at += 2 * step
            if at >= _SHORT:
                at = step = 2 * step
        table, lookup = symbol, lookup + _LOOKUP_SIZE


def split_scans(
    data: bytes, at: int, count: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64], int]:
    """Unstuff from `at` on, up to the `count`th marker.

    Return the bytes, a run for each marker with no MCUs yet, and the offset past the last marker.
    """
    if 2 * count > len(data):
        raise IndexError
    scan = np.empty(len(data) + bitstream.PADDING_BYTES, np.uint8)
    runs = np.zeros((count, RUN_COLUMNS), np.int64)
    return scan, runs, unstuff(np.frombuffer(data, np.uint8), at, scan, runs)


def read_runs(file: bytes, parsed: header.Header) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return a file's unstuffed scan and its runs. Every marker must be the one that is due."""
    mcus = math.prod(parsed.mcus())
    starts = range(0, mcus, parsed.restart_interval or mcus)
    scan, runs, _ = split_scans(file, parsed.scan_offset, len(starts))
    due = [header.RESTART + number % 8 for number in range(len(runs) - 1)]
    if runs[:, MARKER].tolist() != [*due, header.END]:
        raise ValueError
    if due:
        runs[1:, FIRST_MCU] = runs[:-1, END_MCU] = np.arange(starts.step, mcus, starts.step)
    runs[-1, END_MCU] = mcus
    return scan, runs


@kernel(types.int64(BYTES, types.int64, types.uint8[::1], ROWS), _nrt=False)
def unstuff(data: Any, at: int, scan: Any, runs: Any) -> int:
    start = written = number = 0
    while number < len(runs):
        count = bitstream.copy_until_ff(data, at, scan, written)
        scan[written + count], marker = 0xFF, data[at + count + 1]
        at, written = at + count + 2, written + count + 1
        if marker:
            run = runs[number]
            run[FIRST_BIT], run[END_BIT], run[MARKER] = 8 * start, 8 * written - 8, marker
            start, number = written, number + 1
    return at


@helper(_nrt=False, forceinline=True)
def read_block(
    scan: Any, bit: int, entries: Any, block: Any, coefficients: Any, keeps_ac: bool
) -> Any:
    """Store a block's DC difference, and with `keeps_ac` its coded AC values, at `simd.PLACES`.

    `block` is a row of `Coding.blocks`. Return the bit offsets of the first AC code and of the
    block's end, and whether the coefficients stayed inside the block.
    """
    lookup = _LOOKUP_SIZE * block[header.DC_TABLE]
    ac_lookup = _LOOKUP_SIZE * block[header.AC_TABLE]
    # `ahead` comes from the word before, so that finding an entry need not wait for a load.
    ahead, place, ac_bit, keeps = bitstream.peek(scan, bit), -1, bit, True
    while True:
        word = bitstream.peek(scan, bit)
        entry = entries[np.uint64(lookup + np.int64(ahead >> (64 - _SHORT_BITS)))]
        if not entry.length:
            if entry.distance:
                entry = entries[lookup + _SHORT + (np.int64(word >> 48) & (_LONG - 1))]
            if not entry.length:
                raise ValueError
        length, first_place = entry.length, place + entry.first_distance
        place += entry.distance
        if keeps:
            mask = np.int64(entry.mask)
            value = np.int64(word >> (64 - length)) & mask
            coefficients[_PLACES[np.uint64(first_place)]] = entry.first_value
            coefficients[_PLACES[np.uint64(place)]] = value if 2 * value > mask else value - mask
        if place >= 63:
            break
        ac_bit = ac_bit if lookup == ac_lookup else bit + length
        ahead, bit, lookup, keeps = word << length, bit + length, ac_lookup, keeps_ac
    if first_place >= 63:  # The block ends with the entry's first coefficient.
        length, place = entry.first_length, first_place
    return ac_bit, bit + length, place == 63 or place >= _END_OF_BLOCK

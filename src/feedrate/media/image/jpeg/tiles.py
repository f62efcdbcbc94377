"""Tiled JPEGs: `tile` indexes a JPEG without loss, so that a region can be read by itself.

Entropy decoding is most of a JPEG's cost, and a decoder cannot skip to the middle of a scan. A tile
is a run of MCUs in one row, whose place in the scan is known from an index. Only DC values tie a
tile to the one before it, as differences. The index has those too, so `decoder` can start at any
tile. For other decoders `splice` joins tiles bit by bit, and codes each component's first DC again.
Restart markers would do that too, but they cannot end a row of any width, and they turn off
libjpeg-turbo's fast path.

docs/explanation/formats.md has the format.
"""

from typing import Any

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros
from numpy.typing import NDArray

from feedrate.media.image.jpeg import bitstream, header, huffman
from feedrate.media.image.jpeg.header import Header, Window
from feedrate.media.image.jpeg.huffman import LOOKUPS, ROWS
from feedrate.media.jit import BYTES, helper, kernel

ENTRY_BITS, LENGTH_BITS, DC_BITS = 48, 15, 11
"""An index entry holds a tile's length in bits, then each component's last DC value."""
SMALLEST_SIDE = 97
"""An image is tiled if a side is this long. In a smaller one, a crop skips too little."""
_TILE_WIDTHS = (32, 48, 64)
_INDEX_SHARE = 0.045  # Tiles are widened until the index is at most this share of the file.
# Table K.3 of the standard. A file's own table may lack a code that a spliced scan needs.
_DC_TABLE = bytes([0, 1, 5, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, *range(12)])
_FLAT, _COEFFICIENTS = types.uint8[::1], types.int16[::1]


def tile(file: bytes, parsed: Header) -> tuple[int, bytes] | None:
    """Return the MCUs in a tile, and the header, index and scan. None means unsuitable.

    The whole scan is read, and a tiled one has the same coefficients: it is refused if a code, a
    block or a marker is faulty, since decoders differ in how they go on from there.
    """
    if not parsed.coding or max(parsed.height, parsed.width) < SMALLEST_SIDE:
        return None
    down, across = parsed.mcus()
    for wanted in _TILE_WIDTHS:
        tile_mcus = max(wanted // parsed.coding.mcu_width, 1)
        index_bytes = down * -(-across // tile_mcus) * ENTRY_BITS // 8
        if index_bytes <= _INDEX_SHARE * len(file):
            break
    index = np.empty(index_bytes + bitstream.PADDING_BYTES, np.uint8)
    out = np.empty(2 * len(file), np.uint8)
    try:
        scan, runs = huffman.read_runs(file, parsed)
        size = rewrite(scan, runs, *_tables(parsed), across, tile_mcus, _no_dcs(1)[0], index, out)
    except (IndexError, ValueError):
        return None
    parts = _header(file), index[:index_bytes].data, out[:size].data, bytes(bitstream.PADDING_BYTES)
    return tile_mcus, b"".join(parts)


def find_runs(record: bytes, parsed: Header, tile_mcus: int, mcus: Window) -> NDArray[np.int64]:
    """Return a run for each row of the tiles under some MCUs. Bits count from `record[0]`."""
    runs = np.empty((mcus.bottom - mcus.top, huffman.RUN_COLUMNS), np.int64)
    first, last = mcus.left // tile_mcus, -(-mcus.right // tile_mcus)
    data, start = np.frombuffer(record, np.uint8), 8 * parsed.scan_offset
    read_index(data, start, *parsed.mcus(), tile_mcus, mcus.top, first, last, runs)
    return runs


def splice(record: bytes, start: int, parsed: Header, tile_mcus: int, region: Window) -> bytes:
    """Join the tiles of a region into an ordinary JPEG, whose header begins at `record[start]`.

    The region must begin at a corner of a tile, and its right must be a tile's too.
    """
    assert parsed.coding
    height, width = parsed.coding.mcu_height, parsed.coding.mcu_width
    top, left, bottom, right = region
    mcus = Window(top // height, left // width, -(-bottom // height), -(-right // width))
    runs = find_runs(record, parsed, tile_mcus, mcus)
    last_dcs = _no_dcs(len(runs) + 1)
    following = find_runs(record, parsed, tile_mcus, mcus._replace(left=mcus.right + tile_mcus - 1))
    last_dcs[1:] = following[:, huffman.DCS :]
    scan = np.empty(len(record) + 16 * len(runs) + bitstream.PADDING_BYTES, np.uint8)
    out = np.empty(2 * len(scan), np.uint8)
    size = join_runs(np.frombuffer(record, np.uint8), runs, *_tables(parsed), last_dcs, scan, out)
    before, after = record[start : parsed.size_offset], parsed.size_offset + 4
    sides = (bottom - top).to_bytes(2) + (right - left).to_bytes(2)
    return b"".join(
        [before, sides, record[after : parsed.scan_offset], out[:size].data, b"\xff\xd9"]
    )


def _tables(parsed: Header) -> tuple[Any, Any, Any]:
    """Return what `huffman.read_block` needs: the lookups, the blocks and room for coefficients."""
    assert parsed.coding
    coefficients = np.empty(huffman.COEFFICIENTS, np.int16)
    return huffman.lookups(parsed.coding.huffman), parsed.coding.blocks, coefficients


def _no_dcs(rows: int) -> NDArray[np.int64]:
    return np.zeros((rows, 3), np.int64)


def _header(file: bytes) -> bytes:
    """Copy the header with our own DC table, and with no metadata but the colour space."""
    kept, at = [file[:2]], 2
    while True:
        marker, end = file[at + 1], at + 2 + int.from_bytes(file[at + 2 : at + 4])
        segment, at = bytearray(file[at:end]), end
        if marker == header.SCAN:
            segment[6:-3:2] = (selectors & 15 for selectors in segment[6:-3:2])
            return b"".join([*kept, b"\xff\xc4\x00\x1f\x00", _DC_TABLE, segment])
        is_metadata = marker >= header.JFIF and marker not in (header.JFIF, header.ADOBE)
        if not is_metadata and marker != header.RESTART_INTERVAL:
            kept.append(bytes(segment))


@helper(_nrt=False, forceinline=True)
def _write_dc(out: Any, bit: int, difference: int) -> Any:
    """Write a DC difference with the codes of `_DC_TABLE`, and return the next bit offset."""
    size = 64 - np.int64(leading_zeros(np.uint64(abs(difference))))
    length = 2 if size == 0 else 3 if size < 6 else size - 2
    code = 0 if size == 0 else size + 1 if size < 6 else (1 << length) - 2
    value = (difference - (difference < 0)) & ((1 << size) - 1)
    return bitstream.put(out, bit, (code << size | value) << (64 - length - size), length + size)


@kernel(
    types.int64(
        *(BYTES, ROWS, LOOKUPS, ROWS, _COEFFICIENTS, types.int64, types.int64),
        *(types.int64[::1], _FLAT, _FLAT),
    ),
    _nrt=False,
)
def rewrite(
    scan: Any,
    runs: Any,
    lookups: Any,
    blocks: Any,
    coefficients: Any,
    across: int,
    tile_mcus: int,
    dcs: Any,
    index: Any,
    out: Any,
) -> Any:
    """Write the index, and the scan as one run with `_DC_TABLE`. Return the bytes of the scan."""
    indexed = written = tile_start = 0
    for number in range(len(runs)):
        run = runs[number]
        bit = run[huffman.FIRST_BIT]
        for mcu in range(run[huffman.FIRST_MCU], run[huffman.END_MCU]):
            for place in range(len(blocks)):
                block, component = blocks[place], blocks[place, header.COMPONENT]
                ac_bit, bit, is_valid = huffman.read_block(
                    scan, bit, lookups, block, coefficients, False
                )
                run[huffman.DCS + component] = dc = run[huffman.DCS + component] + coefficients[0]
                if not (is_valid and bit <= run[huffman.END_BIT] and -1024 <= dc < 1024):
                    raise ValueError
                written, dcs[component] = _write_dc(out, written, dc - dcs[component]), dc
                written = bitstream.copy(scan, ac_bit, bit, out, written)
            if (mcu % across + 1) % tile_mcus == 0 or mcu % across + 1 == across:
                entry, tile_start = written - tile_start, written
                if entry >> LENGTH_BITS:
                    raise ValueError
                for component in range(3):
                    entry = entry << DC_BITS | dcs[component] & ((1 << DC_BITS) - 1)
                indexed = bitstream.put(index, indexed, entry << (64 - ENTRY_BITS), ENTRY_BITS)
    return bitstream.put(out, written, 0, -written % 8) // 8


@kernel(types.void(BYTES, *[types.int64] * 7, ROWS), _nrt=False)
def read_index(
    record: Any,
    start: int,
    down: int,
    across: int,
    tile_mcus: int,
    top: int,
    first: int,
    last: int,
    runs: Any,
) -> None:
    """Describe the tiles from `first` to `last` in each row from `top` on. `start` is a bit."""
    tiles = -(-across // tile_mcus)
    tile, bit, entry = 0, start + ENTRY_BITS * tiles * down, 0
    for number in range(len(runs)):
        run, row = runs[number], top + number
        for column, side in ((first, huffman.FIRST_BIT), (last, huffman.END_BIT)):
            while tile < row * tiles + column:
                entry = int(np.int64(bitstream.peek(record, start + ENTRY_BITS * tile)))
                tile, bit = (
                    tile + 1,
                    bit + ((entry >> (64 - LENGTH_BITS)) & ((1 << LENGTH_BITS) - 1)),
                )
            run[side] = bit
            for component in range(3 if side == huffman.FIRST_BIT else 0):
                dc = (entry << (LENGTH_BITS + DC_BITS * component)) >> (64 - DC_BITS)
                run[huffman.DCS + component] = dc
        run[huffman.FIRST_MCU] = row * across + first * tile_mcus
        run[huffman.END_MCU] = row * across + (across if last == tiles else last * tile_mcus)


@kernel(types.int64(BYTES, ROWS, LOOKUPS, ROWS, _COEFFICIENTS, ROWS, _FLAT, _FLAT), _nrt=False)
def join_runs(
    record: Any,
    runs: Any,
    lookups: Any,
    blocks: Any,
    coefficients: Any,
    last_dcs: Any,
    scan: Any,
    out: Any,
) -> Any:
    """Write runs as one stuffed scan, and return its bytes. Each follows a row of `last_dcs`."""
    written = 0
    for number in range(len(runs)):
        run, previous = runs[number], -1
        bit = run[huffman.FIRST_BIT]
        for place in range(len(blocks)):
            block, component, start = blocks[place], blocks[place, header.COMPONENT], bit
            ac_bit, bit, _ = huffman.read_block(record, bit, lookups, block, coefficients, False)
            if component != previous:
                dc = run[huffman.DCS + component] + coefficients[0]
                written, start = _write_dc(scan, written, dc - last_dcs[number, component]), ac_bit
            written, previous = bitstream.copy(record, start, bit, scan, written), component
        if bit > run[huffman.END_BIT]:
            raise ValueError
        written = bitstream.copy(record, bit, run[huffman.END_BIT], scan, written)
    return bitstream.stuff(scan, bitstream.put(scan, written, -1, -written % 8) // 8, out, 0)

"""Decodes many small JPEGs of one size in one call, to exactly libjpeg-turbo's pixels.

For 32 x 32 pixels, setting up the library's decoder costs as much as decoding. This decoder takes
only the commonest kind: one sequential scan of YCbCr, at 4:4:4 or 4:2:0. It raises ValueError or
IndexError for any other kind, and at any sign of damage.
"""

from typing import Any

import numpy as np
from numba import types

from feedrate.media.image.jpeg import bitstream, header, simd
from feedrate.media.jit import BYTES, helper, kernel

MAX_PIXELS = 96 * 96
_LOOKUP_BITS = 9  # Codes up to this long are looked up.
_ZIGZAG = np.array(
    sorted(range(64), key=lambda at: (d := at // 8 + at % 8, at // 8 if d % 2 else at % 8))
)


@helper(boundscheck=True)
def _read_quantisation(file: Any, layout: Any, quantisation: Any) -> None:
    """Read each component's quantisation table. Refuse a header with another colour space."""
    at, found, frame = 2, 0, layout[header.FRAME_OFFSET]
    while file[at + 1] != 0xDA:
        marker, body = file[at + 1], at + 4
        at += 2 + header.read_uint16(file, at + 2)
        if not (marker in (0xC0, 0xC4, 0xDB, 0xFE) or 0xE0 <= marker < 0xEE):
            raise ValueError
        for table in range(body, at if marker == 0xDB else 0, 65):
            if file[table] > 3 or table + 65 > at:
                raise ValueError
            for number in range(3):
                if file[frame + 8 + 3 * number] == file[table]:
                    found |= 1 << number
                    for place in range(64):
                        quantisation[64 * number + place] = file[table + 1 + place]
    for number in range(3):
        sampling = file[frame + 7 + 3 * number]
        usual = sampling == 0x11 or (number == 0 and sampling == 0x22)
        if found != 7 or not usual or file[frame + 6 + 3 * number] != number + 1:
            raise ValueError
    end = layout[header.SCAN_OFFSET]
    if file[end - 3] != 0 or file[end - 2] != 63 or file[end - 1] != 0:
        raise ValueError


@helper(boundscheck=True)
def _build_huffman_lookup(file: Any, table: int, codes: Any) -> None:
    """Map the next `_LOOKUP_BITS` bits to a symbol and its length, or to 0 for a longer code."""
    if not table:
        raise ValueError
    at, symbol = 0, table + 16
    for length in range(1, _LOOKUP_BITS + 1):
        for _ in range(file[table + length - 1]):
            for _ in range(1 << (_LOOKUP_BITS - length)):
                codes[at] = np.int64(file[symbol]) << 8 | length
                at += 1
            symbol += 1
    for rest in range(at, len(codes)):
        codes[rest] = 0


@helper(_nrt=False)
def _unstuff(file: Any, start: int, scan: Any) -> int:
    """Copy the scan without stuffed zeros, and return its bits. `scan` must fit the whole file."""
    at, count, last = np.uint64(start), np.uint64(0), np.uint64(len(file) - 1)
    while at < last:
        scan[count] = byte = file[at]
        at += np.uint64(1)
        if byte == 0xFF:
            if file[at] == 0xD9:
                return 8 * int(np.int64(count))
            if file[at] != 0:
                break
            at += np.uint64(1)
        count += np.uint64(1)
    raise ValueError


@helper(_nrt=False, forceinline=True)
def _read_coefficient(scan: Any, bit: int, codes: Any, file: Any, table: int) -> Any:
    """Return the next symbol, the value that follows it, and the bit offset after that."""
    word = bitstream.peek(scan, bit)
    entry = np.int64(codes[word >> np.uint64(64 - _LOOKUP_BITS)])
    symbol, length = (
        (entry >> 8, entry & 255) if entry else bitstream.read_symbol(word, file, table)
    )
    size = symbol & 15
    number = np.int64(word >> np.uint64(64 - length - size)) & ((1 << size) - 1)
    return symbol, number - ((1 << size) - 1) * (2 * number < 1 << size), bit + length + size


@helper(_nrt=False)
def _read_scan(
    file: Any, layout: Any, scan: Any, codes: Any, quantisation: Any, block_sums: Any, planes: Any
) -> int:
    """Decode the scan into a plane for each component, and return the number of bits read."""
    bit, side, stride = 0, layout[header.MCU_WIDTH], planes.shape[2]
    dcs = block_sums[simd.BLOCK_SIZE :]
    dcs[0] = dcs[1] = dcs[2] = 0
    for top in range(0, layout[header.HEIGHT], side):
        for left in range(0, layout[header.WIDTH], side):
            for number in range(3):
                blocks, dc_table, ac_table = header.component(layout, number)
                dc_codes, ac_codes, step = codes[2 * number], codes[2 * number + 1], 64 * number
                y, x = (top, left) if number == 0 else (top * 8 // side, left * 8 // side)
                for block in range(blocks):
                    symbol, value, bit = _read_coefficient(scan, bit, dc_codes, file, dc_table)
                    dcs[number] += value
                    magnitude = (
                        simd.add_coefficient(block_sums, 0, dcs[number] * quantisation[step])
                        + (symbol > 11) * 2**20
                    )
                    place = columns = 1
                    while place < 64:
                        symbol, value, bit = _read_coefficient(scan, bit, ac_codes, file, ac_table)
                        if symbol & 15 == 0 and symbol != 0xF0:
                            break
                        if (place := place + (symbol >> 4)) > 63:
                            raise ValueError
                        at = _ZIGZAG[np.uint64(place)]
                        magnitude += simd.add_coefficient(
                            block_sums, at, value * quantisation[np.uint64(step + place)]
                        )
                        place, columns = place + 1, max(columns, (at & 7) + 1)
                    if magnitude > simd.MAX_MAGNITUDE:
                        raise ValueError
                    row = number * planes.shape[1] + y + 8 * (block >> 1)
                    simd.finish_idct(
                        block_sums, columns, planes, row * stride + x + 8 * (block & 1), stride
                    )
    return bit


@helper(_nrt=False)
def _upsample_chroma(plane: Any, height: int, width: int, sums: Any, out: Any) -> None:
    """Double a chroma plane in both directions, with libjpeg's triangle filter."""
    stride, last = plane.shape[1] // 2, (width - 1) >> 1
    for y in range(height):
        other = min(max((y >> 1) + 2 * (y & 1) - 1, 0), (height - 1) >> 1)
        for x in range(0, stride, 8):
            near, far = 2 * stride * (y >> 1) + x, 2 * stride * other + x
            simd.blend_chroma_rows(plane, near, far, sums, y * stride + x + 1)
    for x in range(height * stride):  # One long loop is vectorised better than many short ones.
        out[2 * x] = np.int16(3 * sums[x + 1] + sums[x] + 8) >> 4
        out[2 * x + 1] = np.int16(3 * sums[x + 1] + sums[x + 2] + 7) >> 4
    for at in range(0, height * stride, stride):  # An edge is its own neighbour.
        out[2 * at] = (4 * sums[at + 1] + 8) >> 4
        out[2 * (at + last) + 1] = (4 * sums[at + last + 1] + 7) >> 4


@helper(_nrt=False, forceinline=True)
def _clamp(value: Any) -> Any:
    return min(max(np.int32(value), np.int32(0)), np.int32(255))


@helper(_nrt=False)
def _to_rgb(lumas: Any, blues: Any, reds: Any, out: Any) -> None:
    for x in range(len(out) // 3):
        blue, red = np.int32(blues[x] - 128), np.int32(reds[x] - 128)
        out[3 * x] = _clamp(lumas[x] + (np.int32(91881 * red + 32768) >> 16))
        out[3 * x + 1] = _clamp(lumas[x] + (np.int32(32768 - 22554 * blue - 46802 * red) >> 16))
        out[3 * x + 2] = _clamp(lumas[x] + (np.int32(116130 * blue + 32768) >> 16))


@helper(_nrt=False)
def _starts_with(file: Any, file_header: Any) -> bool:
    differs = np.uint8(len(file) < len(file_header) or not len(file_header))
    for at in range(min(len(file), len(file_header))):
        differs = np.uint8(differs | file[at] ^ file_header[at])
    return not differs


@kernel(types.uint8[:, :, :, ::1](BYTES, types.int64[::1]))
def decode_same_size(files: Any, offsets: Any) -> Any:
    """Decode files to N x H x W x 3. File `i` is `files[offsets[i] : offsets[i + 1]]`."""
    layout, file_header = header.read_layout(files[: offsets[1]]), files[:0]
    height, width = layout[header.HEIGHT], layout[header.WIDTH]
    if not 0 < height * width <= MAX_PIXELS or width < 8:  # libjpeg filters no narrower chroma.
        raise ValueError
    out = np.empty((len(offsets) - 1, height, width, 3), np.uint8)
    planes = np.empty((3, height + -height % 16, width + -width % 16), np.uint8)
    chroma, sums = np.empty_like(planes), np.zeros(planes[0].size // 2 + 2, np.int16)
    codes, quantisation = np.empty((6, 1 << _LOOKUP_BITS), np.uint16), np.empty(192, np.int64)
    scan, block_sums = (
        np.zeros(len(files) + bitstream.PADDING_BYTES, np.uint8),
        np.zeros(simd.BLOCK_SIZE + 3, np.int32),
    )
    for index in range(len(out)):
        file = files[offsets[index] : offsets[index + 1]]
        if not _starts_with(file, file_header):
            layout = header.read_layout(file)
            if layout[header.KIND] != header.SINGLE_SCAN or layout[header.COMPONENTS] != 3:
                raise ValueError
            if layout[header.HEIGHT] != height or layout[header.WIDTH] != width:
                raise ValueError
            file_header = file[: layout[header.SCAN_OFFSET]]
            _read_quantisation(file_header, layout, quantisation)
            for number in range(3):
                _, dc_table, ac_table = header.component(layout, number)
                _build_huffman_lookup(file_header, dc_table, codes[2 * number])
                _build_huffman_lookup(file_header, ac_table, codes[2 * number + 1])
        length = _unstuff(file, len(file_header), scan)
        if (
            not 0
            <= length
            - _read_scan(file_header, layout, scan, codes, quantisation, block_sums, planes)
            < 8
        ):
            raise ValueError
        is_subsampled, rows = layout[header.MCU_WIDTH] == 16, out[index].reshape(height, 3 * width)
        for number in range(1, 3 if is_subsampled else 0):
            _upsample_chroma(planes[number], height, width, sums, chroma[number].ravel())
        whole = chroma if is_subsampled else planes
        if width == planes.shape[2]:
            _to_rgb(planes[0].ravel(), whole[1].ravel(), whole[2].ravel(), rows.ravel())
        else:
            for y in range(height):
                _to_rgb(planes[0, y], whole[1, y], whole[2, y], rows[y])
    return out

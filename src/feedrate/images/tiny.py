"""Decodes many tiny JPEGs of one size in one call, to libjpeg-turbo's very pixels.

For 32 x 32 pixels, setting up the library's decoder costs as much as decoding. This one takes only
the commonest kind: one sequential scan of YCbCr, at 4:4:4 or 4:2:0. It raises ValueError or
IndexError for any other, and at any sign of damage. The terms are those of ITU-T T.81.
"""

from typing import Any

import numpy as np
from numba import types

from feedrate.images import bits, markers, vectors
from feedrate.images.jit import BYTES, helper, kernel

MOST_PIXELS = 96 * 96
_QUICK_BITS = 9  # Codes up to this long are looked up.
_ZIGZAG = np.array(
    sorted(range(64), key=lambda at: (d := at // 8 + at % 8, at // 8 if d % 2 else at % 8))
)


@helper(boundscheck=True)
def _read_steps(file: Any, layout: Any, steps: Any) -> None:
    """Each component's quantisation table. Also refuses what would change the colour space."""
    at, found, frame = 2, 0, layout[markers.FRAME_AT]
    while file[at + 1] != 0xDA:
        marker, body = file[at + 1], at + 4
        at += 2 + markers.pair(file, at + 2)
        if not (marker in (0xC0, 0xC4, 0xDB, 0xFE) or 0xE0 <= marker < 0xEE):
            raise ValueError
        for table in range(body, at if marker == 0xDB else 0, 65):
            if file[table] > 3 or table + 65 > at:
                raise ValueError
            for number in range(3):
                if file[frame + 8 + 3 * number] == file[table]:
                    found |= 1 << number
                    for place in range(64):
                        steps[64 * number + place] = file[table + 1 + place]
    for number in range(3):
        sampling = file[frame + 7 + 3 * number]
        usual = sampling == 0x11 or (number == 0 and sampling == 0x22)
        if found != 7 or not usual or file[frame + 6 + 3 * number] != number + 1:
            raise ValueError
    end = layout[markers.SCAN_AT]
    if file[end - 3] != 0 or file[end - 2] != 63 or file[end - 1] != 0:
        raise ValueError


@helper(boundscheck=True)
def _read_codes(file: Any, table: int, codes: Any) -> None:
    """A symbol and its code's length for all that the next bits can be. 0 for a longer code."""
    if not table:
        raise ValueError
    at, symbol = 0, table + 16
    for length in range(1, _QUICK_BITS + 1):
        for _ in range(file[table + length - 1]):
            for _ in range(1 << (_QUICK_BITS - length)):
                codes[at] = np.int64(file[symbol]) << 8 | length
                at += 1
            symbol += 1
    for rest in range(at, len(codes)):
        codes[rest] = 0


@helper(_nrt=False)
def _unstuff(file: Any, start: int, scan: Any) -> int:
    """Returns the scan's length in bits. `scan` is as long as the file, at least."""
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
def _value(scan: Any, bit: int, codes: Any, file: Any, table: int) -> Any:
    """The next symbol, the number that follows it, and the bit after that."""
    word = bits.peek(scan, bit)
    entry = np.int64(codes[word >> np.uint64(64 - _QUICK_BITS)])
    symbol, length = (entry >> 8, entry & 255) if entry else bits.read_symbol(word, file, table)
    size = symbol & 15
    number = np.int64(word >> np.uint64(64 - length - size)) & ((1 << size) - 1)
    return symbol, number - ((1 << size) - 1) * (2 * number < 1 << size), bit + length + size


@helper(_nrt=False)
def _read_scan(
    file: Any, layout: Any, scan: Any, codes: Any, steps: Any, work: Any, planes: Any
) -> int:
    """Fills a plane for each component, and returns the bits that it took."""
    bit, side, stride = 0, layout[markers.MCU_WIDTH], planes.shape[2]
    dcs = work[vectors.WORK :]
    dcs[0] = dcs[1] = dcs[2] = 0
    for top in range(0, layout[markers.HEIGHT], side):
        for left in range(0, layout[markers.WIDTH], side):
            for number in range(3):
                blocks, dc_table, ac_table = markers.component(layout, number)
                dc_codes, ac_codes, step = codes[2 * number], codes[2 * number + 1], 64 * number
                y, x = (top, left) if number == 0 else (top * 8 // side, left * 8 // side)
                for block in range(blocks):
                    symbol, value, bit = _value(scan, bit, dc_codes, file, dc_table)
                    dcs[number] += value
                    weight = vectors.add(work, 0, dcs[number] * steps[step]) + (symbol > 11) * 2**20
                    place = columns = 1
                    while place < 64:
                        symbol, value, bit = _value(scan, bit, ac_codes, file, ac_table)
                        if symbol & 15 == 0 and symbol != 0xF0:
                            break
                        if (place := place + (symbol >> 4)) > 63:
                            raise ValueError
                        at = _ZIGZAG[np.uint64(place)]
                        weight += vectors.add(work, at, value * steps[np.uint64(step + place)])
                        place, columns = place + 1, max(columns, (at & 7) + 1)
                    if weight > vectors.MOST_WEIGHT:
                        raise ValueError
                    row = number * planes.shape[1] + y + 8 * (block >> 1)
                    vectors.finish(
                        work, columns, planes, row * stride + x + 8 * (block & 1), stride
                    )
    return bit


@helper(_nrt=False)
def _enlarge(plane: Any, height: int, width: int, sums: Any, out: Any) -> None:
    """Colour that was stored at half the size, with the library's triangle filter."""
    stride, last = plane.shape[1] // 2, (width - 1) >> 1
    for y in range(height):
        other = min(max((y >> 1) + 2 * (y & 1) - 1, 0), (height - 1) >> 1)
        for x in range(0, stride, 8):
            near, far = 2 * stride * (y >> 1) + x, 2 * stride * other + x
            vectors.blend(plane, near, far, sums, y * stride + x + 1)
    for x in range(height * stride):  # One long loop is vectorised better than many short ones.
        out[2 * x] = np.int16(3 * sums[x + 1] + sums[x] + 8) >> 4
        out[2 * x + 1] = np.int16(3 * sums[x + 1] + sums[x + 2] + 7) >> 4
    for at in range(0, height * stride, stride):  # An edge is its own neighbour.
        out[2 * at] = (4 * sums[at + 1] + 8) >> 4
        out[2 * (at + last) + 1] = (4 * sums[at + last + 1] + 7) >> 4


@helper(_nrt=False, forceinline=True)
def _level(value: Any) -> Any:
    return min(max(np.int32(value), np.int32(0)), np.int32(255))


@helper(_nrt=False)
def _to_rgb(lumas: Any, blues: Any, reds: Any, out: Any) -> None:
    for x in range(len(out) // 3):
        blue, red = np.int32(blues[x] - 128), np.int32(reds[x] - 128)
        out[3 * x] = _level(lumas[x] + (np.int32(91881 * red + 32768) >> 16))
        out[3 * x + 1] = _level(lumas[x] + (np.int32(32768 - 22554 * blue - 46802 * red) >> 16))
        out[3 * x + 2] = _level(lumas[x] + (np.int32(116130 * blue + 32768) >> 16))


@helper(_nrt=False)
def _begins_with(file: Any, header: Any) -> bool:
    apart = np.uint8(len(file) < len(header) or not len(header))
    for at in range(min(len(file), len(header))):
        apart = np.uint8(apart | file[at] ^ header[at])
    return not apart


@kernel(types.uint8[:, :, :, ::1](BYTES, types.int64[::1]))
def decode(files: Any, offsets: Any) -> Any:
    """File `i` lies between `offsets[i]` and `offsets[i + 1]`. The first one sets the size."""
    layout, header = markers.read_layout(files[: offsets[1]]), files[:0]
    height, width = layout[markers.HEIGHT], layout[markers.WIDTH]
    if not 0 < height * width <= MOST_PIXELS or width < 8:  # Narrower colour is not filtered.
        raise ValueError
    out = np.empty((len(offsets) - 1, height, width, 3), np.uint8)
    planes = np.empty((3, height + -height % 16, width + -width % 16), np.uint8)
    colour, sums = np.empty_like(planes), np.zeros(planes[0].size // 2 + 2, np.int16)
    codes, steps = np.empty((6, 1 << _QUICK_BITS), np.uint16), np.empty(192, np.int64)
    scan, work = np.zeros(len(files) + bits.SLACK, np.uint8), np.zeros(vectors.WORK + 3, np.int32)
    for index in range(len(out)):
        file = files[offsets[index] : offsets[index + 1]]
        if not _begins_with(file, header):
            layout = markers.read_layout(file)
            if layout[markers.KIND] != markers.ONE_SCAN or layout[markers.COMPONENTS] != 3:
                raise ValueError
            if layout[markers.HEIGHT] != height or layout[markers.WIDTH] != width:
                raise ValueError
            header = file[: layout[markers.SCAN_AT]]
            _read_steps(header, layout, steps)
            for number in range(3):
                _, dc_table, ac_table = markers.component(layout, number)
                _read_codes(header, dc_table, codes[2 * number])
                _read_codes(header, ac_table, codes[2 * number + 1])
        length = _unstuff(file, len(header), scan)
        if not 0 <= length - _read_scan(header, layout, scan, codes, steps, work, planes) < 8:
            raise ValueError
        halved, rows = layout[markers.MCU_WIDTH] == 16, out[index].reshape(height, 3 * width)
        for number in range(1, 3 if halved else 0):
            _enlarge(planes[number], height, width, sums, colour[number].ravel())
        whole = colour if halved else planes
        if width == planes.shape[2]:
            _to_rgb(planes[0].ravel(), whole[1].ravel(), whole[2].ravel(), rows.ravel())
        else:
            for y in range(height):
                _to_rgb(planes[0, y], whole[1, y], whole[2, y], rows[y])
    return out

"""Parses a JPEG's header, up to its first scan. This is plain Python, so that nothing compiles."""

import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.media.image.jpeg import simd

BASELINE, PROGRESSIVE, HUFFMAN, END, SCAN, QUANTISATION = 0xC0, 0xC2, 0xC4, 0xD9, 0xDA, 0xDB
RESTART, RESTART_INTERVAL, JFIF, ADOBE, COMMENT = 0xD0, 0xDD, 0xE0, 0xEE, 0xFE
"""The second bytes of the markers."""

COMPONENT, DC_TABLE, AC_TABLE, Y, X, DOWN, ACROSS = range(7)
"""The columns of `Coding.blocks`: a block's component, its tables in `Coding.huffman`, its corner
in the component's part of an MCU, and the height and the width of that part."""

ZIGZAG = simd.PLACES[
    sorted(range(64), key=lambda at: (d := at // 8 + at % 8, at // 8 if d % 2 else at % 8))
]
"""The place in a block of each coefficient, in the order of the file."""

_UNZIGZAG = ZIGZAG.argsort()
_SEGMENT, _SIZE = struct.Struct(">BBH"), struct.Struct(">BHH")
_MAX_SIDE, _MAX_BLOCKS = 65_500, 10  # libjpeg refuses more.
_MAX_SHARED_BYTES = 700
_COMMON_SAMPLINGS = {
    luma + chroma for luma in (b"\x11", b"\x21", b"\x22") for chroma in (b"", b"\x11\x11")
}


class Window(NamedTuple):
    """A rectangle of pixels or MCUs. Its ends are not part of it."""

    top: int
    left: int
    bottom: int
    right: int


class Coding(NamedTuple):
    """How one sequential scan is coded. Its unit is the MCU, a few blocks of 8 x 8 samples."""

    mcu_height: int
    mcu_width: int
    blocks: NDArray[np.int64]
    """A row for each block of an MCU."""
    huffman: tuple[bytes, ...]
    """The tables in use: the slot, 16 counts of codes by their length, and the symbols."""
    quantisation: NDArray[np.uint8] | None
    """Each component's 64 steps, at `simd.PLACES`. It is None unless the scan is ordinary."""


class Header(NamedTuple):
    """What a JPEG's header says. Offsets count from the start of the bytes that were parsed."""

    height: int
    width: int
    size_offset: int
    scan_offset: int
    restart_interval: int
    coding: Coding | None
    """It is None unless the file has one sequential scan, and all the tables for it."""
    is_ordinary: bool
    """Whether it is grey, or YCbCr at 4:4:4, 4:2:2 or 4:2:0, with no fault that libjpeg sees."""

    def mcus(self) -> tuple[int, int]:
        """Count the MCUs down and across."""
        assert self.coding
        return -(-self.height // self.coding.mcu_height), -(-self.width // self.coding.mcu_width)


def read_header(file: bytes, at: int = 0) -> Header | None:
    """Parse a header. None means CMYK, 12 bits, arithmetic coding, damage, or no JPEG at all."""
    if not file.startswith(b"\xff\xd8", at):
        return None
    # Small images often share a header. This marker may be part of a table or a thumbnail, though.
    if (scan := file.find(b"\xff\xda\0\x0c", at, _MAX_SHARED_BYTES)) > 0:
        return _parse_shared(file[: scan + 14], at) or _parse(file, at)
    return _parse(file, at)


def _parse(file: bytes, at: int) -> Header | None:
    frame, frame_offset, frame_marker, restart_interval, is_ordinary = b"", 0, 0, 0, True
    tables: dict[int, tuple[bytes, ...]] = {HUFFMAN: (), QUANTISATION: ()}
    at, size = at + 2, len(file)
    while True:
        if at + 4 > size:
            return None
        lead, marker, length = _SEGMENT.unpack_from(file, at)
        body, at = at + 4, at + 2 + length
        if lead != 0xFF or not body <= at <= size:
            return None
        if marker in tables:
            tables[marker] += (file[body:at],)
        elif marker == JFIF:  # libjpeg warns of any version but 1.
            is_ordinary &= file[body : body + 5] != b"JFIF\0" or file[body + 5 : body + 6] == b"\1"
        elif marker == ADOBE:  # Its colour transform 1 is YCbCr.
            is_ordinary &= length >= 14 and file[body + 11] == 1
        elif JFIF < marker <= JFIF + 15 or marker == COMMENT:
            pass
        elif BASELINE <= marker <= PROGRESSIVE and not frame:
            frame, frame_offset, frame_marker = file[body:at], body, marker
        elif marker == RESTART_INTERVAL and length == 4:
            restart_interval = int.from_bytes(file[body:at])
        elif marker == SCAN:
            break
        else:
            return None
    if len(frame) not in (9, 15) or len(frame) != 6 + 3 * frame[5]:
        return None
    bits, height, width = _SIZE.unpack_from(frame)
    if bits != 8 or not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
        return None
    coding = None
    if frame_marker != PROGRESSIVE:
        coding = _read_coding(frame[6:], file[body:at], tables[HUFFMAN], tables[QUANTISATION])
    is_ordinary &= coding is not None and coding.quantisation is not None
    return Header(height, width, frame_offset + 1, at, restart_interval, coding, is_ordinary)


_parse_shared = functools.lru_cache(16)(_parse)


def _read_coding(
    components: bytes, scan: bytes, huffman: tuple[bytes, ...], quantisation: tuple[bytes, ...]
) -> Coding | None:
    """Interpret the frame's list of components, the scan's header and the tables' segments."""
    if not (layout := _read_layout(components, scan)):
        return None
    mcu_height, mcu_width, blocks, slots, is_ordinary = layout
    defined = _huffman_tables(huffman)
    try:
        used = tuple([defined[slot] for slot in slots])
    except KeyError:
        return None
    steps = _steps(quantisation, components[2::3]) if is_ordinary else None
    return Coding(mcu_height, mcu_width, blocks, used, steps)


@functools.lru_cache(64)
def _read_layout(
    components: bytes, scan: bytes
) -> tuple[int, int, NDArray[np.int64], list[int], bool] | None:
    """Return an MCU's sides and blocks, the Huffman slots in use, and whether all is ordinary."""
    names, samplings, selectors = components[::3], components[1::3], scan[2:-3:2]
    if len(scan) != 4 + 2 * len(names) or scan[0] != len(names) or scan[1:-3:2] != names:
        return None
    sides = [(8 * (each & 15), 8 * (each >> 4)) for each in samplings] if names[1:] else [(8, 8)]
    slots = [*{*(each >> 4 for each in selectors), *(16 + (each & 15) for each in selectors)}]
    blocks = [
        (number, slots.index(selector >> 4), slots.index(16 + (selector & 15)), y, x, down, across)
        for number, (selector, (down, across)) in enumerate(zip(selectors, sides, strict=True))
        for y in range(0, down, 8)
        for x in range(0, across, 8)
    ]
    if len(blocks) > _MAX_BLOCKS or not all(map(min, sides)):
        return None
    is_ordinary = (
        samplings in _COMMON_SAMPLINGS
        and len(set(names)) == len(names)
        and names != b"RGB"
        and scan.endswith(b"\x00\x3f\x00")  # Every coefficient, with all its bits.
    )
    mcu_height, mcu_width = map(max, zip(*sides, strict=True))
    return mcu_height, mcu_width, np.array(blocks, np.int64), slots, is_ordinary


def _huffman_tables(segments: Iterable[bytes]) -> dict[int, bytes]:
    """Return the tables by slot, 0 to 3 for DC and 16 to 19 for AC, or none if one is bad."""
    tables = {}
    for rest in segments:
        while rest:
            slot, length = rest[0], 17 + sum(rest[1:17])
            if slot & ~0x13 or length > len(rest) or length > 17 + 256:
                return {}
            tables[slot], rest = rest[:length], rest[length:]
    return tables


@functools.lru_cache(64)
def _steps(segments: tuple[bytes, ...], slots: bytes) -> NDArray[np.uint8] | None:
    """Return the quantisation tables in some slots, unless one is missing, bad or of 16 bits."""
    tables = {}
    for segment in segments:
        for at in range(0, len(segment), 65):
            if segment[at] > 3 or at + 65 > len(segment):
                return None
            tables[segment[at]] = segment[at + 1 : at + 65]
    if not all(slot in tables for slot in slots):
        return None
    steps = np.frombuffer(b"".join([tables[slot] for slot in slots]), np.uint8)
    return steps.reshape(-1, 64).take(_UNZIGZAG, 1)

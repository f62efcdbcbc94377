import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from feedrate.media.image import masks
from feedrate.media.image.pillow import ImageDecodeError
from pictures import picture, saved


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


@given(st.integers(1, 70), st.integers(1, 30), st.sampled_from([2, 256]), st.integers(0, 1000))
def test_every_row_filter_gives_pillows_levels(width, height, spread, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(spread, size=(height, 1 + width), dtype=np.uint8)
    rows[:, 0] = rng.integers(5, size=height)
    data, header = zlib.compress(rows.tobytes()), struct.pack(">IIB4x", width, height, 8)
    chunks = [(b"IHDR", header), (b"IDAT", data[:5]), (b"IDAT", data[5:]), (b"IEND", b"")]
    file = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)
    assert np.array_equal(masks._read_plain_png(file), Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("mode", ["L", "P"])
def test_a_damaged_mask_is_an_error_or_has_pillows_levels(mode):
    file = saved(picture(20, 9).convert(mode), "PNG")
    damaged = [file[:at] for at in range(0, len(file), 7)]
    damaged += [file[:at] + bytes([file[at] ^ 4]) + file[at + 1 :] for at in range(0, len(file), 3)]
    for each in [file, *damaged]:
        try:
            expected = np.asarray(Image.open(io.BytesIO(each)))
        except (OSError, SyntaxError, ValueError):
            with pytest.raises(ImageDecodeError):
                masks.decode_mask(each)
        else:
            assert np.array_equal(masks.decode_mask(each), expected)

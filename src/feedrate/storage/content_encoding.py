"""Objects that are stored compressed, with a Content-Encoding that says so."""

import errno

_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
"""By pyarrow's names. Its gzip reads zlib streams too, which is what HTTP calls deflate."""
_EXTENSIONS = {"gzip": (".gz", ".tgz"), "brotli": (".br",), "zstd": (".zst",)}


def codecs_of(encoding: str, path: str) -> list[str]:
    """The codecs to undo, in order.

    Uploads often put `identity`, `aws-chunked` or a character set in this header, and those change
    nothing. A file that is named `.gz` stays compressed, as it would be on a disk.
    """
    names = [name.strip() for name in reversed(encoding.lower().split(","))]
    codecs = [_CODECS[name] for name in names if name in _CODECS]
    return codecs[:-1] if codecs and path.lower().endswith(_EXTENSIONS[codecs[-1]]) else codecs


def decode(data: bytes, codecs: list[str], size: int | None = None) -> bytes:
    """All of the decoded bytes, or the first `size`, for which the start of `data` is enough."""
    import pyarrow as pa

    stream = pa.py_buffer(data)
    try:
        for codec in codecs:
            stream = pa.input_stream(stream, compression=codec)
        return bytes(stream.read(size))
    except OSError as error:
        reason = f"its Content-Encoding says {codecs[0]}, but it does not decode ({error})"
        raise OSError(errno.EIO, reason) from None

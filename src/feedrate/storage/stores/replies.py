"""Interprets HTTP replies for every store: statuses, ranges, Retry-After and Content-Encoding."""

import contextlib
import errno
import re
from typing import Any, NamedTuple, Protocol

import urllib3

from feedrate.storage.stores.base import ObjectData, Span, TransientError

CONTENT_STATUSES = (200, 206, 416)
_MAX_ERROR_BYTES = 65_536
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
"""pyarrow's name for each encoding. Its gzip also reads zlib streams, which HTTP calls deflate."""
_EXTENSIONS = {"gzip": (".gz", ".tgz"), "brotli": (".br",), "zstd": (".zst",)}
_CONTENT_RANGE = re.compile(r"\s*bytes[ =](\d+)-(\d+)/(\d+|\*)\s*", re.IGNORECASE)


class Headers(Protocol):
    """The headers of any HTTP client, looked up by lower-case names."""

    def get(self, name: str, /) -> Any: ...


class Reply(NamedTuple):
    status: int
    reason: str
    headers: Headers
    body: bytes
    """The body as it was sent, with any Content-Encoding still applied."""


def byte_range(span: Span) -> str:
    """Format the value of a Range header."""
    return f"bytes={span[0]}-{span[0] + span[1] - 1}"


def read_limit(status: int, span: Span | None, length: int | None) -> int | None:
    """Return how much of a body to read, or None for all. A server may ignore a range."""
    if status >= 300:
        return _MAX_ERROR_BYTES
    return span[1] if span and (status == 200 or (length or 0) > span[1]) else None


def content_of(reply: Reply, span: Span | None, version: str | None) -> ObjectData:
    """Check that a reply with one of `CONTENT_STATUSES` holds `span`, and return its content."""
    if reply.status == 416:  # The object is empty, or has shrunk.
        return ObjectData(b"", version, 0)
    start = span[0] if span else 0
    if reply.status == 200:
        if start:
            raise OSError(errno.EIO, "the server does not serve ranges, which shards need")
        size = reply.headers.get("content-length") or ""
    elif served := _CONTENT_RANGE.fullmatch(reply.headers.get("content-range") or ""):
        first, last, size = served.groups()
        if int(first) != start or len(reply.body) > int(last) - start + 1:
            raise OSError(
                errno.EIO,
                f"the server labels its reply as bytes {first} to {last}, but {len(reply.body):,} "
                f"from {start} were expected. A cache on the way may be ignoring Range",
            )
    else:
        raise OSError(errno.EIO, "the server sends a part without a valid Content-Range")
    encoding = reply.headers.get("content-encoding") or ""
    return ObjectData(reply.body, version, int(size) if size.isdecimal() else None, encoding)


def failure(status: int, reason: str, headers: Headers) -> Exception:
    """Make the exception for a failed status."""
    if status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(
            reason, throttled=status in (429, 503), retry_after=_retry_after(headers)
        )
    codes = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
    return OSError(codes.get(status, errno.EIO), reason)


def version_of(etag: str | None) -> str:
    """Normalise an ETag, which listings and headers spell differently."""
    return (etag or "").removeprefix("W/").strip('"')


def _retry_after(headers: Headers) -> float:
    """Parse Retry-After, which holds seconds or a date."""
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, OverflowError, ValueError):
        return float(urllib3.Retry().parse_retry_after(headers.get("retry-after") or "0"))
    return 0.0


def codecs_of(encoding: str, path: str) -> list[str]:
    """Return the codecs to undo for a Content-Encoding, in order.

    Uploads often put `identity`, `aws-chunked` or a character set in this header, and those change
    nothing. A file that is named `.gz` stays compressed, as it would be on a disk.
    """
    names = [name.strip() for name in reversed(encoding.lower().split(","))]
    codecs = [_CODECS[name] for name in names if name in _CODECS]
    return codecs[:-1] if codecs and path.lower().endswith(_EXTENSIONS[codecs[-1]]) else codecs


def decode_content(data: bytes, codecs: list[str], size: int | None = None) -> bytes:
    """Decode all of `data`, or only the first `size` bytes, for which a prefix is enough."""
    import pyarrow as pa

    stream = pa.py_buffer(data)
    try:
        for codec in codecs:
            stream = pa.input_stream(stream, compression=codec)
        return bytes(stream.read(size))
    except OSError as error:
        reason = f"its Content-Encoding says {codecs[0]}, but it does not decode ({error})"
        raise OSError(errno.EIO, reason) from None

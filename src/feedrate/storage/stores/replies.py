"""What an HTTP reply means, whichever store gave it and whichever client received it."""

import contextlib
import errno
import re
from typing import Any, NamedTuple, Protocol

import urllib3

from feedrate.storage.stores.base import Content, Span, TransientError

CONTENT_STATUSES = (200, 206, 416)
_MOST_ERROR_BYTES = 65_536
_CONTENT_RANGE = re.compile(r"\s*bytes[ =](\d+)-(\d+)/(\d+|\*)\s*", re.IGNORECASE)


class Headers(Protocol):
    """They are looked up in lower case."""

    def get(self, name: str, /) -> Any: ...


class Reply(NamedTuple):
    status: int
    reason: str
    headers: Headers
    body: bytes
    """As it was sent, with any Content-Encoding still applied."""


def byte_range(span: Span) -> str:
    """The value of a Range header."""
    return f"bytes={span[0]}-{span[0] + span[1] - 1}"


def read_limit(status: int, span: Span | None, length: int | None) -> int | None:
    """How much of a body to read, if not all. A server that ignores a range may send gigabytes."""
    if status >= 300:
        return _MOST_ERROR_BYTES
    return span[1] if span and (status == 200 or (length or 0) > span[1]) else None


def content_of(reply: Reply, span: Span | None, version: str) -> Content:
    """The content of a reply with one of `CONTENT_STATUSES`, if it starts where `span` does."""
    if reply.status == 416:  # The object is empty, or has shrunk.
        return Content(b"", version, 0)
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
    return Content(reply.body, version, int(size) if size.isdecimal() else None, encoding)


def failure(status: int, reason: str, headers: Headers) -> Exception:
    """The exception for a status that is no success."""
    if status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(
            reason, throttled=status in (429, 503), retry_after=_retry_after(headers)
        )
    codes = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
    return OSError(codes.get(status, errno.EIO), reason)


def version_of(etag: str | None) -> str:
    return (etag or "").removeprefix("W/").strip('"')


def _retry_after(headers: Headers) -> float:
    """The header holds seconds or a date."""
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, OverflowError, ValueError):
        return float(urllib3.Retry().parse_retry_after(headers.get("retry-after") or "0"))
    return 0.0

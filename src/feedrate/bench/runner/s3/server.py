"""An S3 server that only reads, and serves files where they lie.

A real store's work is done on other machines. MinIO on the same one takes a millisecond of CPU for
each sample, as much as decoding does, and a benchmark would measure that.
"""

import asyncio
import bisect
import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

_PAGE, _CHUNK_BYTES = 1000, 1 << 20
_RANGE = re.compile(r"\r\nrange: *bytes=(\d*)-(\d*)", re.IGNORECASE)
_WHEN = "2020-01-01T00:00:00.000Z", "Wed, 01 Jan 2020 00:00:00 GMT"
_XML = '<?xml version="1.0" encoding="UTF-8"?>'
_SPACE = 'xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'


class ReadOnlyS3:
    """Serves one set of objects under every bucket name, and accepts any credentials."""

    def __init__(self, files: Mapping[str, str]) -> None:
        """`files` has each key's path."""
        self._files, self._keys = files, sorted(files)
        self._sizes = {path: os.path.getsize(path) for path in set(files.values())}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(EOFError, OSError), contextlib.closing(writer):
            while True:
                request = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
                for chunk in self._answer(request):
                    writer.write(chunk)
                    await writer.drain()
                if not request.startswith(("GET", "HEAD")):  # Its body is still to come.
                    return

    def _answer(self, request: str) -> Iterator[bytes]:
        method, target, _ = request.split(" ", 2)
        path, _, query = target.partition("?")
        name, _, key = unquote(path).lstrip("/").partition("/")
        if method not in ("GET", "HEAD"):
            status, text = 403, _error("AccessDenied")
        elif key in self._files:
            yield from self._object(key, _RANGE.search(request), with_body=method == "GET")
            return
        elif key:
            status, text = 404, _error("NoSuchKey")
        elif "location" in (asked := dict(parse_qsl(query, keep_blank_values=True))):
            status, text = 200, f"<LocationConstraint {_SPACE}/>"
        else:
            status, text = 200, self._listing(name, asked)
        body = (_XML + text).encode()
        yield _head(status, len(body), "Content-Type: application/xml") + body * (method != "HEAD")

    def _object(self, key: str, span: re.Match[str] | None, *, with_body: bool) -> Iterator[bytes]:
        size = self._size(key)
        start, end = 0, size
        lines = [f'ETag: "{size:032x}-1"', f"Last-Modified: {_WHEN[1]}", "Accept-Ranges: bytes"]
        if span and span[1]:
            start, end = int(span[1]), min(int(span[2] or size) + 1, size)
        elif span and span[2]:
            start = max(size - int(span[2]), 0)
        if span and start >= end:
            yield _head(416, 0, f"Content-Range: bytes */{size}")
            return
        lines += [f"Content-Range: bytes {start}-{end - 1}/{size}"] if span else []
        head = _head(206 if span else 200, end - start, *lines)
        if with_body:
            with open(self._files[key], "rb", 0) as file:
                file.seek(start)
                for at in range(start, end, _CHUNK_BYTES):
                    yield head + file.read(min(_CHUNK_BYTES, end - at))
                    head = b""
        yield head

    def _listing(self, name: str, asked: Mapping[str, str]) -> str:
        prefix, delimiter = asked.get("prefix", ""), asked.get("delimiter", "")
        most = min(int(asked.get("max-keys", _PAGE)), _PAGE)
        after = max(asked.get(each, "") for each in ("continuation-token", "start-after", "marker"))
        spell = quote if "encoding-type" in asked else escape
        keys, found = self._keys, list[str]()
        at = max(bisect.bisect_left(keys, prefix), bisect.bisect_right(keys, after))
        while (more := at < len(keys) and keys[at].startswith(prefix)) and len(found) < most:
            key = keys[at]
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                folder = key[: cut + len(delimiter)]
                found.append(f"<CommonPrefixes><Prefix>{spell(folder)}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(keys, folder + "\U0010ffff")
            else:
                size, at = self._size(key), at + 1
                found.append(
                    f"<Contents><Key>{spell(key)}</Key><LastModified>{_WHEN[0]}</LastModified>"
                    f'<ETag>"{size:032x}-1"</ETag><Size>{size}</Size>'
                    "<StorageClass>STANDARD</StorageClass></Contents>"
                )
        fields = {"Name": name, "Prefix": spell(prefix), "KeyCount": len(found), "MaxKeys": most}
        fields["IsTruncated"] = str(more).lower()
        if "encoding-type" in asked:
            fields["EncodingType"] = "url"
        if more:
            token = "NextContinuationToken" if "list-type" in asked else "NextMarker"
            fields[token] = escape(keys[at - 1])
        top = "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())
        return f"<ListBucketResult {_SPACE}>{top}{''.join(found)}</ListBucketResult>"

    def _size(self, key: str) -> int:
        return self._sizes[self._files[key]]


def _head(status: int, length: int, *lines: str) -> bytes:
    first = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
    return "\r\n".join([first, f"Content-Length: {length}", *lines, "", ""]).encode()


def _error(code: str) -> str:
    return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"

"""A web server. It cannot list, so it serves a pack, a manifest or named shards."""

import errno
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from feedrate.errors import InputError
from feedrate.storage.stores.base import Entry, Page, failure, known_options, version_of
from feedrate.storage.stores.connections import Connections, Reply

_MOST_REDIRECTS = 8
_AS_THEY_ARE = "/%?&=+:@,;!$'()*~"


def connect(
    scheme: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[Web, str]":
    try:
        address = urlsplit(f"{scheme}://{rest}")
        has_login = address.port != -1 and "@" in address.netloc
    except ValueError:
        raise InputError(f"the {scheme}:// address has no valid host and port.") from None
    if has_login:
        raise InputError(
            'the address holds a login. Pass storage_options={"headers": {"Authorization": ...}}.'
        )
    known = known_options(options, {"headers": (), "verify": ()})
    verify = known.get("verify", True)
    if not isinstance(verify, bool) and not os.path.isfile(verify):
        raise InputError(f"storage_options: verify names no file of certificates: {verify!r}")
    headers = {"User-Agent": "feedrate", **known.get("headers", {})}
    headers = {str(name): str(value).strip() for name, value in headers.items()}
    if not all(text.isprintable() for pair in headers.items() for text in pair):
        raise InputError("storage_options: a header holds a line break.")
    web = Web(f"{scheme}://{address.netloc}", address.query, headers, Connections(timeout, verify))
    return web, unquote(address.path).lstrip("/")


class Web:
    def __init__(
        self, origin: str, query: str, headers: dict[str, str], connections: Connections
    ) -> None:
        """The query goes with every request, and is never shown, since it may hold a token."""
        self._origin, self._query = origin, query and f"?{quote(query, _AS_THEY_ARE)}"
        self._headers, self._connections = headers, connections

    def url(self, path: str) -> str:
        return f"{self._origin}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> Page:
        raise OSError(
            errno.ENOTSUP,
            "a web server lists no folders, so the address must be that of a pack, a manifest, a "
            "COCO file or shards such as train-{000..127}.tar",
        )

    def head(self, path: str) -> Entry:
        """By GET, since a signed address is valid for one method only."""
        reply = self._follow(path, (0, 1))
        if reply.headers.get_content_type() == "text/html":  # A folder's page, or a login form.
            raise FileNotFoundError(errno.ENOENT, "it is a web page")
        whole = reply.headers.get("Content-Range", "").rpartition("/")[2]
        size = reply.headers.get("Content-Length", "") if reply.status == 200 else whole
        known = size.isdecimal()
        return Entry(int(size) if known else len(self.get(path, None)[0]), _version(reply))

    def get(self, path: str, span: tuple[int, int] | None) -> tuple[bytes, str]:
        reply = self._follow(path, span)
        return b"" if reply.status == 416 else reply.body, _version(reply)

    def _follow(self, path: str, span: tuple[int, int] | None) -> Reply:
        origin, target = self._origin, f"/{quote(path, errors='surrogateescape')}{self._query}"
        for _ in range(_MOST_REDIRECTS):
            headers = self._headers if origin == self._origin else {}  # They may hold a token.
            reply = self._connections.get(origin, target, headers, span)
            if reply.status in (200, 206, 416):
                return reply
            if reply.status not in (301, 302, 303, 307, 308):
                raise failure(reply.status, f"the server answers {reply.status} {reply.reason}")
            moved = urlsplit(urljoin(origin + target, reply.headers.get("Location", "")))
            if moved.scheme not in ("https", origin.partition(":")[0]):
                raise OSError(errno.EIO, f"the server redirects to {moved.scheme}://")
            origin = f"{moved.scheme}://{moved.netloc}"
            target = quote(moved.path + (moved.query and f"?{moved.query}"), _AS_THEY_ARE)
        raise OSError(errno.ELOOP, f"the server redirects more than {_MOST_REDIRECTS} times")


def _version(reply: Reply) -> str:
    return version_of(reply.headers.get("ETag")) or reply.headers.get("Last-Modified", "")

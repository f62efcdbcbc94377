"""A plain web server. It cannot list folders, so it serves a pack, a manifest or named shards."""

import contextlib
import errno
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from feedrate.errors import InputError
from feedrate.storage.per_process import per_process
from feedrate.storage.stores.base import (
    ListingPage,
    ObjectData,
    ObjectInfo,
    Span,
    normalize_options,
)
from feedrate.storage.stores.connections import Connections
from feedrate.storage.stores.credentials import Credentials
from feedrate.storage.stores.redirects import (
    MAX_REDIRECTS,
    REDIRECT_STATUSES,
    SAFE_CHARACTERS,
    Address,
    redirected,
    too_many_redirects,
)
from feedrate.storage.stores.replies import CONTENT_STATUSES, Reply, content_of, failure, version_of

_REDIRECT_SECONDS, _MAX_CACHED_REDIRECTS = (
    60,
    4096,
)  # A redirect's target may be signed, and expire.
_USER_AGENT = {"User-Agent": "feedrate"}


def connect(
    scheme: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[WebStore, str]":
    try:
        address = urlsplit(f"{scheme}://{rest}")
        has_login = address.port != -1 and "@" in address.netloc
    except ValueError:
        raise InputError(f"the {scheme}:// address has no valid host and port.") from None
    if has_login:
        raise InputError(
            'the address holds a login. Pass storage_options={"headers": {"Authorization": ...}}.'
        )
    known = normalize_options(options, {"headers": (), "verify": ()})
    given = known.get("headers", {})
    headers = {str(name): str(value).strip() for name, value in given.items()}
    if not all(text.isprintable() for pair in headers.items() for text in pair):
        raise InputError("storage_options: a header holds a line break.")
    secrets = {"query": quote(address.query, SAFE_CHARACTERS), "headers": headers}
    credentials = Credentials({name: value for name, value in secrets.items() if value})
    connections = Connections(timeout, known.get("verify", True))
    path = _TypedPath(address.path.lstrip("/"))
    return WebStore(f"{scheme}://{address.netloc}", path, credentials, connections), path.plain


class _TypedPath:
    """The path of the user's address, which is sent as it was typed.

    A server tells `a%2Fb` from `a/b`, and a signature covers the exact spelling. Keys, which come
    from manifests and packs, are plain names and are quoted.
    """

    def __init__(self, typed: str) -> None:
        segments = re.sub("%(?![0-9A-Fa-f]{2})", "%25", typed).split("/")
        names = [unquote(segment).replace("/", "%2F") for segment in segments]
        self.plain = "/".join(names)
        self._typed = {
            (depth, name): quote(segment, SAFE_CHARACTERS, errors="surrogateescape")
            for depth, (name, segment) in enumerate(zip(names, segments, strict=True))
        }
        # The keys that a range of shards expands to inherit its escaped slashes.
        self._keeps_slashes = "{" in names[-1] and "%2f" in segments[-1].lower()

    def quoted(self, path: str) -> str:
        names = enumerate(path.split("/"))
        return "/".join(self._typed.get(each) or self._quoted_name(each[1]) for each in names)

    def _quoted_name(self, name: str) -> str:
        quoted = quote(name, errors="surrogateescape")
        return quoted.replace("%252F", "%2F") if self._keeps_slashes else quoted


class WebStore:
    """One origin. The query and the headers count as credentials, since either may hold a token."""

    def __init__(
        self, origin: str, path: _TypedPath, credentials: Credentials, connections: Connections
    ) -> None:
        self._origin, self._path = origin, path
        self._credentials, self._connections = credentials, connections

    def url(self, path: str) -> str:
        return f"{self._origin}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        raise OSError(
            errno.ENOTSUP,
            "a web server lists no folders, so the address must be that of a pack, a manifest, a "
            "COCO file or shards such as train-{000..127}.tar",
        )

    def head(self, path: str) -> ObjectInfo:
        """Describe an object with a one-byte GET, since a signed URL allows only one method."""
        reply, _ = self._follow(self._address(path), (0, 1))
        kind = (reply.headers.get("content-type") or "").partition(";")[0].strip().lower()
        if kind == "text/html" and reply.status != 416:  # A folder's page, or a login form.
            raise FileNotFoundError(errno.ENOENT, "it is a web page")
        size = content_of(reply, (0, 1), version := _version(reply)).size
        return ObjectInfo(len(self.get(path, None).data) if size is None else size, version)

    def get(self, path: str, span: Span | None) -> ObjectData:
        reply = self._get_part(path, span) if span else self._follow(self._address(path), None)[0]
        return content_of(reply, span, _version(reply))

    def _get_part(self, path: str, span: Span) -> Reply:
        """Fetch a range. Redirects are cached briefly, or every sample would be two requests."""
        redirects: dict[str, tuple[Address, float]] = per_process(self, "redirects", dict)
        moved, until = redirects.get(path, (None, 0))
        if moved and time.monotonic() < until:
            with contextlib.suppress(OSError):  # The target has expired, so ask for a new one.
                return self._follow(moved, span)[0]
        reply, reached = self._follow(first := self._address(path), span)
        if reached != first:
            if len(redirects) >= _MAX_CACHED_REDIRECTS:
                redirects.clear()
            redirects[path] = reached, time.monotonic() + _REDIRECT_SECONDS
        return reply

    def _address(self, path: str) -> Address:
        if self._credentials.missing:
            raise self._credentials.missing_error()
        query = self._credentials.given.get("query")
        return Address(self._origin, f"/{self._path.quoted(path)}" + (f"?{query}" if query else ""))

    def _follow(self, address: Address, span: Span | None) -> tuple[Reply, Address]:
        """Follow any redirects, and return the last reply with the address that gave it."""
        given = self._credentials.given.get("headers", {})
        for _ in range(MAX_REDIRECTS):
            headers = _USER_AGENT | given if address.origin == self._origin else _USER_AGENT
            reply = self._connections.get(*address, headers, span)
            if reply.status in CONTENT_STATUSES:
                return reply, address
            if reply.status not in REDIRECT_STATUSES:
                reason = f"the server answers {reply.status} {reply.reason}"
                raise failure(reply.status, reason, reply.headers)
            address = redirected(address, reply.headers.get("location"))
        raise too_many_redirects()


def _version(reply: Reply) -> str:
    return version_of(reply.headers.get("etag")) or reply.headers.get("last-modified") or ""

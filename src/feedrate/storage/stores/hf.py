"""A dataset repository on the Hugging Face Hub, at one commit.

The Hub limits how often a file may be resolved, and answers with a signed URL on another host. That
URL is shared by a machine's workers and ranks until it is refused. The token goes to the Hub alone.

huggingface_hub parses addresses and rate limits, and finds the token and the endpoint. The requests
are those that it would make, but go over `Connections`, because its client retries by itself,
quotes URLs in errors, and resolves a file again for each range.
"""

import errno
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

import huggingface_hub
import msgspec
from huggingface_hub import constants
from huggingface_hub.errors import HfUriError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from feedrate.errors import InputError, Outage
from feedrate.storage.per_process import per_process
from feedrate.storage.shared_folder import SharedFolder
from feedrate.storage.stores.base import (
    ListingPage,
    ObjectData,
    ObjectInfo,
    Span,
    TransientError,
    normalize_options,
)
from feedrate.storage.stores.connections import Connections
from feedrate.storage.stores.credentials import Credentials, Token
from feedrate.storage.stores.redirects import (
    MAX_REDIRECTS,
    REDIRECT_STATUSES,
    Address,
    redirected,
    too_many_redirects,
)
from feedrate.storage.stores.replies import CONTENT_STATUSES, Reply, content_of, failure, version_of
from feedrate.system.machine import process_group_size
from feedrate.version import __version__

Resource = TypeVar("Resource")

_OPTIONS = {"token": (), "anon": ("anonymous",), "endpoint": ("endpoint_url",), "verify": ()}
_FORM = "hf://datasets/OWNER/NAME, with @REVISION and /PATH if need be"
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<[^>?]*\?([!-;=?-~]+)>\s*;\s*rel="?next\b')
_EXPIRED_STATUSES = (400, 401, 403, 404, 410)
_RENEWALS = 2  # The first may only find a URL that another process left, and that is old too.
_MAX_LINKS = 4096
_SMALL_FILE_BYTES = 10 * 2**20  # The Hub keeps no larger file in git itself.
_SHARED_BYTES = 1_000_000_000


class _RepositoryInfo(msgspec.Struct):
    sha: str
    gated: bool | str | None = None


class _LargeFile(msgspec.Struct):
    oid: str


class _TreeEntry(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0
    lfs: _LargeFile | None = None


class _Link(NamedTuple):
    """What resolving a file gives. Its address is a secret, so no store keeps one on itself."""

    address: Address
    info: ObjectInfo


def connect(
    _: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[HubStore, str]":
    if not rest.startswith("datasets/"):
        raise InputError(f"an hf:// address is {_FORM}.")
    try:
        uri = huggingface_hub.parse_hf_uri(f"hf://{rest}")
    except HfUriError:  # Its text quotes the address, where somebody may have put a token.
        raise InputError(f"an hf:// address is {_FORM}.") from None
    if huggingface_hub.is_offline_mode():
        raise InputError(f"cannot open hf://datasets/{uri.id}, since HF_HUB_OFFLINE is set.")
    known = normalize_options(options, _OPTIONS)
    if not isinstance(known.get("token", ""), str | bool):
        raise InputError("storage_options: token must be text, or False to send none.")
    # huggingface_hub reads the variable only when it is imported.
    endpoint = str(known.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT)
    if not re.fullmatch(r"https?://[\w.\[\]:-]+(/[\w./~%-]*)?", endpoint, re.ASCII):
        raise InputError("the Hub's endpoint must be an http(s):// address with no login or query.")
    store = HubStore(uri.id, uri.revision or "main", endpoint.rstrip("/"), known, timeout)
    return store, uri.path_in_repo + "/" * bool(uri.path_in_repo and rest.endswith("/"))


class HubStore:
    """A `Store` and a `Repository`."""

    rate_window_seconds = 300.0

    def __init__(
        self, name: str, revision: str, endpoint: str, options: Mapping[str, Any], timeout: float
    ) -> None:
        self._name, self._revision, self._endpoint = name, revision, endpoint
        self._root = urlsplit(endpoint).path
        self._origin = endpoint.removesuffix(self._root)
        token = False if options.get("anon") else options.get("token")
        self._is_anonymous = token is False
        self._finds_token = token is True or not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
        self._credentials = Credentials({"token": token} if isinstance(token, str) else {})
        self._connections = Connections(timeout, options.get("verify", True))
        self._shared = SharedFolder((endpoint, name), _SHARED_BYTES)
        self._is_pinned = False

    def pin(self) -> None:
        info, _ = self._api(
            _RepositoryInfo, f"revision/{quote(self._revision, '')}?expand=sha&expand=gated"
        )
        if not _COMMIT.fullmatch(info.sha):
            raise OSError(errno.EIO, f"{self._endpoint} names no commit for the revision")
        if info.gated:  # Anybody may list such a repository, so only reading would fail.
            self._ask_hub("GET", f"/api/datasets/{self._name}/auth-check")
        self._revision, self._is_pinned = _commit_of_all_ranks(self.url(""), info.sha), True

    def url(self, path: str) -> str:
        return f"hf://datasets/{self._name}@{self._revision}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        """List a page. Only the query of the next link is used, since its host gets the token."""
        folder = prefix and "/" + quote(prefix.removesuffix("/"), "", errors="surrogateescape")
        query = token or f"recursive={str(deep).lower()}&expand=false"
        try:
            entries, reply = self._api(list[_TreeEntry], f"tree/{self._revision}{folder}?{query}")
        except _NoSuchEntry:
            if token:
                raise
            return ListingPage([], {}, None)
        links = reply.headers.get("link") or ""
        if not (following := _NEXT_PAGE.search(links)) and re.search(r'rel="?next\b', links):
            raise OSError(errno.EIO, "the Hub's link to the next page of the listing is malformed")
        files = {
            each.path: ObjectInfo(each.size, (each.lfs or each).oid or self._revision)
            for each in entries
            if each.type == "file"
        }
        folders = [f"{each.path}/" for each in entries if each.type == "directory" and not deep]
        return ListingPage(folders, files, following[1] if following else None)

    def head(self, path: str) -> ObjectInfo:
        return self._link(path).info

    def get(self, path: str, span: Span | None) -> ObjectData:
        link = self._link(path)
        is_from_hub = link.address.origin == self._origin
        if not (is_from_hub and link.info.size <= _SMALL_FILE_BYTES and self._shared.is_usable):
            return self._download(path, link, span)
        # Each request for it counts against the limit, so it is fetched whole and kept.
        name, (start, size) = ("file", self._revision, path), span or (0, link.info.size)
        if (data := self._shared.read(name, start, size)) is None:
            data = self._shared.once(name, partial(self._download_whole, path, link))
            data = data[start : start + size]
        return ObjectData(data, None, link.info.size)

    def _download_whole(self, path: str, link: _Link) -> bytes:
        if len(data := self._download(path, link, None).data) != link.info.size:
            raise TransientError("the reply was cut short")
        return data

    def _download(self, path: str, link: _Link, span: Span | None) -> ObjectData:
        reply, address = self._follow("GET", link.address, span)
        for _ in range(_RENEWALS):
            if reply.status in _EXPIRED_STATUSES:
                link = self._link(path, stale=link)
                reply, address = self._follow("GET", link.address, span)
        if reply.status in CONTENT_STATUSES:
            return content_of(reply, span, None)
        if address.origin == self._origin:
            raise self._failure(reply)
        raise failure(reply.status, f"{address.origin} answers {reply.status}", reply.headers)

    def _link(self, path: str, stale: _Link | None = None) -> _Link:
        links: dict[str, _Link] = per_process(self, "links", dict)
        if (link := links.get(path)) is None or link == stale:
            found = self._shared.once(
                ("link", self._revision, path),
                lambda: msgspec.json.encode(self._resolve(path)),
                stale=stale and msgspec.json.encode(stale),
            )
            if len(links) >= _MAX_LINKS:
                links.clear()
            link = links[path] = msgspec.json.decode(found, type=_Link)
        return link

    def _resolve(self, path: str) -> _Link:
        """Ask where a file is. The request has no Range, which a signature might then cover."""
        name = quote(path, errors="surrogateescape")
        reply, address = self._ask_hub(
            "HEAD", f"/datasets/{self._name}/resolve/{self._revision}/{name}"
        )
        size = reply.headers.get("x-linked-size") or ""
        version = version_of(reply.headers.get("x-linked-etag") or reply.headers.get("etag"))
        if reply.status in REDIRECT_STATUSES:
            address = redirected(address, reply.headers.get("location"))
        else:
            size = size or reply.headers.get("content-length") or ""
        if not size.isdecimal():
            raise OSError(errno.EIO, f"{self._endpoint} does not state the file's size")
        return _Link(address, ObjectInfo(int(size), version or self._revision))

    def _api(self, kind: type[Resource], target: str) -> tuple[Resource, Reply]:
        reply, _ = self._ask_hub("GET", f"/api/datasets/{self._name}/{target}")
        if reply.status in REDIRECT_STATUSES:
            reason = f"{self._endpoint} redirects to another host. Set HF_ENDPOINT to that one"
            raise OSError(errno.EIO, reason)
        try:
            return msgspec.json.decode(reply.body, type=kind), reply
        except msgspec.DecodeError:
            raise TransientError(f"the reply of {self._endpoint} is not the Hub's") from None

    def _ask_hub(self, method: str, target: str) -> tuple[Reply, Address]:
        """Return the Hub's last reply: a success, or a redirect to a file or another host."""
        address = Address(self._origin, self._root + target)
        reply, address = self._follow(method, address, None, to_the_end=False)
        if reply.status != 200 and reply.status not in REDIRECT_STATUSES:
            raise self._failure(reply)
        return reply, address

    def _follow(
        self, method: str, address: Address, span: Span | None, *, to_the_end: bool = True
    ) -> tuple[Reply, Address]:
        for _ in range(MAX_REDIRECTS):
            headers = {"User-Agent": f"feedrate/{__version__}"}
            if address.origin == self._origin and (token := self._token()):
                headers["Authorization"] = f"Bearer {token}"
            reply = self._connections.request(method, *address, headers, span)
            if reply.status not in REDIRECT_STATUSES:
                return reply, address
            moved = redirected(address, reply.headers.get("location"))
            leads_to_file = moved.origin != self._origin or reply.headers.get("x-linked-size")
            if leads_to_file and not to_the_end:
                return reply, address
            address = moved
        raise too_many_redirects()

    def _token(self) -> Any:
        return None if self._is_anonymous else self._credentials.current(self._find_token)

    def _find_token(self) -> Token | None:
        """Return the caller's token, or the saved one. No error quotes it."""
        token = self._credentials.given.get("token")
        try:
            token = token or (huggingface_hub.get_token() if self._finds_token else None)
        except Exception as error:  # It may read a file, or exchange an identity token.
            raise OSError(errno.EINVAL, f"cannot get a token ({type(error).__name__})") from None
        if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise OSError(errno.EINVAL, "the token holds a space or a character that is not ASCII")
        return Token(token) if token else None

    def _failure(self, reply: Reply) -> Exception:
        """Make the exception for a reply, without the Hub's text, which may quote the request."""
        status, headers, token = reply.status, reply.headers, self._token()
        code, message = headers.get("x-error-code"), headers.get("x-error-message") or ""
        if status == 429:
            return _throttled(reply, has_token=bool(token))
        if code == "EntryNotFound":
            return _NoSuchEntry(errno.ENOENT, "there is no such file")
        if code == "RevisionNotFound":
            return OSError(errno.EIO, "the repository has no such branch, tag or commit")
        if code == "EgressLimitReached":
            return Outage(errno.EIO, "the Hub's limit on downloads has been reached")
        if code == "GatedRepo":
            then = "with the account of this token" if token else f"and {_LOG_IN}"
            page = f"{self._endpoint}/datasets/{self._name}"
            reason = f"the dataset is gated. Ask for access at {page} {then}"
        elif message == "Access to this resource is disabled.":
            reason = "the Hub has disabled the repository"
        elif status == 401 and token and code != "RepoNotFound":
            if self._is_pinned and (newer := self._find_token()) and newer.value != token:
                self._credentials.reject(token)
                return TransientError("the token has expired (401)")
            reason = f"the Hub does not accept the token. To get another, {_LOG_IN}"
        elif status == 401 or code == "RepoNotFound":
            then = "and this token may not read it" if token else f"in which case {_LOG_IN}"
            reason = f"there is no such dataset, or it is private, {then}"
        elif status == 403 and token:
            reason = "the token has no permission to read the repository (403)"
        else:
            return failure(status, f"the Hub answers {status}", headers)
        # Once the dataset is open, losing access is no fault of a sample, so none is skipped.
        return (Outage if self._is_pinned else PermissionError)(errno.EACCES, reason)


class _NoSuchEntry(FileNotFoundError):
    """The commit exists, but has no such file or folder."""


def _throttled(reply: Reply, *, has_token: bool) -> Exception:
    reason = "the Hub's rate limit is used up" + " (it is higher with a token)" * (not has_token)
    limit = parse_ratelimit_headers({"ratelimit": reply.headers.get("ratelimit") or ""})
    if limit and not limit.remaining:  # The seconds that are left have been rounded.
        return TransientError(reason, throttled=True, retry_after=limit.reset_in_seconds + 1)
    return failure(reply.status, reason, reply.headers)


def _commit_of_all_ranks(url: str, commit: str) -> str:
    """Return the commit that the job's first rank to ask has found, in case of a push since."""
    if process_group_size() < 2 and os.environ.get("WORLD_SIZE", "1") == "1":
        return commit
    from feedrate.system.ranks import first_proposal  # It imports torch.

    return first_proposal(url, commit)

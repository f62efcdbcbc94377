"""Google Cloud Storage. google-auth finds the credentials, and the JSON API does the rest."""

import errno
import json
import math
import os
import re
from collections.abc import Mapping
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote, urlencode

import google.auth
import msgspec
from google.auth.credentials import Credentials as GoogleCredentials
from google.auth.credentials import with_scopes_if_required
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from google.oauth2.credentials import Credentials as AccessToken

from feedrate.errors import InputError
from feedrate.storage.per_process import per_process
from feedrate.storage.stores.base import (
    ListingPage,
    ObjectData,
    ObjectInfo,
    Span,
    TransientError,
    normalize_options,
)
from feedrate.storage.stores.credentials import Credentials, Token
from feedrate.storage.stores.replies import (
    CONTENT_STATUSES,
    Reply,
    byte_range,
    codecs_of,
    content_of,
    decode_content,
    failure,
)
from feedrate.storage.stores.sessions import (
    NETWORK_ERRORS,
    network_failure,
    new_session,
    read_reply,
)

Resource = TypeVar("Resource")

_OPTIONS = {
    "endpoint_url": ("endpoint", "api_endpoint"),
    "anon": ("anonymous", "skip_signature"),
    "token": ("credentials", "key_file", "service_account"),
    "project": ("user_project",),
    "requester_pays": (),
}
_CAUSES = {
    401: "the store does not accept the credentials",
    403: "access is denied",
    404: "there is no such object",
}
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]  # Impersonation takes no narrower one.
_DEFAULT_TOKENS = ("google_default", "cloud")
_ENDPOINT = "https://storage.googleapis.com"
_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"


class _ObjectResource(msgspec.Struct):
    name: str
    size: int
    generation: str | int = ""

    def entry(self) -> ObjectInfo:
        return ObjectInfo(self.size, str(self.generation))


class _ListResponse(msgspec.Struct, rename="camel"):
    kind: Literal["storage#objects"] | None = None
    items: list[_ObjectResource] | None = None
    prefixes: list[str] | None = None
    next_page_token: str | None = None

    def __post_init__(self) -> None:
        """Refuse other JSON, which could pass for a last page since empty lists are left out."""
        if self.kind is None and self.items is None and self.prefixes is None:
            raise ValueError("it is no listing")


def connect(
    scheme: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[GoogleStore, str]":
    bucket, _, path = rest.partition("/")
    if not re.fullmatch(r"[a-z\d]([\w.-]{0,220}[a-z\d])?", bucket, re.ASCII):
        raise InputError(f"a {scheme}:// address begins with a bucket's name, and holds no login.")
    known = normalize_options(options, _OPTIONS)
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        if "endpoint_url" not in known:
            known.setdefault("token", "anon")
        known.setdefault("endpoint_url", emulator if "://" in emulator else f"http://{emulator}")
    if not re.fullmatch(r"https?://[^\s@?#]+", str(known.setdefault("endpoint_url", _ENDPOINT))):
        raise InputError("endpoint_url must be an http(s):// address with no login and no query.")
    requester_pays = known.get("requester_pays")
    known["payer"] = (
        requester_pays
        if isinstance(requester_pays, str)
        else known.get("project")
        if requester_pays
        else None
    )
    if requester_pays and not known["payer"]:
        raise InputError("storage_options: requester_pays needs the project to bill.")
    return GoogleStore(scheme, bucket, known, timeout), path


class GoogleStore:
    def __init__(
        self, scheme: str, bucket: str, options: Mapping[str, Any], timeout: float
    ) -> None:
        self._scheme, self._bucket, self._timeout = scheme, bucket, timeout
        self._endpoint, self._payer = options["endpoint_url"].rstrip("/"), options["payer"]
        token = "anon" if options.get("anon") else options.get("token")
        is_secret = token not in (None, "anon", *_DEFAULT_TOKENS)
        if is_secret and (file := _key_file(token)):
            token, is_secret = file, False
        self._credentials = Credentials({"token": token} if is_secret else {})
        self._public_token = None if is_secret else token
        self._accepted = False
        """Whether the store has ever accepted the credentials."""

    def url(self, path: str) -> str:
        return f"{self._scheme}://{self._bucket}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        query = {"prefix": prefix, "delimiter": "" if deep else "/", "pageToken": token}
        query["fields"] = "kind,items(name,size,generation),prefixes,nextPageToken"
        listing = self._resource(_ListResponse, "", query)
        files = {each.name: each.entry() for each in listing.items or ()}
        return ListingPage(listing.prefixes or [], files, listing.next_page_token)

    def head(self, path: str) -> ObjectInfo:
        return self._resource(_ObjectResource, path, {"fields": "name,size,generation"}).entry()

    def get(self, path: str, span: Span | None) -> ObjectData:
        headers = {"User-Agent": "feedrate"} | ({"Range": byte_range(span)} if span else {})
        reply = self._send("/download", path, {"alt": "media"}, headers, span)
        return content_of(reply, span, reply.headers.get("x-goog-generation") or "")

    def _resource(self, kind: type[Resource], path: str, query: dict[str, str | None]) -> Resource:
        headers = {"User-Agent": "feedrate (gzip)"}  # JSON is compressed only for such an agent.
        reply = self._send("", path, query | {"prettyPrint": "false"}, headers, None)
        try:
            return msgspec.json.decode(_decoded(reply), type=kind, strict=False)
        except (msgspec.DecodeError, OSError):
            what = "a description of the object" if path else "a listing"
            raise TransientError(f"the reply of {self._endpoint} is not {what}") from None

    def _send(
        self,
        service: str,
        path: str,
        query: Mapping[str, str | None],
        headers: dict[str, str],
        span: Span | None,
    ) -> Reply:
        """Make a request about an object, or about the bucket's objects if `path` is empty."""
        fields = {
            name: each for name, each in {**query, "userProject": self._payer}.items() if each
        }
        name = path and f"/{quote(path, '~')}"
        url = f"{self._endpoint}{service}/storage/v1/b/{self._bucket}/o{name}?{urlencode(fields)}"
        login = None if self._public_token == "anon" else self._credentials.current(self._token)
        # Unless gzip is accepted, the store unpacks a gzipped object and ignores the range.
        headers = {**headers, "Accept-Encoding": "gzip", **(login or {})}
        session = per_process(self, "session", new_session)
        try:
            response = session.get(url, headers=headers, timeout=self._timeout, stream=True)
            reply = read_reply(response, span)
        except NETWORK_ERRORS as error:
            raise network_failure(error, self._endpoint) from None
        if reply.status not in CONTENT_STATUSES:
            raise self._failure(reply, login, listing=not path)
        self._accepted = True
        return reply

    def _failure(self, reply: Reply, login: Any, *, listing: bool) -> Exception:
        """Make the exception for a reply, without the store's text, which may quote the request."""
        status, cause = reply.status, _CAUSES.get(reply.status, "the store refuses")
        # The API's codes are the same for a missing bucket and a missing object, and for any
        # missing parameter, so only its text tells them apart. That only chooses our wording.
        message = _decoded(reply).lower() if status in (400, 404) else b""
        if status == 404 and (listing or b"bucket does not exist" in message):
            cause = "there is no such bucket"
        elif status == 400 and b"requester pays" in message:
            cause = "the bucket needs storage_options requester_pays, with a project to bill"
        elif status == 401 and login and self._accepted:  # Revoked early. A new token may do.
            self._credentials.reject(login)
            return TransientError("the credentials have expired (401)")
        elif status in (401, 403) and not login:
            reason = f"{_CAUSES[403]} (403)"
            if self._public_token == "anon":
                return failure(403, reason, reply.headers)
            if self._credentials.search_again(self._token):
                return TransientError(reason)
            return failure(403, f"{reason}, and no credentials were found", reply.headers)
        return failure(status, f"{cause} ({status})", reply.headers)

    def _token(self) -> Token | None:
        """Fetch a token, whose value is the headers that sign a request."""
        if (found := self._find_credentials()) is None:
            return None
        try:
            if not found.valid:
                found.refresh(partial(Request(), timeout=self._timeout))
        except GoogleAuthError as error:
            if isinstance(error, TransportError) or error.retryable:
                raise TransientError("cannot renew the credentials: no token was given") from None
            code = re.search(r"\b(invalid|unauthorized|access)_[a-z]+\b", str(error))
            reason = f"the credentials are refused or have expired ({code[0] if code else 401})"
            raise OSError(errno.EINVAL, reason) from None
        found.apply(headers := dict[str, str]())
        expiry = found.expiry.replace(tzinfo=UTC).timestamp() if found.expiry else math.inf
        return Token(headers, expiry)

    def _find_credentials(self) -> Any:
        """Load the credentials. No error quotes the `token` option, since it may be a key."""
        token = self._credentials.given.get("token", self._public_token)
        if token is None or token in _DEFAULT_TOKENS:
            try:
                return google.auth.default(_SCOPES)[0]
            except (DefaultCredentialsError, OSError):
                if os.environ.get(_KEY_FILE):
                    raise OSError(errno.EINVAL, f"{_KEY_FILE} names no valid key file") from None
                if token:
                    raise OSError(errno.EINVAL, "no credentials were found") from None
                return None
        if isinstance(token, str) and token.startswith("ya29."):
            return AccessToken(token.strip())
        try:
            if isinstance(token, str) and token.lstrip().startswith("{"):
                token = json.loads(token)
            elif isinstance(token, str | os.PathLike):
                token = json.loads(Path(token).read_bytes())
            if not isinstance(token, GoogleCredentials):
                token = google.auth.load_credentials_from_dict(dict(token))[0]
        except (GoogleAuthError, OSError, TypeError, ValueError):
            reason = "token is neither a valid key nor a file that holds one"
            raise OSError(errno.EINVAL, reason) from None
        return with_scopes_if_required(token, _SCOPES)


def _key_file(token: object) -> str | None:
    """Return the absolute path, if the token names a file."""
    path = os.path.expanduser(token) if isinstance(token, str | os.PathLike) else ""
    return os.path.abspath(path) if os.path.isfile(path) else None


def _decoded(reply: Reply) -> bytes:
    codecs = codecs_of(reply.headers.get("content-encoding") or "", "")
    return decode_content(reply.body, codecs) if codecs else reply.body

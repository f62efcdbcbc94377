"""Google Cloud Storage, through its JSON API."""

import contextlib
import errno
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import google.auth
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials, Credentials, with_scopes_if_required
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from google.cloud.storage import Client
from google.oauth2.credentials import Credentials as AccessToken

from feedrate.errors import InputError
from feedrate.storage.process import disown, own
from feedrate.storage.stores.base import Entry, Page, TransientError, failure, known_options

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
_NETWORK = (requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError)
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]  # Impersonation takes no narrower one.
_FIELDS = "items(name,size,generation),prefixes,nextPageToken"
_ENDPOINT = "https://storage.googleapis.com"
_KEY_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_MOST_CONNECTIONS = 1024  # The highest max_requests. They are opened only when needed.


def connect(
    scheme: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[Google, str]":
    bucket, _, path = rest.partition("/")
    if not re.fullmatch(r"[a-z\d]([\w.-]{0,220}[a-z\d])?", bucket, re.ASCII):
        raise InputError(f"a {scheme}:// address begins with a bucket's name, and holds no login.")
    known = known_options(options, _OPTIONS)
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        if "endpoint_url" not in known:
            known.setdefault("token", "anon")
        known.setdefault("endpoint_url", emulator if "://" in emulator else f"http://{emulator}")
    if not re.fullmatch(r"https?://[^\s@?#]+", str(known.setdefault("endpoint_url", _ENDPOINT))):
        raise InputError("endpoint_url must be an http(s):// address with no login and no query.")
    pays = known.get("requester_pays")
    known["payer"] = pays if isinstance(pays, str) else known.get("project") if pays else None
    if pays and not known["payer"]:
        raise InputError("storage_options: requester_pays needs the project to bill.")
    return Google(scheme, bucket, known, timeout), path


class _Signer(requests.auth.AuthBase):
    """The SDK's own repeats a refused request, and has every thread renew the token at once."""

    def __init__(self, credentials: Any, timeout: float) -> None:
        self._credentials, self._timeout, self._lock = credentials, timeout, threading.Lock()
        self.accepted = False

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.pop("X-Goog-API-Client", None)  # Usage statistics.
        request.headers["User-Agent"] = "feedrate (gzip)"  # Listings are compressed only so.
        if self._credentials:
            with self._lock:
                if not self._credentials.valid:
                    self._credentials.refresh(partial(Request(), timeout=self._timeout))
                self._credentials.apply(request.headers)
        return request


class _Link(NamedTuple):
    bucket: Any
    signer: _Signer


class Google:
    def __init__(
        self, scheme: str, bucket: str, options: Mapping[str, Any], timeout: float
    ) -> None:
        self._scheme, self._bucket, self._options, self._timeout = scheme, bucket, options, timeout
        self._token = "anon" if options.get("anon") else options.get("token", "google_default")
        self._found_none = False
        try:
            self._link()
        except TransientError as error:
            if "token" in options or os.environ.get(_KEY_FILE):
                raise InputError(f"cannot set up access to {self.url('')}: {error}.") from None
            self._token, self._found_none = "anon", True

    def url(self, path: str) -> str:
        return f"{self._scheme}://{self._bucket}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> Page:
        with self._asking(listing=True) as bucket:
            listing = bucket.list_blobs(
                prefix=prefix or None,
                delimiter=None if deep else "/",
                page_token=token,
                fields=_FIELDS,
                timeout=self._timeout,
                retry=None,
            )
            found = next(listing.pages)
            files = {blob.name: Entry(blob.size, str(blob.generation)) for blob in found}
            return Page(list(found.prefixes), files, listing.next_page_token)

    def head(self, path: str) -> Entry:
        with self._asking() as bucket:
            blob = bucket.blob(path)
            blob.reload(timeout=self._timeout, retry=None)
            return Entry(blob.size, str(blob.generation))

    def get(self, path: str, span: tuple[int, int] | None) -> tuple[bytes, str]:
        part = {"start": span[0], "end": span[0] + span[1] - 1} if span else {}
        with self._asking() as bucket:
            blob = bucket.blob(path)
            try:
                data = blob.download_as_bytes(
                    **part, raw_download=True, checksum=None, timeout=self._timeout, retry=None
                )
            except GoogleAPICallError as error:
                if error.code == 416:  # It has shrunk.
                    return b"", ""
                raise
            return data, str(blob.generation)

    @contextlib.contextmanager
    def _asking(self, *, listing: bool = False) -> Iterator[Any]:
        """The SDK's messages are never shown, since they quote whole replies."""
        bucket, signer = self._link()
        try:
            yield bucket
        except GoogleAPICallError as error:
            status = int(error.code or 500)
            if status == 401 and signer.accepted:  # Revoked early. A new token may do.
                disown(self, "link")
                raise TransientError("the credentials have expired (401)") from None
            raise self._failure(status, str(error.message).lower(), listing) from None
        except GoogleAuthError as error:
            if isinstance(error, TransportError) or error.retryable:
                raise TransientError("cannot renew the credentials: no token was given") from None
            code = re.search(r"\b(invalid|unauthorized|access)_[a-z]+\b", str(error))
            reason = f"the credentials are refused or have expired ({code[0] if code else 401})"
            raise (
                TransientError(reason) if signer.accepted else OSError(errno.EACCES, reason)
            ) from None
        except _NETWORK as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise OSError(errno.EIO, "the store's certificate fails") from None
            raise TransientError(f"no whole reply from {self._options['endpoint_url']}") from None
        signer.accepted = True

    def _failure(self, status: int, message: str, listing: bool) -> Exception:
        cause = _CAUSES.get(status, "the store refuses")
        if status == 404 and (listing or "bucket does not exist" in message):
            cause = "there is no such bucket"
        elif status == 400 and "requester pays" in message:
            cause = "the bucket needs storage_options requester_pays, with a project to bill"
        elif status == 401 and self._token == "anon":
            status, cause = 403, _CAUSES[403]
        none = status == 403 and self._found_none
        return failure(status, f"{cause} ({status})" + none * ", and no credentials were found")

    def _link(self) -> _Link:
        def make() -> _Link:
            session = requests.Session()
            session.auth = signer = _Signer(self._credentials(), self._timeout)
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_MOST_CONNECTIONS))
            client = Client(
                project=None,
                credentials=AnonymousCredentials(),
                _http=session,
                client_options={"api_endpoint": self._options["endpoint_url"].rstrip("/")},
            )
            # Or a thread fetches the bucket's metadata, to label traces with.
            client._bucket_metadata_cache = None
            return _Link(client.bucket(self._bucket, self._options["payer"]), signer)

        return own(self, "link", make)

    def _credentials(self) -> Any:
        """The token is never shown: what was meant as a path may be a key."""
        token = self._token
        if token == "anon":
            return None
        if token in ("google_default", "cloud"):
            try:
                return google.auth.default(_SCOPES)[0]
            except (DefaultCredentialsError, OSError):
                if os.environ.get(_KEY_FILE):
                    raise TransientError(f"{_KEY_FILE} names no valid key file") from None
                raise TransientError("no credentials were found") from None
        if isinstance(token, str) and token.startswith("ya29."):
            return AccessToken(token.strip())
        try:
            if isinstance(token, str) and token.lstrip().startswith("{"):
                token = json.loads(token)
            elif isinstance(token, str | os.PathLike):
                token = json.loads(Path(token).expanduser().read_bytes())
            if not isinstance(token, Credentials):
                token = google.auth.load_credentials_from_dict(dict(token))[0]
        except (GoogleAuthError, OSError, TypeError, ValueError):
            raise TransientError("token is neither a valid key nor a file that holds one") from None
        return with_scopes_if_required(token, _SCOPES)

"""Azure Blob Storage, which also serves the files of Data Lake Storage.

Objects are asked for through the SDK's pipeline, which signs. Its `download_blob` splits a large
read, asks for more about a page blob, and repeats a broken read whatever it is told.
"""

import base64
import contextlib
import errno
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import requests
import urllib3
from azure.core.credentials import AzureSasCredential
from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.pipeline.transport import HttpRequest, RequestsTransport
from azure.identity import ClientSecretCredential, DefaultAzureCredential
from azure.storage.blob import BlobPrefix, BlobServiceClient, ContainerClient

from feedrate.errors import InputError
from feedrate.storage.process import own
from feedrate.storage.stores.base import (
    Entry,
    Page,
    TransientError,
    failure,
    known_options,
    version_of,
)

_OPTIONS = {
    "account_name": ("account", "azure_storage_account_name"),
    "endpoint_url": ("endpoint", "account_url"),
    "anon": ("anonymous", "skip_signature"),
    "connection_string": (),
    "account_key": ("key", "azure_storage_account_key"),
    "sas_token": ("sas", "azure_storage_sas_token"),
    "credential": (),
    "tenant_id": (),
    "client_id": (),
    "client_secret": (),
}
_LOGINS = ("anon", "connection_string", "account_key", "sas_token", "credential", "client_secret")
_CAUSES = {
    "ContainerNotFound": "there is no such container",
    "BlobNotFound": "there is no such object",
    "ResourceNotFound": "there is no such container, or it is not public",
    "AuthenticationFailed": "the key or SAS token is wrong, or has expired",
    "InvalidAuthenticationInfo": "the store does not accept the credentials",
    "NoAuthenticationInformation": "the container is not public",
    "PublicAccessNotPermitted": "the container is not public",
    "AuthorizationFailure": "the credentials are wrong, or this network is not let in",
    "AuthorizationPermissionMismatch": "the credentials lack the right to read or list blobs",
    "KeyBasedAuthenticationNotPermitted": "the account takes no keys",
    "AccountIsDisabled": "the account is disabled",
    "BlobArchived": "the object is archived, and must be restored first",
}
_NETWORK = (AzureError, requests.RequestException, urllib3.exceptions.HTTPError)
_PLACE = re.compile(r"([\w$-]{1,63})(?:@([\w-]+)(?:\.(?:dfs|blob)\.([\w.-]+))?)?", re.ASCII)
_MOST_CONNECTIONS = 1024  # The highest max_requests. They are opened only when needed.
_SHARED_SECONDS = 30


def connect(
    scheme: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[Azure, str]":
    place, _, path = rest.partition("/")
    if re.search(r"[?&]sig=", rest):
        raise InputError('the address holds a SAS token. Pass storage_options={"sas_token": ...}.')
    if not (parts := _PLACE.fullmatch(place)):
        raise InputError(
            f"an address is {scheme}://container/path or "
            f"{scheme}://container@account.dfs.core.windows.net/path."
        )
    container, account, domain = parts.groups()
    known = _with_login(known_options(options, _OPTIONS), account)
    if "endpoint_url" not in known:
        if not re.fullmatch(r"[\w-]+", account := known.get("account_name") or "", re.ASCII):
            raise InputError(
                "no storage account is named. Pass storage_options account_name, or set "
                "AZURE_STORAGE_ACCOUNT_NAME."
            )
        known["endpoint_url"] = f"https://{account}.blob.{domain or 'core.windows.net'}"
    if not re.fullmatch(r"https?://[^\s@?#]+", str(known["endpoint_url"])):
        raise InputError("endpoint_url must be an http(s):// address with no login and no query.")
    return Azure(f"{scheme}://{place}", container, known, timeout), path


def _with_login(known: dict[str, Any], account: str | None) -> dict[str, Any]:
    """What the environment holds for another account is passed over."""
    account = account or known.get("account_name")
    if not any(known.get(name) for name in _LOGINS):
        if text := _variable("CONNECTION_STRING"):
            found = _parsed(text)
            if not account or found.get("account_name") in (None, account):
                known = found | known
        if not known.keys() & {"account_key", "sas_token"} and (
            not account or _variable("ACCOUNT_NAME", "ACCOUNT") in (None, account)
        ):
            key, sas = _variable("ACCOUNT_KEY", "KEY"), _variable("SAS_TOKEN")
            known |= {"account_key": key, "sas_token": sas}
    elif text := known.get("connection_string"):
        found = _parsed(text)
        if account and found.get("account_name") not in (None, account):
            raise InputError(f"the connection string is not for the account {account}.")
        known = found | known
    if isinstance(text := known.get("credential"), str):
        known["sas_token" if "sig=" in text else "account_key"] = known.pop("credential")
    account = account or known.get("account_name") or _variable("ACCOUNT_NAME", "ACCOUNT")
    return known | {"account_name": account}


def _parsed(connection_string: str) -> dict[str, Any]:
    try:
        service = BlobServiceClient.from_connection_string(str(connection_string).strip())
    except ValueError:
        raise InputError("the connection string is malformed, or names no account.") from None
    endpoint, _, sas = service.url.partition("?")
    key = getattr(service.credential, "account_key", None)
    found = {"account_name": service.account_name, "account_key": key, "sas_token": sas}
    return {name: value for name, value in found.items() if value} | {"endpoint_url": endpoint}


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


class _Tokens:
    """One thread renews for all, since each renewal may start the `az` program."""

    def __init__(self, credential: Any, problem: str) -> None:
        self._credential, self._problem, self._lock = credential, problem, threading.Lock()
        self._latest: tuple[object, Any] | None = None

    def get_token(self, *scopes: str, **details: Any) -> Any:
        with self._lock:
            asked = (scopes, details, time.monotonic() // _SHARED_SECONDS)
            if not self._latest or self._latest[0] != asked:
                try:
                    self._latest = asked, self._credential.get_token(*scopes, **details)
                except AzureError as error:
                    code = re.search(r"AADSTS\d+", str(error))
                    named = f" ({code[0]})" if code else ""
                    if self._latest:
                        raise TransientError(f"cannot renew the credentials{named}") from None
                    raise OSError(errno.EACCES, self._problem + named) from None
            return self._latest[1]


class Azure:
    def __init__(
        self, root: str, container: str, options: Mapping[str, Any], timeout: float
    ) -> None:
        self._root, self._container = root, container
        self._options, self._timeout = options, timeout
        self._endpoint = options["endpoint_url"].rstrip("/")
        self._client()

    def url(self, path: str) -> str:
        return f"{self._root}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> Page:
        with self._asking() as client:
            listing = client.list_blobs if deep else client.walk_blobs
            pages = listing(prefix or None, include=["metadata"]).by_page(token)
            found = list(next(pages))
        files = {
            each.name: Entry(each.size, version_of(each.etag))
            for each in found
            if not isinstance(each, BlobPrefix) and not _is_folder(each.metadata or {})
        }
        folders = [each.name for each in found if isinstance(each, BlobPrefix)]
        return Page(folders, files, pages.continuation_token)

    def head(self, path: str) -> Entry:
        headers = self._send("HEAD", path, {})[1]
        if _is_folder(headers):
            raise FileNotFoundError(errno.ENOENT, "it is a folder")
        return Entry(int(headers["Content-Length"]), version_of(headers.get("ETag")))

    def get(self, path: str, span: tuple[int, int] | None) -> tuple[bytes, str]:
        part = {"x-ms-range": f"bytes={span[0]}-{span[0] + span[1] - 1}"} if span else {}
        data, headers = self._send("GET", path, part)
        return data, version_of(headers.get("ETag"))

    def _send(self, method: str, path: str, headers: dict[str, str]) -> tuple[bytes, Any]:
        with self._asking() as client:
            url = f"{self._endpoint}/{quote(self._container)}/{quote(path, '/~')}"
            request = HttpRequest(method, url, headers | {"x-ms-version": client.api_version})
            reply = client._pipeline.run(request, stream=True).http_response
            with reply.internal_response as stream:
                data = stream.raw.read(decode_content=False)
        if reply.status_code == 416:  # It has shrunk.
            return b"", {}
        if reply.status_code not in (200, 206):
            raise _failure(reply)
        return data, reply.headers

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        """The SDK's messages are never shown, since they may quote a SAS token."""
        try:
            yield self._client()
        except _NETWORK as error:
            reply = error.response if isinstance(error, HttpResponseError) else None
            if reply and (reply.status_code or 0) >= 300:
                raise _failure(reply) from None
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise OSError(errno.EIO, "the store's certificate fails") from None
            unknown = "Failed to resolve" in str(error)
            hint = " (no such host: is the account's name right?)" * unknown
            raise TransientError(f"no whole reply from {self._endpoint}{hint}") from None

    def _client(self) -> Any:
        def make() -> ContainerClient:
            session = requests.Session()
            session.auth = lambda request: request  # Or a login in .netrc replaces the signature.
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_MOST_CONNECTIONS))
            waits = {"connection_timeout": self._timeout, "read_timeout": self._timeout}
            return ContainerClient(
                self._endpoint,
                self._container,
                self._credential(),
                transport=RequestsTransport(session=session, **waits),
                retry_total=0,
                base_user_agent="feedrate",
            )

        return own(self, "client", make)

    def _credential(self) -> Any:
        options = self._options
        if options.get("anon"):
            return None
        if key := options.get("account_key"):
            try:
                base64.b64decode(key := str(key).strip(), validate=True)
            except ValueError:
                raise InputError("the account key is malformed: it must be Base64.") from None
            if not options["account_name"]:
                raise InputError("an account key needs storage_options account_name.")
            return {"account_name": options["account_name"], "account_key": key}
        if sas := options.get("sas_token"):
            return AzureSasCredential(str(sas).strip().lstrip("?"))
        given = options.get("credential")
        if hasattr(given, "signature") or hasattr(given, "named_key"):
            return given
        if given is not None and not hasattr(given, "get_token"):
            raise InputError("credential must be a key, a SAS token or a synchronous credential.")
        if not self._endpoint.startswith("https://"):
            raise InputError("an http:// endpoint needs an account key, a SAS token or anon.")
        if "client_secret" in options and not given:
            try:
                names = ("tenant_id", "client_id", "client_secret")
                given = ClientSecretCredential(*(options[name] for name in names))
            except (KeyError, ValueError):
                raise InputError("client_secret needs a valid tenant_id and client_id.") from None
        if given:
            return _Tokens(given, "the credentials yield no token")
        chosen = options.get("client_id")
        default = DefaultAzureCredential(**{"managed_identity_client_id": chosen} if chosen else {})
        hint = 'For a public container, pass storage_options={"anon": True}'
        return _Tokens(default, f"no valid Azure credentials were found. {hint}")


def _is_folder(metadata: Mapping[str, str]) -> bool:
    """With a hierarchical namespace, each folder is an empty blob too."""
    return any(
        name.lower() in ("hdi_isfolder", "x-ms-meta-hdi_isfolder") and str(value).lower() == "true"
        for name, value in metadata.items()
    )


def _failure(reply: Any) -> Exception:
    status, code = reply.status_code, reply.headers.get("x-ms-error-code", "")
    cause = _CAUSES.get(code, "access is denied" if status in (401, 403) else "the store refuses")
    return failure(status, f"{cause} ({f'{status} {code}'.strip()})")

"""Azure Blob Storage, which also serves the files of Data Lake Storage.

Objects are requested through the SDK's pipeline, which signs them. Its `download_blob` is avoided:
it splits a large read, makes extra requests for a page blob, and always retries a broken read.
"""

import base64
import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from azure.core.credentials import AzureSasCredential
from azure.core.exceptions import (
    AzureError,
    DeserializationError,
    HttpResponseError,
    ServiceRequestError,
)
from azure.core.pipeline.transport import HttpRequest, RequestsTransport
from azure.identity import ClientSecretCredential, DefaultAzureCredential
from azure.storage.blob import BlobPrefix, BlobServiceClient, ContainerClient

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
    Headers,
    Reply,
    byte_range,
    content_of,
    failure,
    version_of,
)
from feedrate.storage.stores.sessions import (
    NETWORK_ERRORS,
    network_failure,
    new_session,
    read_reply,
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
_SECRETS = ("connection_string", "account_key", "sas_token", "credential", "client_secret")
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
_AUTHORITY = re.compile(r"([\w$-]{1,63})(?:@([\w-]+)(?:\.(?:dfs|blob)\.([\w.-]+))?)?", re.ASCII)


def connect(
    scheme: str, rest: str, options: Mapping[str, Any], timeout: float
) -> "tuple[AzureStore, str]":
    place, _, path = rest.partition("/")
    if re.search(r"[?&]sig=", rest):
        raise InputError('the address holds a SAS token. Pass storage_options={"sas_token": ...}.')
    if not (parts := _AUTHORITY.fullmatch(place)):
        raise InputError(
            f"an address is {scheme}://container/path or "
            f"{scheme}://container@account.dfs.core.windows.net/path."
        )
    container, account, domain = parts.groups()
    known = _with_login(normalize_options(options, _OPTIONS), account)
    if "endpoint_url" not in known:
        if not re.fullmatch(r"[\w-]+", account := known.get("account_name") or "", re.ASCII):
            raise InputError(
                "no storage account is named. Pass storage_options account_name, or set "
                "AZURE_STORAGE_ACCOUNT_NAME."
            )
        known["endpoint_url"] = f"https://{account}.blob.{domain or 'core.windows.net'}"
    if not re.fullmatch(r"https?://[^\s@?#]+", str(known["endpoint_url"])):
        raise InputError("endpoint_url must be an http(s):// address with no login and no query.")
    return AzureStore(f"{scheme}://{place}", container, known, timeout), path


def _with_login(known: dict[str, Any], account: str | None) -> dict[str, Any]:
    """Add the account and its secret from a connection string, or from the environment.

    Variables that are meant for another account are ignored.
    """
    account = account or known.get("account_name")
    if not any(known.get(name) for name in ("anon", *_SECRETS)):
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


class _SharedTokens:
    """A credential for the SDK that shares one token among all threads and workers.

    Fetching a token is slow, since it may run the `az` command.
    """

    def __init__(self, credentials: Credentials, issuer: Any, problem: str) -> None:
        self._credentials, self._issuer, self._problem = credentials, issuer, problem

    def get_token(self, *scopes: str, **details: Any) -> Any:
        def provider() -> Token:
            try:
                token = self._issuer.get_token(*scopes, **details)
            except ServiceRequestError:
                raise TransientError("cannot renew the credentials: no token was given") from None
            except AzureError as error:
                code = re.search(r"AADSTS\d+", str(error))
                reason = self._problem + (f" ({code[0]})" if code else "")
                raise OSError(errno.EINVAL, reason) from None
            return Token((token, tenant), token.expires_on)

        tenant = details.get("tenant_id")  # Only after the store has refused a token and named one.
        try:
            held = self._credentials.current(provider)
        except OSError:
            if not self._credentials.search_again(provider):
                raise
            held = self._credentials.current(provider)
        token, issued_for = held
        if tenant and tenant != issued_for:
            self._credentials.reject(held)
            token, _ = self._credentials.current(provider)
        return token


class AzureStore:
    def __init__(
        self, root: str, container: str, options: Mapping[str, Any], timeout: float
    ) -> None:
        self._root, self._container, self._timeout = root, container, timeout
        self._options = {name: each for name, each in options.items() if name not in _SECRETS}
        self._credentials = Credentials({n: options[n] for n in _SECRETS if options.get(n)})
        self._endpoint = options["endpoint_url"].rstrip("/")
        self._client()

    def url(self, path: str) -> str:
        return f"{self._root}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        with self._translating_errors() as client:
            listing = client.list_blobs if deep else client.walk_blobs
            pages = listing(prefix or None, include=["metadata"]).by_page(token)
            try:
                found = list(next(pages))
            except (AttributeError, TypeError, DeserializationError):  # The SDK checks nothing.
                raise TransientError("the store's reply is not a listing") from None
        files = {
            each.name: ObjectInfo(each.size, version_of(each.etag))
            for each in found
            if not isinstance(each, BlobPrefix) and not _is_folder(each.metadata or {})
        }
        folders = [each.name for each in found if isinstance(each, BlobPrefix)]
        return ListingPage(folders, files, pages.continuation_token)

    def head(self, path: str) -> ObjectInfo:
        headers = self._send("HEAD", path, None).headers
        if _is_folder({"hdi_isfolder": headers.get("x-ms-meta-hdi_isfolder")}):
            raise FileNotFoundError(errno.ENOENT, "it is a folder")
        return ObjectInfo(int(headers.get("content-length")), version_of(headers.get("etag")))

    def get(self, path: str, span: Span | None) -> ObjectData:
        reply = self._send("GET", path, span)
        return content_of(reply, span, version_of(reply.headers.get("etag")))

    def _send(self, method: str, path: str, span: Span | None) -> Reply:
        with self._translating_errors() as client:
            url = f"{self._endpoint}/{quote(self._container)}/{quote(path, '/~')}"
            headers = {"x-ms-version": client.api_version}
            headers |= {"x-ms-range": byte_range(span)} if span else {}
            response = client._pipeline.run(HttpRequest(method, url, headers), stream=True)
            reply = read_reply(response.http_response.internal_response, span)
        if reply.status not in CONTENT_STATUSES:
            raise _failure(reply.status, reply.headers)
        return reply

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[Any]:
        """Yield the client, and replace the SDK's errors, whose text may quote a SAS token."""
        try:
            yield self._client()
        except (AzureError, *NETWORK_ERRORS) as error:
            reply: Any = error.response if isinstance(error, HttpResponseError) else None
            if reply and (reply.status_code or 0) >= 300:
                raise _failure(reply.status_code, reply.headers) from None
            raise network_failure(error, self._endpoint, ": is the account's name right?") from None

    def _client(self) -> Any:
        def make() -> ContainerClient:
            waits = {"connection_timeout": self._timeout, "read_timeout": self._timeout}
            return ContainerClient(
                self._endpoint,
                self._container,
                self._credential(),
                transport=RequestsTransport(session=new_session(), **waits),
                retry_total=0,
                base_user_agent="feedrate",
            )

        return per_process(self, "client", make)

    def _credential(self) -> Any:
        options = self._options | self._credentials.given
        if self._credentials.missing:  # This process's environment may have its own.
            options = _with_login(options, None)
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
            if self._credentials.missing:
                raise self._credentials.missing_error()
            raise InputError("an http:// endpoint needs an account key, a SAS token or anon.")
        if "client_secret" in options and not given:
            try:
                names = ("tenant_id", "client_id", "client_secret")
                given = ClientSecretCredential(*(options[name] for name in names))
            except (KeyError, ValueError):
                raise InputError("client_secret needs a valid tenant_id and client_id.") from None
        if given:
            return _SharedTokens(self._credentials, given, "the credentials yield no token")
        chosen = options.get("client_id")
        default = DefaultAzureCredential(**{"managed_identity_client_id": chosen} if chosen else {})
        hint = 'For a public container, pass storage_options={"anon": True}'
        return _SharedTokens(
            self._credentials, default, f"no valid Azure credentials were found. {hint}"
        )


def _is_folder(metadata: Mapping[str, str]) -> bool:
    """Whether a blob stands for a folder, as it does in a hierarchical namespace."""
    return any(
        name.lower() == "hdi_isfolder" and str(value).lower() == "true"
        for name, value in metadata.items()
    )


def _failure(status: int, headers: Headers) -> Exception:
    code = headers.get("x-ms-error-code") or ""
    cause = _CAUSES.get(code, "access is denied" if status in (401, 403) else "the store refuses")
    return failure(status, f"{cause} ({f'{status} {code}'.strip()})", headers)

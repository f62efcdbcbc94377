"""Amazon S3, and the stores that speak its API.

botocore finds the credentials and the bucket's region, lists and signs. Samples are then fetched
from the URL that botocore arrived at, over `Connections`, which takes less CPU time.
"""

import errno
import math
import os
import re
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import botocore.credentials
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.parsers import ResponseParserError

from feedrate.errors import InputError, redact
from feedrate.storage.per_process import per_process
from feedrate.storage.stores.base import (
    ListingPage,
    ObjectData,
    ObjectInfo,
    Span,
    TransientError,
    is_caused_by,
    normalize_options,
)
from feedrate.storage.stores.connections import Connections
from feedrate.storage.stores.credentials import Credentials, Token
from feedrate.storage.stores.replies import (
    CONTENT_STATUSES,
    Headers,
    content_of,
    failure,
    version_of,
)

_OPTIONS = {
    "endpoint_url": ("endpoint", "aws_endpoint", "aws_endpoint_url"),
    "region": ("region_name", "aws_region"),
    "profile": ("profile_name",),
    "anon": ("anonymous", "skip_signature"),
    "key": ("aws_access_key_id", "access_key_id"),
    "secret": ("aws_secret_access_key", "secret_access_key"),
    "token": ("aws_session_token", "session_token"),
    "addressing_style": (),
    "requester_pays": (),
    "verify": (),
}
_SECRETS = ("key", "secret", "token")
_CAUSES = {
    "NoSuchBucket": "there is no such bucket",
    "NoSuchKey": "there is no such object",
    "InvalidAccessKeyId": "the store does not know the access key",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "AccessDenied": "access is denied",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
    "InvalidObjectState": "the object is archived, and must be restored first",
    "ExpiredToken": "the credentials have expired",
    "TokenRefreshRequired": "the credentials have expired",
}
_NETWORK = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_LISTING_FIELDS = {"IsTruncated", "KeyCount", "Name", "Contents", "CommonPrefixes"}
_CODE = re.compile(rb"<Code>(\w{1,60})</Code>")
_SIGNED_SECONDS, _MAX_SIGNATURES = 60, 4096  # S3 honours a signature for 15 minutes.


def connect(_: str, rest: str, options: Mapping[str, Any], timeout: float) -> "tuple[S3Store, str]":
    bucket, _, path = rest.partition("/")
    if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
        raise InputError("an s3:// address begins with a bucket's name, and holds no login.")
    known = normalize_options(options, _OPTIONS)
    known = {name: each.strip() if type(each) is str else each for name, each in known.items()}
    if ("key" in known) != ("secret" in known):
        raise InputError("storage_options needs both key and secret, or neither.")
    try:
        store = S3Store(bucket, known, timeout)
        endpoint = urlsplit(store.client().meta.endpoint_url)
    except InputError:
        raise
    except (exceptions.BotoCoreError, ValueError) as error:
        raise InputError(f"cannot set up access to s3://{bucket}: {error}") from None
    if "@" in endpoint.netloc or endpoint.query:
        raise InputError(
            "the endpoint holds a login or a query. Give a key and a secret, or a profile."
        )
    return store, path


class _DelegatedCredentials(botocore.credentials.Credentials):  # type: ignore[misc]
    """Makes a botocore client sign with what `current` gives, and search for nothing itself."""

    def __init__(self, current: Callable[[], Any]) -> None:
        super().__init__("", "")
        self.get_frozen_credentials = current

    def load_credentials(self) -> "_DelegatedCredentials":
        return self


class S3Store:
    def __init__(self, bucket: str, options: Mapping[str, Any], timeout: float) -> None:
        self.bucket, self._timeout = bucket, timeout
        self._options = {name: each for name, each in options.items() if name not in _SECRETS}
        self._credentials = Credentials({n: options[n] for n in _SECRETS if n in options})
        self._payer_arguments = (
            {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        )
        if (verify := options.get("verify", True)) is True:
            verify = self._new_session().get_config_variable("ca_bundle") or True
        self._connections = Connections(timeout, verify)
        self._route: tuple[str, str, str] | None = None
        """The origin, the path of the bucket, and the region to sign for."""

    def url(self, path: str) -> str:
        return f"s3://{self.bucket}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        asked = {"Prefix": prefix, "Delimiter": not deep and "/", "ContinuationToken": token}
        found = self.call("list_objects_v2", **{name: v for name, v in asked.items() if v})
        token = found.get("NextContinuationToken")
        if not found.keys() & _LISTING_FIELDS:  # botocore takes any XML for an empty listing.
            raise TransientError("the store's reply is not a listing")
        if found.get("IsTruncated") and not token:
            reason = "the store ends the listing early, with no token for the next page"
            raise OSError(errno.EIO, f"{reason}. It must support ListObjectsV2")
        files = {
            each["Key"]: ObjectInfo(each["Size"], version_of(each.get("ETag")))
            for each in found.get("Contents", ())
        }
        folders = [each["Prefix"] for each in found.get("CommonPrefixes", ())]
        return ListingPage(folders, files, token)

    def head(self, path: str) -> ObjectInfo:
        found = self.call("head_object", Key=path)
        return ObjectInfo(found["ContentLength"], version_of(found.get("ETag")))

    def get(self, path: str, span: Span | None) -> ObjectData:
        if self._lacks_route(keys := self.credentials()):
            self.head(path)
        assert self._route
        origin, base, region = self._route
        target = f"{base}/{quote(path, '/~')}"
        headers = self._signed(origin + target, region, keys) if keys else {}
        reply = self._connections.get(origin, target, headers, span)
        if reply.status not in CONTENT_STATUSES:
            code = found[1].decode() if (found := _CODE.search(reply.body)) else reply.reason
            raise self._failure(reply.status, code, reply.headers, keys)
        return content_of(reply, span, version_of(reply.headers.get("etag")))

    def call(self, operation: str, **arguments: Any) -> Any:
        """Call one of botocore's operations on the bucket."""
        keys = self.credentials()
        try:
            reply = getattr(self.client(), operation)(
                Bucket=self.bucket, **arguments, **self._payer_arguments
            )
        except exceptions.ClientError as error:
            about = error.response.get("ResponseMetadata", {})
            status, headers = about.get("HTTPStatusCode", 500), about.get("HTTPHeaders", {})
            code = error.response.get("Error", {}).get("Code", "")
            raise self._failure(status, code, headers, keys) from None
        except ResponseParserError:
            raise TransientError("the store's reply is cut short, or is not XML") from None
        except exceptions.SSLError as error:
            why = f"no secure connection: {error.kwargs['error']}"
            if is_caused_by(error, ssl.SSLCertVerificationError):
                raise OSError(errno.EIO, why) from None
            raise TransientError(why) from None
        except _NETWORK:
            raise TransientError(f"no reply from {self.client().meta.endpoint_url}") from None
        except exceptions.BotoCoreError as error:
            raise OSError(errno.EACCES, redact(str(error)).rstrip(".")) from None
        if self._lacks_route(keys):
            self._route = self._route_taken(arguments.get("Key"))
        return reply

    @property
    def region(self) -> str:
        return (self._route and self._route[2]) or str(self.client().meta.region_name)

    def client(self) -> Any:
        return per_process(self, "client", self._make_client)

    def credentials(self) -> Any:
        """Return botocore's frozen credentials, or None for a public bucket."""
        return None if self._options.get("anon") else self._credentials.current(self._token)

    def _token(self) -> Token | None:
        """Fetch credentials with a new session, since a file may hold newer keys by now."""
        session, given = self._new_session(), self._credentials.given
        if "key" in given:
            session.set_credentials(given["key"], given["secret"], given.get("token"))
        try:
            if (found := session.get_credentials()) is None:
                return None
            keys = found.get_frozen_credentials()
        except (
            exceptions.BotoCoreError,
            exceptions.ClientError,
            RuntimeError,
            ValueError,
        ) as error:
            raise _provider_failure(error) from None
        expiry = getattr(found, "_expiry_time", None)  # botocore has no public name for it.
        return Token(keys, expiry.timestamp() if expiry else math.inf)

    def _new_session(self) -> Any:
        return botocore.session.Session(profile=self._options.get("profile"))

    def _make_client(self) -> Any:
        options, session, verify = self._options, self._new_session(), self._connections.verify
        # The client is kept for as long as the store lives, so it must not keep the store alive.
        store = weakref.proxy(self)
        session.register_component(
            "credential_provider", _DelegatedCredentials(lambda: store.credentials())
        )
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=self._timeout,
            read_timeout=self._timeout,
            max_pool_connections=32,
            s3={name: options[name] for name in ("addressing_style",) if name in options},
        )
        client = session.create_client(
            "s3",
            region_name=options.get("region") or os.environ.get("AWS_REGION"),
            endpoint_url=options.get("endpoint_url"),
            verify=None if verify is True else verify,  # None lets REQUESTS_CA_BUNDLE count.
            config=config,
        )
        sent, events = per_process(self, "sent", threading.local), client.meta.events
        events.register("choose-signer.s3", lambda **_: None if store.credentials() else UNSIGNED)
        events.register("before-send.s3", lambda request, **_: setattr(sent, "request", request))
        return client

    def _lacks_route(self, keys: Any) -> bool:
        """Whether the URL or the region is unknown. Only a signed request shows the region."""
        return self._route is None or bool(keys and not self._route[2])

    def _route_taken(self, key: str | None) -> tuple[str, str, str]:
        """Read the route off this thread's latest request, which has followed any redirect."""
        request = per_process(self, "sent", threading.local).request
        address = urlsplit(request.url)
        base = address.path.removesuffix(quote(key or "", "/~")).rstrip("/")
        scope = re.search(r"/\d{8}/([^/]*)/", str(request.headers.get("Authorization")))
        return f"{address.scheme}://{address.netloc}", base, scope[1] if scope else ""

    def _signed(self, url: str, region: str, keys: Any) -> Mapping[str, str]:
        """Return signed headers. Range is left unsigned, so a shard's samples share a signature."""
        signed: dict[object, Mapping[str, str]] = per_process(self, "signed", dict)
        name = (url, keys, time.time() // _SIGNED_SECONDS)
        if (headers := signed.get(name)) is None:
            pays = {"x-amz-request-payer": "requester"} if self._payer_arguments else {}
            request = AWSRequest("GET", url, pays)
            S3SigV4Auth(keys, "s3", region).add_auth(request)
            if len(signed) >= _MAX_SIGNATURES:
                signed.clear()
            headers = signed[name] = dict(request.headers.items())
        return headers

    def _failure(self, status: int, code: str, headers: Headers, keys: Any) -> Exception:
        """Make the exception for a reply. `keys` are those that signed the request."""
        named = f"{status} {code}" if code and code != str(status) else str(status)
        reason = f"{_CAUSES.get(code, 'the store refuses')} ({named})"
        if code in ("ExpiredToken", "TokenRefreshRequired"):
            self._credentials.reject(keys)
            return TransientError(reason)
        if status == 403 and not keys and not self._options.get("anon"):
            if self._credentials.search_again(self._token):
                return TransientError(reason)
            reason += ", and no AWS credentials were found"
        if code == "RequestTimeout":
            return TransientError(reason)
        return failure(status, reason, headers)


def _provider_failure(error: Any) -> Exception:
    """Classify a provider's error: a service may recover, but a mistake in a profile will not."""
    reason = f"cannot get credentials: {redact(str(error)).strip().rstrip('.')}"
    if isinstance(error, exceptions.CredentialRetrievalError):
        is_service = error.kwargs.get("provider") != "custom-process"
        return TransientError(reason, retry_after=1 if is_service else 0)
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = error.response.get("Error", {}).get("Code", "")
        if status == 429 or status >= 500 or "Throttling" in code:  # STS throttles with a 400.
            return TransientError(reason, retry_after=1)
    return TransientError(reason) if isinstance(error, _NETWORK) else OSError(errno.EINVAL, reason)

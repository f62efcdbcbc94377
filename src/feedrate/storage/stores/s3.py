"""S3 and its likes.

botocore finds the credentials and the bucket's region, lists and signs. Samples are fetched from
the address that it arrived at, over plain connections.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config

from feedrate.errors import InputError
from feedrate.storage.process import disown, own
from feedrate.storage.stores.base import (
    Entry,
    Page,
    TransientError,
    failure,
    known_options,
    version_of,
)
from feedrate.storage.stores.connections import Connections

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
_CODE = re.compile(rb"<Code>(\w{1,60})</Code>")
_SIGNED_SECONDS, _MOST_SIGNED = 60, 4096  # S3 honours a signature for 15 minutes.


def connect(_: str, rest: str, options: Mapping[str, Any], timeout: float) -> "tuple[S3, str]":
    bucket, _, path = rest.partition("/")
    if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
        raise InputError("an s3:// address begins with a bucket's name, and holds no login.")
    known = known_options(options, _OPTIONS)
    known = {name: each.strip() if type(each) is str else each for name, each in known.items()}
    if ("key" in known) != ("secret" in known):
        raise InputError("storage_options needs both key and secret, or neither.")
    store = S3(bucket, known, timeout)
    try:
        has_login = "@" in urlsplit(store.client().meta.endpoint_url).netloc
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise InputError(f"cannot set up access to s3://{bucket}: {error}") from None
    if has_login:
        raise InputError("the endpoint holds a login. Give a key and a secret, or a profile.")
    return store, path


class S3:
    def __init__(self, bucket: str, options: Mapping[str, Any], timeout: float) -> None:
        self.bucket, self._options, self._timeout = bucket, options, timeout
        self._pays = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        self._anonymous = bool(options.get("anon")) or self._session().get_credentials() is None
        verify = options.get("verify", self._session().get_config_variable("ca_bundle") or True)
        self._connections = Connections(timeout, verify)
        self._route: tuple[str, str, str] | None = None
        """The origin, the path of the bucket, and the region to sign for."""

    def url(self, path: str) -> str:
        return f"s3://{self.bucket}/{path}"

    def page(self, prefix: str, token: str | None, *, deep: bool) -> Page:
        asked = {"Prefix": prefix, "Delimiter": not deep and "/", "ContinuationToken": token}
        found = self.call("list_objects_v2", **{name: v for name, v in asked.items() if v})
        files = {
            each["Key"]: Entry(each["Size"], version_of(each.get("ETag")))
            for each in found.get("Contents", ())
        }
        folders = [each["Prefix"] for each in found.get("CommonPrefixes", ())]
        return Page(folders, files, found.get("NextContinuationToken"))

    def head(self, path: str) -> Entry:
        found = self.call("head_object", Key=path)
        return Entry(found["ContentLength"], version_of(found.get("ETag")))

    def get(self, path: str, span: tuple[int, int] | None) -> tuple[bytes, str]:
        if self._route is None:
            self.head(path)
        assert self._route
        origin, base, region = self._route
        target = f"{base}/{quote(path, '/~')}"
        reply = self._connections.get(origin, target, self._signed(origin + target, region), span)
        if reply.status == 416:  # It has shrunk.
            return b"", ""
        if reply.status not in (200, 206):
            code = _CODE.search(reply.body)
            raise self._failure(reply.status, code[1].decode() if code else reply.reason)
        return reply.body, version_of(reply.headers.get("ETag"))

    def call(self, operation: str, **arguments: Any) -> Any:
        """One of botocore's operations on the bucket."""
        try:
            reply = getattr(self.client(), operation)(Bucket=self.bucket, **arguments, **self._pays)
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            raise self._failure(status, error.response.get("Error", {}).get("Code", "")) from None
        except exceptions.SSLError as error:
            kind = OSError if "CERTIFICATE_VERIFY_FAILED" in str(error) else None
            why = f"no secure connection: {error.kwargs['error']}"
            raise kind(errno.EIO, why) if kind else TransientError(why) from None
        except _NETWORK:
            raise TransientError(f"no reply from {self.client().meta.endpoint_url}") from None
        except exceptions.BotoCoreError as error:
            raise OSError(errno.EACCES, str(error).rstrip(".")) from None
        self._route = self._route or self._route_taken(arguments.get("Key"))
        return reply

    @property
    def region(self) -> str:
        return (self._route and self._route[2]) or str(self.client().meta.region_name)

    def client(self) -> Any:
        return own(self, "client", self._make_client)

    def credentials(self) -> Any:
        """None for a public bucket. botocore renews temporary ones before they expire."""
        try:
            found = None if self._anonymous else self._session().get_credentials()
            return found and found.get_frozen_credentials()
        except (exceptions.BotoCoreError, exceptions.ClientError, RuntimeError) as error:
            raise TransientError(f"cannot renew the credentials: {error}") from None

    def _session(self) -> Any:
        def make() -> Any:
            options = self._options
            session = botocore.session.Session(profile=options.get("profile"))
            if "key" in options:
                session.set_credentials(options["key"], options["secret"], options.get("token"))
            try:
                if not options.get("anon"):
                    session.get_credentials()  # Once, and not in every thread.
                session.get_scoped_config()
            except exceptions.BotoCoreError as error:
                raise InputError(f"cannot set up access to {self.url('')}: {error}") from None
            return session

        return own(self, "session", make)

    def _make_client(self) -> Any:
        options = self._options
        config = Config(
            signature_version=UNSIGNED if self._anonymous else None,
            retries={"total_max_attempts": 1},
            connect_timeout=self._timeout,
            read_timeout=self._timeout,
            max_pool_connections=32,
            s3={name: options[name] for name in ("addressing_style",) if name in options},
        )
        client = self._session().create_client(
            "s3",
            region_name=options.get("region") or os.environ.get("AWS_REGION"),
            endpoint_url=options.get("endpoint_url"),
            verify=options.get("verify"),
            config=config,
        )
        sent = own(self, "sent", threading.local)
        client.meta.events.register(
            "before-send.s3", lambda request, **_: setattr(sent, "request", request)
        )
        return client

    def _route_taken(self, key: str | None) -> tuple[str, str, str]:
        """From this thread's latest request, which has followed any redirect to another region."""
        request = own(self, "sent", threading.local).request
        address = urlsplit(request.url)
        base = address.path.removesuffix(quote(key or "", "/~")).rstrip("/")
        scope = re.search(r"/\d{8}/([^/]*)/", str(request.headers.get("Authorization")))
        return f"{address.scheme}://{address.netloc}", base, scope[1] if scope else ""

    def _signed(self, url: str, region: str) -> Mapping[str, str]:
        """A range need not be signed, so one signature serves for all of a shard's samples."""
        if (credentials := self.credentials()) is None:
            return {}
        signed: dict[object, Mapping[str, str]] = own(self, "signed", dict)
        name = (url, credentials, time.time() // _SIGNED_SECONDS)
        if (headers := signed.get(name)) is None:
            pays = {"x-amz-request-payer": "requester"} if self._pays else {}
            request = AWSRequest("GET", url, pays)
            S3SigV4Auth(credentials, "s3", region).add_auth(request)
            if len(signed) >= _MOST_SIGNED:
                signed.clear()
            headers = signed[name] = dict(request.headers.items())
        return headers

    def _failure(self, status: int, code: str) -> Exception:
        named = f"{status} {code}" if code and code != str(status) else str(status)
        reason = f"{_CAUSES.get(code, 'the store refuses')} ({named})"
        if code in ("ExpiredToken", "TokenRefreshRequired"):  # A file may hold newer ones by now.
            for name in ("session", "client"):
                disown(self, name)
            return TransientError(reason)
        if status == 403 and self._anonymous and not self._options.get("anon"):
            reason += ", and no AWS credentials were found"
        return TransientError(reason) if code == "RequestTimeout" else failure(status, reason)

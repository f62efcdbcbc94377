"""GET over kept connections.

A sample is a request, so its cost counts. The standard library's client takes half the CPU time of
urllib3, and a seventh of botocore's.
"""

import base64
import errno
import http.client
import os
import ssl
import urllib.request
from collections.abc import Mapping
from email.message import Message
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import certifi

from feedrate.storage.process import own
from feedrate.storage.stores.base import TransientError

_MOST_ERROR_BYTES = 65_536


class Reply(NamedTuple):
    status: int
    reason: str
    headers: Message
    body: bytes


class Connections:
    def __init__(self, timeout: float, verify: bool | str = True) -> None:
        """`verify` may be the path of the certificates to trust."""
        self._timeout, self._verify = timeout, verify

    def get(
        self, origin: str, target: str, headers: Mapping[str, str], span: tuple[int, int] | None
    ) -> Reply:
        """`origin` is a scheme and a host, and `target` is quoted already."""
        if span:
            headers = {**headers, "Range": f"bytes={span[0]}-{span[0] + span[1] - 1}"}
        host = own(self, origin, lambda: _Host(origin, self._timeout, self._verify))
        try:
            reply = host.exchange(target, headers, span)
        except ssl.SSLCertVerificationError as error:
            raise OSError(errno.EIO, f"its certificate fails: {error.verify_message}") from None
        except http.client.IncompleteRead:
            raise TransientError("the reply was cut short") from None
        except TimeoutError:
            raise TransientError(f"{origin} was silent for {self._timeout:g} s") from None
        except (OSError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or type(error).__name__
            raise TransientError(f"no reply from {origin} ({why})") from None
        if span and span[0] and reply.status == 200:
            raise OSError(errno.EIO, "the server does not serve ranges, which shards need")
        return reply


class _Host:
    def __init__(self, origin: str, timeout: float, verify: bool | str) -> None:
        scheme, _, self._name = origin.partition("://")
        self._timeout, self._tls = timeout, _context(verify) if scheme == "https" else None
        self._idle: list[http.client.HTTPConnection] = []
        proxy = urllib.request.getproxies().get(scheme, "")
        direct = not proxy or urllib.request.proxy_bypass(self._name)
        self._proxy = None if direct else urlsplit(proxy if "://" in proxy else f"//{proxy}")
        self._for_proxy = {}
        if self._proxy and self._proxy.username:
            login = unquote(f"{self._proxy.username}:{self._proxy.password or ''}").encode()
            self._for_proxy = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}

    def __del__(self) -> None:
        for connection in getattr(self, "_idle", ()):
            connection.close()

    def exchange(
        self, target: str, headers: Mapping[str, str], span: tuple[int, int] | None
    ) -> Reply:
        if self._proxy and not self._tls:
            target, headers = f"http://{self._name}{target}", {**headers, **self._for_proxy}
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            connection.request("GET", target, headers=headers)
            reply = connection.getresponse()
            if reply.status >= 300:
                body = reply.read(_MOST_ERROR_BYTES)
            elif span and reply.status == 200:  # It has ignored the range, and may send gigabytes.
                body = reply.read(span[1])
            else:
                body = reply.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, http.client.RemoteDisconnected):
                self._idle = []  # The server has closed one that lay idle, and so the older ones.
            raise
        if reply.isclosed():
            self._idle.append(connection)
        else:
            connection.close()
        return Reply(reply.status, reply.reason, reply.headers, body)

    def _connect(self) -> http.client.HTTPConnection:
        name = self._proxy.netloc.rpartition("@")[2] if self._proxy else self._name
        if not self._tls:
            return http.client.HTTPConnection(name, timeout=self._timeout)
        connection = http.client.HTTPSConnection(name, timeout=self._timeout, context=self._tls)
        if self._proxy:
            connection.set_tunnel(self._name, headers=self._for_proxy)
        return connection


def _context(verify: bool | str) -> ssl.SSLContext:
    chosen = None if isinstance(verify, bool) else os.fspath(verify)
    context = ssl.create_default_context(cafile=chosen)
    if verify is True:
        context.load_verify_locations(certifi.where())  # Not every Python has the system's.
    elif verify is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context

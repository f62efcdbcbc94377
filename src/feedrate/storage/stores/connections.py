"""Makes GET and HEAD requests over keep-alive connections.

urllib3 opens each connection, through any proxy and with TLS. `http.client` then makes the requests
on it: every sample is a request, and urllib3's own take 1.6 times the CPU time.
"""

import contextlib
import errno
import http.client
import os
import ssl
import urllib.request
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import certifi
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig

from feedrate.errors import InputError
from feedrate.storage.per_process import per_process
from feedrate.storage.stores.base import Span, TransientError
from feedrate.storage.stores.replies import Reply, byte_range, read_limit

_PORTS = {"http": 80, "https": 443}


class Connections:
    """Keep-alive connections to any host. `verify` may be the path of the certificates to trust."""

    def __init__(self, timeout: float, verify: bool | str | os.PathLike[str] = True) -> None:
        self._timeout = timeout
        self.verify = verify if isinstance(verify, bool) else str(verify)
        if isinstance(self.verify, str) and not os.path.exists(self.verify):
            raise InputError(f"verify names no file of certificates: {self.verify!r}")

    def get(self, origin: str, target: str, headers: Mapping[str, str], span: Span | None) -> Reply:
        return self.request("GET", origin, target, headers, span)

    def request(
        self, method: str, origin: str, target: str, headers: Mapping[str, str], span: Span | None
    ) -> Reply:
        """Make one request. `origin` is a scheme and a host, and `target` is already quoted."""
        if span:
            headers = {**headers, "Range": byte_range(span)}
        host = per_process(self, origin, lambda: _Host(origin, self._timeout, self.verify))
        try:
            return host.exchange(method, target, headers, span)
        except ssl.SSLCertVerificationError as error:
            whose = "its certificate, or the proxy's," if host.proxy else "its certificate"
            raise OSError(errno.EIO, f"{whose} fails: {error.verify_message}") from None
        except http.client.IncompleteRead:
            raise TransientError("the reply was cut short") from None
        except (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError) as error:
            cause, route = error.__cause__ or error, " through the proxy" * bool(host.proxy)
            if isinstance(cause, TimeoutError):
                raise TransientError(f"{origin} was silent for {self._timeout:g} s") from None
            why = (cause.strerror or cause) if isinstance(cause, OSError) else type(cause).__name__
            raise TransientError(f"no reply from {origin}{route} ({why})") from None


class _Host:
    """One process's connections to one origin."""

    def __init__(self, origin: str, timeout: float, verify: bool | str) -> None:
        self._idle: list[http.client.HTTPConnection] = []
        address = urlsplit(origin)
        self._origin, self._scheme, self._timeout = origin, address.scheme, timeout
        self._name, self._port = address.hostname or "", address.port or _PORTS[address.scheme]
        self.proxy = _proxy_for(address.scheme, address.netloc)
        self._proxy_headers = _login_headers(self.proxy.auth if self.proxy else None)
        uses_tls = "https" in (address.scheme, self.proxy and self.proxy.scheme)
        self._tls = _tls_context(verify) if uses_tls else None

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()

    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], span: Span | None
    ) -> Reply:
        if self.proxy and self._scheme == "http":  # There is no tunnel, so the proxy reads it.
            target, headers = self._origin + target, {**headers, **self._proxy_headers}
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._new_connection()
        try:
            connection.request(method, target, headers=headers)
            reply = connection.getresponse()
            body = reply.read(read_limit(reply.status, span, reply.length))
        except BaseException as error:
            connection.close()
            if isinstance(error, http.client.RemoteDisconnected):
                self._idle = []  # The older idle connections will have been closed too.
            raise
        if reply.isclosed() and not reply.will_close:
            self._idle.append(connection)
        else:
            reply.close()
            connection.close()
        return Reply(reply.status, reply.reason, reply.headers, body)

    def _new_connection(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._name, self._port)
        connection.default_port = _PORTS[self._scheme]  # For the Host header, which is signed.
        with contextlib.closing(self._connect()) as opener:
            opener.connect()
            connection.sock, opener.sock = opener.sock, None
        return connection

    def _connect(self) -> HTTPConnection:
        """Prepare a connection: direct, through a tunnel, or to a proxy that forwards."""
        proxy, timeout, tls = self.proxy, self._timeout, self._tls
        host, port = (str(proxy.host), proxy.port) if proxy else (self._name, self._port)
        if not tls:
            return HTTPConnection(host, port, timeout=timeout)
        if not (proxy and self._scheme == "https"):
            return HTTPSConnection(host, port, timeout=timeout, ssl_context=tls)
        config = ProxyConfig(tls, False, None, None)
        tunnel = HTTPSConnection(
            host, port, timeout=timeout, ssl_context=tls, proxy=proxy, proxy_config=config
        )
        tunnel.set_tunnel(self._name, self._port, self._proxy_headers, str(proxy.scheme))
        return tunnel


def _proxy_for(scheme: str, netloc: str) -> urllib3.util.Url | None:
    """Return the proxy that the environment names, with its port filled in."""
    text = urllib.request.getproxies().get(scheme)
    if not text or urllib.request.proxy_bypass(netloc):
        return None
    try:
        proxy = urllib3.util.parse_url(text if "://" in text else f"http://{text}")
        port = _PORTS[str(proxy.scheme)]
    except (urllib3.exceptions.LocationParseError, KeyError):  # The text may hold a password.
        reason = f"{scheme.upper()}_PROXY must be an http:// or https:// address"
        raise OSError(errno.EINVAL, reason) from None
    return proxy._replace(host=(proxy.host or "").strip("[]"), port=proxy.port or port)


def _login_headers(login: str | None) -> dict[str, str]:
    if not login:
        return {}
    # urllib3 encodes the text as Latin-1, which gives back the bytes that were quoted.
    user, _, password = unquote(login, "latin-1").partition(":")
    return urllib3.make_headers(proxy_basic_auth=f"{user}:{password}")


def _tls_context(verify: bool | str) -> ssl.SSLContext:
    """Make a TLS context. As in botocore and `requests`, given certificates replace the default."""
    if verify is True:
        verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
    if isinstance(verify, str):
        try:
            if os.path.isdir(verify):
                return ssl.create_default_context(capath=verify)
            return ssl.create_default_context(cafile=verify)
        except OSError:
            raise OSError(errno.EINVAL, f"no certificates can be read from {verify}") from None
    context = ssl.create_default_context()
    if verify:
        context.load_verify_locations(certifi.where())  # Not every Python has the system's.
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context

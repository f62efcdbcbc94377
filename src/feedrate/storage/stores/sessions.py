"""HTTP through `requests`, which the libraries of Google and Azure are built on."""

import errno
import socket
import ssl

import requests
import urllib3

from feedrate.storage.stores.base import MAX_REQUESTS, Span, TransientError, is_caused_by
from feedrate.storage.stores.replies import Reply, read_limit

NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)


def new_session() -> requests.Session:
    session = requests.Session()
    session.auth = lambda request: request  # Keeps .netrc from replacing the signature.
    for scheme in ("http://", "https://"):  # Connections are opened only when needed.
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=MAX_REQUESTS))
    return session


def read_reply(response: requests.Response, span: Span | None) -> Reply:
    """Read a streamed response, and release its connection."""
    with response:
        limit = read_limit(response.status_code, span, response.raw.length_remaining)
        body = response.raw.read(limit, decode_content=False)
    return Reply(response.status_code, response.reason, response.headers, body)


def network_failure(error: Exception, endpoint: str, dns_hint: str = "") -> Exception:
    """Make the exception for a network error, without its text, which may quote a token."""
    if is_caused_by(error, ssl.SSLCertVerificationError):
        return OSError(errno.EIO, "its certificate fails")
    hint = f" (no such host{dns_hint})" if is_caused_by(error, socket.gaierror) else ""
    return TransientError(f"no whole reply from {endpoint}{hint}")

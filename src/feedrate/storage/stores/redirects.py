"""Where a redirect leads. No error quotes its target, since that is often signed."""

import errno
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

REDIRECT_STATUSES = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 8
SAFE_CHARACTERS = "/%?&=+:@,;!$'()*~"


class Address(NamedTuple):
    origin: str
    target: str
    """The path and the query, quoted."""


def redirected(address: Address, location: object) -> Address:
    """Return the address that a Location header names."""
    try:
        moved = urlsplit(urljoin("".join(address), str(location or "")))
        is_valid = moved.hostname and moved.port != 0 and "@" not in moved.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise OSError(errno.EIO, "the server redirects to a malformed address, or one with a login")
    if moved.scheme not in ("https", address.origin.partition(":")[0]):
        raise OSError(errno.EIO, f"the server redirects to {moved.scheme}://")
    target = (moved.path or "/") + (moved.query and f"?{moved.query}")
    # http.client has read the header's bytes as Latin-1.
    return Address(f"{moved.scheme}://{moved.netloc}", quote(target, SAFE_CHARACTERS, "latin-1"))


def too_many_redirects() -> OSError:
    return OSError(errno.ELOOP, f"the server redirects more than {MAX_REDIRECTS} times")

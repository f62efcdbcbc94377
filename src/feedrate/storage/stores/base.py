"""The protocol that each kind of object store implements.

A store is pickled for spawned workers and inherited by forked ones. It therefore keeps its
connections in `per_process`, and every secret in a `Credentials`. Many threads call it at once.

A store raises `TransientError` for a failure that is worth a retry, and otherwise an `OSError`
whose `strerror` is fit to show. Neither may hold a secret.
"""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from feedrate.errors import InputError, redact

MAX_REQUESTS = 1024
"""The highest `max_requests`."""

Span = tuple[int, int]
"""An offset and a size."""


class ObjectInfo(NamedTuple):
    size: int
    version: str
    """It changes with the object's bytes. Listing, `head` and `get` must spell it alike."""


class ListingPage(NamedTuple):
    """Paths are whole, and a folder's ends with a slash."""

    folders: list[str]
    files: dict[str, ObjectInfo]
    token: str | None
    """For the next page, if there is one."""


class ObjectData(NamedTuple):
    data: bytes
    """The stored bytes, which start at the offset that was asked for."""
    version: str
    size: int | None
    """Of the whole object, if the reply tells."""
    encoding: str = ""
    """The Content-Encoding that the object is stored in."""


class TransientError(Exception):
    def __init__(self, reason: str, *, throttled: bool = False, retry_after: float = 0) -> None:
        """`retry_after` is the pause that the server asks for, in seconds."""
        super().__init__(redact(reason))
        self.throttled, self.retry_after = throttled, retry_after


class Store(Protocol):
    def url(self, path: str) -> str: ...

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        """With `deep`, the files of all folders below, and no folders.

        A page without a token is the last. A reply that does not show that is an error.
        """

    def head(self, path: str) -> ObjectInfo: ...

    def get(self, path: str, span: Span | None) -> ObjectData:
        """A part of an object, or with no span all of it."""


def normalize_options(
    given: Mapping[str, Any], names: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """`names` has each option's other spellings."""
    spellings = {each: name for name, others in names.items() for each in (name, *others)}
    for name in given:
        if str(name).lower() not in spellings:
            close = difflib.get_close_matches(str(name), spellings, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise InputError(
                f"storage_options has no {name!r} for this store. {hint}It takes "
                f"{', '.join(names)}, timeout, retry_for and max_requests."
            )
    return {spellings[name.lower()]: value for name, value in given.items() if value is not None}

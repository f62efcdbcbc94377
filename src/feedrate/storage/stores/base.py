"""The protocol that each kind of object store implements.

A store is pickled for spawned workers and inherited by forked ones. It therefore keeps its
connections in `per_process`, and every secret in a `Credentials`. Many threads call it at once.

A store raises `TransientError` for a failure that is worth a retry, and otherwise an `OSError`
whose `strerror` is fit to show. Neither may hold a secret.
"""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from feedrate.errors import InputError, redact

MAX_REQUESTS = 1024
"""The highest value of the option `max_requests`."""

Span = tuple[int, int]
"""An offset and a size."""


class ObjectInfo(NamedTuple):
    size: int
    version: str
    """A text that changes with the object's bytes. `page`, `head` and `get` must agree on it."""


class ListingPage(NamedTuple):
    """One page of a listing. Paths are full, and a folder's ends with a slash."""

    folders: list[str]
    files: dict[str, ObjectInfo]
    token: str | None
    """The token of the next page, if there is one."""


class ObjectData(NamedTuple):
    """The reply to a `get`."""

    data: bytes
    """The stored bytes, which start at the offset that was asked for."""
    version: str | None
    """None for a `Repository`, whose files cannot change."""
    size: int | None
    """The size of the whole object, if the reply states it."""
    encoding: str = ""
    """The Content-Encoding that the object is stored in."""


class TransientError(Exception):
    """A failure that is worth a retry. `retry_after` is the pause that the server asks for."""

    def __init__(self, reason: str, *, throttled: bool = False, retry_after: float = 0) -> None:
        super().__init__(redact(reason))
        self.throttled, self.retry_after = throttled, retry_after


class Store(Protocol):
    def url(self, path: str) -> str: ...

    def page(self, prefix: str, token: str | None, *, deep: bool) -> ListingPage:
        """List one page. With `deep`, list the files at every depth, and no folders.

        A page without a token is the last. Raise an error if a reply does not show whether it is.
        """

    def head(self, path: str) -> ObjectInfo: ...

    def get(self, path: str, span: Span | None) -> ObjectData:
        """Fetch a part of an object, or all of it if `span` is None."""


@runtime_checkable
class Repository(Protocol):
    """What a store has besides if its addresses name a revision, such as a branch."""

    rate_window_seconds: float
    """The longest pause that its rate limit may ask for."""

    def pin(self) -> None:
        """Look up the revision's commit, which `url` and all later requests then use."""


def is_caused_by(error: BaseException, kind: type[BaseException]) -> bool:
    """Whether `error` wraps an exception of `kind`, through any number of HTTP libraries."""
    pending: list[object] = [error]
    seen = set[int]()
    while pending:
        if isinstance(each := pending.pop(), kind):
            return True
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            # urllib3 keeps the original among the arguments, and Azure's SDK in an attribute.
            wrapped = *each.args, getattr(each, "inner_exception", None)
            pending += [each.__cause__, each.__context__, *wrapped]
    return False


def normalize_options(
    given: Mapping[str, Any], names: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Rename options to their main spellings, and refuse unknown ones. `names` has the aliases."""
    spellings = {each: name for name, others in names.items() for each in (name, *others)}
    for name in given:
        if str(name).lower() not in spellings:
            close = difflib.get_close_matches(str(name), spellings, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise InputError(
                f"storage_options has no {name!r} for this store. {hint}It takes "
                f"{', '.join(names)}, timeout, retry_for, max_requests and temp_size."
            )
    return {spellings[name.lower()]: value for name, value in given.items() if value is not None}

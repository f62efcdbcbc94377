"""What an object store must offer.

A store is pickled for spawned workers and inherited by forked ones, so it keeps its connections in
`feedrate.storage.process.own`. Many threads call it at once. It raises `TransientError` for a
failure that may pass, and otherwise an `OSError` whose `strerror` is fit to show.
"""

import difflib
import errno
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from feedrate.errors import InputError


class Entry(NamedTuple):
    size: int
    version: str
    """It changes with the object's bytes. Listing, `head` and `get` must spell it alike."""


class Page(NamedTuple):
    """Paths are whole, and a folder's ends with a slash."""

    folders: list[str]
    files: dict[str, Entry]
    token: str | None
    """For the next page, if there is one."""


class TransientError(Exception):
    def __init__(self, reason: str, *, throttled: bool = False) -> None:
        super().__init__(reason)
        self.throttled = throttled


class Store(Protocol):
    def url(self, path: str) -> str: ...

    def page(self, prefix: str, token: str | None, *, deep: bool) -> Page:
        """With `deep`, the files of all folders below, and no folders."""

    def head(self, path: str) -> Entry: ...

    def get(self, path: str, span: tuple[int, int] | None) -> tuple[bytes, str]:
        """All of an object, or that from an offset with a size; and the version that was read."""


def failure(status: int, reason: str) -> Exception:
    """For an HTTP status."""
    if status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(reason, throttled=status in (429, 503))
    codes = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
    return OSError(codes.get(status, errno.EIO), reason)


def version_of(tag: str | None) -> str:
    return (tag or "").removeprefix("W/").strip('"')


def known_options(given: Mapping[str, Any], names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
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

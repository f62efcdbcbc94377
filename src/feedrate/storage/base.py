"""The protocol through which all files are listed and read, wherever they lie."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

from feedrate.errors import InputError, Outage, RunError

ByteRange = tuple[str, int, int]
"""A key, an offset and a size."""


class Stamp(NamedTuple):
    """Metadata that changes whenever a file does, or a folder's entries. All 0 if it is missing."""

    size: int = 0
    version: int = 0
    """The mtime in nanoseconds, or a hash of an object's ETag."""
    changed_ns: int = 0
    """The ctime. An object in a store has none."""


class Storage(Protocol):
    """Files under one root. A key is a file's path from that root, with forward slashes."""

    def walk(self, prefix: str = "", enter: Callable[[str], bool] = ...) -> Iterator[str]:
        """Yield the keys under a folder, in any order. `enter` says which folders to visit."""

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        """Return the names of the folders, and of the files, that lie directly in a folder."""

    def prefetch_sizes(self, keys: Iterable[str]) -> None:
        """Look up many keys at once, so that later calls to `size` and `stamp` are fast."""

    def open(self, key: str, *, keep: bool = False) -> BinaryIO:
        """Open a file to read in order. With `keep`, reading its bytes again needs no request."""

    def read(self, key: str) -> bytes: ...

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        """Yield the bytes of each range, in order. A range past the file's end is cut short."""

    def stamp(self, key: str) -> Stamp: ...

    def size(self, key: str) -> int | None:
        """Return a file's size, or None if there is no such file."""

    def locate(self, key: str) -> str:
        """Return a file's full path or URL, for messages and for other libraries."""


class AccessDeniedError(InputError):
    """A store or a disk refused access to a file or a listing."""


def storage_error(message: str, cause: BaseException) -> InputError | RunError:
    """Make the error to show for a failed read. Only an outage is no fault of the input."""
    if isinstance(cause, Outage):
        return RunError(message)
    return AccessDeniedError(message) if isinstance(cause, PermissionError) else InputError(message)

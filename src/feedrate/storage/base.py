"""What a place that holds samples must offer."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple, Protocol

ByteRange = tuple[str, int, int]
"""A key, an offset and a size."""


class Stamp(NamedTuple):
    """It changes whenever a file does, or a folder's list of names. All 0 if there is none."""

    size: int = 0
    version: int = 0
    """When it was last written, or a hash of an object's ETag."""
    changed_ns: int = 0


class Storage(Protocol):
    """Files under one root. A key is a file's path from that root, with forward slashes."""

    def walk(self, prefix: str = "", enter: Callable[[str], bool] = ...) -> Iterator[str]:
        """The keys under a folder, in no set order. `enter` is asked about each folder's key."""

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        """The names of the folders, and of the files, that lie directly in a folder."""

    def prefetch_sizes(self, keys: Iterable[str]) -> None:
        """Be told of keys whose sizes will be asked for."""

    def open(self, key: str) -> BinaryIO: ...

    def read(self, key: str) -> bytes: ...

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        """Each is a key, an offset and a size. Past a file's end there are fewer bytes."""

    def stamp(self, key: str) -> Stamp: ...

    def size(self, key: str) -> int | None:
        """None if there is no such file."""

    def locate(self, key: str) -> str:
        """The file's full name, for messages and for other libraries."""

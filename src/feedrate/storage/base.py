"""What a place that holds samples must offer."""

from collections.abc import Callable, Iterator
from typing import Protocol


class Storage(Protocol):
    """Files under one root. A key is a file's path from that root, with forward slashes."""

    def walk(self, prefix: str = "", enter: Callable[[str], bool] = ...) -> Iterator[str]:
        """The keys under a folder, in no set order. `enter` is asked about each folder's key."""

    def entries(self, prefix: str = "") -> tuple[list[str], list[str]]:
        """The names of the folders, and of the files, that lie directly in a folder."""

    def read(self, key: str) -> bytes: ...

    def size(self, key: str) -> int | None:
        """None if there is no such file."""

    def locate(self, key: str) -> str:
        """The file's full name, for messages and for other libraries."""

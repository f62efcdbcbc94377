"""A seekable file that fetches only the bytes that are read from it."""

import io
from collections.abc import Callable
from typing import Any

BLOCK_BYTES = 65_536


class LazyFile(io.RawIOBase):
    """It holds no descriptor. A small read fetches a block, and a larger one exactly its bytes.

    Args:
        size: The file's size.
        fetch: Returns the bytes at an offset, given their number.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._block, self._block_start = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, self._size - self._position
        if (size := left if size is None or size < 0 else min(size, left)) <= 0:
            return b""
        if not 0 <= start - self._block_start <= len(self._block) - size:
            self._block = self._fetch(start, min(max(size, BLOCK_BYTES), left))
            self._block_start = start
        self._position += size
        return self._block[(at := start - self._block_start) : at + size]

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

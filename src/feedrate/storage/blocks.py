"""A remote file for code that reads one from start to end, with a few blocks on their way."""

import io
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_BLOCK_BYTES, _AHEAD = 4_000_000, 8


class BlockReader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], Future[bytes]]) -> None:
        self._size, self._fetch, self._at = size, fetch, 0
        self._blocks: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        first, inside = divmod(self._at, _BLOCK_BYTES)
        wanted = range(first, min(first + _AHEAD, -(-self._size // _BLOCK_BYTES)))
        for number in self._blocks.keys() - set(wanted):
            self._blocks.pop(number).cancel()
        for number in wanted:
            if number not in self._blocks:
                self._blocks[number] = self._fetch(number * _BLOCK_BYTES, _BLOCK_BYTES)
        data = self._blocks[first].result()[inside : inside + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

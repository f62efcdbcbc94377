"""Holds what one process has requested from a store and not yet used, within a limit."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from feedrate.errors import Outage

Key = TypeVar("Key", bound=Hashable)

MOST_HELD_BYTES = 256_000_000
"""The most that one buffer holds, besides the current batch."""
_BYTES_PER_ENTRY = 2000  # The future and its lock.
_AHEAD_BYTES, _MOST_AHEAD = 64_000_000, 1024
_MOST_AT_ONCE = 4096


def samples_ahead(usual_bytes: float) -> int:
    """Return how many samples of this size to request before they are needed."""
    return int(min(_AHEAD_BYTES / (usual_bytes + 1) + 1, _MOST_AHEAD))


class _Entry(NamedTuple):
    request: int
    size: int
    content: Any


class ReadAheadBuffer(Generic[Key]):
    """The requested contents by key, the oldest first. A content is a value or its future."""

    def __init__(self) -> None:
        self.lock, self._entries = threading.RLock(), dict[Key, _Entry]()
        self.size_bytes = self._latest_used = 0
        self._requests = itertools.count(1)
        self._refused: dict[Key, int] = {}

    def request(
        self,
        keys: Sequence[Key],
        size_of: Callable[[Key], int],
        start: Callable[[list[Key]], Iterable[Any]],
        *,
        now: bool,
    ) -> None:
        """Call `start` for the contents of the keys that are not held, until the buffer is full.

        With `now` they are needed at once, and may take as much again, or one key of any size.
        """
        with self.lock:
            sizes, total, request = dict[Key, int](), 0, next(self._requests)
            new = (key for key in keys if key not in sizes and not self._holds(key))
            for key in new:
                total += (size := size_of(key) + _BYTES_PER_ENTRY)
                is_due = now and (not sizes or total <= MOST_HELD_BYTES)
                if not (self._has_room(total) or is_due):
                    self._refuse([key, *new], request)
                    break
                sizes[key] = size
            for key, content in zip(sizes, start(list(sizes)) if sizes else (), strict=True):
                turn = self._refused.pop(key, request)
                self._entries[key] = _Entry(turn if now else request, sizes[key], content)
                self.size_bytes += sizes[key]

    def use(self, keys: Sequence[Key], request: Callable[[Sequence[Key]], None]) -> Iterator[Any]:
        """Remove and yield each key's content. `request` has to request keys with `now`.

        Whatever was requested before them now counts as passed over.
        """
        for at, key in enumerate(keys):
            with self.lock:
                if not at or key not in self._entries:
                    request(keys[at : at + _MOST_AT_ONCE])
                self._latest_used, _, content = self._drop(key)
            yield content

    def _refuse(self, keys: list[Key], request: int) -> None:
        """Keep the turn of keys that found no room, so that using them passes over no later one."""
        self._refused = dict.fromkeys(keys, request) | self._refused
        for key in list(self._refused)[_MOST_AT_ONCE:]:
            del self._refused[key]

    def _holds(self, key: Key) -> bool:
        if key in self._entries and _failed_by_outage(self._entries[key].content):
            self._drop(key)  # It may be over by now.
        return key in self._entries

    def _has_room(self, size: int) -> bool:
        """Make room by dropping what was passed over, as after a `break`, if possible."""
        while self.size_bytes + size > MOST_HELD_BYTES:
            key = next(iter(self._entries), None)
            if key is None or self._entries[key].request >= self._latest_used:
                return False
            if isinstance(content := self._drop(key).content, Future):
                content.cancel()
        return True

    def _drop(self, key: Key) -> _Entry:
        entry = self._entries.pop(key)
        self.size_bytes -= entry.size
        return entry


def _failed_by_outage(content: object) -> bool:
    return isinstance(content, Future) and content.done() and type(content.exception()) is Outage

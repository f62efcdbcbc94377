"""A store's secrets: those that the user gave, and the token that a provider issued.

- A pickle holds a random id in their place. In the process that made it, and in its forks, the id
  leads back to the same object. Anywhere else the secrets are `missing`.
- Only `multiprocessing` is given the secrets themselves, since it writes to a worker's pipe.
- A token is asked for once, and then only when it is about to expire. The process that renews it
  leaves it in shared memory, where the workers of later epochs find it.
- Once credentials have been found, their absence is a `TransientError`. No request goes unsigned.
"""

import contextlib
import errno
import functools
import itertools
import math
import pickle
import secrets
import struct
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

import xxhash

from feedrate.errors import Outage
from feedrate.storage.per_process import per_process
from feedrate.storage.stores.base import TransientError

_RENEW_AHEAD_SECONDS = 300  # The metadata services have the next token by then.
_RENEW_AGAIN_SECONDS = 10  # After a failure, while the old token still works.
_BACKOFF_SECONDS = 0.5  # After a failure, when there is none that works.
_SECOND_SEARCH_SECONDS = 3
_SLOTS, _SLOT_BYTES = 16, 16_384
_SLOT_HEADER = struct.Struct("<QQ")  # The length, and the checksum.

_by_id: dict[int, "Credentials"] = {}  # Strong, because a pickle may outlive its dataset.
_next_slot = itertools.count()


class Token(NamedTuple):
    """What a provider issues."""

    value: Any
    """Whatever the store signs with. It must be picklable."""
    expires_at: float = math.inf


Provider = Callable[[], Token | None]
"""Fetches a token, or returns None if it finds no credentials. It raises as a store does."""


class _CachedToken(NamedTuple):
    value: Any
    issued_at: float
    renew_at: float
    expires_at: float


class _RenewalState:
    """One process's lock on the provider, and its latest failure there."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.failure = ""
        self.backoff_until = -math.inf


class Credentials:
    """The secrets of one store. `given` holds those from the user's options."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.missing: tuple[str, ...] = ()
        """The names of the secrets that were given, if this copy came without them."""
        self.found_none = False
        """Whether the first search found nothing, so that the store is taken to be public."""
        self._found = self._searched_twice = False
        self._cached: _CachedToken | None = None
        self._slot: _SharedSlot | None = None
        self._id = secrets.randbits(64)
        _by_id[self._id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # A wrapper may use a pickler of its own while multiprocessing starts a worker.
        return _restore, (self._state(with_secrets=get_spawning_popen() is not None),)

    def current(self, provider: Provider) -> Any:
        """Return the value to sign with, renewed if it is due, or None for a public store."""
        cached, now = self._cached, time.time()
        if cached and now < cached.renew_at:
            return cached.value
        if self.found_none:
            return None
        renewal = per_process(self, "renewal", _RenewalState)
        if not renewal.lock.acquire(blocking=cached is None or now >= cached.expires_at):
            return cached and cached.value  # It still works, and another thread is renewing it.
        try:
            self._renew(provider, renewal)
            return self._cached and self._cached.value
        finally:
            renewal.lock.release()

    def reject(self, value: Any) -> None:
        """Have the next request ask for a new token, because the store has refused this one."""
        if (cached := self._cached) and cached.value is value:
            self._cached = cached._replace(renew_at=0, expires_at=0)

    def search_again(self, provider: Provider) -> bool:
        """Search for credentials once more, when the store turns out to need some.

        A metadata service that is too busy to answer looks just like a machine that has none.
        Return whether any were found.
        """
        with per_process(self, "renewal", _RenewalState).lock:
            deadline = time.monotonic() + _SECOND_SEARCH_SECONDS
            while not (self._found or self._searched_twice):
                with contextlib.suppress(TransientError, OSError):
                    if token := provider():
                        self._cache(token)
                        break
                self._searched_twice = time.monotonic() >= deadline
                time.sleep(0 if self._searched_twice else _BACKOFF_SECONDS)
            return self._found

    def missing_error(self) -> Outage:
        return Outage(
            errno.EACCES,
            f"this copy of the dataset was pickled without its {' and '.join(self.missing)}, as a "
            "pickle holds no secret. Open the dataset again in this process",
        )

    def _renew(self, provider: Provider, renewal: _RenewalState) -> None:
        shared = self._slot and self._slot.read()
        if shared and (not self._cached or shared.issued_at > self._cached.issued_at):
            self._cached = shared
        if self.found_none or (self._cached and time.time() < self._cached.renew_at):
            return
        if time.monotonic() < renewal.backoff_until:
            raise TransientError(renewal.failure)
        try:
            self._fetch_token(provider)
        except TransientError as failure:
            if (cached := self._cached) and (now := time.time()) < cached.expires_at:
                renew_at = min(now + _RENEW_AGAIN_SECONDS, cached.expires_at)
                self._cached = cached._replace(renew_at=renew_at)
                return
            renewal.failure = str(failure)
            renewal.backoff_until = time.monotonic() + _BACKOFF_SECONDS
            raise

    def _fetch_token(self, provider: Provider) -> None:
        try:
            token, reason = provider(), "none were found"
        except OSError as error:
            if not (self._found or self.missing):  # They have never worked, so it is a mistake.
                raise
            token, reason = None, str(error.strerror)
        if token:
            self._cache(token)
        elif self.missing and not self._cached:
            raise self.missing_error()
        elif self._found:
            raise TransientError(f"cannot renew the credentials: {reason}")
        else:
            self.found_none = True

    def _cache(self, token: Token) -> None:
        now = time.time()
        renew_at = token.expires_at - min((token.expires_at - now) / 2, _RENEW_AHEAD_SECONDS)
        # A token may seem to have expired only because this machine's clock is ahead.
        self._cached = _CachedToken(token.value, now, max(renew_at, now + 1), token.expires_at)
        self._found, self.found_none = True, False
        with contextlib.suppress(OSError):  # Without shared memory, each process renews for itself.
            self._slot = self._slot or _SharedSlot(_table(), next(_next_slot) % _SLOTS, self._id)
            self._slot.write(self._cached)

    def _state(self, *, with_secrets: bool) -> dict[str, Any]:
        state = vars(self) | {"_slot": None}
        if with_secrets:
            return state
        return state | {"given": {}, "missing": self.missing or tuple(self.given), "_cached": None}


def _reduce_for_worker(credentials: Credentials) -> tuple[Any, ...]:
    """Pickle with the secrets. Shared memory can only go to a process that is being started."""
    slot = credentials._slot if get_spawning_popen() else None
    return _restore, (credentials._state(with_secrets=True) | {"_slot": slot},)


def _restore(state: dict[str, Any]) -> Credentials:
    credentials = _by_id.get(state["_id"])
    if credentials is None or (credentials.missing and not state["missing"]):
        credentials = _by_id[state["_id"]] = Credentials.__new__(Credentials)
        vars(credentials).update(state)
    return credentials


ForkingPickler.register(Credentials, _reduce_for_worker)


@functools.cache
def _table() -> Any:
    """Allocate the shared slots, for good: a worker may write after its dataset is dropped."""
    return RawArray("c", _SLOTS * _SLOT_BYTES)


class _SharedSlot(NamedTuple):
    """A place in shared memory. There is no lock: a torn or foreign entry fails its checksum."""

    table: Any
    number: int
    owner: int

    def read(self) -> _CachedToken | None:
        entry = self.table[self.number * _SLOT_BYTES : (self.number + 1) * _SLOT_BYTES]
        length, checksum = _SLOT_HEADER.unpack_from(entry)
        data = entry[_SLOT_HEADER.size : _SLOT_HEADER.size + length]
        is_whole = xxhash.xxh3_64_intdigest(data, self.owner) == checksum
        return _CachedToken(*pickle.loads(data)) if is_whole else None

    def write(self, cached: _CachedToken) -> None:
        data, start = pickle.dumps(tuple(cached)), self.number * _SLOT_BYTES
        entry = _SLOT_HEADER.pack(len(data), xxhash.xxh3_64_intdigest(data, self.owner)) + data
        if len(entry) <= _SLOT_BYTES:
            self.table[start : start + len(entry)] = entry

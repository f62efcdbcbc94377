"""Keeps threads, locks and connections off the objects that use them.

Such values survive neither a fork nor a pickle. They live here, and each process makes its own on
first use, so that a dataset can be forked or pickled at any moment.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

_values: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_inherited: list[object] = []  # Closing these might wait for a lock that a parent's thread held.


def per_process(owner: object, name: str, make: Callable[[], Value]) -> Value:
    """Return this process's value of that name for `owner`. The first call makes it."""
    value: Value | None = _values.get(owner, {}).get(name)
    if value is None:
        with _lock:
            values = _values.setdefault(owner, {})
            value = values[name] = values[name] if name in values else make()
    return value


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_values.values())
    _values.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Notices what the user's code does beside making samples: drawing, seeding and connecting."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from feedrate.bench.workloads.own.fingerprints import digest_of

_SEEDERS = (
    *((owner, "manual_seed") for owner in (torch, torch.random)),
    *((owner, "set_rng_state") for owner in (torch, torch.random)),
    *((random, "seed"), (random, "setstate"), (np.random, "seed"), (np.random, "set_state")),
)
_LOADERS = ("torch.utils.data.", "feedrate.")  # These seed their own workers.
_seen: set[str] = set()


class WorkerTrace(NamedTuple):
    process: int
    random_state: int
    has_connected: bool
    has_seeded: bool
    """Whether it has set the state of a global generator."""


@contextlib.contextmanager
def watching() -> Iterator[Callable[[], None]]:
    """Enter this before the user's code is imported, and call what it yields afterwards."""
    sys.addaudithook(_notice_connections)
    with contextlib.ExitStack() as stack:
        for owner, name in _SEEDERS:
            stack.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, _noticed(original))
        yield _seen.clear


def watch() -> WorkerTrace:
    """A library in C connects unnoticed by Python, so open connections are looked for too."""
    state = (torch.get_rng_state(), np.random.get_state(), hash(random.getstate()))
    has_connected = "connect" in _seen or _has_open_connection(os.getpid())
    return WorkerTrace(os.getpid(), digest_of(state), has_connected, "seed" in _seen)


def _noticed(seeder: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(seeder)
    def seed(*arguments: Any, **options: Any) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_LOADERS):
            _seen.add("seed")
        return seeder(*arguments, **options)

    return seed


def _notice_connections(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and isinstance(arguments[1], tuple):  # And not a local path.
        _seen.add("connect")


@functools.cache
def _has_open_connection(pid: int) -> bool:
    process: Any = psutil.Process(pid)
    return bool((getattr(process, "net_connections", None) or process.connections)("inet"))

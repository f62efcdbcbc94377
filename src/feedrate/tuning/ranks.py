"""Finds the other ranks of a distributed job that are tuning too, and trades values with them.

They talk through the key-value store that torchrun serves. So no process group is needed, and the
order of the user's own collective calls is not disturbed. Every wait has a limit.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch.distributed

from feedrate.errors import RunError, summarise
from feedrate.records.notice import Notice

Value = TypeVar("Value")

dist: Any = torch.distributed  # Its stores exist only in builds that support it.


@dataclass(frozen=True)
class _Gone:
    cause: str


class Ranks:
    def __init__(
        self, store: Any = None, rank: int = 0, size: int = 1, notices: tuple[Notice, ...] = ()
    ) -> None:
        self.rank, self.size, self.notices = rank, size, notices
        self._store = store
        self._turn = 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, the leader's first. All ranks must call this equally often."""
        if self.size == 1:
            return [value]
        try:
            self._post(value)
            keys = [f"{self._turn}/{rank}" for rank in range(self.size)]
            values = [pickle.loads(each) for each in self._store.multi_get(keys)]
            self._store.delete_key(f"{self._turn - 2}/{self.rank}")  # All have read that by now.
        except RuntimeError as error:
            raise RunError(f"lost touch with another rank: {summarise(error)}") from None
        for rank, each in enumerate(values):
            if isinstance(each, _Gone):
                raise RunError(f"rank {rank} stopped: {each.cause}")
        return values

    def leave(self, error: BaseException) -> None:
        """Tell the others why there will be no more values from this rank."""
        if self.size > 1:
            with contextlib.suppress(RuntimeError):
                self._post(_Gone(summarise(error)))

    def _post(self, value: object) -> None:
        self._turn += 1
        self._store.set(f"{self._turn}/{self.rank}", cloudpickle.dumps(value))


@contextlib.contextmanager
def meeting(patience: float, *, own_step: bool, all_nodes: bool) -> Iterator[Ranks]:
    """The ranks of this node, or of all. A step of the user's own may all-reduce across all."""
    ranks = _meet(patience, own_step, all_nodes)
    try:
        yield ranks
    except BaseException as error:
        ranks.leave(error)
        raise


def _meet(patience: float, own_step: bool, all_nodes: bool) -> Ranks:
    if not dist.is_available():
        return Ranks()
    environ, grouped = os.environ, dist.is_initialized()
    served = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    launched = {"LOCAL_WORLD_SIZE", "GROUP_RANK"} <= set(environ)
    if launched and not (all_nodes or (own_step and grouped)):
        rank, size = int(environ["LOCAL_RANK"]), int(environ["LOCAL_WORLD_SIZE"])
        group = f"node {environ['GROUP_RANK']}"
    elif grouped:
        rank, size, group = dist.get_rank(), dist.get_world_size(), "world"
    elif launched:
        rank, size, group = int(environ["RANK"]), int(environ["WORLD_SIZE"]), "world"
    else:
        return Ranks()
    if size == 1:
        return Ranks()

    problem = "The ranks have no store at MASTER_ADDR and MASTER_PORT to meet in"
    if (served or grouped) and {"MASTER_ADDR", "MASTER_PORT"} <= set(environ):
        with contextlib.suppress(RuntimeError):
            address = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
            store = dist.TCPStore(*address, timeout=timedelta(seconds=patience))
            store.set_timeout(timedelta(seconds=2 * patience + 60))
            attempt = environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            lobby = dist.PrefixStore(f"feedrate/{attempt}/{group}", store)
            if room := _wait_for_all(lobby, size, patience):
                return Ranks(room, rank, size)
            problem = f"Not all of the {size} ranks called feedrate within {patience:g} s"
    remedy = "Start the job with torchrun, and make the same call on every rank."
    if own_step and grouped:
        raise RunError(f"{problem}, and a step that all-reduces would wait for ever. {remedy}")
    return Ranks(notices=(Notice("alone", f"{problem}, so this one measured alone.", remedy),))


def _wait_for_all(lobby: Any, size: int, patience: float) -> Any:
    """A store for this meeting alone, or None. The first rank to decide does so for all."""
    number = lobby.add("meetings", 0)
    room = dist.PrefixStore(str(number), lobby)
    room.add("present", 1)
    deadline = time.monotonic() + patience
    while not (full := room.add("present", 0) >= size) and not room.check(["state"]):
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    state = room.compare_set("state", "", "full" if full else "closed")
    lobby.compare_set("meetings", str(number), str(number + 1))
    return room if state == b"full" else None

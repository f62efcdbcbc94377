"""The ranks of a distributed job, and the one way in which feedrate exchanges values among them.

`tune`, `diagnose` and `check` run inside the user's job, so they talk through the key-value store
that torchrun serves. That needs no process group, leaves the order of the user's own collectives
alone, and puts a limit on every wait. `bench` starts its own ranks, and uses their process group.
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
import torch
import torch.distributed

from feedrate.errors import RunError, summarise
from feedrate.notices import Notice
from feedrate.system.machine import process_group_size

Value = TypeVar("Value")
dist: Any = torch.distributed  # Most of it exists only in builds that support it.
_CONNECT_SECONDS = 30


def rank() -> int:
    return dist.get_rank() if process_group_size() else _variable("RANK", 0)


def world_size() -> int:
    return process_group_size() or _variable("WORLD_SIZE", 1)


class Ranks:
    """Processes that measure together. The base class is a process on its own.

    Each method is a collective: all ranks must make the same calls in the same order.
    """

    def __init__(self, rank: int = 0, size: int = 1, notices: tuple[Notice, ...] = ()) -> None:
        self.rank, self.size, self.notices = rank, size, notices

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in the order of the ranks."""
        return [value]

    def broadcast(self, value: Value) -> Value:
        """Return the first rank's value."""
        return self.gather(value)[0]

    def all_agree(self, yes: bool) -> bool:
        return all(self.gather(yes))

    def report_failure(self, error: BaseException) -> None:
        """Tell the others why this rank will make no more calls."""


ALONE = Ranks()


def process_group_ranks() -> Ranks:
    """Return the ranks of torch's default process group, or `ALONE` without one."""
    return _ProcessGroupRanks(rank(), world_size()) if process_group_size() else ALONE


@contextlib.contextmanager
def rendezvous(timeout: float, *, own_step: bool, all_nodes: bool) -> Iterator[Ranks]:
    """Wait for the other ranks of the user's job to make the same call.

    Args:
        timeout: How long to wait for them. After that, this rank goes on alone with a notice.
        own_step: Whether the user's step will run. It may all-reduce, so it needs every rank.
        all_nodes: Whether to wait for the whole job, and not only for this node.
    """
    ranks = _join(timeout, own_step, all_nodes) if dist.is_available() else ALONE
    try:
        yield ranks
    except BaseException as error:
        ranks.report_failure(error)
        raise


def first_proposal(name: str, value: str) -> str:
    """Return the value that the job's first rank to call this proposed. No rank waits for another.

    Without a store to meet in, it is this rank's own value.
    """
    with contextlib.suppress(RuntimeError):
        if dist.is_available() and (store := _job_store(_CONNECT_SECONDS)) is not None:
            return str(store.compare_set(f"feedrate/proposals/{name}", "", value).decode())
    return value


class _ProcessGroupRanks(Ranks):
    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_agree(self, yes: bool) -> bool:
        """One all-reduce, which keeps the ranks in step as that of the gradients does."""
        dist.all_reduce(flag := torch.tensor(int(yes)), dist.ReduceOp.MIN)
        return bool(flag)


@dataclass(frozen=True)
class _RankFailure:
    cause: str


class _StoreRanks(Ranks):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store, self._calls = store, 0
        self._failure: RunError | None = None

    def gather(self, value: Value) -> list[Value]:
        if self._failure:  # A guarded job may have swallowed it, and that rank will not answer.
            raise self._failure
        try:
            self._post(value)
            keys = [f"{self._calls}/{rank}" for rank in range(self.size)]
            values = [pickle.loads(each) for each in self._store.multi_get(keys)]
            self._store.delete_key(f"{self._calls - 2}/{self.rank}")  # All have read it by now.
        except RuntimeError as error:
            self._failure = RunError(f"lost touch with another rank: {summarise(error)}")
            raise self._failure from None
        for rank, each in enumerate(values):
            if isinstance(each, _RankFailure):
                self._failure = RunError(f"rank {rank} stopped: {each.cause}")
                raise self._failure
        return values

    def report_failure(self, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):
            self._post(_RankFailure(summarise(error)))

    def _post(self, value: object) -> None:
        self._calls += 1
        self._store.set(f"{self._calls}/{self.rank}", cloudpickle.dumps(value))


def _join(timeout: float, own_step: bool, all_nodes: bool) -> Ranks:
    environ, grouped = os.environ, dist.is_initialized()
    launched = {"LOCAL_WORLD_SIZE", "GROUP_RANK"} <= set(environ)
    if launched and not (all_nodes or (own_step and grouped)):
        own, size = int(environ["LOCAL_RANK"]), int(environ["LOCAL_WORLD_SIZE"])
        group = f"node {environ['GROUP_RANK']}"
    elif grouped or launched:
        own, size, group = rank(), world_size(), "world"
    else:
        return ALONE
    if size == 1:
        return ALONE
    problem = "The ranks have no store at MASTER_ADDR and MASTER_PORT to meet in"
    with contextlib.suppress(RuntimeError):
        if (store := _job_store(timeout)) is not None:
            store.set_timeout(timedelta(seconds=2 * timeout + 60))
            attempt = environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            shared = dist.PrefixStore(f"feedrate/{attempt}/{group}", store)
            if private := _wait_for_all(shared, size, timeout):
                return _StoreRanks(private, own, size)
            problem = f"Not all of the {size} ranks called feedrate within {timeout:g} s"
    remedy = "Start the job with torchrun, and make the same call on every rank."
    if own_step and grouped:
        raise RunError(f"{problem}, and a step that all-reduces would wait for ever. {remedy}")
    return Ranks(notices=(Notice("alone", f"{problem}, so this one measured alone.", remedy),))


def _job_store(timeout: float) -> Any:
    """Connect to the store that torchrun or the process group serves, if there is one."""
    environ = os.environ
    served = dist.is_initialized() or environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not (served and {"MASTER_ADDR", "MASTER_PORT"} <= set(environ)):
        return None
    address = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    return dist.TCPStore(*address, timeout=timedelta(seconds=timeout))


def _wait_for_all(store: Any, size: int, timeout: float) -> Any:
    """Return a store for this rendezvous alone, or None if some ranks did not come.

    The first rank to decide does so for all, so a late one cannot join those who have given up.
    """
    number = store.add("rendezvous", 0)
    private = dist.PrefixStore(str(number), store)
    private.add("present", 1)
    deadline = time.monotonic() + timeout
    while not (full := private.add("present", 0) >= size) and not private.check(["state"]):
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    state = private.compare_set("state", "", "full" if full else "closed")
    store.compare_set("rendezvous", str(number), str(number + 1))
    return private if state == b"full" else None


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default

"""The channel between the nodes of a benchmark that runs under the user's own torchrun.

One process of each node takes part, and starts that node's ranks afresh for each run. The first
node leads: it does all that needs no other node, and writes numbered jobs into torchrun's store.
The others do them in turn, and answer each with what went wrong, or with an empty string.

This is no collective, so it does not use `system.ranks`: the first node sends without waiting, and
the others may wait for hours, and have to stay interruptible.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from feedrate.bench.runner.protocol import RankGroup
from feedrate.errors import InputError, RunError, summarise

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


class TorchrunNodes:
    def __init__(self) -> None:
        """Take torchrun's variables out of the environment, where every loader would heed them."""
        names = [name for name in os.environ if name.startswith(_VARIABLES)]
        launch = {name: os.environ.pop(name) for name in names}
        self.per_node, self.count = int(launch["LOCAL_WORLD_SIZE"]), int(launch["GROUP_WORLD_SIZE"])
        self.node = int(launch["GROUP_RANK"])
        self.takes_part = launch["LOCAL_RANK"] == "0"
        if self.per_node * self.count != int(launch["WORLD_SIZE"]):
            raise InputError("the nodes have unequal numbers of ranks. Give each the same.")
        if self.per_node > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
            del os.environ["OMP_NUM_THREADS"]  # torchrun has set it for one of several ranks.
        self._address = launch["MASTER_ADDR"], int(launch["MASTER_PORT"])
        self._hosts_store = self.node == 0 and launch.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._prefix = f"feedrate-bench/{launch.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store: Any = None
        self._job_number = 0

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Connect to the store. At the end, the first node tells the others to stop."""
        from feedrate.system.ranks import dist  # It imports torch, which only this case needs.

        with _store_errors():
            options = {"timeout": timedelta(minutes=10), "wait_for_workers": False}
            store = dist.TCPStore(*self._address, is_master=self._hosts_store, **options)
            self._store = dist.PrefixStore(self._prefix, store)
        try:
            yield
        finally:
            if self.node == 0:
                with contextlib.suppress(RunError):
                    self.send(None)

    def group(self) -> RankGroup:
        """Return the ranks of all nodes, with a new rendezvous."""
        if self.count == 1:
            return RankGroup(self.per_node)
        endpoint = "{}:{}".format(*self._address)
        return RankGroup(self.per_node, self.count, endpoint, uuid.uuid4().hex)

    def send(self, job: object) -> None:
        self._job_number += 1
        with _store_errors():
            self._store.set(str(self._job_number), json.dumps(job))

    def await_answers(self, seconds: float) -> str:
        """Return the first thing that went wrong with the last job on another node, if any did."""
        deadline = time.monotonic() + seconds
        for node in range(1, self.count):
            if (answer := self._wait(f"{self._job_number}/{node}", deadline)) is None:
                raise RunError(f"node {node} does not answer.")
            if answer:
                return f"on node {node}: {answer.decode()}"
        return ""

    def jobs(self) -> Iterator[Any]:
        """Yield the first node's jobs. If that node dies, so does the store, and this raises."""
        while True:
            self._job_number += 1
            if (job := json.loads(self._wait(str(self._job_number)) or "null")) is None:
                return
            yield job

    def answer(self, failure: str) -> None:
        with _store_errors():
            self._store.set(f"{self._job_number}/{self.node}", failure.encode(errors="replace"))

    def _wait(self, key: str, deadline: float = float("inf")) -> bytes | None:
        with _store_errors():
            while not self._store.check([key]):
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.2)
            return bytes(self._store.get(key))


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"lost touch with the first node: {summarise(error)}") from None

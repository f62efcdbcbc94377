"""A benchmark under the user's own torchrun.

One process of each node takes part, and starts that node's ranks afresh for each run. The first
node leads: it does all that needs no other node, and writes numbered orders into torchrun's store.
The others carry them out in turn, and answer each with what went wrong, or with nothing.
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
from feedrate.system.ranks import dist

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


class Nodes:
    def __init__(self) -> None:
        """Takes torchrun's variables out of the environment, where every loader would heed them."""
        names = [name for name in os.environ if name.startswith(_VARIABLES)]
        launch = {name: os.environ.pop(name) for name in names}
        self.per_node, self.count = int(launch["LOCAL_WORLD_SIZE"]), int(launch["GROUP_WORLD_SIZE"])
        self.node, self.is_spare = int(launch["GROUP_RANK"]), launch["LOCAL_RANK"] != "0"
        if self.per_node * self.count != int(launch["WORLD_SIZE"]):
            raise InputError("the nodes have unequal numbers of ranks. Give each the same.")
        if self.per_node > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
            del os.environ["OMP_NUM_THREADS"]  # torchrun's, and meant for one of several ranks.
        self._address = launch["MASTER_ADDR"], int(launch["MASTER_PORT"])
        self._serves = self.node == 0 and launch.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._prefix = f"feedrate-bench/{launch.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store: Any = None
        self._turn = 0

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:

        with _in_touch():
            options = {"timeout": timedelta(minutes=10), "wait_for_workers": False}
            store = dist.TCPStore(*self._address, is_master=self._serves, **options)
            self._store = dist.PrefixStore(self._prefix, store)
        try:
            yield
        finally:
            if self.node == 0:
                with contextlib.suppress(RunError):
                    self.order(None)

    def group(self) -> RankGroup:
        if self.count == 1:
            return RankGroup(self.per_node)
        return RankGroup(
            self.per_node, self.count, "{}:{}".format(*self._address), uuid.uuid4().hex
        )

    def order(self, what: object) -> None:
        self._turn += 1
        with _in_touch():
            self._store.set(str(self._turn), json.dumps(what))

    def complaint(self, seconds: float) -> str:
        """The first thing that went wrong with the last order, on any other node."""
        deadline = time.monotonic() + seconds
        for node in range(1, self.count):
            if (answer := self._wait(f"{self._turn}/{node}", deadline)) is None:
                raise RunError(f"node {node} does not answer.")
            if answer:
                return f"on node {node}: {answer.decode()}"
        return ""

    def orders(self) -> Iterator[Any]:
        """It ends with the leader, whose node also has the store."""
        while True:
            self._turn += 1
            if (what := json.loads(self._wait(str(self._turn)) or "null")) is None:
                return
            yield what

    def answer(self, complaint: str) -> None:
        with _in_touch():
            self._store.set(f"{self._turn}/{self.node}", complaint.encode(errors="replace"))

    def _wait(self, key: str, deadline: float = float("inf")) -> bytes | None:
        with _in_touch():
            while not self._store.check([key]):
                if time.monotonic() > deadline:
                    return None
                time.sleep(0.2)
            return bytes(self._store.get(key))


@contextlib.contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"lost touch with the first node: {summarise(error)}") from None

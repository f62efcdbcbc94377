"""The trainer's handle on a worker that a Ray actor runs. `host.py` is the other side."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from feedrate.errors import RunError
from feedrate.loader.fetch.naming import annotate
from feedrate.loader.jobs import BatchJob, BatchResult, Missing
from feedrate.loader.transport import serialization
from feedrate.loader.transport.buffers import Arena, Bytes
from feedrate.loader.workers.process import EncodedResult
from feedrate.loader.workers.ray.host import ActorLost
from feedrate.loader.workers.ray.shipment import Shipment
from feedrate.loader.workers.server import WorkerSpec
from feedrate.protocols.compact import expand_batch
from feedrate.protocols.tracked_keys import NO_SAMPLE

if TYPE_CHECKING:
    from feedrate.loader.workers.ray.actors import Actor, Claim

_KEYS = itertools.count()
_REPLY_SECONDS, _EXIT_SECONDS = 3.0, 12.0


class RayWorker:
    """A worker process on some node. It gets its actor in `await_ready`.

    Args:
        expands: Whether to expand compact tensors here, because no device will.
    """

    def __init__(
        self, spec: WorkerSpec, claim: "Claim", shipment: Shipment, *, expands: bool
    ) -> None:
        self.name = f"DataLoader worker {spec.number} on Ray"
        self._spec, self._claim, self._shipment = spec, claim, shipment
        self._expands, self._key = expands, next(_KEYS)
        self._actor: Actor | None = None
        self._node = ""
        self._arena = Arena.private()
        self._memory_bytes = 0
        self._last_sample: int | None = None
        self._killed = Future[None]()
        self._lock = threading.RLock()

    def send(self, job: BatchJob) -> None:
        self._tell("send", serialization.encode(job)[0])

    def read_ahead(self, keys: Any) -> None:
        with contextlib.suppress(Exception):  # Sending the job will say what is wrong with them.
            self._tell("read_ahead", serialization.encode(keys)[0])

    def await_ready(self) -> bool:
        with contextlib.suppress(ActorLost):
            actor, shipment = self._claim.take(unless=self._killed), self._shipment
            assert actor.node
            with self._lock:  # No other call may come before this one.
                self._actor, self._node = actor, actor.node.name
                arguments = self._spec, self._node, shipment.parcel, *shipment.secrets()
                started = actor.call("start", self._key, *arguments)
            pid = actor.wait(started, unless=self._killed)
            self.name = f"DataLoader worker {self._spec.number} (pid {pid} on {self._node})"
            return bool(actor.wait(actor.call("await_ready", self._key), unless=self._killed))
        return False

    def receive(self) -> BatchResult | None:
        actor = self._actor
        assert actor
        notice, content = actor.call("receive", self._key, returns=2)
        try:
            self._memory_bytes = actor.wait(notice, unless=self._killed)
            made_at = time.perf_counter()
            encoded: EncodedResult | None = actor.wait(content, unless=self._killed)
        except ActorLost:
            return None
        if encoded is None:
            return None
        if not actor.is_local:
            self._claim.link.record(made_at, time.perf_counter())
        result = encoded._replace(buffers=list(map(self._own, encoded.buffers))).decode(self.name)
        if self._expands:
            result.batch = expand_batch(result.batch, self._arena.empty)
        self._arena.end_batch()
        if missing := next(filter(Missing.is_here, result.missing), None):
            self._blame_node(result, missing)
        return result

    def sample(self) -> int:
        return self._inspect(False)[0] if self._last_sample is None else self._last_sample

    def stack(self) -> str:
        return self._inspect(True)[1]

    def memory_bytes(self) -> int:
        return self._memory_bytes

    def check(self) -> None:
        """Do nothing: Ray watches the actor, and the actor watches the worker."""

    def stop(self) -> None:
        with self._lock:
            if self._actor:
                self._tell("stop")
            else:
                self.kill()

    def kill(self) -> None:
        with self._lock:
            if not self._killed.done():
                self._killed.set_result(None)
                self._tell("kill")

    def exit_code(self) -> int | None:
        code, self._last_sample = None, NO_SAMPLE
        if actor := self._actor:
            if self._killed.done():
                self._tell("kill")  # It may have been started since.
            with contextlib.suppress(ActorLost):
                reaped = actor.wait(actor.call("reap", self._key), seconds=_EXIT_SECONDS)
                code, self._last_sample = reaped or (None, NO_SAMPLE)
            self._claim.give_back(actor)
        return code

    def _tell(self, method: str, *arguments: Any) -> None:
        if self._actor:
            self._actor.call(method, self._key, *arguments)

    def _inspect(self, with_stack: bool) -> tuple[int, str]:
        if not (actor := self._actor):
            return NO_SAMPLE, "  (it waits for Ray to find a CPU, and to start an actor there)\n"
        try:
            asked = actor.call("inspect", self._key, with_stack)
            found: tuple[int, str] = actor.wait(asked, seconds=_REPLY_SECONDS)
        except (ActorLost, KeyError):
            return NO_SAMPLE, f"  (no answer from {self._node})\n"
        return found

    def _own(self, shared: Bytes) -> Bytes:
        """Copy out of Ray's store, which is read-only, and which kept batches would fill."""
        own = self._arena.take(len(shared))
        own[:] = shared
        return own

    def _blame_node(self, result: BatchResult, missing: Missing) -> None:
        """Make an error of a sample that only its node cannot load, even if it could be skipped."""
        if result.error:
            annotate(result.error, missing.describe(self._node))
        else:
            result.batch, result.skipped = None, ()
            result.error = RunError(missing.describe(self._node))

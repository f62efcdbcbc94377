"""Holds CPUs of a Ray cluster, each with an actor, for all the loaders of this process.

Each loader has a `Claim` to some number of CPUs, and the pool holds as many as the largest claim.
Loaders share those, as they would share a machine's, so one for validation finds CPUs although the
one for training has taken them all. An actor ends when no claim needs it and its workers have gone.
This process owns the actors, so Ray ends them with it, however it dies.
"""

import atexit
import contextlib
import os
import threading
import time
from collections import Counter
from concurrent import futures
from typing import Any

import ray

from feedrate.errors import RunError, summarise
from feedrate.loader.cluster_scaling import ClusterStatus, LinkMeter
from feedrate.loader.workers.protocol import WorkerDied
from feedrate.loader.workers.ray import connection
from feedrate.loader.workers.ray.host import (
    WAITING_CALLS,
    ActorLost,
    Host,
    NodeFacts,
    package_versions,
)
from feedrate.system.ranks import world_size

_TICK_SECONDS = 0.5
_WAITING_THREADS = 64  # Each worker of an actor takes one, and another while it is inspected.
_RELEASE_SECONDS = 3.0  # For this long a claim must have been too large, since actors start slowly.
_IDLE_SECONDS = 60.0  # A loader without workers keeps its CPUs for a next epoch that comes so soon.
_NO_CPU_SECONDS = 5.0  # Another process may be giving some back just now.
_SHARING_SECONDS = 30.0  # A worker waits this long for an actor of its own, and then shares one.
_START_SECONDS = 300.0

_RemoteHost: Any = ray.remote(num_cpus=1, concurrency_groups={"waiting": _WAITING_THREADS})(Host)
_pool: "ActorPool | None" = None
_connecting = threading.Lock()


def actor_pool() -> "ActorPool":
    """Return this process's pool, and connect to Ray if need be."""
    global _pool
    if _pool and _pool.owner != os.getpid():
        raise RunError(
            "this process is a fork of one that uses Ray, whose connection it cannot share. Start "
            'it with "spawn", or fork it before the first epoch.'
        )
    with _connecting:
        if _pool is None or not _pool.is_connected:
            _pool = ActorPool(is_private=connection.connect())
            atexit.register(_pool.close)  # It runs before Ray's own handler, which is older.
        return _pool


class Actor:
    """The trainer's handle on one `Host`."""

    def __init__(self, pool: "ActorPool") -> None:
        self.node: NodeFacts | None = None
        """Where it runs, once it has started."""
        self.workers: Counter[Claim] = Counter()
        self._pool, self._gone = pool, futures.Future[None]()
        self._handle = _RemoteHost.options(
            scheduling_strategy=connection.this_node_first()
        ).remote()

    @property
    def is_local(self) -> bool:
        return self.node is not None and self.node.id == self._pool.node_id

    def call(self, method: str, *arguments: Any, returns: int = 1) -> Any:
        """Start a call, and return what `wait` takes. It never raises for an actor that is gone."""
        # After `ray.shutdown`, any call would start a cluster of Ray's own.
        if self._gone.done() or not self._pool.is_connected:
            return None if returns == 1 else [None] * returns
        # Ray would otherwise record several events of each call in the cluster's head.
        options: dict[str, Any] = {"num_returns": returns, "enable_task_events": False}
        if method in WAITING_CALLS:
            options["concurrency_group"] = "waiting"
        return getattr(self._handle, method).options(**options).remote(*arguments)

    def wait(
        self,
        reference: Any,
        *,
        unless: "futures.Future[None] | None" = None,
        seconds: float | None = None,
    ) -> Any:
        """Return a call's result. Raise `ActorLost` if it will not come, or is given up."""
        if reference is not None:
            # `ray.get` could not be woken, and with a timeout it would give up a slow transfer.
            result = reference.future()
            futures.wait([result, self._gone, unless or result], seconds, futures.FIRST_COMPLETED)
            if result.done():
                if (error := result.exception()) is None:
                    return result.result()
                if isinstance(error, ray.exceptions.RayTaskError):
                    raise error.cause
                self._pool.discard(self)
        raise ActorLost

    def end(self) -> None:
        if not self._gone.done():
            self._gone.set_result(None)
            if self._pool.is_connected:
                ray.kill(self._handle)


class ActorPool:
    def __init__(self, *, is_private: bool) -> None:
        self._is_private = is_private
        self.owner, self.node_id = os.getpid(), ray.get_runtime_context().get_node_id()
        self.capacity = connection.read_capacity()
        self.actors: list[Actor] = []
        self.claims: set[Claim] = set()
        self.changed = threading.Condition()
        """Guards all of these, and the claims."""
        self.failures: list[str] = []
        """Why actors could not start, for the workers that wait for one."""
        self._starting: dict[Actor, futures.Future[NodeFacts]] = {}
        self._connection, self._is_closed = connection.connection_id(), False
        threading.Thread(target=self._watch, name="feedrate actors", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        is_ours = not self._is_closed and self.owner == os.getpid()
        return is_ours and self._connection == connection.connection_id()

    @property
    def ranks(self) -> int:
        """How many share the cluster. One that a rank has started has only that rank's CPUs."""
        return 1 if self._is_private else world_size()

    def new_claim(self) -> "Claim":
        with self.changed:
            self.claims.add(claim := Claim(self))
        return claim

    def free_cpus(self) -> int:
        """Return how many CPUs a new claim could have at once."""
        return len(self.actors) + connection.read_capacity().free

    def put(self, value: object) -> Any:
        return ray.put(value)

    def adjust(self) -> None:
        """Start or end actors, until there are as many as the largest claim."""
        with self.changed:
            wanted = max((claim.cpus for claim in list(self.claims)), default=0)
            idle = [each for each in self.by_distance()[::-1] if not each.workers.total()]
            for actor in idle[: max(0, len(self.actors) - wanted)]:
                self.discard(actor)
            if wanted > len(self.actors) and self.is_connected:
                self.capacity = connection.read_capacity()
                for _ in range(self.capacity.cpus_to_add(wanted, len(self.actors), self.ranks)):
                    self.actors.append(actor := Actor(self))
                    self._starting[actor] = actor.call("describe").future()

    def by_distance(self) -> list[Actor]:
        return sorted(self.actors, key=lambda each: (each.node is None, not each.is_local))

    def discard(self, actor: Actor) -> None:
        with self.changed:
            if actor in self.actors:
                self.actors.remove(actor)
            self._starting.pop(actor, None)
            actor.end()
            self.changed.notify_all()

    def close(self) -> None:
        if self.owner == os.getpid():
            with self.changed:
                for actor in list(self.actors):
                    self.discard(actor)
                self._is_closed = True

    def _watch(self) -> None:
        due = 0.0
        while self.is_connected:
            with self.changed:
                starting = dict(self._starting)
            if not futures.wait(starting.values(), 0.1, futures.FIRST_COMPLETED).done:
                time.sleep(0 if starting else 0.1)
            with self.changed:
                for actor, started in starting.items():
                    if started.done() and actor in self._starting:
                        del self._starting[actor]
                        self._admit(actor, started)
                if time.monotonic() >= due:
                    # The cluster's head may be restarting. Whoever lacks an actor has a deadline.
                    with contextlib.suppress(ray.exceptions.RayError):
                        self.adjust()
                    due = time.monotonic() + _TICK_SECONDS
        self.close()

    def _admit(self, actor: Actor, started: "futures.Future[NodeFacts]") -> None:
        error = started.exception()
        if failure := (_why_not_started(error) if error else _other_versions(started.result())):
            self.failures.append(failure)
        if error or failure:
            self.discard(actor)
        else:
            actor.node = started.result()
        self.changed.notify_all()


class Claim:
    """One loader's share of the pool, from epoch to epoch."""

    def __init__(self, pool: ActorPool) -> None:
        self.pool, self.link = pool, LinkMeter()
        self._cpus, self._workers_per_cpu = 0, 1
        self._needed_at = self._used_at = time.monotonic()
        self._has_required, self._known_failures = False, len(pool.failures)

    @property
    def cpus(self) -> int:
        has_workers = any(actor.workers[self] for actor in self.pool.actors)
        return self._cpus if has_workers or time.monotonic() < self._used_at + _IDLE_SECONDS else 0

    def begin(self, cpus: int) -> None:
        """Begin an epoch. The first needs that many CPUs, and a later one goes on with any."""
        pool, deadline = self.pool, time.monotonic() + _NO_CPU_SECONDS
        self._known_failures = len(pool.failures)
        while not self._has_required:
            pool.capacity = capacity = connection.read_capacity()
            if not (shortage := capacity.shortage(cpus, len(pool.actors), pool.ranks)):
                self._has_required = True
            elif cpus * pool.ranks > capacity.most or time.monotonic() > deadline:
                raise RunError(shortage)
            else:
                time.sleep(_TICK_SECONDS)

    def want(self, cpus: int, workers_per_cpu: int) -> None:
        self._raise_any_failure()
        now, is_more = time.monotonic(), cpus > self.cpus
        self._workers_per_cpu, self._used_at = workers_per_cpu, now
        if cpus >= self._cpus or now > self._needed_at + _RELEASE_SECONDS:
            self._cpus, self._needed_at = cpus, now
        if is_more:
            self.pool.adjust()

    def status(self) -> ClusterStatus:
        ready = [actor for actor in list(self.pool.actors) if actor.node]
        return ClusterStatus(
            cpus=len(ready),
            room=len(ready) * self._workers_per_cpu,
            local_workers=sum(actor.workers[self] for actor in ready if actor.is_local),
            link_seconds=self.link.seconds_per_batch(),
            capacity=self.pool.capacity,
        )

    def take(self, unless: "futures.Future[None]") -> Actor:
        """Wait for an actor that has room for one more worker, the nearest first."""
        pool, started = self.pool, time.monotonic()
        with pool.changed:
            while not unless.done():
                self._raise_any_failure()
                ready = [actor for actor in pool.by_distance() if actor.node]
                found = [each for each in ready if each.workers[self] < self._workers_per_cpu]
                waited = time.monotonic() - started
                if len(ready) == len(pool.actors) or waited > _SHARING_SECONDS:
                    found += sorted(ready, key=lambda actor: actor.workers[self])
                if found:
                    found[0].workers[self] += 1
                    return found[0]
                if not pool.is_connected:
                    raise RunError("Ray was shut down in the middle of an epoch.")
                patience = _START_SECONDS if pool.actors else 2 * _NO_CPU_SECONDS
                if waited > patience and not pool.capacity.can_grow:
                    shortage = pool.capacity.shortage(1, 0, 1)
                    raise RunError(shortage or f"no Ray actor has started in {waited:.0f} s.")
                pool.changed.wait(0.1)
        raise ActorLost

    def give_back(self, actor: Actor) -> None:
        with self.pool.changed:
            actor.workers -= Counter([self])
            self._used_at = time.monotonic()
            self.pool.changed.notify_all()

    def close(self) -> None:
        self.pool.claims.discard(self)  # The garbage collector calls this, so it takes no lock.

    def _raise_any_failure(self) -> None:
        if len(self.pool.failures) > self._known_failures:
            raise WorkerDied(self.pool.failures[-1])


def _why_not_started(error: BaseException) -> str | None:
    """Describe an actor's failure to start, unless it was only lost, as with its node."""
    if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
        return f"Ray cannot set up the job's runtime_env: {summarise(error)}"
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"a Ray actor cannot describe its node: {summarise(error.cause)}"
    if not getattr(error, "actor_init_failed", False):
        return None
    first, *_, last = str(error).strip().splitlines()
    node = first.partition("ip=")[2].partition(",")[0]
    return f"the Ray node {node} cannot import feedrate: {last}. Install feedrate on every node."


def _other_versions(node: NodeFacts) -> str | None:
    for name, version in package_versions().items():
        if (theirs := node.versions.get(name)) != version:
            return (
                f"{node.name} has {name} {theirs}, and this process has {version}, so its batches "
                "could differ. Install the same version on every node."
            )
    return None

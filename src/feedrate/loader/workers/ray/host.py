"""The actor: it forks a loader's workers on its node, and passes their messages on.

It never unpickles a dataset or a batch. It imports only libraries, so each worker starts as quickly
as a local one, and finds nothing that an earlier worker has left in the program's modules.
"""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import multiprocessing
import pkgutil
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from feedrate.errors import RunError, summarise
from feedrate.loader.jobs import Missing
from feedrate.loader.transport.channel import Channel
from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.process import EncodedResult, ProcessWorker
from feedrate.loader.workers.ray.shipment import Parcel
from feedrate.loader.workers.server import WorkerSpec, serve, settle_signals
from feedrate.system.watchdog import free_memory_bytes
from feedrate.units import format_bytes
from feedrate.version import __version__

WAITING_CALLS = frozenset({"await_ready", "receive", "inspect"})
"""These run on threads of their own. All other calls run one at a time, in the trainer's order."""

_MEMORY_SECONDS = 5.0


class ActorLost(Exception):
    """No reply will come: the actor or its node has gone, or the worker was killed."""


class NodeFacts(NamedTuple):
    id: str
    name: str
    versions: dict[str, str]


@functools.cache
def package_versions() -> dict[str, str]:
    """Return the versions that batches depend on. A build for CPUs counts as the one for GPUs."""
    found = {"feedrate": __version__}
    for name in ("torch", "torchvision", "numpy", "pillow"):
        found[name] = "not installed"
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name).partition("+")[0]
    return found


class Host:
    """Runs workers, which the trainer knows by keys of its own choice."""

    def __init__(self) -> None:
        self._workers: dict[int, ProcessWorker] = {}
        self._parcels: dict[int, Parcel] = {}
        """Held until a worker has read its own, which lies in Ray's memory."""
        self._memory: dict[int, tuple[int, float]] = {}
        self._forks: queue.SimpleQueue[tuple[Callable[[], ProcessWorker], Future[ProcessWorker]]]
        self._forks = queue.SimpleQueue()
        threading.Thread(target=self._fork_and_watch, daemon=True).start()

    def describe(self) -> NodeFacts:
        import ray

        node = ray.get_runtime_context().get_node_id()
        name = f"the Ray node {ray.util.get_node_ip_address()} ({node[:8]})"
        return NodeFacts(node, name, package_versions())

    def start(
        self, key: int, worker: WorkerSpec, node: str, parcel: Parcel, *secrets: bytes
    ) -> int:
        """Start a worker, and return its pid."""
        if 2 * (size := len(parcel.pickled)) > (free := free_memory_bytes()):
            raise RunError(
                f"{node} has {format_bytes(free)} of memory free, and each worker needs its own "
                f"copy of a dataset of {format_bytes(size)}. Keep the data in files."
            )
        _preload(parcel)

        def start_process(connection: Any) -> Any:
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(connection, worker, node, parcel, secrets), daemon=True
            )
            process.start()
            return process

        started = Future[ProcessWorker]()
        self._forks.put((lambda: ProcessWorker(worker.number, start_process), started))
        self._workers[key], self._parcels[key] = started.result(), parcel
        return self._workers[key].pid

    def await_ready(self, key: int) -> bool:
        try:
            return self._workers[key].await_ready()
        finally:
            self._parcels.pop(key, None)

    def send(self, key: int, job: bytes) -> None:
        self._workers[key].send_encoded(job)

    def read_ahead(self, key: int, keys: bytes) -> None:
        self._workers[key].read_ahead_encoded(keys)

    def receive(self, key: int) -> tuple[int, EncodedResult | None]:
        """Return the worker's memory, and its next result.

        Ray sends the first at once, and the second when it is asked to. So the time between their
        arrivals is the time on the link.
        """
        worker = self._workers[key]
        result = worker.receive_encoded()
        size, due = self._memory.get(key, (0, 0.0))
        if result and time.monotonic() >= due:
            size = worker.memory_bytes()
            self._memory[key] = size, time.monotonic() + _MEMORY_SECONDS
        return size, result and result._replace(shared=[])  # Ray would send those whole blocks.

    def inspect(self, key: int, with_stack: bool) -> tuple[int, str]:
        worker = self._workers[key]
        return worker.sample(), worker.stack() if with_stack else ""

    def stop(self, key: int) -> None:
        if worker := self._workers.get(key):
            worker.stop()

    def kill(self, key: int) -> None:
        if worker := self._workers.get(key):
            worker.kill()

    def reap(self, key: int) -> tuple[int | None, int] | None:
        """Return the exit code of a worker that has ended, and the sample that it had reached."""
        self._memory.pop(key, None)
        self._parcels.pop(key, None)
        worker = self._workers.pop(key, None)
        return (worker.exit_code(), worker.sample()) if worker else None

    def _fork_and_watch(self) -> None:
        """Fork from a thread that lasts, since workers die with it, and that is Python's own."""
        while True:
            try:
                fork, started = self._forks.get(timeout=1)
            except queue.Empty:
                for worker in list(self._workers.values()):
                    worker.check()
                continue
            try:
                started.set_result(fork())
            except Exception as error:
                started.set_exception(error)
            del fork, started


def _preload(parcel: Parcel) -> None:
    """Load what all workers will need. Whatever is missing, a worker will miss it and say so."""
    for name in parcel.libraries:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    for name in parcel.kernels:
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name).load()
    threadlimits.libraries()


def _serve(
    connection: Any, worker: WorkerSpec, node: str, parcel: Parcel, secrets: tuple[bytes, ...]
) -> None:
    gc.freeze()  # Finalising one of Ray's objects would write to the actor's sockets.
    settle_signals(worker)
    try:
        spec = parcel.open(secrets)
    except (Exception, SystemExit) as error:
        missing = Missing.behind(error)
        failure = f"cannot unpickle the dataset on {node}: {summarise(error)}"
        Channel(connection).send("failed", missing.describe(node) if missing else failure)
    else:
        serve(connection, worker, spec)

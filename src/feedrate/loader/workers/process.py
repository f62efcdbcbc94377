"""The main process's handle on a worker process. `server.py` is the other side."""

import contextlib
import multiprocessing
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import psutil

from feedrate.errors import InputError, RunError
from feedrate.loader.config import FetchSpec
from feedrate.loader.inspection import graph
from feedrate.loader.jobs import BatchJob, BatchResult, WorkerProgress
from feedrate.loader.transport import serialization
from feedrate.loader.transport.buffers import Bytes, Leases, map_file
from feedrate.loader.transport.channel import Channel
from feedrate.loader.transport.private_tensors import TensorCopies
from feedrate.loader.workers.server import CURRENT_SAMPLE_BLOCK, WorkerSpec, serve
from feedrate.measure.costs import BatchCost
from feedrate.protocols.tracked_keys import NO_SAMPLE
from feedrate.system.processes import PROCESS_GONE
from feedrate.system.spawning import (
    CloudpickleContext,
    is_torch_generator,
    start_method,
    unguarded_script,
    unimportable,
    unpicklable,
)
from feedrate.system.usage import own_bytes

_MOST_MAPPINGS = 20_000  # Linux allows a process 65,530. Past this many, batches are copied out.
_MAPPINGS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_forks = 0


class CannotSend(InputError):
    """The dataset cannot reach a worker that is not forked."""


class EncodedResult(NamedTuple):
    """A result as a worker sent it."""

    payload: bytes
    buffers: list[Bytes]
    cost: BatchCost
    progress: WorkerProgress | None
    shared: list[tuple[Bytes, int]]

    def decode(self, worker: str) -> BatchResult:
        try:
            batch, failure, skipped, missing = serialization.decode(self.payload, self.buffers)
        except Exception as error:
            return BatchResult(error=error)
        raised = failure and failure.rebuild(worker)
        return BatchResult(
            batch, raised, skipped, self.progress, self.cost, shared=self.shared, missing=missing
        )


class ProcessWorker:
    def __init__(self, number: int, start: Callable[[Any], Any]) -> None:
        """`start` takes the worker's end of a socket, and returns the running process."""
        self._blocks: dict[int, Bytes] = {}
        self._current_sample: Any = [NO_SAMPLE]
        self._leases = Leases()
        self._stacks: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reaping = threading.Lock()
        ours, theirs = multiprocessing.Pipe()
        self._channel = Channel(ours)
        try:
            self._process = start(theirs)
        except BaseException:
            self._channel.close()
            raise
        finally:
            theirs.close()
        self.pid: int = self._process.pid
        self.name = f"DataLoader worker process {number} (pid {self.pid})"

    def send(self, job: BatchJob) -> None:
        self.send_encoded(serialization.encode(job)[0])

    def send_encoded(self, job: bytes) -> None:
        # A fork may still be reading a batch that it inherited, so its block is not written again.
        returned = [(number, forks == _forks) for number, forks in self._leases.ended()]
        self._channel.post("job", job, returned)

    def read_ahead(self, keys: Any) -> None:
        with contextlib.suppress(Exception):  # Sending the job will say what is wrong with them.
            self.read_ahead_encoded(serialization.encode(keys)[0])

    def read_ahead_encoded(self, keys: bytes) -> None:
        self._channel.post("read ahead", keys)

    def await_ready(self) -> bool:
        return self._next() is not None

    def receive(self) -> BatchResult | None:
        encoded = self.receive_encoded()
        return encoded and encoded.decode(self.name)

    def receive_encoded(self) -> EncodedResult | None:
        if (message := self._next()) is None:
            return None
        _, payload, places, given_up, cost, progress = message
        buffers = [self._borrow(*place) for place in places]
        shared = [(self._blocks[number], offset) for number, offset, _ in places]
        for number in given_up:
            del self._blocks[number]
        return EncodedResult(payload, buffers, BatchCost(*cost), progress, shared)

    def sample(self) -> int:
        return int(self._current_sample[0])

    def stack(self) -> str:
        while not self._stacks.empty():
            self._stacks.get()
        self._channel.post("stack")
        try:
            return self._stacks.get(timeout=1)
        except queue.Empty:
            return "  (no answer: it is starting, is stopped, or is in C code that holds the GIL)\n"

    def memory_bytes(self) -> int:
        try:
            return own_bytes(psutil.Process(self.pid))
        except PROCESS_GONE:
            return 0

    def check(self) -> None:
        with self._reaping:
            if not self._process.is_alive():
                self._channel.hang_up()

    def stop(self) -> None:
        self._channel.post("stop")

    def kill(self) -> None:
        with self._reaping:
            self._process.kill()
        self._channel.hang_up()

    def exit_code(self) -> int | None:
        code, deadline = None, time.monotonic() + 10
        while code is None and time.monotonic() < deadline:
            if time.monotonic() > deadline - 5:
                self.kill()
            with self._reaping:
                code = self._process.exitcode
            time.sleep(0 if code is not None else 0.001)
        self._process.join(0)
        self._channel.close()
        self._blocks.clear()
        return code

    def _next(self) -> tuple[Any, ...] | None:
        with contextlib.suppress(EOFError):
            while True:
                match message := self._channel.receive():
                    case ("block", number, size):
                        self._map(number, size)
                    case ("stack", text):
                        self._stacks.put(text)
                    case ("failed", why):
                        raise RunError(why)
                    case _:
                        return message
        return None

    def _map(self, number: int, size: int) -> None:
        descriptor = self._channel.receive_descriptor()
        try:
            memory = map_file(descriptor, size)
        finally:
            os.close(descriptor)
        if number == CURRENT_SAMPLE_BLOCK:
            self._current_sample = memory.data.cast("q")
        else:
            self._blocks[number] = _MAPPINGS[id(memory)] = memory

    def _borrow(self, number: int, offset: int, size: int) -> Bytes:
        data = self._leases.lease(self._blocks[number], offset + size, (number, _forks))[offset:]
        return data if len(_MAPPINGS) <= _MOST_MAPPINGS else data.copy()


def start_process(
    context: BaseContext | None,
    connection: Any,
    worker: WorkerSpec,
    spec: FetchSpec,
    template_end: Any = None,
    tensors: TensorCopies | None = None,
) -> Any:
    """Start a worker as a child of this process. If it is not forked, it maps `tensors`."""
    method = start_method(context)
    if method != "fork" and worker.is_auto and (script := unguarded_script()):
        raise CannotSend(
            f"a worker that starts by {method} would run {script} again. Put its training under "
            "`if __name__ == '__main__'`."
        )
    maker: Any = context or multiprocessing.get_context(method)
    if method != "fork" and (tensors or _needs_our_pickler(spec)):
        maker = CloudpickleContext(method, tensors.reduce if tensors else None)
    process = maker.Process(target=serve, args=(connection, worker, spec, template_end))
    process.daemon = True
    try:
        process.start()
    except Exception as error:
        if method == "fork" or isinstance(error, OSError) or not (name := unpicklable(spec.parts)):
            raise
        raise CannotSend(
            f"`{name}` cannot be sent to a worker that starts by {method}: {error}. Make it in "
            "the worker, at its first use or in worker_init_fn."
        ) from error
    return process


def _needs_our_pickler(spec: FetchSpec) -> bool:
    has_generator = any(is_torch_generator(node.value) for node in graph.walk(spec.parts))
    return has_generator or bool(unimportable(spec))


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)

"""The life of a worker process.

The protocol, over one `Channel`:

    to the worker    ("job", pickled job, returned blocks)   ("read ahead", pickled keys)
                     ("stack",)   ("stop",)
    from it          ("block", number, size) and then its descriptor
                     ("ready",)   ("failed", why it cannot be)   ("stack", text)
                     ("result", pickled result, places, blocks given up, cost, progress)

Each job gets one result, in order. Block -1 holds the index of the current sample, so that the
loader can name it after a crash. A second thread reads the channel, so sending to a worker never
waits for a batch, and the worker ends as soon as the loader's process has.
"""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import platform
import queue
import signal
import sys
import threading
import traceback
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import torch

from feedrate.loader.config import FetchSpec
from feedrate.loader.fetch.fetcher import Fetcher, Stopped, needs_cuda
from feedrate.loader.fetch.naming import annotate
from feedrate.loader.inspection.snapshot import Snapshot
from feedrate.loader.jobs import BatchJob, BatchResult, NoBatch
from feedrate.loader.transport import serialization
from feedrate.loader.transport.buffers import Arena, Bytes, map_file, nameless_file
from feedrate.loader.transport.channel import PASSES_FILES, Channel
from feedrate.loader.transport.collate import BufferCollator
from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.errors import PortableError
from feedrate.loader.workers.isolation import TorchModes, files_of
from feedrate.loader.workers.template import fork_template
from feedrate.measure.costs import Stopwatch
from feedrate.protocols.tracked_keys import NO_SAMPLE
from feedrate.system.forking import unshare_file_positions
from feedrate.system.processes import kill_when_closed
from feedrate.system.stacks import frames_of
from feedrate.torch_internals import COLLATE_TABLE, become_worker, collate_tensors, forbid_cuda

CopyCheck = Literal["exactly", "but for lazy attributes"]

CURRENT_SAMPLE_BLOCK = -1
_SMALLEST_SHARED = 32_768  # A smaller tensor is quicker through the socket.
_ALLOCATOR_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")


@dataclass(frozen=True)
class WorkerSpec:
    """How a worker process sets itself up."""

    number: int
    count: int
    seed: int
    dies_with_thread: bool
    modes: TorchModes | None = None
    """The torch modes under "auto". A worker without them is set up exactly as torch's are."""
    is_forked: bool = False
    forbids_cuda: bool = False
    checks_copy: CopyCheck | None = None
    """How it checks its copy, in order to refuse a new epoch if loading has changed that."""

    @property
    def is_auto(self) -> bool:
        return self.modes is not None


def serve(connection: Any, worker: WorkerSpec, spec: FetchSpec, template_end: Any = None) -> None:
    """Run a worker process. With a `template_end`, first fork the template for later workers."""
    gc.freeze()  # A collection would copy the parent's pages, and finalise the parent's objects.
    settle_signals(worker)
    template = template_end and fork_template(
        template_end, connection, functools.partial(serve, spec=spec)
    )
    with contextlib.suppress(Stopped, ConnectionError), contextlib.ExitStack() as stack:
        if worker.modes:
            stack.enter_context(worker.modes.applied())
        _Server(Channel(connection), worker, spec).run()
    if template:  # An orphan stays a zombie in a container whose first process reaps none.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(template, 0)


class _Server:
    def __init__(self, channel: Channel, worker: WorkerSpec, spec: FetchSpec) -> None:
        self._channel, self._worker, self._spec = channel, worker, spec
        self._jobs: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._returned: deque[tuple[int, bool]] = deque()
        self._fetcher: Fetcher | None = None
        self._init_error: Exception | None = None
        self._copy_at_start: Snapshot | None = None
        self._run: int | None = None
        self._stopping, self._is_cold, self._is_stale = False, True, False
        self._arena = Arena(self._share, _SMALLEST_SHARED) if PASSES_FILES else Arena.private()
        self._stopwatch = Stopwatch(whole_process=True)

    def run(self) -> None:
        current_sample: Any = (
            self._share(CURRENT_SAMPLE_BLOCK, 8).data.cast("q") if PASSES_FILES else [0]
        )
        current_sample[0] = NO_SAMPLE
        if self._worker.is_auto and self._worker.is_forked:
            unshare_file_positions(files_of(self._spec.parts))
        if self._worker.is_auto:
            _never_preempt()
        threading.Thread(target=self._listen, daemon=True).start()
        self._set_up(current_sample)
        self._channel.send("ready")
        while (message := self._jobs.get()) is not None and not self._stopping:
            self._stopwatch.start()
            while self._returned:
                self._arena.release(*self._returned.popleft())
            self._answer(self._do(serialization.decode(message)))

    def _set_up(self, current_sample: Any) -> None:
        worker, spec = self._worker, self._spec
        torch.set_num_threads(1)
        if worker.is_auto:
            threadlimits.limit_process()
        if worker.forbids_cuda:
            forbid_cuda()
        _keep_freed_memory()
        become_worker(
            worker.number, worker.count, worker.seed, spec.dataset, cpu_only=worker.forbids_cuda
        )
        try:
            if spec.init:
                spec.init(worker.number)
            self._fetcher = Fetcher(spec, self._arena, current_sample, has_own_copy=True)
        except Exception as error:
            annotate(error, "in worker_init_fn.")
            self._init_error = error
            return
        if worker.checks_copy:
            is_lenient = worker.checks_copy != "exactly"
            self._copy_at_start = Snapshot(
                spec.parts, ignores_generators=True, ignores_unset=is_lenient
            )
        # A collate_fn that calls default_collate would otherwise stack into /dev/shm.
        if COLLATE_TABLE[torch.Tensor] is collate_tensors:
            COLLATE_TABLE[torch.Tensor] = BufferCollator(self._arena).stack

    def _do(self, job: BatchJob) -> BatchResult:
        if self._copy_at_start and self._run not in (None, job.run):
            self._is_stale = self._is_stale or not self._copy_at_start.matches(self._spec.parts)
        self._run = job.run
        if self._is_stale:
            return BatchResult(NoBatch.STALE)
        result = (
            self._fetcher.attempt(job) if self._fetcher else BatchResult(error=self._init_error)
        )
        if self._worker.is_auto and self._fetcher and needs_cuda(result.error):
            return BatchResult(NoBatch.NEEDS_CUDA)
        return result

    def _answer(self, result: BatchResult) -> None:
        failure = PortableError.of(result.error) if result.error else None
        content = (result.batch, failure, result.skipped, result.missing)
        try:
            payload, places = serialization.encode(content, self._arena if PASSES_FILES else None)
        except Exception as error:
            if self._worker.is_auto and needs_cuda(error):  # A view of a tensor on the GPU.
                content = (NoBatch.NEEDS_CUDA, None, (), ())
            else:
                annotate(error, "while sending a batch from a worker.")
                content = (None, PortableError.of(error), (), ())
            payload, places = serialization.encode(content)
        cost = self._stopwatch.read(len(payload) + sum(size for _, _, size in places))
        cost, self._is_cold = cost._replace(is_cold=self._is_cold), False
        given_up = self._arena.end_batch()
        self._channel.send("result", payload, places, given_up, tuple(cost), result.progress)

    def _share(self, number: int, size: int) -> Bytes:
        self._is_cold = True
        with nameless_file(size) as descriptor:
            memory = map_file(descriptor, size)
            self._channel.send("block", number, size, descriptor=descriptor)
        return memory

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match self._channel.receive():
                    case ("job", job, returned):
                        self._returned.extend(returned)
                        self._jobs.put(job)
                    case ("read ahead", keys):
                        self._spec.read_ahead(serialization.decode(keys))
                    case ("stack",):
                        self._channel.send("stack", stack_of(threading.main_thread()))
                    case ("stop",):
                        self._stopping = True
                        if self._fetcher:
                            self._fetcher.stopping = True
                        self._jobs.put(None)
        os._exit(1)


def stack_of(thread: threading.Thread) -> str:
    """Format a thread's stack from our last frame on. A fork's stack begins with its parent's."""
    inside_out = frames_of(thread.ident or 0)[::-1]
    frames = traceback.StackSummary.extract((each, each.f_lineno) for each in inside_out)[::-1]
    engine = os.path.dirname(os.path.dirname(__file__))
    ours = [at for at, each in enumerate(frames) if each.filename.startswith(engine)]
    return "".join(traceback.format_list(frames[ours[-1] if ours else 0 :]))


def _keep_freed_memory() -> None:
    """Keep glibc from returning a sample's temporaries, which the next would fault in again."""
    if platform.libc_ver()[0] == "glibc" and not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 * 2**20)  # M_MMAP_THRESHOLD
        mallopt(-1, 64 * 2**20)  # M_TRIM_THRESHOLD


def _never_preempt() -> None:
    """Have Linux let the loop run on when it wakes a worker. The share of the CPUs is the same."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def settle_signals(worker: WorkerSpec) -> None:
    signal.set_wakeup_fd(-1)
    # The main process acts on Ctrl-C. SIG_IGN would pass on to the programs that a sample runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux" and worker.dies_with_thread:
        # PR_SET_PDEATHSIG, for a worker stuck in code that never lets the second thread run.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    if (main := multiprocessing.parent_process()) and main.pid != os.getppid():
        kill_when_closed(main.sentinel, os.getpid())  # Our parent is a forkserver, which stays.

"""Makes batches in the main process, for a loader that has no workers."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from feedrate.loader import rng
from feedrate.loader.config import LoaderConfig
from feedrate.loader.fetch.fetcher import Fetcher
from feedrate.loader.fetch.gather import collates_by_default, fills_deterministically
from feedrate.loader.fetch.naming import name_work
from feedrate.loader.fetch.stream import StreamReader
from feedrate.loader.jobs import BatchJob, BatchResult, WorkerProgress
from feedrate.loader.rng import GLOBALS, Seeds, StateRef
from feedrate.loader.transport import serialization
from feedrate.loader.transport.buffers import Arena
from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.isolation import TorchModes
from feedrate.loader.workers.pinning import choose_pin
from feedrate.loader.workers.protocol import TimedOut
from feedrate.loader.workers.server import stack_of
from feedrate.loader.workers.timed import TimedFetcher
from feedrate.measure import cuda
from feedrate.measure.batches import count_bytes
from feedrate.measure.costs import BatchCost
from feedrate.protocols.tracked_keys import NO_SAMPLE


class InlineWorker:
    """Loads as torch does if a job has no seeds, and as a worker process would if it has.

    Args:
        copies: Whether to copy a batch that may share memory with the dataset.
    """

    def __init__(self, config: LoaderConfig, modes: TorchModes, *, copies: bool) -> None:
        self._config, self._modes = config, modes
        self._arena = (
            Arena.private() if config.auto or fills_deterministically(config.spec) else None
        )
        self._current_sample = [NO_SAMPLE]
        self._pin = choose_pin(config.pin, config.device)
        self._fetcher = Fetcher(config.spec, self._arena, self._current_sample)
        is_limited = config.auto and not self._fetcher.draws_nothing
        self._libraries = threadlimits.libraries() if is_limited else []
        self._copies = copies and not collates_by_default(config.spec)
        self.batch_bytes: int | None = None
        """The size of the first batch."""
        self._replay: _RewoundGlobals | None = None
        self._timed = TimedFetcher(self._fetcher, self._libraries) if config.timeout else None

    def open_stream(self, run: int) -> None:
        """Open the stream now, on the program's generators, as torch does in `iter(loader)`."""
        self._fetcher.open_stream(BatchJob(run, 0, None, None))

    def fill(self, keys: list[Any]) -> tuple[Any, BatchCost]:
        """Return what a deterministic dataset fills for those keys, which is None if it fails."""
        started, cpu = time.perf_counter(), time.thread_time()
        batch = self._fetcher.fill(keys)
        if self._arena:
            self._arena.end_batch()
        seconds = time.perf_counter() - started
        return batch, BatchCost(seconds, time.thread_time() - cpu, 0.0, self.batch_bytes or 0)

    def load(self, job: BatchJob) -> BatchResult:
        """Make a batch. After `TimedOut`, call it again with the same job to wait some more."""
        cpu_time = time.process_time if self._timed else time.thread_time
        started, cpu = time.perf_counter(), cpu_time()
        self._fetcher.refresh()
        if job.seeds is None:
            result = self._load_unseeded(job)
        elif self._fetcher.draws_nothing:
            result = self._attempt(job, {})
        else:
            with self._isolated(job.seeds, job.position) as generators:
                result = self._attempt(job, generators)
            if self._copies and result.error is None:
                # A worker's batch is a copy, so a step that works in place cannot reach the data.
                with contextlib.suppress(Exception):
                    result.batch = serialization.decode(serialization.encode(result.batch)[0])
        if self._arena:
            self._arena.end_batch()
        if self.batch_bytes is None:
            self.batch_bytes = count_bytes(result.batch)
        self._pin(result)
        seconds = time.perf_counter() - started
        result.cost = BatchCost(seconds, cpu_time() - cpu, 0.0, self.batch_bytes)
        return result

    def _attempt(self, job: BatchJob, generators: Mapping[str, StateRef]) -> BatchResult:
        if self._timed is None:
            return self._fetcher.attempt(job)
        if (result := self._timed.attempt(job, generators, self._config.timeout)) is None:
            work = name_work(self._config.spec, job, self._current_sample[0])
            raise TimedOut(
                f"DataLoader timed out after {self._config.timeout} seconds. The main process is "
                f"stuck at {work}:\n{stack_of(self._timed.thread)}"
            )
        return result

    @contextlib.contextmanager
    def _isolated(self, seeds: Seeds, position: int) -> Iterator[Mapping[str, StateRef]]:
        """Leave every generator as it was, since `torch.manual_seed` in a sample sets the GPUs'."""
        gpus = cuda.generators()
        refs = GLOBALS | self._fetcher.generators(seeds).refs()
        refs |= {f"cuda:{index}": rng.state_ref(each) for index, each in enumerate(gpus)}
        with rng.preserved(refs), threadlimits.limited(self._libraries), self._modes.applied():
            for generator in gpus:
                rng.reseed(generator, seeds.torch + position)
            yield refs

    def _load_unseeded(self, job: BatchJob) -> BatchResult:
        if job.resume and StreamReader.rewinds_rng(self._config.dataset, job.resume):
            self._replay = self._replay or _RewoundGlobals(job.resume)
        result = self._attempt(job, {})
        if self._replay and self._replay.hand_back(result.progress):
            self._replay = None
        return result


class _RewoundGlobals:
    """Saves the program's generators while a stream is replayed on the states that it first had."""

    def __init__(self, target: WorkerProgress) -> None:
        self._target, self._saved = target, rng.capture(GLOBALS)
        with rng.preserved(GLOBALS):
            rng.restore(GLOBALS, rng.unpack(target.start_rng or ""))
            self._baseline = rng.capture(GLOBALS)

    def hand_back(self, progress: WorkerProgress | None) -> bool:
        """At the replay's end, restore those that the stream does not go on drawing from."""
        if progress and not progress.ended and progress.batches < self._target.batches:
            if progress.batches == 1:
                self._baseline = rng.capture(GLOBALS)
            return False
        in_use = () if self._target.state else rng.differing(rng.capture(GLOBALS), self._baseline)
        rng.restore(GLOBALS, {name: s for name, s in self._saved.items() if name not in in_use})
        return True

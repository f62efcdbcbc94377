"""A sampling profiler: a thread that looks at the stack of the thread that makes batches.

Clocks give a batch's CPU time and its waiting, and the stacks only share those out. So neither
the looking nor a crowded CPU adds to a stage. Most batches of a long run are not sampled at all.
"""

import contextlib
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from multiprocessing import util
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from feedrate.diagnosis.observation import SLOWEST, ProfiledBatches, WorkerTotals, save
from feedrate.diagnosis.stages import first_argument, site_of
from feedrate.loader.fetch.fetcher import Fetcher
from feedrate.loader.fetch.naming import name_sample
from feedrate.loader.jobs import BatchResult, NoBatch
from feedrate.measure.batches import count_bytes
from feedrate.measure.contents import contents_of
from feedrate.measure.costs import Stopwatch
from feedrate.system.stacks import frames_of, locals_of, release_locals

Batch = TypeVar("Batch")

_TICK_SECONDS, _GLANCE_SECONDS = 0.002, 0.05
_ONE_IN = 25
_LEAST_SECONDS = 0.01  # What a sampled batch counts for, or quick ones would be sampled for ever.
_IDLE_SECONDS = 2.0
_SPANS = 300
_BATCHES_TO_TELL = 3  # Whether there are tokens, audio or padding to count.
_BOTH = (False, True)
_FILL = Fetcher.fill.__code__
# With the usual interval, a look waits for the next call that releases the GIL, and blames that.
_SWITCH_SECONDS = 1e-5


@dataclass
class Profiler:
    """Travels to each worker, and has it write what it finds into `folder`."""

    folder: Path
    dense_seconds: float
    """For this long, a worker profiles every batch. After that it profiles one in `_ONE_IN`."""
    save_seconds: float = 1.0
    _threads: dict[tuple[int, int], "_ThreadProfiler"] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Profiler, (self.folder, self.dense_seconds, self.save_seconds)

    def __call__(self, load: Callable[[], Batch], keys: object) -> Batch:
        key = os.getpid(), threading.get_ident()
        if (thread := self._threads.get(key)) is None:
            thread = self._threads[key] = _ThreadProfiler(self)
        return thread.around(load, keys)

    def note_samples(self, samples: Any, sample_rate: int | None) -> None:
        """Take note of what the calling thread is about to collate."""
        thread = self._threads.get((os.getpid(), threading.get_ident()))
        if thread and thread._profiled and isinstance(samples, list):
            thread._collated = samples, sample_rate

    def batches_made_here(self) -> int:
        """Count the batches that the calling thread has made."""
        thread = self._threads.get((os.getpid(), threading.get_ident()))
        return thread._work.batches if thread else 0

    def save(self) -> None:
        for (pid, _), thread in list(self._threads.items()):
            if pid == os.getpid():
                thread.save()


@dataclass
class _SeenSample:
    dataset: Any
    key: Any
    began: float
    seconds: float = 0.0


class _ThreadProfiler:
    """Profiles the thread that made it."""

    def __init__(self, probe: Profiler) -> None:
        self._ident, self._native = threading.get_ident(), threading.get_native_id()
        self._path = probe.folder / f"{os.getpid()}-{self._native}.work"
        self._dense_seconds, self._save_seconds = probe.dense_seconds, probe.save_seconds
        worker = get_worker_info()
        self._in_worker = worker is not None
        self._spans: deque[tuple[str, float, float]] = deque(maxlen=_SPANS)
        self._work = WorkerTotals(tracks={_track(worker): self._spans})
        if worker:
            self._work.starts, self._work.start_cpu_seconds = 1, time.process_time()
            util.Finalize(None, self.save, exitpriority=0)
        self._stopwatch = Stopwatch(whole_process=False)
        self._root: FrameType | None = None
        self._profiled: ProfiledBatches | None = None
        self._sample: _SeenSample | None = None
        self._sample_frame: FrameType | None = None
        self._collated: tuple[Sequence[Any], int | None] = (), None
        self._looked_seconds = 0.0
        self._wake = threading.Event()
        self._looking, self._saving = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None

    def around(self, load: Callable[[], Batch], keys: object) -> Batch:
        if self._root:  # A dataset that runs a loader of its own.
            return load()
        work = self._work
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._follow, name="feedrate", daemon=True)
            self._thread.start()
        profiled, interval = None, sys.getswitchinterval()
        if self._is_due():
            profiled = self._profiled = work.later if work.batches else work.first
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._wake.set()
            self._looked_seconds = 0.0
            self._stopwatch.start()
        self._root, start = sys._getframe(), time.perf_counter()
        try:
            batch = load()
        except StopIteration:
            self._end_stream()
            raise
        finally:
            self._root = self._profiled = None
            self._spans.append(("load", start, time.perf_counter() - start))
            if profiled and interval > 2 * _SWITCH_SECONDS:  # Or another thread has it to restore.
                sys.setswitchinterval(interval)
            self._release_frames()
        made = batch.batch if isinstance(batch, BatchResult) else batch
        if made is NoBatch.ENDED:
            self._end_stream()
            return batch
        work.batches += 1
        if profiled:
            cost = self._stopwatch.read(0)
            # While our own thread held the GIL, the batch was queued and not waiting for data.
            queued = cost.queued_seconds + self._looked_seconds
            profiled.costs.add_load(
                cost._replace(queued_seconds=queued, size_bytes=count_bytes(made))
            )
            (samples, rate), self._collated = self._collated, ((), None)
            count = len(samples) or (len(keys) if isinstance(keys, list) else _rows(keys))
            profiled.samples += count
            if work.contents or work.batches <= _BATCHES_TO_TELL:
                work.contents += contents_of(made, count, samples, rate)
            self._dense_seconds -= max(cost.seconds, _LEAST_SECONDS)
        return batch

    def _release_frames(self) -> None:
        """A frame would keep its callers' locals alive after they return, the loader among them."""
        with self._looking:
            self._sample_frame = None
            release_locals()

    def _end_stream(self) -> None:
        if self._in_worker and not self._work.batches:
            self._work.idle.update(self._work.tracks)
            self.save()

    def _is_due(self) -> bool:
        one_in = _ONE_IN * (10 if self._is_quick() else 1)
        return self._dense_seconds > 0 or self._work.batches % one_in == _ONE_IN // 3

    def _is_quick(self) -> bool:
        """Whether batches are so quick that a look would cost more than one."""
        return bool(self._spans) and self._spans[-1][2] < _TICK_SECONDS / 2

    def save(self) -> None:
        with self._saving:
            if self._in_worker:
                self._work.send_seconds = _feeder_seconds() or self._work.send_seconds
            save(self._work, self._path)

    def _follow(self) -> None:
        jitter, saved = random.Random(0), self._work.batches
        busy_at, saved_at = time.monotonic(), 0.0
        while (now := time.monotonic()) < busy_at + _IDLE_SECONDS:
            if self._profiled:
                time.sleep(_TICK_SECONDS * jitter.uniform(0.2, 1.8))
            elif self._wake.wait(_GLANCE_SECONDS * (10 if self._is_quick() else 1)):
                self._wake.clear()
                time.sleep(_TICK_SECONDS * jitter.random())  # Not always at a batch's start.
            with contextlib.suppress(Exception):  # A key may refuse to be compared or named.
                with self._looking:
                    ended = self._look()
                if ended:  # Naming it runs the dataset's code, which no batch should wait for.
                    self._note_if_slow(ended)
            if self._root or self._work.batches != saved:
                busy_at = now
            if self._work.batches != saved and now >= saved_at + self._save_seconds:
                saved, saved_at = self._work.batches, now
                self.save()

    def _look(self) -> _SeenSample | None:
        """Sample the stack, and return the sample that has ended since the last look."""
        root, profiled, cpu = self._root, self._profiled, time.thread_time()
        release_locals()
        frames = frames_of(self._ident, inside=root) if root else []
        ended = self._time_sample(frames, _TICK_SECONDS if profiled else _GLANCE_SECONDS)
        if profiled and frames:
            # Both are worked out first, since asking for the state lets the thread move on.
            sites = [site_of(frames, waiting=each, in_worker=self._in_worker) for each in _BOTH]
            waiting = _is_waiting(self._native, frames[-1])
            profiled.add(ProfiledBatches(stack_samples={(sites[waiting], waiting): 1}))
            self._looked_seconds += 0 if waiting else time.thread_time() - cpu
        return ended

    def _time_sample(self, frames: list[FrameType], tick: float) -> _SeenSample | None:
        """A sample lasts for as long as the same call is seen with the same key."""
        (frame, dataset, key), seen, now = _sample_at(frames), self._sample, time.perf_counter()
        before, self._sample_frame = self._sample_frame, frame
        if seen and frame and frame is before and (seen.key is key or frame.f_code is not _FILL):
            seen.seconds = now - seen.began + tick
            return None
        self._sample = _SeenSample(dataset, key, now) if frame else None
        return seen

    def _note_if_slow(self, sample: _SeenSample) -> None:
        slowest = self._work.slowest
        least = min(slowest.values()) if len(slowest) == SLOWEST else 0
        if sample.seconds > least and self._work.batches:
            self._work.note_sample(name_sample(sample.dataset, sample.key), sample.seconds)


def _sample_at(frames: list[FrameType]) -> tuple[FrameType | None, Any, Any]:
    """Return the outermost call that is loading a sample, with its dataset and its key."""
    for frame in frames:
        if frame.f_code is _FILL:
            if (fetcher := first_argument(frame)) and (sample := fetcher.sample_in_fill()):
                return frame, sample[0], sample[1]
        elif frame.f_code.co_name == "__getitem__" and (values := locals_of(frame)):
            return frame, first_argument(frame), values.get("index", first_argument(frame, 1))
    return None, None, None


def _is_waiting(thread: int, frame: FrameType) -> bool:
    """Reading the state releases the GIL, so a thread that only lacked that shows as running."""
    try:
        descriptor = os.open(f"/proc/self/task/{thread}/stat", os.O_RDONLY)
    except OSError:  # Not Linux. It waits if it stays where it is, and the process stays idle.
        place, cpu = frame.f_lasti, time.process_time()
        time.sleep(_TICK_SECONDS / 4)
        return frame.f_lasti == place and time.process_time() - cpu < _TICK_SECONDS / 8
    try:
        return os.read(descriptor, 200).rpartition(b") ")[2][:1] != b"R"
    finally:
        os.close(descriptor)


def _feeder_seconds() -> float:
    """torch's worker pickles its batches in this thread."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread" and thread.ident and sys.platform == "linux":
            with contextlib.suppress(OSError):
                return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return 0


def _rows(keys: object) -> int:
    """A sampler may give a whole batch's indices as one key."""
    return len(keys) if isinstance(keys, Sized) and getattr(keys, "ndim", None) else 1


def _track(worker: Any) -> str:
    if worker:
        return f"worker {worker.id}"
    name = threading.current_thread().name
    return name.removeprefix("feedrate ") if name.startswith("feedrate ") else "no worker"

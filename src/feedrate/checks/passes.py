"""One pass over a loader's samples, with a digest of each."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
from torch.utils.data import DataLoader, get_worker_info

from feedrate.checks import replica
from feedrate.checks.digests import SampleDigest, digest
from feedrate.checks.open_files import OpenFiles
from feedrate.checks.previews import Previewer
from feedrate.checks.result import Preview
from feedrate.errors import summarise
from feedrate.loader.workers.protocol import TimedOut, WorkerDied
from feedrate.system.spawning import start_method
from feedrate.system.usage import own_bytes

MOST_SAMPLES = 2_000_000
MOST_ERRORS = 100
_WATCHED_BATCHES = 16
_SKIP_ADVICE = re.compile(r'\s*Mend it, or pass on_error="skip"\.')


def reason_for(error: Exception) -> str:
    """Describe an error in a line, without the advice to skip its sample, which may be sound."""
    return _SKIP_ADVICE.sub("", summarise(error))


class Failure(NamedTuple):
    reason: str
    keys: list[Any]
    """Those of its batch. There are none in a stream, or if a worker died."""
    stops_epoch: bool = False
    """Whether it is a StopIteration, which a loop takes for the end."""


@dataclass
class SamplePass:
    samples: dict[int, list[SampleDigest]] = field(default_factory=dict)
    """The samples of each worker, in its order."""
    failures: list[Failure] = field(default_factory=list)
    flaky: list[Failure] = field(default_factory=list)
    """The failures that did not come again under a single worker."""
    memory: dict[int, list[int]] = field(default_factory=dict)
    """The memory that each worker held, at even intervals."""
    previews: list[Preview] = field(default_factory=list)
    tried: int = 0
    complete: bool = False
    stall: str = ""

    @property
    def all(self) -> list[SampleDigest]:
        return [sample for samples in self.samples.values() for sample in samples]


class _Report(NamedTuple):
    worker: int
    samples: list[SampleDigest]
    held_bytes: int
    previews: list[Preview]


@dataclass
class _DigestingCollate:
    collate: Any
    batched: bool
    with_contents: bool = False
    previewer: Previewer | None = None
    memory_due: float = 0
    run_bytes_left: int = 32_000_000

    def __call__(self, samples: Any) -> _Report:
        # A dataset's `__getitems__` may return a whole batch, in any form.
        listed = samples if isinstance(samples, list) else []
        digests = [digest(each, with_contents=self.with_contents) for each in listed]
        self.run_bytes_left -= sum(len(each.runs) for each in digests)
        if self.run_bytes_left < 0:
            digests = [each._replace(runs=b"") for each in digests]
        previews = self.previewer.take(listed, batched=self.batched) if self.previewer else []
        if self.collate:
            self.collate(samples if self.batched else samples[0])
        worker, held = get_worker_info(), 0
        if worker and time.monotonic() >= self.memory_due:
            held, self.memory_due = own_bytes(psutil.Process()), time.monotonic() + 0.1
        return _Report(worker.id if worker else 0, digests, held, previews)


@dataclass(frozen=True)
class Reader:
    """Makes passes over one loader, each of which finds the open files as the first did."""

    loader: DataLoader[Any]
    files: OpenFiles

    def read_stream(
        self, workers: int, seconds: float, previewer: Previewer | None = None
    ) -> SamplePass:
        done, deadline, loader = SamplePass(), time.monotonic() + seconds, self.loader
        report = _DigestingCollate(
            loader.collate_fn, loader.batch_size is not None, True, previewer
        )
        copy = replica.with_collate(loader, report, workers, seconds)
        with contextlib.closing(self._iterate(copy, done)) as batches:
            for batch in batches:
                if isinstance(batch, Failure):
                    done.failures.append(batch)
                else:
                    done.tried += len(batch.samples)
                if done.failures or done.tried > MOST_SAMPLES or time.monotonic() > deadline:
                    break
        return done

    def read_indexed(
        self, keys: list[list[Any]], seconds: float, previewer: Previewer | None = None
    ) -> SamplePass:
        """Blame a sample only if it fails again with no other worker beside it."""
        loader, deadline = self.loader, time.monotonic() + seconds
        # In a worker, a sample that hangs or ends its process can be named.
        workers = loader.num_workers or int(start_method(None) == "fork")
        done, unread = self._read(keys, workers, deadline, loader.collate_fn, previewer)
        if not done.failures:
            return done
        deadline, alone = deadline + seconds / 4, min(workers, 1)
        suspects = [each.keys for each in done.failures if each.keys]
        if not done.failures[-1].keys:  # A worker died, at one of the batches in flight.
            suspects += unread[: 3 * workers]
        again, unread = self._read(suspects, alone, deadline, loader.collate_fn)
        failed = {repr(keys) for keys in (*(each.keys for each in again.failures), *unread)}
        done.flaky = [
            each
            for each in done.failures
            if (repr(each.keys) not in failed if each.keys else again.complete)
        ]
        done.failures = [each for each in done.failures if not any(each is f for f in done.flaky)]
        # A batch names only its first bad sample. A collate function may refuse a single one.
        singles = [[key] for each in done.failures for key in each.keys]
        if len(singles) > len(done.failures) and time.monotonic() < deadline:
            named = self._read(singles, alone, deadline, None)[0].failures
            bad = {repr(key) for each in named for key in each.keys}
            unexplained = [each for each in done.failures if bad.isdisjoint(map(repr, each.keys))]
            done.failures = named + unexplained
        return done

    def _read(
        self,
        keys: list[list[Any]],
        workers: int,
        deadline: float,
        collate: Any,
        previewer: Previewer | None = None,
    ) -> tuple[SamplePass, list[list[Any]]]:
        """Return the pass, and the batches that it did not reach."""
        report = _DigestingCollate(collate, self.loader.batch_sampler is not None, False, previewer)
        copy = replica.with_collate(self.loader, report, workers, deadline - time.monotonic(), keys)
        done, waiting = SamplePass(), deque(keys)
        with contextlib.closing(self._iterate(copy, done)) as batches:
            for batch in batches:
                its_keys = waiting.popleft() if waiting else []
                done.tried += len(its_keys)
                if isinstance(batch, Failure):
                    done.failures.append(batch._replace(keys=its_keys))
                if len(done.failures) >= MOST_ERRORS or time.monotonic() > deadline:
                    done.complete = not waiting
                    break
        return done, list(waiting)

    def _iterate(
        self, loader: DataLoader[Any], done: SamplePass
    ) -> Generator[_Report | Failure, None, None]:
        with self.files.lent() if loader.num_workers else contextlib.nullcontext():
            batches: Any = iter(loader)
            try:
                yield from self._collect(batches, done, watches=bool(loader.num_workers))
            finally:
                batches._shutdown_workers()

    def _collect(
        self, batches: Any, done: SamplePass, *, watches: bool
    ) -> Generator[_Report | Failure, None, None]:
        looks = _WATCHED_BATCHES * watches
        while True:
            try:
                batch: _Report = next(batches)
            except TimedOut as error:
                done.stall = str(error).splitlines()[0]
                return
            except WorkerDied as error:
                done.failures.append(Failure(reason_for(error), []))
                return
            except Exception as error:
                # One that escapes the user's code has been given the name of its sample.
                if isinstance(error, StopIteration) and not error.args:
                    done.complete = True
                    return
                stop = next((e for e in (error, error.__cause__) if type(e) is StopIteration), None)
                # A generator turns it into a RuntimeError, which is no silent end.
                is_silent = stop is not None and bool(stop.args)
                yield Failure(reason_for(error), [], is_silent)
            else:
                done.samples.setdefault(batch.worker, []).extend(batch.samples)
                if batch.held_bytes:
                    done.memory.setdefault(batch.worker, []).append(batch.held_bytes)
                done.previews += batch.previews
                yield batch
            if (looks := looks - 1) >= 0:  # A position may be back where it was by the end.
                self.files.look()

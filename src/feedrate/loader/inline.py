"""Loading with no workers, in the caller's own thread."""

import contextlib
import time

from feedrate.loader import threadlimits, wire
from feedrate.loader.buffers import Arena
from feedrate.loader.device import pin
from feedrate.loader.fetch import Fetcher
from feedrate.loader.gather import collates_by_default
from feedrate.loader.generators import GLOBALS, kept
from feedrate.loader.jobs import NO_SAMPLE, Job, Result
from feedrate.loader.plan import Plan
from feedrate.measure.batches import count_bytes
from feedrate.tuning.search.tally import Cost


class Inline:
    """With a number of workers it does what torch does. With "auto", what a worker would."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._arena = Arena.private() if plan.auto else None
        self.fetcher = Fetcher(plan.source, self._arena, [NO_SAMPLE])
        self._libraries = threadlimits.libraries() if plan.auto and not self.fetcher.gather else []
        self._stacks = collates_by_default(plan.source)
        self._size_bytes: int | None = None

    def load(self, job: Job) -> Result:
        started, cpu = time.perf_counter(), time.thread_time()
        if job.seeds is None or self.fetcher.gather:
            result = self.fetcher.attempt(job)
        else:
            with kept(GLOBALS), threadlimits.limited(self._libraries):
                result = self.fetcher.attempt(job)
            if not self._stacks and result.error is None:
                # A worker's batch is a copy, so a step that works in place cannot reach the data.
                with contextlib.suppress(Exception):
                    result.batch = wire.decode(wire.encode(result.batch)[0])
        if self._arena:
            self._arena.end_batch()
        if self._size_bytes is None:
            self._size_bytes = count_bytes(result.batch)
        if self._plan.pin:
            pin(result)
        seconds = time.perf_counter() - started
        result.cost = Cost(seconds, time.thread_time() - cpu, 0.0, self._size_bytes)
        return result

"""Keeps a loader's workers across epochs where that is safe, and handles their deaths."""

import math
import os
import queue
import signal
import statistics
import sys
import time
import warnings
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image, ImageFile

from feedrate.errors import RunError
from feedrate.loader.cluster_scaling import ClusterStatus, CpuPlan
from feedrate.loader.config import LoaderConfig
from feedrate.loader.fetch.naming import name_work
from feedrate.loader.inspection import graph
from feedrate.loader.inspection.graph import AssignmentWatch
from feedrate.loader.inspection.snapshot import Snapshot
from feedrate.loader.interrupts import interrupts_deferred
from feedrate.loader.jobs import BatchJob
from feedrate.loader.placement import Placement
from feedrate.loader.workers.dispatcher import Completed, Dispatcher, WorkerExit
from feedrate.loader.workers.errors import name_exit
from feedrate.loader.workers.isolation import TorchModes
from feedrate.loader.workers.launcher import EpochSetup, Launcher
from feedrate.loader.workers.pinning import make_pin_fn
from feedrate.loader.workers.protocol import Worker, WorkerDied
from feedrate.loader.workers.server import CopyCheck
from feedrate.system.spawning import start_method

if TYPE_CHECKING:
    from feedrate.loader.workers.ray.actors import Claim

_POLL_SECONDS = 0.1
_KILLED = -getattr(signal, "SIGKILL", 9)
_MOST_FAILED_STARTS = 5
_MOST_DEATHS_PER_BATCH = 8
# Past these, restarting workers is quicker than looking for a change. The second is for a dataset
# that each worker must hash too.
_MOST_HASH_SECONDS, _MOST_HASH_SECONDS_PER_WORKER = 0.5, 0.03


class LostJobs(NamedTuple):
    """The jobs of a worker that died, which can safely be done again."""

    jobs: tuple[BatchJob, ...]
    error: RunError | None
    """The error to give for the first job instead, if it has killed workers before."""


class PoolStatus(NamedTuple):
    workers: int = 0
    is_starting: bool = False
    memory_bytes: tuple[int, ...] = ()
    """The memory of each worker that has been measured."""
    start_seconds: float = 0.0
    """The time that starting and ending one worker costs the main process."""
    ready_seconds: float = 0.0
    """How long the latest worker took to be ready."""
    handover_seconds: float = 0.0
    """The main process's usual CPU time for receiving a batch."""
    cluster: ClusterStatus | None = None


class WorkerPool:
    def __init__(self) -> None:
        self.replaced = 0
        """The number of workers that died in this epoch."""
        self._dispatcher: Dispatcher | None = None
        self._launcher = Launcher()
        self._claim: Claim | None = None
        self._snapshot: Snapshot | None = None
        self._watch: AssignmentWatch | None = None
        self._is_drained = False
        self._start_seconds = 0.0
        self._deaths: Counter[tuple[int, ...]] = Counter()
        self._failed_starts: Counter[int] = Counter()
        self._owner = os.getpid()

    @property
    def is_running(self) -> bool:
        return self._dispatcher is not None

    @property
    def size(self) -> int:
        return len(self._dispatcher.slots()) if self._dispatcher else 0

    @property
    def is_worth_keeping(self) -> bool:
        """Whether its epoch is over, and the next could not tell these workers from new ones."""
        return (
            self._is_drained
            and self.is_running
            and self._snapshot is not None
            and not self._config.persistent
        )

    def mark_drained(self) -> None:
        """Note that the epoch has no more jobs. A framework may never ask for its end."""
        self._is_drained = True

    def run_on(self, claim: "Claim | None") -> None:
        """Run the next epoch's workers on those CPUs of a Ray cluster, or on this machine."""
        shipment = self._launcher.shipment
        if claim is not self._claim or (shipment and shipment.is_outdated()):
            self.close()
        self._claim = claim

    def close_if_stale(self, config: LoaderConfig, placement: Placement, modes: TorchModes) -> None:
        """End the last epoch's workers if new ones could give other batches.

        Without "auto", persistent workers stay whatever has changed, as torch's do.
        """
        if not self.is_running:
            return
        if self._config.auto and config.auto and not (self._config.threads and config.threads):
            same_probe = config.spec.probe is self._config.spec.probe
            inputs = _inputs(config, placement, modes)
            is_current = same_probe and self._snapshot and self._snapshot.matches(inputs)
        else:
            is_current = self._config.auto == config.auto
        if not is_current:
            self.close()

    def begin(
        self,
        config: LoaderConfig,
        placement: Placement,
        modes: TorchModes,
        *,
        seed: int,
        most: int,
        is_short: bool,
    ) -> None:
        """Prepare for an epoch. A short one is spared a template, and keeps its first workers."""
        # The receiver threads keep us alive, and a sampler may refer to the loader.
        self._config = replace(config, sampler=None)
        self._placement, self._modes = placement, modes
        if not self.is_running and placement.is_self_contained and not config.persistent:
            self._snapshot = self._take_snapshot()  # Workers check their copies only if it worked.
        is_copied = config.auto and not (config.threads or config.ray or placement.is_movable)
        can_fork = sys.platform == "linux" and start_method(config.context) == "fork"
        may_stay = config.persistent or self._snapshot is not None
        self._is_frozen = is_copied and can_fork and is_short and not may_stay
        wants_template = is_copied and can_fork and not self._is_frozen
        self._epoch = EpochSetup(self._config, placement, modes, seed, most, wants_template)
        self.replaced, self._is_drained = 0, False
        self._deaths.clear()
        if self._dispatcher:
            self._dispatcher.cancel_waiting()
            self._watch = self._make_watch()

    def hold_cpus(self, plan: CpuPlan) -> None:
        if self._claim:
            self._claim.want(plan.cpus, plan.workers_per_cpu)

    def room(self) -> int:
        """Return how many workers can run now. On a cluster, more would only wait for a CPU."""
        if self._claim is None or self._placement.takes_turns:
            return sys.maxsize
        return max(self._claim.status().room, self.size, 1)

    def resize(self, count: int, jobs_per_worker: int) -> None:
        config, is_new = self._config, self._dispatcher is None
        if self._dispatcher is None:
            pin_fn = make_pin_fn(config.pin, config.device)
            self._dispatcher = Dispatcher(self._start_worker, pin_fn, measures_memory=config.auto)
        self._dispatcher.set_jobs_per_worker(jobs_per_worker)
        launcher = self._launcher
        launcher.forks_from_main = is_new and not (launcher.template or launcher.shipment)
        before, started = self.size, time.perf_counter()
        self._dispatcher.resize(count, self._epoch.most_workers)
        if (added := self.size - before) > 0:  # Ending one takes about as long again.
            self._start_seconds = 2 * (time.perf_counter() - started) / added
        if launcher.forks_from_main:
            self._watch = self._make_watch()
            if not self._placement.is_self_contained or config.persistent:
                # Now, since sending a tensor to a worker that is not forked moves its memory.
                self._snapshot = self._take_snapshot()

    def has_outdated_copies(self) -> bool:
        """Return whether the dataset has changed since the workers got their copies."""
        return self._watch is not None and self._watch.has_changed()

    def can_grow(self) -> bool:
        """Return whether a new worker would give the same batches as the running ones."""
        if not self.is_running or self._placement.is_movable:
            return True
        return not (self._is_frozen or self.has_outdated_copies())

    def submit(self, job: BatchJob) -> None:
        assert self._dispatcher
        self._dispatcher.submit(job)

    def announce(self, position: int, keys: Any, worker: int | None) -> None:
        """Assign a later batch to a worker now, so that it can read ahead."""
        assert self._dispatcher
        self._dispatcher.assign(position, keys, worker)

    def collect(self, *, wait: bool) -> list[Completed | LostJobs]:
        """Return what has happened, perhaps after a short wait. Raise if a death is fatal."""
        events: list[Completed | LostJobs] = []
        while (dispatcher := self._dispatcher) and (wait or not dispatcher.events.empty()):
            try:
                event = dispatcher.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                for slot in dispatcher.slots():
                    slot.worker.check()
                break
            if isinstance(event, Completed):
                self._failed_starts.clear()
            events.append(event if isinstance(event, Completed) else self._handle_exit(event))
            wait = False
        return events

    def status(self, *, measure_memory: bool = False) -> PoolStatus:
        """Describe the workers. Without `measure_memory`, memory is as of their latest batches."""
        cluster = self._claim.status() if self._claim else None
        if (dispatcher := self._dispatcher) is None:
            return PoolStatus(cluster=cluster)
        slots = dispatcher.slots()
        sizes = [s.worker.memory_bytes() if measure_memory else s.memory_bytes for s in slots]
        return PoolStatus(
            len(slots),
            not all(slot.ready for slot in slots),
            tuple(size for size in sizes if size is not None),
            self._start_seconds,
            dispatcher.ready_seconds,
            statistics.median(dispatcher.handovers.copy()),
            cluster,
        )

    def describe_stall(self, awaited: BatchJob | None) -> str:
        slots = self._dispatcher.slots() if self._dispatcher else []
        # If no worker has the batch yet, those that are in its way are to blame.
        for slot in sorted(slots, key=lambda s: not any(job is awaited for job in list(s.jobs))):
            for job in list(slot.jobs)[:1]:
                work = name_work(self._config.spec, job, slot.worker.sample())
                return f"{slot.worker.name} is stuck at {work}:\n{slot.worker.stack()}"
        for slot in slots:
            if not slot.ready:
                return f"{slot.worker.name} has not finished starting:\n{slot.worker.stack()}"
        return "No worker has the batch."

    @interrupts_deferred()
    def kill_workers(self) -> None:
        """Kill the workers but not the template, so the next ones get the same dataset."""
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher:
            dispatcher.close(grace=False)

    @interrupts_deferred()
    def close(self) -> None:
        if os.getpid() != self._owner:  # A fork has inherited us.
            return
        dispatcher, template = self._dispatcher, self._launcher.template
        self._dispatcher = self._snapshot = self._watch = None
        self._launcher = Launcher()
        try:
            if template:
                template.stop()
        finally:
            if dispatcher:
                dispatcher.close(grace=True)
            if template:
                template.close()

    def _take_snapshot(self) -> Snapshot | None:
        """Hash the workers' inputs. Return None if the workers cannot be kept."""
        config, placement = self._config, self._placement
        if not config.auto or config.threads:
            return None
        if config.persistent:
            most = math.inf
        elif placement.is_movable:
            most = _MOST_HASH_SECONDS
        elif placement.is_self_contained:
            most = _MOST_HASH_SECONDS_PER_WORKER
        else:
            return None
        snapshot = Snapshot(_inputs(config, placement, self._modes), most_seconds=most)
        return snapshot if snapshot.is_complete else None

    def _make_watch(self) -> AssignmentWatch | None:
        """Watch the dataset for changes, unless all workers get the same copy regardless."""
        config = self._config
        is_shipped = config.ray and not self._placement.is_movable
        is_same = is_shipped or self._epoch.wants_template or self._is_frozen
        is_needed = config.auto and not (config.threads or is_same)
        return AssignmentWatch(graph.walk(self._config.spec.parts)) if is_needed else None

    def _start_worker(self, number: int) -> Worker:
        return self._launcher.start(number, self._epoch, self._claim, self._copy_check())

    def _copy_check(self) -> CopyCheck | None:
        """Return how workers check their copies. Those that take turns are free to change them."""
        if self._placement.is_movable or self._placement.takes_turns:
            return None
        if self._config.persistent:
            return "but for lazy attributes"
        return "exactly" if self._snapshot else None

    def _handle_exit(self, death: WorkerExit) -> LostJobs:
        config, jobs = self._config, death.jobs
        if isinstance(death.cause, RunError):
            raise WorkerDied(str(death.cause)) from None
        if death.cause:
            raise WorkerDied(f"lost contact with {death.name}: {death.cause}") from death.cause
        what = f"{death.name} exited unexpectedly, {name_exit(death.exit_code)}"
        if not death.was_ready:
            what += ", as it started"
            self._failed_starts[death.number] += 1
        elif jobs:
            what += f", while loading {name_work(config.spec, jobs[0], death.sample)}"
        hint = " It may have run out of memory." if death.exit_code == _KILLED else ""
        if not config.auto or self._failed_starts[death.number] >= _MOST_FAILED_STARTS:
            raise WorkerDied(f"{what}.{hint}")
        self.replaced += 1
        if jobs and death.was_ready and self._is_to_blame(jobs[0], death):
            message = f"{what}. It has ended a worker before.{hint} Mend or remove it."
            if config.is_stream:
                raise WorkerDied(message)
            return LostJobs(jobs, RunError(message))
        message = f"{what}. It is replaced, and no batch is lost."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return LostJobs(jobs, None)

    def _is_to_blame(self, job: BatchJob, death: WorkerExit) -> bool:
        """Count a death, and return whether the job is to blame.

        SIGKILL and the loss of a node mostly come from outside, and may hit one slow sample twice
        by chance.
        """
        batch, sample = (job.run, job.position), (job.run, job.position, death.sample)
        self._deaths.update([batch, sample])
        allowed = 3 if death.exit_code in (_KILLED, None) else 1
        return self._deaths[sample] > allowed or self._deaths[batch] >= _MOST_DEATHS_PER_BATCH


def _inputs(config: LoaderConfig, placement: Placement, modes: TorchModes) -> Any:
    """Return everything that a worker takes from the main process as it starts."""
    options = (config.threads, start_method(config.context), config.pin, str(config.device))
    settings = (dict(os.environ), os.getcwd(), modes.grad_enabled, str(modes.default_dtype))
    pillow = (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
    spec = vars(config.spec) | {"probe": None}
    return spec, vars(placement), config.persistent, options, settings, pillow

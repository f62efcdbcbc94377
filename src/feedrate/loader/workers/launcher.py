"""Starts one worker: as a thread, as a process, or on Ray."""

import functools
import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from feedrate.loader.config import LoaderConfig
from feedrate.loader.placement import Placement
from feedrate.loader.transport.private_tensors import TensorCopies
from feedrate.loader.workers import threadlimits
from feedrate.loader.workers.isolation import TorchModes
from feedrate.loader.workers.process import ProcessWorker, start_process
from feedrate.loader.workers.protocol import Worker
from feedrate.loader.workers.ray.shipment import Shipment
from feedrate.loader.workers.ray.worker import RayWorker
from feedrate.loader.workers.server import CopyCheck, WorkerSpec
from feedrate.loader.workers.template import Template, TemplateGone
from feedrate.loader.workers.thread import ThreadWorker
from feedrate.system.spawning import start_method

if TYPE_CHECKING:
    from feedrate.loader.workers.ray.actors import Claim


@dataclass(frozen=True)
class EpochSetup:
    """What all the workers of one epoch start with."""

    config: LoaderConfig
    placement: Placement
    modes: TorchModes
    seed: int
    most_workers: int
    wants_template: bool
    starts: Counter[int] = field(default_factory=Counter)
    """How often a worker of each number has been started in this epoch."""

    def next_spec(self, number: int, checks_copy: CopyCheck | None) -> WorkerSpec:
        method = start_method(self.config.context)
        in_main_thread = threading.current_thread() is threading.main_thread()
        dies_with_thread = in_main_thread and method != "forkserver"
        worker = WorkerSpec(number, self.most_workers, self.seed, dies_with_thread)
        if not self.config.auto:
            return worker
        # One that takes another's place must not repeat its draws, unless it replays its stream.
        earlier = 0 if self.placement.takes_turns else self.starts[number]
        self.starts[number] += 1
        return replace(
            worker,
            seed=self.seed + self.most_workers * earlier,
            modes=self.modes,
            is_forked=method == "fork",
            # Whoever passes a context may have chosen it in order to use CUDA in workers.
            forbids_cuda=self.config.context is None,
            checks_copy=checks_copy,
        )


class Launcher:
    """Keeps a copy of the dataset as the first workers got it, where later ones need the same."""

    def __init__(self) -> None:
        self.template: Template | None = None
        self.shipment: Shipment | None = None
        self.forks_from_main = True
        """Whether new processes take the dataset as it is now, and not the template's."""
        self._tensors = TensorCopies()

    def start(
        self, number: int, epoch: EpochSetup, claim: "Claim | None", checks_copy: CopyCheck | None
    ) -> Worker:
        if epoch.config.threads:
            return ThreadWorker(number, epoch.config.spec)
        worker = epoch.next_spec(number, checks_copy)
        if claim:
            return self._start_on_ray(epoch, worker, claim)
        threadlimits.libraries()
        return ProcessWorker(number, functools.partial(self._start_process, epoch, worker))

    def _start_on_ray(self, epoch: EpochSetup, worker: WorkerSpec, claim: "Claim") -> RayWorker:
        spec = epoch.config.spec
        self.shipment = self.shipment or Shipment(replace(spec, compact=True), claim.pool.put)
        worker = replace(worker, dies_with_thread=True, is_forked=False, forbids_cuda=True)
        return RayWorker(worker, claim, self.shipment, expands=not spec.compact)

    def _start_process(self, epoch: EpochSetup, worker: WorkerSpec, connection: Any) -> Any:
        config, template = epoch.config, self.template
        if template and not self.forks_from_main:
            try:
                return template.start_worker(connection, replace(worker, dies_with_thread=True))
            except TemplateGone:
                template.close()
                template = None
        if template or not epoch.wants_template:
            tensors = self._tensors if config.auto and not epoch.placement.is_movable else None
            return start_process(config.context, connection, worker, config.spec, tensors=tensors)
        self.template = template = Template()
        with template.far_end:
            return start_process(config.context, connection, worker, config.spec, template.far_end)

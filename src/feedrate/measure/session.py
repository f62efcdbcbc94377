"""One call of `tune`, `diagnose` or `check`: its step, its budget, and the ranks that take part."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from feedrate.errors import InputError
from feedrate.measure import cuda
from feedrate.measure.isolation import random_state_kept
from feedrate.measure.steps import EmulatedStep, Lockstep, Step
from feedrate.measure.trials import LoaderUnderTest, TrialRunner
from feedrate.report.progress import Progress
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import can_fork
from feedrate.system.machine import Machine, describe_machine
from feedrate.system.ranks import Ranks, rendezvous
from feedrate.units import parse_seconds

_MARGIN_SECONDS = 0.3  # For ending the last trial, and storing the result.
_LEAST_BUDGET_SECONDS, _LEAST_RENDEZVOUS_SECONDS = 2, 20


@dataclass(frozen=True)
class Session:
    machine: Machine
    ranks: Ranks
    step: Step | None
    limits: JobLimits
    budget: float
    started: float
    """On the monotonic clock."""
    progress: Progress

    @property
    def own_step(self) -> bool:
        """Whether the step is the user's own code."""
        return _is_own(self.step)

    @property
    def can_pin(self) -> bool:
        """Whether a trial may pin batches, for which torch starts CUDA on the current device."""
        return self._forks_with_gpu or cuda.device_in_use() == cuda.current_device()

    @property
    def _forks_with_gpu(self) -> bool:
        """Whether trials run in forks, where starting CUDA does not touch the user's process."""
        return bool(self.machine.gpus) and not self.own_step and can_fork()

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return self.budget - _MARGIN_SECONDS - self.seconds_spent

    def runner(self, loader: LoaderUnderTest) -> TrialRunner:
        """Return what runs trials of a loader with this step, on all ranks at once."""
        runner = TrialRunner(
            loader,
            self.limits,
            lambda: self.step,
            own_step=self.own_step,
            gpu=self._forks_with_gpu or cuda.device_in_use() is not None,
            local_ranks=self.machine.local_ranks,
            ranks=self.ranks,
        )
        if self.step is None or not self.own_step:
            return runner
        lockstep = Lockstep(self.step, self.ranks.all_agree)
        return replace(runner, make_step=lambda: lockstep, job_context=lockstep.job)


def parse_step(step: float | str | Step | None) -> Step | None:
    """Turn a `step=` argument into what consumes a batch. A time gives an emulated step."""
    if step is None or callable(step):
        return step
    return EmulatedStep(parse_seconds(step, "step", allow_zero=True))


@contextlib.contextmanager
def open_session(
    step: Step | None,
    budget: float,
    limits: JobLimits,
    *,
    rendezvous_seconds: float,
    all_nodes: bool,
    progress: bool,
) -> Iterator[Session]:
    """Meet the other ranks, and restore the caller's random state afterwards."""
    machine = describe_machine()  # Naming the GPUs takes seconds, which the budget is spared.
    started = time.monotonic()
    with (
        random_state_kept(),
        warnings.catch_warnings(),
        rendezvous(rendezvous_seconds, own_step=_is_own(step), all_nodes=all_nodes) as ranks,
        Progress(enabled=progress and ranks.rank == 0) as shown,
    ):
        # torch's advice against more workers than CPUs is what the trials put to the test.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if ranks.size > 1 or ranks.notices:
            started = time.monotonic()  # The wait for other ranks is not charged to the budget.
        yield Session(machine, ranks, step, limits, budget, started, shown)


def open_inspection(
    step: Step | None, budget: float | str, *, progress: bool
) -> contextlib.AbstractContextManager[Session]:
    """Open a session for `diagnose` or `check`, in which all nodes take part."""
    if (seconds := parse_seconds(budget, "budget")) < _LEAST_BUDGET_SECONDS:
        raise InputError(f"budget must be at least {_LEAST_BUDGET_SECONDS} s: {budget!r}")
    return open_session(
        step,
        seconds,
        JobLimits(3 * seconds),
        rendezvous_seconds=max(seconds, _LEAST_RENDEZVOUS_SECONDS),
        all_nodes=True,
        progress=progress,
    )


def _is_own(step: Step | None) -> bool:
    return step is not None and not isinstance(step, EmulatedStep)

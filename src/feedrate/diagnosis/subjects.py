"""What `diagnose` and `check` both do first."""

import contextlib
import copy
import time
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from feedrate.diagnosis.watching import unwatched
from feedrate.errors import InputError
from feedrate.measure.loop import Step
from feedrate.measure.machine import describe_machine
from feedrate.measure.outcome import Guard
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.supervisor import can_fork
from feedrate.report.progress import Progress
from feedrate.tuning.ranks import meeting
from feedrate.tuning.request import Request
from feedrate.tuning.state import random_state_kept
from feedrate.tuning.stock.dataloader import check_repeatable
from feedrate.units import parse_seconds

_LEAST_BUDGET, _PATIENCE = 2, 20


def plain_loader(loader: Any, verb: str) -> DataLoader[Any]:
    loader = getattr(loader, "__dict__", {}).get("base_dataloader", loader)  # Accelerate's.
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"cannot {verb} a {type(loader).__name__}. Pass a DataLoader, or wrap it in one."
        )
    plain: DataLoader[Any] = copy.copy(unwatched(loader))
    return plain


@contextlib.contextmanager
def session(
    loader: DataLoader[Any], step: Step | None, budget: float | str, *, progress: bool
) -> Iterator[Request]:
    """Meets the other ranks, and keeps the caller's random state."""
    started, seconds = time.monotonic(), parse_seconds(budget, "budget")
    if seconds < _LEAST_BUDGET:
        raise InputError(f"budget must be at least {_LEAST_BUDGET} s: {budget!r}")
    own_step = step is not None and not isinstance(step, EmulatedStep)
    machine = describe_machine()
    if own_step or not can_fork():
        check_repeatable(loader)
    with (
        random_state_kept(),
        warnings.catch_warnings(),
        meeting(max(seconds, _PATIENCE), own_step=own_step, all_nodes=True) as ranks,
        Progress(enabled=progress and ranks.rank == 0) as shown,
    ):
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if ranks.size > 1 or ranks.notices:
            started = time.monotonic()
        yield Request("", machine, ranks, step, Guard(3 * seconds), seconds, started, shown)

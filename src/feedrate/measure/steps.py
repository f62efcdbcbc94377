"""What consumes a timing's batches: an emulated accelerator, or the user's step on all ranks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from feedrate.errors import RunError
from feedrate.system.jobs.inline import uninterrupted

Step = Callable[[Any], object]


class EnoughSteps(RunError):
    """Raised by a step in place of running, to end the timing there."""


class EmulatedStep:
    """Takes a fixed time for each batch and uses no CPU, as waiting for a GPU does."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._overslept = 0.0

    def __call__(self, batch: object) -> None:
        # A sleep always runs a little over. The next one makes up for it, so the mean is exact.
        due = time.perf_counter() + self.seconds - self._overslept
        time.sleep(self.seconds - self._overslept)
        self._overslept = min(max(time.perf_counter() - due, 0.0), self.seconds / 2)


class Lockstep:
    """Calls a user's step whole, and equally often on every rank, since it may wait for them.

    Before each step the ranks vote. One whose job has ended, for whatever reason, votes no.
    """

    def __init__(self, step: Step, all_agree: Callable[[bool], bool]) -> None:
        self._step, self._all_agree = step, all_agree
        self._agreed = False

    def __call__(self, batch: Any, on_agreed: Callable[[], None] = lambda: None) -> None:
        """`on_agreed` ends the vote, whose time is spent waiting for another rank's batch."""
        with uninterrupted():
            self._agreed = self._agreed and self._all_agree(True)
            if not self._agreed:
                raise EnoughSteps("another rank has stopped", code="other-rank")
            on_agreed()
            self._step(batch)

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        self._agreed = True
        yield
        if self._agreed:
            self._all_agree(False)

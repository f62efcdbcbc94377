"""The interface that a worker backend implements, and the ways in which waiting for one fails."""

from typing import Any, Protocol

from feedrate.errors import RunError
from feedrate.loader.jobs import BatchJob, BatchResult


class TimedOut(RunError):
    """No batch came within `timeout`. It may still come, so the iterator can go on."""


class WorkerDied(RunError):
    """A worker has gone, and the epoch cannot go on."""


class Worker(Protocol):
    """A process here or on a Ray node, or a thread.

    It gives one result for each job, in the order of the jobs. Only `await_ready`, `receive` and
    `exit_code` may wait for the worker without a limit.
    """

    name: str

    def send(self, job: BatchJob) -> None: ...

    def read_ahead(self, keys: Any) -> None:
        """Announce the keys of a later job."""

    def await_ready(self) -> bool:
        """Return False if it ended instead. Raise `RunError` if no other could start either."""

    def receive(self) -> BatchResult | None:
        """Wait for the next result. Return None once the worker has ended."""

    def sample(self) -> int:
        """Return the index in its batch of the sample that it has reached, or `NO_SAMPLE`."""

    def stack(self) -> str: ...

    def memory_bytes(self) -> int:
        """Return what it holds beside its batches and beside what it shares with its parent."""

    def check(self) -> None:
        """Make `receive` return if the worker is gone."""

    def stop(self) -> None: ...

    def kill(self) -> None: ...

    def exit_code(self) -> int | None:
        """Wait for its end, after `receive` has reported that. None means that it was lost."""

"""What the probe of a loader found, which is all that a search knows before its first trial."""

from dataclasses import dataclass

from feedrate.measure.contents import Contents


@dataclass(frozen=True)
class Profile:
    """Times and sizes are for one batch, unless they are a worker's. It is part of a result."""

    batch_size: float
    batch_seconds: float
    """In a worker."""
    cpu_seconds: float
    """Of all that worker's threads."""
    spread: tuple[float, ...] = (1.0,)
    """Each batch's time, over the mean."""
    helper_share: float = 0
    """The part of the CPU time that went to a library's own threads."""
    receive_seconds: float = 0
    """The consumer's CPU time for taking a batch from the queue."""
    batch_bytes: int = 0
    largest_batch_bytes: int = 0
    batch_tensors: int = 1
    worker_bytes: int = 0
    """The memory that each worker adds."""
    launch_seconds: float = 0
    """The consumer's time for launching each worker."""
    start_seconds: float = 0
    """A worker's own time until it begins its first batch."""
    start_cpu_seconds: float = 0
    step_seconds: float = 0
    step_cpu_seconds: float = 0
    queued_seconds: float = 0
    """The part of `batch_seconds` in which the worker was ready, and no CPU was free."""
    contents: Contents | None = None
    """The tokens, audio and padding of the probed batches, if they have any."""

    @property
    def computing_seconds(self) -> float:
        """A crowded CPU acts as a slow one. Unlike slow storage, more workers do not hide it."""
        return self.cpu_seconds + self.queued_seconds

    @property
    def wait_seconds(self) -> float:
        """For storage, or for anything else but a CPU."""
        return max(self.batch_seconds - self.computing_seconds, 0)

"""What the supervising process knows of a user's loader. It holds nothing of the user's data."""

from dataclasses import dataclass

from feedrate.measure.frameworks import has_argument
from feedrate.measure.timing import Settings
from feedrate.notices import Notice


@dataclass(frozen=True)
class CapturedFacts:
    """What can be read off a loader without running it."""

    title: str
    is_stream: bool
    has_length: bool
    settings: Settings
    """Its own `num_workers`, and the other settings that a benchmark may change."""
    arguments: tuple[str, ...]
    """The attributes that a new DataLoader needs from it, to give the same batches."""
    bare_batch_size: int | None
    """If the user gave only a dataset, the batch size of the plain loader around it."""
    holder: str
    """The attributes that lead to it from the user's object, such as ".loader"."""
    framework: str
    subclass: str
    """The name of its class, if that does more than a DataLoader, so that none can replace it."""
    is_ours: bool
    can_persist: bool
    """Whether workers may stay across epochs."""
    libraries: tuple[str, ...]
    handle: str
    has_open_file: bool
    notices: tuple[Notice, ...]

    def takes(self, setting: str) -> bool:
        """Whether the user has a way to pass a DataLoader's setting."""
        return has_argument(self.framework, setting)


@dataclass(frozen=True)
class Findings:
    """What the survey found by running it."""

    batch_size: int
    """That of the first batch."""
    batch_bytes: int
    epoch_length: int | None
    has_exact_length: bool
    worker_counts: tuple[int, ...] | None
    """The only numbers of workers that give the user's samples. None stands for any."""
    uses_network: bool
    may_seed: bool
    """Whether loading may seed a global generator, which threads would share."""
    libraries: tuple[str, ...]
    content: str
    """A digest of what the first sample's fixed fields hold."""
    notices: tuple[Notice, ...]


def needed(arguments: tuple[str, ...], settings: Settings) -> list[str]:
    """Leave out the arguments that a DataLoader refuses when it has no workers."""
    refused = () if settings.get("num_workers") else ("multiprocessing_context", "timeout")
    return [name for name in arguments if name not in refused]

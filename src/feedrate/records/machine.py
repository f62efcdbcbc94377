"""The machine that a result was measured on."""

from dataclasses import dataclass

from feedrate.records.notice import Notice


@dataclass(frozen=True)
class Limit:
    """One bound on a resource."""

    source: str
    """Who sets it: "host", "affinity", "cgroup v1", "cgroup v2" or "SLURM"."""
    value: float


@dataclass(frozen=True)
class Machine:
    system: str
    processor: str
    cpu_limits: tuple[Limit, ...]
    memory_limits: tuple[Limit, ...]
    local_ranks: int
    cpus: int
    """What one rank may use: the tightest limit, shared between the local ranks."""
    memory_bytes: int
    """Likewise."""
    shm_bytes: int | None
    """The size of /dev/shm, where there is one."""
    open_files: int | None
    gpus: tuple[str, ...]
    versions: dict[str, str]

    @property
    def identity(self) -> tuple[object, ...]:
        """What must be the same for a measurement to hold again."""
        hardware = (self.system, self.processor, self.cpus, self.gpus, self.shm_bytes)
        return (*hardware, round(self.memory_bytes / 1e9), sorted(self.versions.items()))


@dataclass(frozen=True)
class LoaderState:
    loader: str
    installed: bool
    detail: str
    """Its version, or how to install it."""


@dataclass(frozen=True)
class Checkup:
    machine: Machine
    loaders: tuple[LoaderState, ...]
    cache: str
    notices: tuple[Notice, ...]


def tightest(limits: tuple[Limit, ...]) -> Limit:
    return min(limits, key=lambda limit: limit.value)

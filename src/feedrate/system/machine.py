"""What this process may really use, which is seldom what `os.cpu_count()` says."""

import contextlib
import multiprocessing
import os
import platform
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from feedrate.system.cgroup import ControlGroups, Limit
from feedrate.system.gpus import gpu_count, gpu_names
from feedrate.version import __version__

SHM = Path("/dev/shm")
# Set by torchrun, Open MPI and MPICH: processes that share all of our limits.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class Machine:
    """The machine that a result was measured on."""

    system: str
    processor: str
    cpu_limits: tuple[Limit, ...]
    memory_limits: tuple[Limit, ...]
    local_ranks: int
    cpus: int
    """What one rank may use: the tightest limit, shared between the local ranks."""
    memory_bytes: int
    """What one rank may use, worked out in the same way."""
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


def tightest(limits: tuple[Limit, ...]) -> Limit:
    return min(limits, key=lambda limit: limit.value)


def describe_machine(
    root: Path = Path("/"), environ: Mapping[str, str] = os.environ, *, with_gpus: bool = True
) -> Machine:
    """Describe this machine as this process sees it. `with_gpus` may take seconds, to get names."""
    groups = ControlGroups(root)
    ranks = local_ranks(environ)
    cpu_limits = (
        Limit("host", os.cpu_count() or 1),
        *_affinity_limit(environ),
        *groups.cpu_limits(),
        *_slurm_cpus(environ),
    )
    memory_limits = (
        Limit("host", psutil.virtual_memory().total),
        *groups.memory_limits(),
        *_slurm_memory(environ),
    )
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        processor=_processor(),
        cpu_limits=cpu_limits,
        memory_limits=memory_limits,
        local_ranks=ranks,
        cpus=max(1, int(tightest(cpu_limits).value / ranks)),
        memory_bytes=int(tightest(memory_limits).value / ranks),
        shm_bytes=shutil.disk_usage(SHM).total if SHM.is_dir() else None,
        open_files=open_files_limit(),
        gpus=gpu_names() if with_gpus else (),
        versions={
            "python": platform.python_version(),
            "feedrate": __version__,
            **installed_versions(["torch", "torchvision", "numpy", "pillow"]),
        },
    )


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def free_shm_bytes() -> int | None:
    return shutil.disk_usage(SHM).free if SHM.is_dir() else None


def _count(environ: Mapping[str, str], name: str) -> int:
    """A variable's leading number, or 0. SLURM writes "2(x3),1" for a count that varies by node."""
    text = environ.get(name, "").replace("(", ",").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def _slurm_tasks(environ: Mapping[str, str]) -> int:
    """The tasks that `srun` started on this node. A batch script itself runs once."""
    return _count(environ, "SLURM_STEP_TASKS_PER_NODE") or 1


def local_ranks(environ: Mapping[str, str]) -> int:
    """How many ranks share this node."""
    stated = [_count(environ, name) for name in _LOCAL_RANKS]
    if any(stated) or _slurm_tasks(environ) > 1:
        return max(_slurm_tasks(environ), *stated)
    return _unstated_local_ranks(environ)


def process_group_size() -> int:
    """Return the size of torch's default process group, or 0 without one. It imports no torch."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 0


def _unstated_local_ranks(environ: Mapping[str, str]) -> int:
    """Lightning's launcher and `mp.spawn` start a rank for each device, and do not say how many."""
    world = process_group_size() or _count(environ, "WORLD_SIZE")
    if world <= 1 or not ("LOCAL_RANK" in environ or multiprocessing.parent_process()):
        return 1
    address = environ.get("MASTER_ADDR", "localhost")
    if address in ("localhost", "::1") or address.startswith("127."):
        return world
    per_node = world // (_count(environ, "NODE_RANK") + 1)
    gpus = gpu_count()
    return max(min(per_node, gpus or per_node), _count(environ, "LOCAL_RANK") + 1)


def _affinity_limit(environ: Mapping[str, str]) -> list[Limit]:
    cpus = len(allowed_cpus())
    if cpus < _count(environ, "SLURM_CPUS_ON_NODE"):
        cpus *= _slurm_tasks(environ)  # srun bound each task to CPUs of its own.
    return [Limit("affinity", cpus)] if cpus < (os.cpu_count() or 1) else []


def _slurm_cpus(environ: Mapping[str, str]) -> list[Limit]:
    for_tasks = _count(environ, "SLURM_CPUS_PER_TASK") * _slurm_tasks(environ)
    granted = _count(environ, "SLURM_CPUS_ON_NODE") or for_tasks
    return [Limit("SLURM", granted)] if granted else []


def _slurm_memory(environ: Mapping[str, str]) -> list[Limit]:
    cpus = sum(limit.value for limit in _slurm_cpus(environ))
    mebibytes = _count(environ, "SLURM_MEM_PER_NODE") or _count(environ, "SLURM_MEM_PER_CPU") * cpus
    return [Limit("SLURM", mebibytes * 2**20)] if mebibytes else []


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def open_files_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if limit == resource.RLIM_INFINITY else limit

"""The limits that Linux control groups put on this process, in version 1 and version 2.

A limit on any ancestor binds too, so each question is asked of every group from ours up to the
mount point. Where there are no control groups, there are no answers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_UNLIMITED = 1 << 60  # Version 1 says "no limit" with a number near 2**63.
_MEMORY_FILES = {1: ("memory.usage_in_bytes", "total_"), 2: ("memory.current", "")}


@dataclass(frozen=True)
class Limit:
    """One bound on a resource."""

    source: str
    """Who sets it: "host", "affinity", "cgroup v1", "cgroup v2" or "SLURM"."""
    value: float


class ControlGroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._cpu = list(_groups(root, "cpu"))
        self._pids = list(_groups(root, "pids"))
        self._memory = [
            (version, folder, limit)
            for version, folder in _groups(root, "memory")
            if (limit := _memory_limit(version, folder)) < _UNLIMITED
        ]

    def cpu_limits(self) -> list[Limit]:
        limits = []
        for version, folder in self._cpu:
            names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            match [number for name in names for number in _numbers(folder / name)]:
                case [quota, period] if period > 0:  # "max" and "-1" are not read as numbers.
                    limits.append(Limit(f"cgroup v{version}", quota / period))
        return limits

    def memory_limits(self) -> list[Limit]:
        return [Limit(f"cgroup v{version}", limit) for version, _, limit in self._memory]

    def free_memory(self) -> list[int]:
        """The bytes left under each memory limit. The page cache counts as free: it gives way."""
        free = []
        for version, folder, limit in self._memory:
            usage, prefix = _MEMORY_FILES[version]
            cache = sum(_statistics(folder, f"{prefix}active_file", f"{prefix}inactive_file"))
            free.append(limit - sum(_numbers(folder / usage)) + cache)
        return free

    def free_tasks(self) -> list[int]:
        """How many more processes and threads each limit on their number allows."""
        return [
            limit - sum(_numbers(folder / "pids.current"))
            for _, folder in self._pids
            for limit in _numbers(folder / "pids.max")
        ]


def _memory_limit(version: int, folder: Path) -> int:
    if version == 2:  # Past `memory.high`, the group is throttled until it all but stops.
        limits = _numbers(folder / "memory.max") + _numbers(folder / "memory.high")
    else:  # The statistic includes the ancestors that a container cannot see.
        limits = _numbers(folder / "memory.limit_in_bytes")
        limits += _statistics(folder, "hierarchical_memory_limit")
    return min(limits, default=_UNLIMITED)


def _statistics(folder: Path, *names: str) -> list[int]:
    lines = (line.split() for line in _read(folder / "memory.stat").splitlines())
    return [int(fields[1]) for fields in lines if fields and fields[0] in names]


def _groups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """The version and folder of our group and of each ancestor, for one controller."""
    ours = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            ours[1 if controllers else 2] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        version = {"cgroup": 1, "cgroup2": 2}.get(filesystem[0], 0) if filesystem else 0
        if version not in ours or (version == 1 and controller not in filesystem[-1].split(",")):
            continue
        # A container mounts only its own part of the tree, and mount[3] says which.
        visible = ours[version].is_relative_to(mount[3])
        inner = ours[version].relative_to(mount[3]) if visible else PurePosixPath()
        for group in (inner, *inner.parents):
            yield version, root / mount[4].lstrip("/") / group


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""

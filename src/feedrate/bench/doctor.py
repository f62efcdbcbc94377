"""Reports what this machine allows, and which loaders are ready on it."""

from collections.abc import Iterator
from dataclasses import dataclass

from feedrate.bench.adapters import resolve_names
from feedrate.bench.runner.adapter_info import AdapterInfo, describe
from feedrate.bench.runner.environments import Environment
from feedrate.bench.workloads import workload_classes
from feedrate.notices import Notice
from feedrate.system.machine import Machine, describe_machine
from feedrate.system.own_folder import cache_root
from feedrate.units import format_bytes

_PHOTO_BATCH_BYTES = 64 * 3 * 224 * 224 * 4


@dataclass(frozen=True)
class LoaderStatus:
    loader: str
    installed: bool
    detail: str
    """The library's version, or how to install it."""


@dataclass(frozen=True)
class DoctorReport:
    """The result of `feedrate doctor`."""

    machine: Machine
    loaders: tuple[LoaderStatus, ...]
    cache: str
    notices: tuple[Notice, ...]


def examine() -> DoctorReport:
    machine = describe_machine()
    loaders = tuple(map(_loader_status, resolve_names(())))
    return DoctorReport(machine, loaders, str(cache_root()), tuple(_notices(machine)))


def _loader_status(target: str) -> LoaderStatus:
    info = describe(target)
    environment = Environment(info.requires)
    if environment.python is None:
        install = f"feedrate bench {_data_for(info)}--install --loaders {info.name}"
        return LoaderStatus(info.name, False, f"{install}\n{info.install_hint}".strip())
    name, version = next(iter(environment.versions().items()))
    return LoaderStatus(info.name, True, f"{name} {version}")


def _data_for(info: AdapterInfo) -> str:
    """Return a DATA that the loader can run and a space, or nothing if the default will do."""
    able = [name for name, each in workload_classes().items() if info.runs(each)]
    return "" if "images" in able else f"{able[0]} "


def _notices(machine: Machine) -> Iterator[Notice]:
    needed = (2 * machine.cpus + 1) * machine.local_ranks * _PHOTO_BATCH_BYTES
    if machine.shm_bytes is not None and machine.shm_bytes < needed:
        message = (
            f"/dev/shm is small: batches of 64 photos on all CPUs need {format_bytes(needed)}."
        )
        yield Notice("shm", message, "In Docker, --shm-size sets its size.")
    if machine.open_files is not None and machine.open_files < 1024:
        message = "Few open files are allowed, and each tensor in a loader's queue holds one."
        yield Notice("open-files", message, "Raise the limit with `ulimit -n`.")

"""What this machine allows, and which loaders are ready on it."""

from collections.abc import Iterator

from feedrate.bench.checkup import Checkup, LoaderStatus
from feedrate.bench.runner.adapter_info import describe, resolve_names
from feedrate.bench.runner.environments import Environment
from feedrate.notices import Notice
from feedrate.system.machine import Machine, describe_machine
from feedrate.system.own_folder import cache_root
from feedrate.units import format_bytes

_PHOTO_BATCH_BYTES = 64 * 3 * 224 * 224 * 4


def examine() -> Checkup:
    machine = describe_machine()
    loaders = tuple(map(_state, resolve_names(())))
    return Checkup(machine, loaders, str(cache_root()), tuple(_notices(machine)))


def _state(target: str) -> LoaderStatus:
    contender = describe(target)
    environment = Environment(contender.requires)
    if environment.python is None:
        install = f"feedrate bench --install --loaders {contender.name}"
        return LoaderStatus(contender.name, False, f"{install}\n{contender.install_hint}".strip())
    name, version = next(iter(environment.versions().items()))
    return LoaderStatus(contender.name, True, f"{name} {version}")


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

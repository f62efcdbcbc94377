"""What is known about an adapter before its library is installed."""

import inspect
import os
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from feedrate.bench.result import FILTERED, WITH_RANKS, Scenario
from feedrate.bench.runner.base_adapter import Adapter
from feedrate.bench.runner.environments import child_command
from feedrate.bench.runner.plan import Plan
from feedrate.bench.workloads.base import Workload
from feedrate.bench.workloads.remote import RemoteLocation
from feedrate.errors import InputError, summarise
from feedrate.report.text import join_names
from feedrate.system.importing import load_target
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_command
from feedrate.system.own_folder import digest
from feedrate.system.plain_data import from_data

BUILT_IN_PACKAGE = "feedrate.bench.adapters."


@dataclass(frozen=True)
class AdapterInfo:
    """An adapter's class attributes and its view of the workload, as plain data."""

    name: str
    target: str
    requires: tuple[str, ...] = ()
    install_hint: str = ""
    environ: dict[str, str] = field(default_factory=dict)
    decoder: str = ""
    workloads: tuple[str, ...] = ()
    system_packages: tuple[str, ...] = ()
    reads_remote: bool = False
    filters: bool = False
    splits_ranks: bool = False
    code: str = ""
    """The source of the adapter's file."""
    code_digest: str = ""
    """A digest of that file, and of the files of the class's bases."""
    unsupported: str | None = None
    unsupported_remote: str | None = None
    broken: str | None = None
    """Why the adapter's file could not be imported."""
    lacks_module: bool = False
    """Whether that was for want of a module that the file imports."""

    def why_unsupported(self, scenario: Scenario) -> str | None:
        """Return the reason why the adapter cannot take part in a scenario, if it cannot."""
        if self.unsupported:
            return self.unsupported
        if scenario in FILTERED and not self.filters:
            return "it has no way of its own to filter by label"
        if scenario in WITH_RANKS and not self.splits_ranks:
            return "it has no way of its own to split an epoch between ranks"
        if scenario == "remote" and not self.reads_remote:
            return "it has no way of its own to read S3"
        return self.unsupported_remote if scenario == "remote" else None

    def runs(self, data: Workload | type[Workload]) -> bool:
        """Return whether the adapter is written for that kind of data."""
        return not set(self.workloads).isdisjoint(data.kinds)

    @property
    def class_name(self) -> str:
        return self.target.rpartition(":")[2]

    @property
    def is_ours(self) -> bool:
        """Whether it runs feedrate's own loader."""
        return self.target.startswith(f"{BUILT_IN_PACKAGE}feedrate:")

    @property
    def is_peer(self) -> bool:
        """Whether it is a built-in adapter for a library that has to be installed."""
        return self.target.startswith(BUILT_IN_PACKAGE) and bool(self.requires)


def load_adapter(target: str) -> Adapter[Any]:
    found = load_target(target)
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise InputError(f"{target.rpartition(':')[2]} is not a subclass of feedrate.Adapter.")
    return found()


def describe(target: str, data: Workload | None = None) -> AdapterInfo:
    """Import an adapter into this process and read it."""
    adapter = load_adapter(target)
    adapter_class, requires = type(adapter), _as_tuple(adapter.requires)
    for requirement in requires:
        try:
            Requirement(requirement)
        except InvalidRequirement:
            raise InputError(
                f"{adapter_class.__name__}.requires has {requirement!r}, which is no pip "
                "requirement. Write `name`, `name>=1.2` or `name @ url`."
            ) from None
    bases = [base for base in adapter_class.__mro__ if issubclass(base, Adapter)]
    sources = [inspect.getsource(sys.modules[base.__module__]) for base in bases]
    info = AdapterInfo(
        name=str(vars(adapter_class).get("name") or adapter_class.__name__),
        target=target,
        requires=requires,
        install_hint=adapter.install_hint,
        environ={name: str(value) for name, value in adapter.environ.items()},
        decoder=adapter.decoder,
        workloads=_as_tuple(adapter.workloads),
        system_packages=tuple(adapter.system_packages),
        reads_remote=bool(adapter.reads_remote),
        filters=bool(adapter.filters),
        splits_ranks=bool(adapter.splits_ranks),
        code=sources[0],
        code_digest=digest(sources),
    )
    if data is None:
        return info
    if not info.runs(data):
        kinds = join_names(info.workloads)
        return replace(info, unsupported=f"it runs only {kinds}, not {data.name}")
    return replace(
        info,
        decoder=adapter.decoder or data.decoder,
        unsupported=adapter.unsupported(data),
        unsupported_remote=adapter.unsupported(replace(data, remote=RemoteLocation("", ""))),
    )


def describe_all(targets: Sequence[str], plan: Plan) -> list[AdapterInfo]:
    """Describe each adapter, and number those whose name is repeated."""
    (log := plan.log_file("adapters")).write_bytes(b"")
    infos, seen = [], Counter[str]()
    for target in targets:
        built_in = target.startswith(BUILT_IN_PACKAGE)
        info = describe(target, plan.data) if built_in else _ask_child(target, plan, log)
        if not (plan.options.loaders or info.runs(plan.data)):
            continue  # Nobody named it, and it is for other data.
        seen[info.name] += 1
        number = f" #{seen[info.name]}" if seen[info.name] > 1 else ""
        infos.append(replace(info, name=info.name + number))
    return infos


def describe_in_child(target: str, workload_file: str) -> AdapterInfo | str:
    """Answer `_ask_child`. A string is the message of a mistake in the user's input."""
    try:
        return describe(target, Workload.load(workload_file))
    except InputError as mistake:
        return str(mistake)
    except ModuleNotFoundError as error:
        traceback.print_exc()  # Into the log.
        return replace(_broken(target, summarise(error)), lacks_module=True)


def _ask_child(target: str, plan: Plan, log: Path) -> AdapterInfo:
    """Import a user's file in a child, since it may hang or crash."""
    request = {"job": "describe", "target": target, "workload": str(plan.workload_file("real"))}
    limits = JobLimits(plan.options.timeout_seconds + 30)
    command = child_command(sys.executable)
    outcome = run_command(command, request, limits, log=log, environ=os.environ)
    if not outcome.ok:
        return _broken(target, outcome.reason)
    if isinstance(outcome.value, str):
        raise InputError(outcome.value)
    return from_data(outcome.value, AdapterInfo)


def _broken(target: str, reason: str) -> AdapterInfo:
    return AdapterInfo(target.rpartition(":")[2], target, broken=reason)


def _as_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)

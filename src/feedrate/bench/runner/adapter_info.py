"""The loaders that were asked for, as plain facts that can be had without installing them."""

import difflib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement

from feedrate.bench.adapter import Adapter
from feedrate.bench.adapters import BUILT_IN
from feedrate.bench.result import FILTERED, WITH_RANKS, Scenario
from feedrate.bench.runner.environments import child_command
from feedrate.bench.workloads.images.workload import RemoteLocation, Workload
from feedrate.errors import InputError
from feedrate.system.importing import load_target, split_target
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_command
from feedrate.system.own_folder import digest
from feedrate.system.plain_data import from_data

if TYPE_CHECKING:
    from feedrate.bench.runner.plan import Plan

_BUILT_IN_PACKAGE = "feedrate.bench.adapters."


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    target: str
    requires: tuple[str, ...] = ()
    install_hint: str = ""
    environ: dict[str, str] = field(default_factory=dict)
    decoder: str = ""
    system_packages: tuple[str, ...] = ()
    reads_remote: bool = False
    filters: bool = False
    splits_ranks: bool = False
    code: str = ""
    lineage: str = ""
    """A digest of the files of the adapter's class and of its bases."""
    unsupported: str | None = None
    unsupported_remote: str | None = None
    broken: str | None = None
    """Why the adapter's file could not be read."""

    def lacks(self, scenario: Scenario) -> str | None:
        """Why it cannot take part in a scenario, if it cannot."""
        if scenario in FILTERED and not self.filters:
            return "it has no way of its own to filter by label"
        if scenario in WITH_RANKS and not self.splits_ranks:
            return "it has no way of its own to split an epoch between ranks"
        if scenario == "remote" and not self.reads_remote:
            return "it has no way of its own to read S3"
        return self.unsupported_remote if scenario == "remote" else None

    @property
    def is_ours(self) -> bool:
        return self.target.startswith(f"{_BUILT_IN_PACKAGE}feedrate:")

    @property
    def is_peer(self) -> bool:
        return self.target.startswith(_BUILT_IN_PACKAGE) and bool(self.requires)


def resolve_names(names: Sequence[str]) -> list[str]:
    """The target of each name in `--loaders`. By default, all that are built in."""
    targets = []
    for name in names or BUILT_IN:
        if name.lower() in BUILT_IN:
            targets.append(_BUILT_IN_PACKAGE + BUILT_IN[name.lower()])
        elif ":" in name or name.endswith(".py"):
            targets.append(":".join(split_target(name)))
        else:
            close = difflib.get_close_matches(name.lower(), BUILT_IN, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise InputError(
                f"there is no loader {name!r}. {hint}Choose from {', '.join(BUILT_IN)}, "
                "or give your own as file.py:Class."
            )
    return targets


def load_adapter(target: str) -> Adapter:
    kind = load_target(target)
    if not (isinstance(kind, type) and issubclass(kind, Adapter)):
        raise InputError(f"{target.rpartition(':')[2]} is not a subclass of feedrate.Adapter.")
    return kind()


def describe(target: str, data: Workload | None = None) -> AdapterInfo:
    adapter = load_adapter(target)
    kind = type(adapter)
    requires = (adapter.requires,) if isinstance(adapter.requires, str) else tuple(adapter.requires)
    for requirement in requires:
        try:
            Requirement(requirement)
        except InvalidRequirement:
            raise InputError(
                f"{kind.__name__}.requires has {requirement!r}, which is no pip requirement. "
                "Write `name`, `name>=1.2` or `name @ url`."
            ) from None
    bases = [base for base in kind.__mro__ if issubclass(base, Adapter)]
    sources = [inspect.getsource(sys.modules[base.__module__]) for base in bases]
    faraway = replace(data, remote=RemoteLocation("", "")) if data else None
    return AdapterInfo(
        name=str(vars(kind).get("name") or kind.__name__),
        target=target,
        requires=requires,
        install_hint=adapter.install_hint,
        environ={name: str(value) for name, value in adapter.environ.items()},
        decoder=adapter.decoder,
        system_packages=tuple(adapter.system_packages),
        reads_remote=bool(adapter.reads_remote),
        filters=bool(adapter.filters),
        splits_ranks=bool(adapter.splits_ranks),
        code=sources[0],
        lineage=digest(sources),
        unsupported=adapter.unsupported(data) if data else None,
        unsupported_remote=adapter.unsupported(faraway) if faraway else None,
    )


def gather(targets: Sequence[str], plan: "Plan") -> list[AdapterInfo]:
    """A user's file is read in a child, since it may hang or crash. A repeated name is numbered."""
    (log := plan.log("adapters")).write_bytes(b"")
    data, workload, guard = (
        plan.data,
        plan.workload_file,
        JobLimits(plan.options.timeout_seconds + 30),
    )
    contenders, seen = [], Counter[str]()
    for target in targets:
        built_in = target.startswith(_BUILT_IN_PACKAGE)
        found = describe(target, data) if built_in else _ask_child(target, workload, guard, log)
        seen[found.name] += 1
        number = f" #{seen[found.name]}" if seen[found.name] > 1 else ""
        contenders.append(replace(found, name=found.name + number))
    return contenders


def _ask_child(target: str, workload: Path, guard: JobLimits, log: Path) -> AdapterInfo:
    request = {"job": "describe", "target": target, "workload": str(workload)}
    outcome = run_command(
        child_command(sys.executable), request, guard, log=log, environ=os.environ
    )
    if not outcome.ok:
        return AdapterInfo(target.rpartition(":")[2], target, broken=outcome.reason)
    if isinstance(outcome.value, str):
        raise InputError(outcome.value)
    return from_data(outcome.value, AdapterInfo)

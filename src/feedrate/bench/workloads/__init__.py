"""The work that loaders are given. `base.Workload` is the protocol.

Each module of this package is searched for named workloads, so a new one takes one new file here.
"""

import importlib
import pkgutil

from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.errors import InputError

_DEFAULT = "images"
"""The workload that is given any `DATA` that no other one accepts."""


def workload_classes() -> dict[str, type[Workload]]:
    """Return every workload of this package, by its name."""
    modules = [
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    ]
    return {
        member.name: member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Workload) and "name" in vars(member)
    }


def open_workload(request: WorkloadRequest) -> Workload:
    """Open the workload that the command's `DATA`, or one of its flags, selects."""
    if "loader" in request.options:
        from feedrate.bench.workloads.own.workload import LoaderWorkload

        return LoaderWorkload.open(request)
    classes = workload_classes()
    by_option = [
        each for each in classes.values() if request.options.keys() & each.selecting_options
    ]
    accepting = (each for each in classes.values() if request.data and each.accepts(request.data))
    chosen = by_option[0] if by_option else next(accepting, classes[_DEFAULT])
    try:
        return _open(chosen, request)
    except InputError:
        others = (each for each in classes.values() if request.data and each is not chosen)
        if by_option or not (found := next((e for e in others if e.recognises(request)), None)):
            raise
    return _open(found, request)


def _open(chosen: type[Workload], request: WorkloadRequest) -> Workload:
    if foreign := sorted(request.options.keys() - set(chosen.option_names)):
        flag = "--" + foreign[0].replace("_", "-")
        raise InputError(f"{flag} does not apply to {chosen.name}. Leave it out.")
    return chosen.open(request)

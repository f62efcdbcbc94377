"""Runs a user's command so that its Python processes call feedrate whenever they use a DataLoader.

`boot/sitecustomize.py` wraps `__iter__` and `_get_iterator`, of DataLoader and of each subclass
that defines them. A wrapper imports the module that was named here, and calls the entry of its
`HOOKS` for that method with the loader, the original call, and the class that defines the method.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from feedrate.errors import InputError
from feedrate.system.foreground import run_in_foreground

HOOKS, FOLDER = "FEEDRATE_HOOKS", "FEEDRATE_HOOKS_FOLDER"


def run_with_hooks(
    command: Sequence[str],
    module: str,
    folder: Path,
    environ: Mapping[str, str],
    stdout: int | None = None,
) -> int:
    """Return the command's exit status, which is negative for a signal."""
    if not shutil.which(command[0]):
        hint = f" Try: -- python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"there is no command {command[0]!r}.{hint}")
    paths = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
    added = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), HOOKS: module, FOLDER: str(folder)}
    return run_in_foreground(command, {**os.environ, **environ, **added}, stdout)


def import_failure(folder: Path) -> str | None:
    """Return why a Python of the command could not import the hooks, if one could not."""
    path = folder / "failure"
    return path.read_text("utf-8") if path.exists() else None


def is_outermost(loader: object, owner: type, method: str) -> bool:
    """Whether `owner` has the wrapped method that callers reach first, and not through `super`."""
    defined = ((kind, vars(kind).get(method)) for kind in type(loader).__mro__)
    wrapped = (k for k, each in defined if getattr(each, "__module__", "") == "sitecustomize")
    return next(wrapped, owner) is owner

"""Python runs this at its start, in every process under `feedrate run`.

It imports nothing of torch or feedrate until the program uses a loader.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
_METHODS = {
    "torch.utils.data.dataloader": ("__iter__", "_get_iterator"),
    "feedrate.loader.dataloader": ("__iter__",),
}


def _injected() -> Any:
    try:
        from feedrate.diagnosis import injected
    except ImportError as error:
        folder = os.environ.get("FEEDRATE_RUN_FOLDER", "")
        if os.path.isdir(folder):
            with open(os.path.join(folder, "failure"), "w", encoding="utf-8") as file:
                file.write(f"{sys.executable} cannot import feedrate: {error}.")
        return None
    return injected


def _wrap(kind: type, name: str) -> None:
    original = getattr(kind, name)

    def method(self: Any) -> Any:
        if injected := _injected():
            return injected.HOOKS[name](self, lambda: original(self), kind)
        return original(self)

    method.__name__, method.__doc__ = name, original.__doc__
    setattr(kind, name, method)


class _PatchingFinder:
    """Wraps a DataLoader's methods as soon as its module has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _METHODS or not (
            spec := importlib.machinery.PathFinder.find_spec(name, path)
        ):
            return None
        loader: Any = spec.loader
        execute: Callable[[ModuleType], None] = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for method in _METHODS[name]:
                _wrap(module.DataLoader, method)

        loader.exec_module = exec_module
        return spec


def _run_shadowed() -> None:
    """Run the system's or the user's own sitecustomize, which this one shadows."""
    sys.path[:] = [each for each in sys.path if each != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PatchingFinder())
    _run_shadowed()

"""Python runs this at its start, in every process of a command that feedrate has started.

It imports nothing of torch or feedrate until the program uses a loader. `system.injection` states
what it then calls.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
_HOOKS, _FOLDER = os.environ.get("FEEDRATE_HOOKS"), os.environ.get("FEEDRATE_HOOKS_FOLDER", "")
_METHODS = ("__iter__", "_get_iterator")


def _hooks() -> dict[str, Any]:
    try:
        return importlib.import_module(_HOOKS).HOOKS if _HOOKS else {}
    except ImportError as error:
        if os.path.isdir(_FOLDER):
            with open(os.path.join(_FOLDER, "failure"), "w", encoding="utf-8") as file:
                file.write(f"{sys.executable} cannot import feedrate: {error}.")
        return {}


def _wrap(kind: type, name: str) -> None:
    original = vars(kind)[name]

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hook := _hooks().get(name):
            return hook(self, lambda: original(self, *args, **kwargs), kind)
        return original(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, original.__doc__
    setattr(kind, name, method)


def _wrap_methods(kind: type) -> None:
    for name in _METHODS:
        if isinstance(vars(kind).get(name), type(_wrap)):
            _wrap(kind, name)


def _wrap_with_subclasses(base: Any) -> None:
    """A subclass may replace a method outright, as torchdata's StatefulDataLoader does."""

    def init_subclass(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        _wrap_methods(kind)

    _wrap_methods(base)
    base.__init_subclass__ = classmethod(init_subclass)


class _PatchingFinder:
    """Wraps DataLoader's methods as soon as its module has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.utils.data.dataloader" or not (
            spec := importlib.machinery.PathFinder.find_spec(name, path)
        ):
            return None
        loader: Any = spec.loader
        execute: Callable[[ModuleType], None] = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _wrap_with_subclasses(module.DataLoader)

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

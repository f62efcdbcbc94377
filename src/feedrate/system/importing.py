"""Objects that users name on the command line, as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from feedrate.errors import InputError


def split_target(target: str) -> tuple[str, str]:
    """Return the file or module, and the name in it. A file is checked and made absolute."""
    where, _, name = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{target!r} names no object. Write it as file.py:name or module:name.")
    if not where.endswith(".py"):
        return where, name
    path = Path(where).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {where}.")
    return str(path.resolve()), name


def load_target(target: str, argv: Sequence[str] = ()) -> object:
    """Import the file or module, and return the object. The user's exceptions propagate."""
    where, name = split_target(target)
    found: object = (
        _import_file(Path(where), argv) if where.endswith(".py") else _import_module(where)
    )
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(
                f"{Path(where).name} defines no {name!r}. It has to exist once the file is "
                "imported: outside functions, and outside `if __name__ == '__main__'`."
            )
        found = getattr(found, part)
    return found


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name!r}. For a file, write {name}.py.") from None
        raise


def _import_file(path: Path, argv: Sequence[str]) -> ModuleType:
    # The folder goes last on the path: the file finds its neighbours, and spawned workers find the
    # file, but a file named after a library does not hide that library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem.replace(".", "_")
    while not _is_free(name, path):
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path), *argv]  # A script may parse them on import.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.argv = arguments
    return module


def _is_free(name: str, path: Path) -> bool:
    """Whether `name` imports nothing, or this very file."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) == str(path)
    spec = importlib.util.find_spec(name)
    return spec is None or spec.origin == str(path)

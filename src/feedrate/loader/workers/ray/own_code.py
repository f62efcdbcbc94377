"""Sends the program's own modules to a node, which may lack them or have another version.

A worker imports them from the trainer's source text. Libraries are only named, for it to import
from its own installation.
"""

import ast
import contextlib
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from feedrate.loader.inspection.graph import is_own_code

ENVIRONMENT_READERS = frozenset({"environ", "getenv"})


class ModuleSource(NamedTuple):
    path: str
    text: bytes
    imports: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    """The strings in it that may name an environment variable."""


@dataclass
class Imports:
    """Some modules, and all that the program's own ones among them import."""

    sources: dict[str, ModuleSource] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, names: Iterable[str]) -> "Imports":
        found, waiting, seen = cls(), sorted(names), {"__main__"}
        while waiting:
            if (name := waiting.pop()) in seen or (module := sys.modules.get(name)) is None:
                continue
            seen.add(name)
            if not is_own_code(module):
                found.libraries.append(name)
            elif source := _read(
                vars(module)["__file__"], vars(module).get("__package__"), _id(module)
            ):
                found.sources[name] = source
                waiting += [*source.imports, name.rpartition(".")[0]]
        # A folder with no __init__.py has no file, and so counts as a library.
        for name in list(found.sources):
            while (name := name.rpartition(".")[0]) and name not in found.sources:
                folder = next(iter(getattr(sys.modules.get(name), "__path__", ())), name)
                found.sources[name] = ModuleSource(str(Path(folder, "__init__.py")), b"")
        found.libraries = [name for name in found.libraries if name not in found.sources]
        return found


class SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports modules from the text that was sent. Put it first in `sys.meta_path`."""

    def __init__(self, sources: dict[str, ModuleSource]) -> None:
        self._sources = sources
        self._texts = {source.path: source.text for source in sources.values()}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_sent = fullname in self._sources
        return importlib.util.spec_from_loader(fullname, self) if is_sent else None

    def get_filename(self, fullname: str) -> str:
        return self._sources[fullname].path

    def get_data(self, path: str) -> bytes:
        return self._texts[path] if path in self._texts else Path(path).read_bytes()


def _id(module: Any) -> int:
    """Return what changes when a module is reloaded."""
    return id(vars(module).get("__spec__"))


@functools.cache
def _read(path: str, package: str | None, _import: int) -> ModuleSource | None:
    """Read a module once, so that an edit in the middle of a training reaches no worker."""
    try:
        nodes = list(ast.walk(ast.parse(text := Path(path).read_bytes())))
    except (OSError, SyntaxError, ValueError):  # It is compiled, so the node has to have it.
        return None
    imports: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imports += [base, *(f"{base}.{each.name}" for each in node.names)]
    reads_any = any(word.encode() in text for word in ENVIRONMENT_READERS)
    constants = (node.value for node in nodes if reads_any and isinstance(node, ast.Constant))
    variables = (each for each in constants if type(each) is str and each.isidentifier())
    return ModuleSource(path, text, tuple(imports), tuple(variables))

"""Walks the objects that a dataset refers to, and names each as its owner would write it.

The walk follows attributes, containers and closures, and the globals that the program's own code
names. It runs none of that code. Its cost does not grow with the data, because a long container
whose items look like plain data is not entered.
"""

import contextlib
import dis
import functools
import io
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from feedrate.errors import is_library
from feedrate.loader.rng import is_generator
from feedrate.protocols.batch_source import BatchSource
from feedrate.torch_internals import module_children, times_changed

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
MOST_OBJECTS = 50_000

_GLOBAL_USES = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
_LONG = 64  # A container with more items than this is sampled before it is entered.
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_SEQUENCES = (list, tuple, deque)
_LEAVES = (
    *_ARRAYS,
    io.IOBase,
    types.ModuleType,
    DataLoader,
    torch.optim.Optimizer,
)
# These hold data or machinery, and nothing that a sample draws from.
_LEAF_MODULES = (
    *("logging", "threading", "multiprocessing", "pandas", "pyarrow", "h5py", "PIL"),
    *("lightning.pytorch.trainer", "pytorch_lightning.trainer", "transformers.trainer"),
    *("accelerate.accelerator", "asyncio", "concurrent", "ssl", "sqlalchemy", "ray."),
    *("boto", "aiobotocore", "google.", "azure.", "fsspec", "s3fs", "gcsfs", "grpc"),
    *("requests", "urllib3", "httpx", "aiohttp"),
)


class Node(NamedTuple):
    name: str
    value: Any
    owner: Any
    """The object that refers to it, or None for a root."""


def walk(roots: Mapping[str, Any]) -> Iterator[Node]:
    """Yield each object once, nearest first, and each scalar wherever it occurs."""
    waiting = deque(Node(name, value, None) for name, value in roots.items())
    seen: dict[int, Any] = {}  # Holds each object, so that no other takes its id.
    while waiting and len(seen) < MOST_OBJECTS:
        node = waiting.popleft()
        if type(node.value) in SCALARS:
            yield node
        elif id(node.value) not in seen:
            seen[id(node.value)] = node.value
            yield node
            waiting += (Node(*child, node.value) for child in _children(node.name, node.value))


class AssignmentWatch:
    """Notices, in microseconds, that something was assigned inside the objects of a walk."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        values = [node.value for node in nodes if type(node.value) not in SCALARS]
        self._holders = [holder for value in values for holder in _holders(value)]
        self._held = self._read()
        self._tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._versions = list(map(times_changed, self._tensors))

    def has_changed(self) -> bool:
        """Return whether anything was assigned, or a tensor was written to."""
        written = list(map(times_changed, self._tensors)) != self._versions
        return written or not self._is_same(self._read())

    def new_objects(self) -> list[Any]:
        """Return what was assigned since the last call, less scalars and arrays."""
        if self._is_same(now := self._read()):
            return []
        before, self._held = set(map(id, self._held)), now
        added = (each for each in now if id(each) not in before and type(each) not in SCALARS)
        return [each for each in added if not isinstance(each, _ARRAYS)]

    def _read(self) -> list[Any]:
        return list(chain.from_iterable(self._holders))

    def _is_same(self, now: list[Any]) -> bool:
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held))


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's instance attributes and slots, less a batch source's constant ones."""
    found = dict(_instance_dict(value)) | dict(_SlotsView(value).items())
    for name in constant_attributes(type(value)):
        found.pop(name, None)
    return found


def constant_attributes(kind: type) -> frozenset[str]:
    return kind.constant_attributes if issubclass(kind, BatchSource) else frozenset()


def is_own_code(code: type | types.FunctionType | types.ModuleType) -> bool:
    """Return whether a class, function or module is the user's program's, and not a library's."""
    if isinstance(code, types.FunctionType):
        return not is_library(code.__code__.co_filename)
    name = code.__name__ if isinstance(code, types.ModuleType) else code.__module__
    if name not in sys.modules:  # A class that was sent whole to a worker, or one from C.
        functions = (each for each in vars(code).values() if type(each) is types.FunctionType)
        return any(map(is_own_code, functions))
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return name == "__main__" or (file is not None and not is_library(file))


def class_members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and class attributes that one class defines, with decorators taken off."""
    for name, member in list(vars(kind).items()):
        for wrapped in ("__func__", "fget", "func"):
            if isinstance(
                member, staticmethod | classmethod | property | functools.cached_property
            ):
                member = getattr(member, wrapped, member)
        is_machinery = name.startswith(("__", "_abc_")) or isinstance(member, _SLOT_TYPES)
        if name != "__init__" and (isinstance(member, types.FunctionType) or not is_machinery):
            yield name, member


def names_in(function: types.FunctionType) -> list[str]:
    """Return the global and attribute names in a function, and in the functions nested in it."""
    return list(dict.fromkeys(name for code in codes_of(function) for name in code.co_names))


def globals_in(function: types.FunctionType) -> list[str]:
    """Return only the global names. A script may well have a global `data` beside a `self.data`."""
    return [name for code in codes_of(function) for name in _globals_in(code)]


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    uses = (each for each in dis.get_instructions(code) if each.opname in _GLOBAL_USES)
    return tuple(dict.fromkeys(each.argval for each in uses))


def codes_of(function: types.FunctionType) -> list[types.CodeType]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return codes


def referents(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's closure. For the user's own code, add its defaults and its globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, value) for value in _ClosureView(cell))
    if not is_own_code(function):
        return
    yield f"{function.__name__}.__defaults__", function.__defaults__
    yield f"{function.__name__}.__kwdefaults__", function.__kwdefaults__
    names = names_in(function)
    scopes = [("", function.__globals__, True)]
    for prefix, scope, is_own in scopes:
        for name in filter(scope.__contains__, names if prefix else globals_in(function)):
            value = scope[name]
            if not isinstance(value, types.ModuleType):
                if is_own or type(value) in SCALARS:  # Of a library, only its settings.
                    yield prefix + name, value
            elif not any(vars(value) is each for _, each, _ in scopes):
                scopes.append((f"{prefix}{name}.", vars(value), is_own_code(value)))


def _children(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _is_leaf(value):
        return
    if isinstance(value, types.FunctionType):
        yield from referents(value)
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield name, value.__self__
        yield name, getattr(value, "__func__", None)
    elif isinstance(value, functools.partial):
        yield from (
            (f"{name}.{part}", getattr(value, part)) for part in ("func", "args", "keywords")
        )
    elif isinstance(value, type):
        for kind in filter(is_own_code, value.__mro__):
            yield from ((f"{kind.__name__}.{key}", each) for key, each in class_members(kind))
    else:
        if isinstance(value, dict) and not _is_bulk(value):
            yield from ((f"{name}[{_label(key)}]", each) for key, each in list(value.items()))
        elif isinstance(value, _SEQUENCES) and not _is_bulk(value):
            yield from ((f"{name}[{at}]", each) for at, each in enumerate(list(value)))
        held = module_children(value) if isinstance(value, torch.nn.Module) else attributes(value)
        yield from ((f"{name}.{key}", each) for key, each in held.items())
        if isinstance(value, ConcatDataset) and _is_bulk(parts := held.get("datasets", ())):
            # Parts that do not inherit from `Dataset` look like data, but their code is run.
            yield from ((f"{name}.datasets[{at}]", each) for at, each in enumerate(parts))
        if is_own_code(type(value)):
            yield type(value).__name__, type(value)


def _holders(value: Any) -> Iterator[Iterable[Any]]:
    """Yield live views of the places in which an object refers to others."""
    if _is_leaf(value):
        return
    if isinstance(value, types.FunctionType):
        yield from map(_ClosureView, value.__closure__ or ())
        if is_own_code(value):
            yield _GlobalsView(value.__globals__, globals_in(value))
    elif isinstance(value, type):
        yield from (vars(kind).values() for kind in filter(is_own_code, value.__mro__))
    else:
        if isinstance(value, dict | list | deque) and not _is_bulk(value):
            yield _ContainerView(value)
        yield _instance_dict(value).values()
        if (slots := _SlotsView(value)).descriptors:
            yield slots


def _is_leaf(value: Any) -> bool:
    kind = type(value)  # isinstance would ask a proxy for its `__class__`.
    is_machinery = kind.__module__.startswith(_LEAF_MODULES) and not is_own_code(kind)
    return kind in SCALARS or issubclass(kind, _LEAVES) or is_generator(value) or is_machinery


def _is_bulk(container: Any) -> bool:
    return len(container) > _LONG and all(map(_is_data, _sample(container, _LONG)))


def _is_data(value: Any, depth: int = 4) -> bool:
    """Return whether an item of a long container seems to hold no code, generator or iterator."""
    if type(value) in SCALARS or isinstance(value, _ARRAYS) or not depth:
        return True
    if isinstance(value, (dict, *_SEQUENCES)):
        parts = _sample(value, 8)
    elif callable(value) or is_generator(value) or isinstance(value, Iterator | Dataset):
        return False
    else:
        parts = () if _is_leaf(value) else attributes(value).values()
    return all(_is_data(part, depth - 1) for part in parts)


def _sample(container: Any, count: int) -> Iterable[Any]:
    if isinstance(container, list | tuple):
        return container[:: len(container) // count + 1]
    return islice(container.values() if isinstance(container, dict) else container, count)


def _label(key: Any) -> str:
    """Describe a dictionary's key. The default repr has an address, which differs between runs."""
    return repr(key) if type(key) in SCALARS else type(key).__name__


def _instance_dict(value: Any) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


_SLOT_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)


class _SlotsView:
    def __init__(self, value: Any) -> None:
        self._value = value
        self.descriptors = [
            (name, member)
            for kind in type(value).__mro__
            if "__slots__" in vars(kind)
            for name, member in vars(kind).items()
            if isinstance(member, types.MemberDescriptorType)
        ]

    def items(self) -> Iterator[tuple[str, Any]]:
        for name, descriptor in self.descriptors:
            with contextlib.suppress(AttributeError):  # It is not set yet.
                yield name, descriptor.__get__(self._value)

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self.items())


class _ClosureView:
    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __iter__(self) -> Iterator[Any]:
        try:
            return iter([self._cell.cell_contents])
        except ValueError:  # It is not bound yet.
            return iter(())


class _GlobalsView:
    def __init__(self, scope: Mapping[str, Any], names: list[str]) -> None:
        self._scope, self._names = scope, names

    def __iter__(self) -> Iterator[Any]:
        return map(self._scope.get, self._names)


class _ContainerView:
    """A live view of a container's items, which leaves out the later ones of a growing cache."""

    def __init__(self, container: Any) -> None:
        self._items = container.values() if isinstance(container, dict) else container
        self._most = len(container) + _LONG

    def __iter__(self) -> Iterator[Any]:
        return islice(self._items, self._most)

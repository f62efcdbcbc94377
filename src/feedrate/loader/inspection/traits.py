"""What can be known of a dataset, its collate function and its init function before they run."""

import dis
import enum
import functools
import io
import pathlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from feedrate.loader.config import FetchSpec
from feedrate.loader.inspection import graph
from feedrate.loader.inspection.graph import Node
from feedrate.torch_internals import collate_table_is_stock

_VALUES = (
    *(enum.Enum, pathlib.PurePath, np.generic, np.ndarray, np.dtype),
    *(torch.Tensor, torch.dtype, torch.device, torch.Size, torch.memory_format),
)
_CONTAINERS = {"list", "tuple", "dict", "set", "frozenset", "OrderedDict", "defaultdict"}
_KNOWN_MODULES = (
    *("feedrate.", "torchvision.transforms.", "torchvision.tv_tensors.", "pyarrow."),
    *("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing"),
    "lightly.transforms.",
    *("datasets.arrow_dataset", "datasets.features.", "datasets.info", "datasets.splits"),
    *("datasets.table", "datasets.utils.version"),
)
_KNOWN_NAMES = {
    "builtins": {*_CONTAINERS, "bytes", "len", "int", "float", "str"},
    "collections": _CONTAINERS,
    "functools": {"partial"},
    "torch": {
        *("TensorDataset", "Subset", "ConcatDataset", "StackDataset"),
        *("default_collate", "default_convert", "Sequential", "ModuleList", "Identity"),
    },
    "torchvision": {
        *("ImageFolder", "DatasetFolder", "ImageNet", "default_loader", "pil_loader"),
        *("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "SVHN", "STL10"),
        "StandardTransform",
    },
    "lightning": {"pl_worker_init_function"},
    "lightning_fabric": {"pl_worker_init_function"},
    "transformers": {"seed_worker", "default_data_collator"},
}
# Libraries that remember nothing between calls. Of some, that holds only for a few names.
_STATELESS = {
    **dict.fromkeys(("torch", "torchvision", "numpy", "PIL", "math", "random", "builtins")),
    **dict.fromkeys(("io", "json", "pathlib", "posixpath", "struct", "wave")),
    "feedrate": {"BatchSource", "fuse"},
    "os": {"path"},
    "time": {"sleep"},
}
_REFLECTION = {"getattr", "globals", "vars", "eval", "exec", "__import__"}
_SHUFFLES = ({"shuffle"}, {"randperm"}, {"permutation"}, {"sample", "len"}, {"choice", "len"})


@dataclass(frozen=True)
class DatasetTraits:
    unknown: str | None
    """The name of the first part that may have side effects, or None if no part can."""
    is_self_contained: bool
    """Whether a snapshot sees all the state that loading reads or changes."""
    holds_iterator: bool
    """Whether the dataset consumes an iterator, which each copy of it would start anew."""
    counts_workers: bool
    """Whether the program's code reads `get_worker_info().num_workers`."""
    shards: int | None
    """How many shards a stream says it has, if it divides them among workers."""

    @classmethod
    def of(cls, spec: FetchSpec) -> "DatasetTraits":
        nodes = list(graph.walk(spec.parts))
        names = [_names(node.value) for node in nodes if _is_own_function(node.value)]
        return cls(
            unknown=_first_unknown(nodes),
            is_self_contained=_is_self_contained(spec, nodes),
            holds_iterator=_holds_iterator(nodes, is_stream=spec.is_stream),
            counts_workers=any({"get_worker_info", "num_workers"} <= each for each in names),
            shards=_shards(spec.dataset, nodes) if spec.is_stream else None,
        )


def shuffles_itself(stream: Any) -> bool:
    """Return whether a stream's code may draw its whole order when it is opened."""
    functions = _stream_functions(list(graph.walk({"dataset": stream})))
    return any(sign <= names for names in map(_names, functions) for sign in _SHUFFLES)


def is_hugging_face(value: Any, name: str) -> bool:
    """Return whether a value is an instance of that class of the `datasets` library."""
    kind = getattr(sys.modules.get("datasets"), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _first_unknown(nodes: list[Node]) -> str | None:
    if not collate_table_is_stock():
        return "an entry that was added to `default_collate_fn_map`"
    if len(nodes) >= graph.MOST_OBJECTS:
        return "`dataset`, which has too many parts to inspect"
    for node in nodes:
        if not _is_known(node.value):
            return f"`{node.name}` ({_code_of(node.value).__qualname__})"
    return None


def _is_known(value: Any) -> bool:
    """Return whether using a value has no side effect, provided that this holds for its parts."""
    kind = type(value)
    if kind in graph.SCALARS or kind is types.MethodType or kind is object:
        return True
    if issubclass(kind, _VALUES) and not graph.is_own_code(kind):
        return True
    code = _code_of(value)
    module = code.__module__ or ""
    if module.startswith(_KNOWN_MODULES):
        return True
    return code.__name__ in _KNOWN_NAMES.get(module.partition(".")[0], ())


def _is_self_contained(spec: FetchSpec, nodes: list[Node]) -> bool:
    """Return whether snapshots see all state. A user's init function may need to run each epoch."""
    has_known_init = not _first_unknown(list(graph.walk({"worker_init_fn": spec.init})))
    is_whole = len(nodes) < graph.MOST_OBJECTS
    return has_known_init and is_whole and all(_hides_no_state(node.value) for node in nodes)


def _hides_no_state(value: Any) -> bool:
    if _is_own_function(value):
        return _uses_only_stateless_modules(value)
    if isinstance(value, types.ModuleType):
        return False
    code = _code_of(value)
    if _is_known(value) or (isinstance(code, type) and graph.is_own_code(code)):
        return True
    return _is_stateless(code.__module__ or "", {code.__name__})


def _uses_only_stateless_modules(function: types.FunctionType) -> bool:
    names, scope = _names(function), function.__globals__
    imports = any(
        dis.opmap["IMPORT_NAME"] in code.co_code[::2] for code in graph.codes_of(function)
    )
    modules = [
        each
        for each in map(scope.get, graph.globals_in(function))
        if isinstance(each, types.ModuleType)
    ]
    used = {name for code in graph.codes_of(function) for name in _attributes_read(code)}
    are_stateless = all(_is_stateless(m.__name__, used & vars(m).keys()) for m in modules)
    return are_stateless and not imports and _REFLECTION.isdisjoint(names)


@functools.lru_cache(maxsize=1024)
def _attributes_read(code: types.CodeType) -> frozenset[str]:
    """`time.sleep` names `time` too, but as a global. It does not use `time.time`."""
    reads = ("LOAD_ATTR", "LOAD_METHOD")
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in reads)


def _is_stateless(module: str, used: set[str]) -> bool:
    library = module.partition(".")[0]
    return library in _STATELESS and used <= (_STATELESS[library] or used)


def _code_of(value: Any) -> Any:
    """Return a class or a function itself, and the class of anything else."""
    is_code = issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType)
    return value if is_code else type(value)


def _holds_iterator(nodes: list[Node], *, is_stream: bool) -> bool:
    """Return whether the dataset holds an iterator of samples.

    A library's counters do not count.
    """
    owners = {id(node.value): node.owner for node in nodes}
    for node in nodes:
        if _is_one_shot(node.value, in_stream=is_stream):
            owner = node.owner
            while type(owner).__name__ in (*_CONTAINERS, "deque"):
                owner = owners[id(owner)]
            if owner is None or isinstance(owner, Dataset | types.FunctionType | type):
                return True
            if graph.is_own_code(type(owner)):
                return True
    return False


def _is_one_shot(value: Any, *, in_stream: bool) -> bool:
    if isinstance(value, io.IOBase):  # Indexed data seeks, and each worker gets its own position.
        return in_stream and not value.closed and value.readable()
    # A stream that is its own iterator, and resets itself in `__iter__`, cannot be told apart.
    return isinstance(value, Iterator)


def _shards(stream: Any, nodes: list[Node]) -> int | None:
    """Return a stream's number of shards, unless each worker would read all of them."""
    count = getattr(stream, "num_shards", None) or getattr(stream, "n_shards", None)
    asks = any("get_worker_info" in _names(each) for each in _stream_functions(nodes))
    return count if type(count) is int and count > 0 and asks else None


def _stream_functions(nodes: list[Node]) -> list[types.FunctionType]:
    """Return the program's own functions, and the methods of any library's streams."""
    functions = [node.value for node in nodes if _is_own_function(node.value)]
    streams = {type(node.value) for node in nodes if IterableDataset in type(node.value).__mro__}
    for kind in streams:
        functions += [each for base in kind.__mro__ for _, each in graph.class_members(base)]
    return [each for each in functions if isinstance(each, types.FunctionType)]


def _is_own_function(value: Any) -> bool:
    return type(value) is types.FunctionType and graph.is_own_code(value)


def _names(function: types.FunctionType) -> set[str]:
    return set(graph.names_in(function))

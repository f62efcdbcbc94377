"""Pickles a dataset for workers on other machines, with what a fork would have inherited.

That is the program's own modules, the globals and class attributes that its code names, and the
working directory. They go into a `Parcel`, which Ray keeps in its store and may spill to a disk.

Secrets never go there. A store's credentials, and the environment variables that the code names,
are small arguments of the call that starts a worker, which Ray sends straight to the actor.
"""

import contextlib
import enum
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image, ImageFile

from feedrate.loader import rng
from feedrate.loader.config import FetchSpec
from feedrate.loader.inspection import graph
from feedrate.loader.transport.buffers import Bytes
from feedrate.loader.transport.serialization import CodePickler, bytes_of, is_plain
from feedrate.loader.workers.process import CannotSend
from feedrate.loader.workers.ray.own_code import (
    ENVIRONMENT_READERS,
    Imports,
    ModuleSource,
    SourceImporter,
)
from feedrate.storage.stores.credentials import Credentials
from feedrate.system.handles import reduce_handle
from feedrate.system.machine import process_group_size
from feedrate.system.ranks import rank, world_size
from feedrate.torch_internals import COLLATE_TABLE

Assignment = tuple[Any, str, Any]
"""A module or a class, the name of one of its attributes, and the trainer's value for that."""

_STORE_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
_RANK_SETTINGS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK")
_MOST_SECRET_BYTES = 90_000  # From 100 KiB on, Ray would put an argument into its store.


@dataclass(frozen=True)
class Parcel:
    """All that a worker needs to get its `FetchSpec`, but for the secrets."""

    pickled: Bytes
    folder: str
    path: list[str]
    sources: dict[str, ModuleSource]
    libraries: list[str]
    kernels: list[str]
    process_group: tuple[int, int] | None
    """The trainer's rank and the size of its group, which a dataset may shard itself by."""

    def open(self, secrets: tuple[bytes, ...]) -> FetchSpec:
        """Make this process, which has to be a worker, like the trainer."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        sys.path += [each for each in self.path if each not in sys.path]
        sys.meta_path.insert(0, SourceImporter(self.sources))
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        for secret in map(pickle.loads, secrets):  # The dataset finds its credentials by their id.
            os.environ.update(secret if isinstance(secret, dict) else {})
        if self.process_group:
            _report_process_group(*self.process_group)
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled.data))
        loaded: tuple[FetchSpec, list[Assignment], dict[Any, Any]] = unpickler.load()
        spec, assignments, collate_table = loaded
        # A batch may be of one of the script's classes, which pickle then looks up by its name.
        vars(main).update(unpickler.load())
        for owner, name, value in assignments:
            with contextlib.suppress(AttributeError, TypeError):  # It is a constant.
                setattr(owner, name, value)
        COLLATE_TABLE.update(collate_table)
        return spec


class Shipment:
    """A dataset as it was at one moment. All the workers of a pool get the same.

    Args:
        store: Puts the parcel into Ray's store, and returns the reference to it.
    """

    def __init__(self, spec: FetchSpec, store: Callable[[Parcel], Any]) -> None:
        own = [node.value for node in graph.walk(spec.parts) if _is_own_code(node.value)]
        functions = [each for each in own if isinstance(each, types.FunctionType)]
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump((spec, list(_assignments(own)), COLLATE_TABLE))
            pickler.dump(dict(pickler.in_script))
        except Exception as error:
            raise CannotSend(
                f"`{_culprit(spec)}` cannot be sent to a Ray node: {error}. Make it in the "
                "worker, at its first use or in worker_init_fn."
            ) from error
        # A function may import a module only when it is called.
        imports = Imports.of(pickler.modules.union(*map(graph.names_in, functions)))
        kernels = sys.modules.get("feedrate.media.jit")
        parcel = Parcel(
            np.frombuffer(file.getbuffer(), np.uint8),
            os.getcwd(),
            list(map(os.path.abspath, sys.path)),
            imports.sources,
            imports.libraries,
            kernels.loaded_names() if kernels else [],
            (rank(), world_size()) if process_group_size() else None,
        )
        self.parcel = store(parcel)
        names = {name for source in imports.sources.values() for name in source.variables}
        names.update(*map(_variables_in, functions), _STORE_SETTINGS * bool(pickler.credentials))
        names.update(_RANK_SETTINGS)
        self._environ = {name: os.environ[name] for name in names & os.environ.keys()}
        self._credentials, self._shared = pickler.credentials, pickler.shared
        self._shared_digests = list(map(_digest, self._shared))

    def secrets(self) -> list[bytes]:
        """Return a pickle of each secret as it is now, with any token that was renewed."""
        pickles = [pickle.dumps({name: value}) for name, value in self._environ.items()]
        pickles += (bytes(ForkingPickler.dumps(each)) for each in self._credentials)
        if (largest := max(map(len, pickles), default=0)) > _MOST_SECRET_BYTES:
            raise CannotSend(
                f"a credential or an environment variable of {largest:,} bytes is too large to "
                "send to a Ray node in private. Put it into a file on each node."
            )
        return pickles

    def is_outdated(self) -> bool:
        """Return whether shared memory has changed, which a local worker would see at once."""
        return list(map(_digest, self._shared)) != self._shared_digests


class _Pickler(CodePickler):
    """Pickles all that a fork could use, and notes what the pickle refers to."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.modules: set[str] = set()
        self.in_script: dict[str, Any] = {}
        self.credentials: list[Credentials] = []
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self.modules.add(value.__name__)
        elif issubclass(kind, type | types.FunctionType):
            self.modules.add(value.__module__ or "")
            if vars(sys.modules["__main__"]).get(name := value.__qualname__) is value:
                self.in_script[name] = value
        elif kind is type(os.environ):  # As after `from os import environ`. It is full of secrets.
            return getattr, (os, "environ" if value is os.environ else "environb")
        elif kind is Credentials:
            self.credentials.append(value)
        elif issubclass(kind, torch.Tensor) and not value.is_cpu:
            raise TypeError(f"it holds a tensor on {value.device}")
        elif issubclass(kind, Synchronized) or _is_shared_tensor(value):
            self.shared.append(value)
        elif rng.is_global(value):  # As after `from random import choice`. A copy would differ.
            return _global_generator, (rng.global_generators().index(value),)
        elif hasattr(kind, "cache_info"):  # A cached function, which is pickled by its name.
            self.modules.add(getattr(value, "__module__", ""))
        return reduce_handle(value) or super().reducer_override(value)


def _report_process_group(own_rank: int, size: int) -> None:
    """Have torch answer in this worker as it would in a fork of the trainer."""
    for module in (torch.distributed, torch.distributed.distributed_c10d):
        vars(module).update(
            is_initialized=lambda: True,
            get_rank=lambda group=None: own_rank,
            get_world_size=lambda group=None: size,
        )


def _global_generator(index: int) -> Any:
    return rng.global_generators()[index]


def _is_shared_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and is_plain(value) and value.is_shared()


def _digest(shared: Any) -> int:
    data = bytes_of(shared) if torch.is_tensor(shared) else pickle.dumps(shared.value)
    return xxhash.xxh3_64_intdigest(data)


def _is_own_code(value: Any) -> bool:
    return issubclass(type(value), type | types.FunctionType) and graph.is_own_code(value)


def _variables_in(function: types.FunctionType) -> list[str]:
    if ENVIRONMENT_READERS.isdisjoint(graph.names_in(function)):
        return []
    return [
        each for code in graph.codes_of(function) for each in code.co_consts if type(each) is str
    ]


def _assignments(own: list[Any]) -> Iterator[Assignment]:
    """Yield the values that the trainer may have changed since it imported their modules."""
    yield ImageFile, "LOAD_TRUNCATED_IMAGES", ImageFile.LOAD_TRUNCATED_IMAGES
    yield Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS
    found = (_class_attributes(each) if isinstance(each, type) else _globals(each) for each in own)
    distinct = {(id(each[0]), each[1]): each for some in found for each in some}
    # For any other, such as a connection, the one that the node's own import makes has to do.
    yield from (each for each in distinct.values() if not _is_sentinel(each[2]) and _pickles(each))


def _globals(function: types.FunctionType) -> Iterator[Assignment]:
    for name, value in graph.referents(function):
        *path, attribute = name.split(".")
        scope = function.__globals__
        for each in path:
            scope = getattr(scope.get(each), "__dict__", {})
        module = sys.modules.get(scope.get("__name__", ""))
        is_imported = module and vars(module) is scope and module.__name__ != "__main__"
        if module and is_imported and scope.get(attribute, scope) is value:
            yield from [(module, attribute, value)] * graph.is_own_code(module)


def _class_attributes(kind: type) -> Iterator[Assignment]:
    for each in filter(graph.is_own_code, () if issubclass(kind, enum.Enum) else kind.__mro__):
        for name, _ in graph.class_members(each):
            if not hasattr(type(value := vars(each)[name]), "__get__"):
                yield each, name, value


def _is_sentinel(value: Any) -> bool:
    """Return whether only its identity matters, which a function's default may share."""
    kind = type(value)
    return kind is object or (
        graph.is_own_code(kind) and kind.__bases__ == (object,) and not graph.attributes(value)
    )


def _pickles(value: Any) -> bool:
    with contextlib.suppress(Exception), open(os.devnull, "wb") as nowhere:
        _Pickler(nowhere).dump(value)
        return True
    return False


def _culprit(spec: FetchSpec) -> str:
    """Name the innermost part that cannot be pickled."""
    name, owner = "dataset", None
    for node in graph.walk(spec.parts):
        if (
            node.owner is owner
            and type(node.value) not in graph.SCALARS
            and not _pickles(node.value)
        ):
            name, owner = node.name, node.value
    return name

"""Tells whether anything in a dataset has changed, by hashing all of it.

Where the walk in `graph` samples long containers, this reads every item. The pickler does the
traversal, because it handles containers and scalars in C. Its output is only hashed, never loaded.
"""

import ctypes
import io
import math
import mmap
import pickle
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from feedrate.loader.inspection import graph
from feedrate.loader.rng import is_generator, state_ref
from feedrate.loader.transport.serialization import bytes_of, is_plain

# These are immutable, or are handles to something that workers see live.
_BY_IDENTITY = (
    types.ModuleType,
    types.CodeType,
    io.IOBase,
    mmap.mmap,
    ctypes.Array,
    np.ufunc,
    weakref.ref,
)
_BY_IDENTITY_MODULES = (
    *("_thread", "threading", "multiprocessing", "logging"),
    *("pyarrow", "h5py", "lmdb", "sqlite3", "datasets.table"),
)
_OBJECT_SECONDS, _PICKLED_BYTE_SECONDS, _ARRAY_BYTE_SECONDS = 5e-6, 5e-9, 1e-10
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__


class Snapshot:
    """The contents of some objects at one moment.

    Args:
        most_seconds: Give up where hashing would take about that long. This is estimated from
            sizes, and never timed. A snapshot that is incomplete matches nothing.
        ignores_generators: Ignore generators, which in a worker are seeded for each batch.
        ignores_unset: Ignore attributes that were unset or None, such as a handle opened lazily.
    """

    def __init__(
        self,
        root: object,
        *,
        most_seconds: float = math.inf,
        ignores_generators: bool = False,
        ignores_unset: bool = False,
    ) -> None:
        self._most_seconds = most_seconds
        self._ignores_generators, self._ignores_unset = ignores_generators, ignores_unset
        self._held: dict[int, Any] = {}  # So that no new object takes an id that was hashed.
        self._set_attributes: dict[int, tuple[Any, list[str]]] = {}
        self._digest = self._hash(root)

    @property
    def is_complete(self) -> bool:
        return self._digest is not None

    def matches(self, root: object) -> bool:
        return self.is_complete and self._hash(root) == self._digest

    def _hash(self, root: object) -> int | None:
        self._sink = sink = _HashSink(self._most_seconds)
        describe = self._describe

        class Traversal(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if value is _marker:
                    return NotImplemented
                # As state, the parts are pickled after the object is memoized, so cycles end.
                return _marker, (), [describe(value)]

        try:
            Traversal(sink, protocol=5).dump(root)
        except Exception:  # Too large, too deep, or an opaque object: it may have changed.
            return None
        return sink.hash.intdigest()

    def _describe(self, value: Any) -> Any:
        """Return what an object holds, as values that the pickler goes on to traverse."""
        self._sink.spend(_OBJECT_SECONDS)
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if issubclass(kind, types.FunctionType):
            return self._identity(value), list(graph.referents(value))
        if issubclass(kind, type):
            own = filter(graph.is_own_code, value.__mro__)
            return self._identity(value), [list(graph.class_members(each)) for each in own]
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is types.BuiltinMethodType:
            return value.__name__, value.__self__
        if kind.__name__ == "cython_function_or_method":
            return self._identity(value)
        if is_generator(value):
            return None if self._ignores_generators else state_ref(value).get()
        if kind.__module__.startswith("pyarrow") and hasattr(kind, "buffers"):
            # pandas makes such an array anew each time that it is asked for a column.
            return (
                value.offset,
                len(value),
                [each and each.to_pybytes() for each in value.buffers()],
            )
        if issubclass(kind, _BY_IDENTITY) or kind.__module__.startswith(_BY_IDENTITY_MODULES):
            return self._identity(value)
        if graph.constant_attributes(kind):
            return self._identity(value), kind, self._attributes(value)
        if kind.__module__.startswith("pandas"):  # Its attributes are mostly caches.
            return kind, _reduced(value)
        if kind.__basicsize__ <= _PLAIN_SIZE and not issubclass(kind, int | tuple):
            return kind, self._attributes(value)
        return kind, _reduced(value), self._attributes(value)  # Part of it lies in C.

    def _attributes(self, value: Any) -> Any:
        found = graph.attributes(value)
        if not self._ignores_unset:
            return found
        were_set = [name for name, each in found.items() if each is not None]
        _, names = self._set_attributes.setdefault(id(value), (value, were_set))
        return [found.get(name) for name in names]

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not is_plain(tensor):
            raise TypeError("its values cannot be read here")
        layout = str(tensor.dtype), tuple(tensor.shape), tensor.stride()
        if tensor.is_shared():
            return layout, tensor.data_ptr()
        self._sink.spend(tensor.nbytes * _ARRAY_BYTE_SECONDS)
        self._sink.hash.update(bytes_of(tensor))
        return layout

    def _array(self, array: Any) -> Any:
        if isinstance(array, np.memmap) and array.mode in ("r", "r+", "w+"):
            return self._identity(array)
        if array.dtype.hasobject:
            return array.tolist()
        self._sink.spend(array.nbytes * _ARRAY_BYTE_SECONDS)
        self._sink.hash.update(bytes_of(array))
        return array.dtype.str, array.shape, graph.attributes(array)

    def _identity(self, value: Any) -> int:
        self._held[id(value)] = value
        return id(value)


class _HashSink:
    """A file that hashes what is written to it."""

    def __init__(self, most_seconds: float) -> None:
        self.hash = xxhash.xxh3_64()
        self._seconds_left = most_seconds

    def spend(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise OverflowError("it is too large to hash")

    def write(self, data: bytes) -> None:
        self.spend(len(data) * _PICKLED_BYTE_SECONDS)
        self.hash.update(data)


def _reduced(value: Any) -> list[Any]:
    """Return the contents that an object gives when it is pickled."""
    parts = value.__reduce_ex__(5)[1:]
    return [list(each) if isinstance(each, Iterator) else each for each in parts]


def _marker() -> None:
    """Stand in for the constructor of every object in the pickle."""

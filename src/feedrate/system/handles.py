"""Pickles an open file, a memory map or a lock as the way to make it again.

A dataset that holds one works under torch's forked workers, though pickle would refuse it or copy
the whole file. Files are opened again for reading only.
"""

import io
import mmap
import multiprocessing
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing import sharedctypes, synchronize
from typing import Any

import numpy as np

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]

_LOCKS: dict[type, Callable[[], Any]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    synchronize.Lock: lambda: multiprocessing.Lock(),
    synchronize.RLock: lambda: multiprocessing.RLock(),
}


def is_open_file(value: object) -> bool:
    """Whether it is a file with a position, which workers that read it at once would fight over."""
    return (
        isinstance(value, io.FileIO | io.BufferedReader | io.TextIOWrapper)
        and not value.closed
        and not value.writable()
        and isinstance(getattr(value, "name", None), str)
        # A text wrapper around a gzip file has that file's name too.
        and isinstance(getattr(value, "buffer", value), io.FileIO | io.BufferedReader)
        and value.seekable()
    )


def reduce_handle(value: Any) -> Reduction | None:
    """Return a function and its arguments that make `value` again, if it is such a handle."""
    if type(value) in _LOCKS:
        return _LOCKS[type(value)], ()
    if isinstance(value, sharedctypes.Synchronized):
        return _shared_value, (type(value.get_obj()), value.value)
    if isinstance(value, np.ndarray):
        return _reduce_mapped(value)
    if is_open_file(value):
        return _open_at, (value.name, getattr(value, "encoding", None), value.tell())
    if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.Group | h5py.Dataset) and value:
        return _open_hdf5, (value.file.filename, None if type(value) is h5py.File else value.name)
    if (lmdb := sys.modules.get("lmdb")) and isinstance(value, lmdb.Environment):
        flags = {name: value.flags()[name] for name in ("subdir", "readahead")}
        return partial(lmdb.open, readonly=True, lock=False, max_dbs=64, **flags), (value.path(),)
    return None


def _reduce_mapped(array: Any) -> Reduction | None:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename):
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _map_array, (whole.filename, array.shape, array.dtype, start, array.strides)


def _map_array(path: str, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)


def _open_at(path: str, encoding: str | None, position: int) -> Any:
    file = open(path, "r" if encoding else "rb", encoding=encoding)  # noqa: SIM115
    file.seek(position)
    return file


def _open_hdf5(path: str, name: str | None) -> Any:
    file = __import__("h5py").File(path, "r", locking=False)
    return file[name] if name else file


def _shared_value(kind: Any, value: Any) -> Any:
    return multiprocessing.Value(kind, value)

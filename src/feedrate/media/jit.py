"""Compiles Numba kernels when they are first needed, once for all processes, and caches them.

A kernel compiles at its first call. A dataset calls `load` for the kernels that it knows it needs,
so that forked workers inherit them.
"""

import contextlib
import functools
import logging
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba import types
from numba.core import event

BYTES = types.Array(types.uint8, 1, "C", readonly=True)
PIXELS = types.Array(types.uint8, 3, "C", readonly=True)

_LOADING = threading.RLock()
_LOADED: list[str] = []
if hasattr(os, "register_at_fork"):  # A child would inherit Numba's own lock, held for ever.
    os.register_at_fork(
        before=_LOADING.acquire, after_in_parent=_LOADING.release, after_in_child=_LOADING.release
    )


class Kernel:
    """A compiled function that releases the GIL. Python and other kernels can call it."""

    def __init__(self, function: Callable[..., Any], signatures: tuple[Any, ...], **options: Any):
        self._function, self._signatures = function, signatures
        self._options = {"nogil": True, "error_model": "numpy", **options}
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load())(*arguments)

    def load(self) -> Any:
        """Read the kernel from the cache, or compile it while other processes wait for it."""
        with _LOADING:
            if self._compiled is None:
                compiled, lock = self._dispatcher()
                # Numba's own start is most of a first load. Ranks need not take turns at it.
                compiled.targetctx.refresh()
                with lock, event.install_listener("numba:compile", _ANNOUNCER):
                    for signature in self._signatures:
                        compiled.compile(signature)
                compiled.disable_compile()
                self._compiled = compiled
                _LOADED.append(f"{self._function.__module__}:{self._function.__name__}")
        return self._compiled

    @property
    def _numba_type_(self) -> Any:
        """The type that Numba gives this object when another kernel calls it."""
        return types.Dispatcher(self.load())

    def _dispatcher(self) -> tuple[Any, contextlib.AbstractContextManager[Any]]:
        function = self._function
        # Numba's cache watches a kernel's own file, and would miss a change to a helper elsewhere.
        folder = Path(function.__code__.co_filename).parent
        function.__qualname__ = f"{function.__name__}_{_source_hash(folder)}"
        try:
            compiled = numba.njit(cache=True, **self._options)(function)
        except RuntimeError:  # No folder can be written to.
            return numba.njit(**self._options)(function), contextlib.nullcontext()
        return compiled, FileLock(Path(compiled.stats.cache_path, f"{function.__name__}.lock"))


def loaded_names() -> list[str]:
    """Name the kernels that are loaded, for a process that forks workers on another machine."""
    return list(_LOADED)


def kernel(*signatures: Any, **options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a function a kernel with the given signatures and Numba options."""
    return lambda function: Kernel(function, signatures, **options)


def helper(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Mark a function that only kernels call. It is compiled and cached as part of them."""
    decorator: Callable[..., Any] = numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )
    return decorator


def load(*kernels: Kernel) -> None:
    for each in kernels:
        each.load()


@functools.cache
def _source_hash(folder: Path) -> str:
    """Hash the files whose code or constants may be compiled into a kernel of `folder`."""
    paths = sorted({*Path(__file__).parent.glob("*.py"), *folder.glob("*.py")})
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in paths)):08x}"


class _Announcer(event.Listener):  # type: ignore[misc]
    """Tells the user about the first compilation, which would otherwise look like a hang."""

    has_spoken = False

    def on_start(self, _: Any) -> None:
        if not self.has_spoken:
            self.has_spoken = True
            logging.getLogger("feedrate").warning(
                "feedrate is compiling the kernels that this job needs. That takes some seconds, "
                "and later runs reuse them."
            )

    def on_end(self, _: Any) -> None:
        pass


_ANNOUNCER = _Announcer()

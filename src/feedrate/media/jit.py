"""Compiles Numba kernels at import, so that forked workers inherit them, and caches the result."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

BYTES = types.Array(types.uint8, 1, "C", readonly=True)
PIXELS = types.Array(types.uint8, 3, "C", readonly=True)

Kernel = Callable[..., Any]


@functools.cache
def _source_hash(folder: Path) -> str:
    """Hash every source file with compiled code that a kernel in `folder` may call."""
    paths = {*Path(__file__).parent.rglob("*.py"), *folder.glob("*.py")}
    sources = (path.read_bytes() for path in sorted(paths))
    return f"{zlib.crc32(b''.join(each for each in sources if b'media.jit' in each)):08x}"


def kernel(*signatures: Any, **options: Any) -> Callable[[Kernel], Kernel]:
    """Compile a function that Python calls, for the given signatures. It releases the GIL."""

    def compiled(function: Kernel) -> Any:
        # Numba's cache watches a kernel's own file, and would miss a change to a helper elsewhere.
        function.__qualname__ += f"_{_source_hash(Path(function.__code__.co_filename).parent)}"
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(list(signatures), cache=True, **settings)(function)
        except (RuntimeError, OSError):  # No folder can be written to.
            return numba.njit(list(signatures), **settings)(function)

    return compiled


def helper(**options: Any) -> Callable[[Kernel], Kernel]:
    """Mark a function that only kernels call. It is compiled and cached as part of them."""
    decorator: Callable[[Kernel], Kernel] = numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )
    return decorator

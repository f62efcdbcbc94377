"""How kernels are compiled: at import, so that forked workers inherit them, and only once."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types

BYTES = types.Array(types.uint8, 1, "C", readonly=True)
PIXELS = types.Array(types.uint8, 3, "C", readonly=True)

Kernel = Callable[..., Any]


def _edition(folder: Path) -> str:
    """It changes with any file that holds compiled code."""
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    return f"{zlib.crc32(b''.join(each for each in sources if b'images.jit' in each)):08x}"


def kernel(*signatures: Any, **options: Any) -> Callable[[Kernel], Kernel]:
    def compiled(function: Kernel) -> Any:
        # Numba's cache watches a kernel's own file, and would miss a change to a helper elsewhere.
        function.__qualname__ += f"_{_edition(Path(function.__code__.co_filename).parent)}"
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(list(signatures), cache=True, **settings)(function)
        except (RuntimeError, OSError):  # No folder can be written to.
            return numba.njit(list(signatures), **settings)(function)

    return compiled


def helper(**options: Any) -> Callable[[Kernel], Kernel]:
    """A function for kernels to call. It is compiled with them, and cached in them."""
    decorator: Callable[[Kernel], Kernel] = numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )
    return decorator

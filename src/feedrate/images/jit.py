"""How kernels are compiled: at import, so that forked workers inherit them, and only once."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types

BYTES = types.Array(types.uint8, 1, "C", readonly=True)
PIXELS = types.Array(types.uint8, 3, "C", readonly=True)

Kernel = Callable[..., Any]


def kernel(*signatures: Any, **options: Any) -> Callable[[Kernel], Kernel]:
    """Numba's cache follows a kernel's own file. Touch that after changing a helper elsewhere."""

    def compiled(function: Kernel, cache: bool = True) -> Any:
        try:
            return numba.njit(
                list(signatures), nogil=True, cache=cache, error_model="numpy", **options
            )(function)
        except (RuntimeError, OSError):  # No folder can be written to.
            if not cache:
                raise
            return compiled(function, cache=False)

    return compiled


def helper(**options: Any) -> Callable[[Kernel], Kernel]:
    """A function for kernels to call. It is compiled with them, and cached in them."""
    decorator: Callable[[Kernel], Kernel] = numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )
    return decorator

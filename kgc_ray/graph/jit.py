"""Numba decorators for the package's compiled kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return an `njit` decorator with `options` that releases the GIL and caches wherever numba can write."""

    def compile_function(function: Callable[..., Any]) -> Any:
        # Raised if the package's directory and the user's cache directory are both read-only.
        with suppress(RuntimeError):
            return njit(cache=True, nogil=True, **options)(function)
        return njit(nogil=True, **options)(function)

    return compile_function


# The default decorator. Division by zero follows NumPy and does not raise.
kernel = compile_kernel(error_model="numpy")
# For small helpers, whose body numba copies into each calling kernel.
inlined = njit(inline="always")

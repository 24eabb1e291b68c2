"""Decorators that compile and cache kernels."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]


def _hash_files(paths: Iterable[Path]) -> str:
    contents = b"".join(path.read_bytes() for path in sorted(paths) if path.is_file())
    return hashlib.sha256(contents).hexdigest()[:12]


_OPS_DIRECTORY = Path(__file__).parents[1]
SALT = _hash_files(_OPS_DIRECTORY.rglob("*.py"))

# The flags omit nnan and ninf, because kernels reject a draw by returning NaN or -inf.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"arcp", "afn", "contract", "nsz", "reassoc"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls, and cache it between processes.

    numba invalidates its cache only when the function's own file changes. To cover callees, the
    cache's name includes a hash of every .py file under ops/ and, for a function defined outside
    ops/, of every .py file in the function's own directory.
    """
    function.__qualname__ += f"_{SALT}"
    path = Path(function.__code__.co_filename)
    if path.is_file() and not path.is_relative_to(_OPS_DIRECTORY):
        function.__qualname__ += f"_{_hash_files(path.parent.glob('*.py'))}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def jit_internal[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def jit_no_alloc[F: Callable[..., Any]](function: F) -> F:
    """Compile an internal function that allocates nothing, without atomic reference counting."""
    return cast(F, numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile as `jit_no_alloc` does, and inline the function into its callers."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "_nrt": False, "forceinline": True}
    return cast(F, numba.njit(**options)(function))

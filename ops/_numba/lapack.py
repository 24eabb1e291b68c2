"""SciPy's BLAS and LAPACK for cached kernels. Symmetric matrices use their lower triangle.

Named symbols, unlike ctypes pointers, remain valid in numba's cache. Arrays are C-ordered, so
Fortran receives their transposes, and the lower triangle is its "U".
"""

from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba.extending import get_cython_function_address

from pymc_lensing.ops._numba.jit import Floats, jit_internal


def _bind_routine(library: str, name: str, argument_count: int) -> Any:
    symbol = f"pymc_lensing_{name}"
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    llvmlite.binding.add_symbol(symbol, address)
    signature = numba.types.void(*[numba.types.voidptr] * argument_count)
    return numba.types.ExternalFunction(symbol, signature)


_potrf = _bind_routine("lapack", "dpotrf", 5)
_potri = _bind_routine("lapack", "dpotri", 5)
_trsv = _bind_routine("blas", "dtrsv", 8)
_syrk = _bind_routine("blas", "dsyrk", 10)
_symm = _bind_routine("blas", "dsymm", 12)

_U, _T, _N, _R = (np.array([ord(letter)], np.uint8) for letter in "UTNR")
_ZERO, _ONE = np.zeros(1), np.ones(1)


@jit_internal
def _box_integer(value: int) -> Any:
    boxed = np.empty(1, np.int32)
    boxed[0] = value
    return boxed


@jit_internal
def factorise_cholesky(matrix: Floats) -> bool:
    """Overwrite `matrix` with its factor L, and return whether it was positive definite."""
    n, info = _box_integer(len(matrix)), _box_integer(0)
    _potrf(_U.ctypes, n.ctypes, matrix.ctypes, n.ctypes, info.ctypes)
    return bool(info[0] == 0)


@jit_internal
def invert_cholesky(factor: Floats) -> Floats:
    """Overwrite L in `factor` with the inverse of L L', and return the same array."""
    n, info = _box_integer(len(factor)), _box_integer(0)
    _potri(_U.ctypes, n.ctypes, factor.ctypes, n.ctypes, info.ctypes)
    return factor


@jit_internal
def solve_cholesky(factor: Floats, vector: Floats) -> Floats:
    """Return the solution x of L L' x = vector."""
    x, n, step = vector.copy(), _box_integer(len(factor)), _box_integer(1)
    for op in (_T, _N):
        _trsv(
            _U.ctypes, op.ctypes, _N.ctypes, n.ctypes, factor.ctypes, n.ctypes, x.ctypes, step.ctypes
        )  # fmt: skip
    return x


@jit_internal
def compute_gram(rows: Floats, out: Floats, add: bool) -> None:
    """Write rows @ rows.T to `out`, or add it if `add`."""
    n, k = _box_integer(rows.shape[0]), _box_integer(rows.shape[1])
    beta = _ONE if add else _ZERO
    _syrk(
        _U.ctypes, _T.ctypes, n.ctypes, k.ctypes, _ONE.ctypes,
        rows.ctypes, k.ctypes, beta.ctypes, out.ctypes, n.ctypes,
    )  # fmt: skip


@jit_internal
def multiply_symmetric(matrix: Floats, rows: Floats, out: Floats) -> None:
    """Write matrix @ rows to `out`."""
    n, k = _box_integer(rows.shape[0]), _box_integer(rows.shape[1])
    _symm(
        _R.ctypes, _U.ctypes, k.ctypes, n.ctypes, _ONE.ctypes, matrix.ctypes, n.ctypes,
        rows.ctypes, k.ctypes, _ZERO.ctypes, out.ctypes, k.ctypes,
    )  # fmt: skip

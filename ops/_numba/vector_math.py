"""Branch-free exp and log, accurate to 1e-11, of lanes or of a scalar.

numba's own are library calls, which stop a loop from vectorising.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_lensing.ops._numba.jit import Floats, inline, jit_internal
from pymc_lensing.ops._numba.simd import REGISTER, Lanes, LanesType, imag, make_complex, real

_FLAGS = ("contract",)  # any flag keeps numba from adding its own, which reorder sums
_LN2 = math.log(2)
_ROUNDING_BIAS = 1.5 * 2**52  # adding this leaves the nearest integer in the lowest bits


def _fit_series(function: Any, low: float, high: float, degree: int) -> tuple[float, ...]:
    """Return a Chebyshev fit's coefficients, highest power first. A Taylor series needs more."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return tuple(map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]))


_EXP_SERIES = _fit_series(np.exp, -_LN2 / 2, _LN2 / 2, 8)
_ATANH_SERIES = _fit_series(lambda u: 2 * np.arctanh(u**0.5) / u**0.5, 0, (3 - 8**0.5) ** 2, 4)


def _get_bits(x: float) -> int:
    return int(np.float64(x).view(np.int64))


def _define_elementwise(formula: Callable[[Any, Any, Any], Any]) -> Any:
    """`formula` takes a builder, a scalar or a vector, and the integer type of the same shape."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not isinstance(signature.return_type, LanesType):
            return formula(builder, values[0], ir.IntType(64))
        vector = builder.extract_value(values[0], 0)
        int_type = ir.VectorType(ir.IntType(64), vector.type.count)
        return cgutils.pack_array(builder, [formula(builder, vector, int_type)])

    return intrinsic(lambda typing, x: (x(x), generate))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=_FLAGS), c, flags=_FLAGS)


def _evaluate_horner(builder: Any, series: tuple[float, ...], x: Any) -> Any:
    total = x.type(series[0])
    for coefficient in series[1:]:
        total = _multiply_add(builder, total, x, x.type(coefficient))
    return total


@_define_elementwise
def exp(builder: Any, x: Any, int_type: Any) -> Any:
    """exp(x) for x up to 700, clamped below at exp(-200) so that products are not subnormal."""
    float_type = x.type
    x = builder.select(builder.fcmp_ordered(">", x, float_type(-200.0)), x, float_type(-200.0))
    rounded = _multiply_add(builder, x, float_type(1 / _LN2), float_type(_ROUNDING_BIAS))
    exponent = builder.fsub(rounded, float_type(_ROUNDING_BIAS), flags=_FLAGS)
    remainder = _multiply_add(builder, exponent, float_type(-_LN2), x)
    mantissa = _evaluate_horner(builder, _EXP_SERIES, remainder)
    shifted = builder.shl(builder.bitcast(rounded, int_type), int_type(52))
    return builder.bitcast(builder.add(builder.bitcast(mantissa, int_type), shifted), float_type)


@_define_elementwise
def log(builder: Any, x: Any, int_type: Any) -> Any:
    """log(x) for positive normal x."""
    float_type, min_mantissa = x.type, _get_bits(0.5**0.5)
    bits = builder.add(builder.bitcast(x, int_type), int_type(_get_bits(1.0) - min_mantissa))
    fraction = builder.and_(bits, int_type(2**52 - 1))
    mantissa = builder.bitcast(builder.add(fraction, int_type(min_mantissa)), float_type)
    rounded = builder.or_(builder.lshr(bits, int_type(52)), int_type(_get_bits(_ROUNDING_BIAS)))
    bias = float_type(_ROUNDING_BIAS + 1023)
    exponent = builder.fsub(builder.bitcast(rounded, float_type), bias, flags=_FLAGS)
    numerator = builder.fadd(mantissa, float_type(-1.0), flags=_FLAGS)
    ratio = builder.fdiv(numerator, builder.fadd(mantissa, float_type(1.0), flags=_FLAGS))
    series = _evaluate_horner(builder, _ATANH_SERIES, builder.fmul(ratio, ratio))
    return _multiply_add(builder, series, ratio, builder.fmul(exponent, float_type(_LN2)))


@inline
def abs_squared(z: Lanes) -> Lanes:
    """Return |z|^2."""
    return real(z) * real(z) + imag(z) * imag(z)


@inline
def apply_symmetric(z: Lanes, a: float, b: complex) -> Lanes:
    """Return a z + b conj(z), which is a symmetric matrix times (x, y)."""
    x, y = real(z), imag(z)
    return make_complex((a + b.real) * x + b.imag * y, (a - b.real) * y + b.imag * x)


@jit_internal
def sum_rows(sums: Floats) -> Floats:
    """Reduce the partial sums of `accumulate`. `np.sum` would take a second to compile."""
    out = np.zeros(len(sums))
    for row in range(len(sums)):
        for lane in range(REGISTER):
            out[row] += sums[row, lane]
    return out

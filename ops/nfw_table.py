"""Legendre moments of the NFW convergence, tabulated at import.

Inside the ellipse of radius x (in scale radii) the deflection needs
a_n(x) = integral over t from 0 to 1 of kappa(x sqrt t) P_n(1 - 2t).
The table holds (1 + x^2) a_n, which is linear in log x at both ends, as cubics in log x.
"""

import math

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import roots_legendre

from pymc_lensing.ops._numba.jit import Floats, inline, jit_no_alloc, kernel
from pymc_lensing.ops._numba.simd import NARROW, Lanes, load

TERM_COUNT = 40
_LOG_X_MIN, _LOG_X_STEP, _INTERVAL_COUNT = -9.0, 0.125, 168


def _compute_convergence(x: Floats) -> Floats:
    excess = x**2 - 1
    root = np.sqrt(np.abs(excess))
    with np.errstate(all="ignore"):
        angle = np.where(excess > 0, np.arctan(root), np.log((1 + root) / x))
        exact = (1 - angle / root) / excess
    return np.where(np.abs(excess) < 1e-3, 1 / 3 - excess / 5 + excess**2 / 7, exact)


def _tabulate_moments() -> Floats:
    nodes, weights = roots_legendre(200)
    y = (nodes + 1) / 2  # t = y^6 resolves the cusp
    legendre = np.polynomial.legendre.legvander(1 - 2 * y**6, TERM_COUNT - 1)
    steps = np.arange(_INTERVAL_COUNT + 1)
    x = np.exp(_LOG_X_MIN + _LOG_X_STEP * steps)[:, None]
    moments = (1 + x**2) * (_compute_convergence(x * y**3) * 3 * weights * y**5) @ legendre
    cubics = CubicSpline(steps, moments).c.transpose(1, 2, 0).copy()
    cubics[[0, -1], :, :2] = 0  # the end intervals extrapolate linearly
    cubics[[0, -1], :, 2] = np.diff(moments, axis=0)[[0, -1]]
    return np.asarray(cubics)


_TABLE = _tabulate_moments()  # (interval, term, cubic coefficient from the highest power)


@inline
def _find_interval(log_x: float) -> tuple[np.uint64, float]:
    position = (log_x - _LOG_X_MIN) / _LOG_X_STEP
    interval = int(min(position, len(_TABLE) - 1.0)) if position > 0 else 0
    return np.uint64(interval), position - interval


@inline
def _evaluate_moment(interval: np.uint64, term: int, t: float) -> tuple[float, float]:
    """Return a tabulated moment and its derivative with respect to log x."""
    k = np.uint64(term)
    a, b = _TABLE[interval, k, 0], _TABLE[interval, k, 1]
    c, d = _TABLE[interval, k, 2], _TABLE[interval, k, 3]
    linear = a * t + b
    quadratic = linear * t + c
    return quadratic * t + d, ((a * t + linear) * t + quadratic) / _LOG_X_STEP


@kernel
def mean_convergence(x: float) -> tuple[float, float]:
    """Return the unscaled mean convergence inside x scale radii, and its logarithmic slope."""
    interval, t = _find_interval(math.log(x))
    moment, slope = _evaluate_moment(interval, 0, t)
    return moment / (1 + x * x), slope / moment - 2 * x * x / (1 + x * x)


@jit_no_alloc
def interpolate_moments(term_count: int, scratch: Floats, slopes: bool) -> None:
    """From log x in scratch[2, 0], write moments to scratch[0] and `slopes` to scratch[1]."""
    for i in range(NARROW):
        interval, t = _find_interval(scratch[2, 0, i])
        for k in range(term_count):
            scratch[0, k, i], slope = _evaluate_moment(interval, k, t)
            if slopes:
                scratch[1, k, i] = slope


@inline
def evaluate_series(term_count: int, rows: Floats, zeta: Lanes) -> tuple[Lanes, Lanes]:
    """Return the power series in `zeta` whose coefficients are `rows`, and its derivative."""
    value = derivative = 0.0 * zeta
    for k in range(term_count - 1, -1, -1):
        derivative, value = derivative * zeta + value, value * zeta + load(rows[k], 0)
    return value, derivative

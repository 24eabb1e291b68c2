"""The summed surface brightness of softened Sersic profiles, and its gradient."""

import math

import numpy as np

from pymc_lensing.ops._numba import simd
from pymc_lensing.ops._numba.jit import Floats, inline, jit_internal, jit_no_alloc, kernel
from pymc_lensing.ops._numba.simd import REGISTER, WIDE, Lanes, accumulate, load_wide, store
from pymc_lensing.ops._numba.vector_math import abs_squared, apply_symmetric, exp, log, sum_rows
from pymc_lensing.ops.kernel_op import KernelOp

# The columns of `table`. Logarithms keep the widths of steep profiles within floating-point range.
LOG_PEAK, LOG_WIDTH, SLOPE, X, Y, E1, E2 = range(7)


@jit_internal
def _is_physical(table: Floats) -> bool:
    for row in table:
        is_finite = math.isfinite(row[LOG_WIDTH] + row[SLOPE] + row[X] + row[Y])
        has_valid_shape = row[SLOPE] > 0 and row[E1] ** 2 + row[E2] ** 2 < 1
        if not (is_finite and has_valid_shape and row[LOG_PEAK] < 300):
            return False
    return True


@jit_internal
def _soften_slopes(table: Floats, softening_radius: float) -> Floats:
    """Return each row's softened slope, and its derivatives with respect to SLOPE and LOG_WIDTH."""
    slopes = np.empty((len(table), 3))
    for j, row in enumerate(table):
        excess = max(row[SLOPE] - 2, 0.0)
        saturation = excess * softening_radius * math.exp(min(-row[LOG_WIDTH], 100.0))
        damping = 1 / math.hypot(1.0, saturation)
        slopes[j, 0] = min(row[SLOPE], 2.0) + excess * damping
        slopes[j, 1], slopes[j, 2] = damping**3, excess * (damping - damping**3)
    return slopes


@inline
def _render_row(row: Floats, slope: float, softening_radius: float, z: Lanes) -> tuple[Lanes, ...]:
    """At offset z, return z - eps conj(z), R^2, log(R / width), its power, and the brightness."""
    eps = complex(row[E1], row[E2])
    w = apply_symmetric(z, 1.0, -eps)
    r2 = abs_squared(w) * (1 / (1 - eps.real**2 - eps.imag**2))
    log_r = 0.25 * log(r2 * r2 + (softening_radius**4 + 1e-200)) - row[LOG_WIDTH]
    power = exp(simd.minimum(slope * log_r, 10.0))
    return w, r2, log_r, power, exp(row[LOG_PEAK] - power)


@jit_no_alloc
def _render_profiles(
    rays: Floats, table: Floats, slopes: Floats, softening_radius: float, out: Floats
) -> None:
    for start in range(0, len(out), WIDE):
        points = load_wide(rays, start)
        brightness = 0 * simd.real(points)  # propagates the NaN rays of an unphysical lens
        for j in range(len(table)):
            z = points - complex(table[j, X], table[j, Y])
            brightness += _render_row(table[j], slopes[j, 0], softening_radius, z)[4]
        store(out, start, brightness)


@kernel
def _sersic(rays: Floats, table: Floats, softening_radius: float) -> Floats:
    """Compute the summed surface brightness of elliptical Sersic profiles.

        I = sum over rows of peak exp(-(R / width)^slope),
        R = |z - eps conj z| / sqrt(1 - |eps|^2),

    with z the complex offset from the centre and eps = e1 + i e2. To prevent aliasing, R^4 becomes
    R^4 + softening_radius^4, and the part of a slope above 2 saturates at width / softening_radius,
    so the edge of a flat-topped profile is about one softening radius wide.

    Differentiable with respect to `rays` and `table`.

    Parameters
    ----------
    rays : tensor (2, n)
        x and y, in arcsec.
    table : tensor (m, 7)
        For each profile: ln(peak) with the peak in image units, ln(width) with the width in
        arcsec, the slope (1 / Sersic index), the centre's x and y in arcsec, e1 and e2.
    softening_radius : scalar
        In arcsec. Zero gives the exact profile.

    Returns
    -------
    tensor (n,)
        Surface brightness, in image units. All NaN if any row has slope <= 0, |eps| >= 1,
        ln(peak) >= 300, or a width, slope or centre that is not finite.
    """
    out = np.empty(rays.shape[1])
    if not _is_physical(table):
        return np.full(len(out), np.nan)
    _render_profiles(rays, table, _soften_slopes(table, softening_radius), softening_radius, out)
    return out


@jit_no_alloc
def _backpropagate_profiles(
    rays: Floats, table: Floats, slopes: Floats, softening_radius: float, cotangent: Floats,
    grad_rays: Floats, sums: Floats,
) -> None:  # fmt: skip
    """Write `grad_rays`, and add each row's gradient to `sums`, at constant softened slope."""
    for start in range(0, len(cotangent), WIDE):
        points, grad_out = load_wide(rays, start), load_wide(cotangent, start)
        grad_points = 0 * points
        for j in range(len(table)):
            row, slope = table[j], slopes[j, 0]
            z, eps = points - complex(row[X], row[Y]), complex(row[E1], row[E2])
            w, r2, log_r, power, brightness = _render_row(row, slope, softening_radius, z)
            weighted_power = grad_out * brightness * power
            r2_scale = 1 / (1 - eps.real**2 - eps.imag**2)
            radial = slope * r2_scale * weighted_power * r2
            radial /= r2 * r2 + (softening_radius**4 + 1e-200)
            grad_centre = apply_symmetric(radial * w, 1.0, -eps)
            grad_points -= grad_centre
            accumulate(sums[j], LOG_PEAK, grad_out * brightness)
            accumulate(sums[j], LOG_WIDTH, slope * weighted_power)
            accumulate(sums[j], SLOPE, -1 * weighted_power * log_r)
            accumulate(sums[j], X, grad_centre)
            accumulate(sums[j], E1, radial * w * z - radial * r2 * eps)
        store(grad_rays, start, grad_points)


@kernel
def _sersic_adjoint(
    rays: Floats, table: Floats, softening_radius: float, cotangent: Floats
) -> tuple[Floats, Floats]:
    grad_rays, sums = np.empty(rays.shape), np.zeros((*table.shape, REGISTER))
    valid_row_count = len(table) if _is_physical(table) else 0
    rows = table[:valid_row_count]
    slopes = _soften_slopes(rows, softening_radius)
    _backpropagate_profiles(rays, rows, slopes, softening_radius, cotangent, grad_rays, sums)
    grad_table = sum_rows(sums.reshape(-1, REGISTER)).reshape(table.shape)
    for j in range(len(rows)):
        grad_table[j, LOG_WIDTH] += slopes[j, 2] * grad_table[j, SLOPE]
        grad_table[j, SLOPE] *= slopes[j, 1]
    return grad_rays, grad_table


sersic = KernelOp(_sersic, "(2,n),(m,7),()->(n)", _sersic_adjoint, wrt=2)

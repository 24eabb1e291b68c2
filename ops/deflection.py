"""Deflections of elliptical mass profiles and shear, and ray tracing through their sum.

With z the offset from the centre, eps = e1 + i e2 and c = sqrt(1 - |eps|^2), the point
w = (z - eps conj z) / c has the elliptical radius as its modulus. Its direction is d = w / |w|, or
with a core w / (sqrt(|w|^2 + core^2) + core). Every profile deflects by

    alpha = scale f(|w|) d S(zeta),    zeta = -conj(eps) d^2,

where S is a power series that converges like |eps|^k, and the radial factor f of an isothermal lens
is 1. For the power law this is the series of Tessore and Metcalf (2015), with no singular angle.

One pass over the rays adds the deflection of one `Profile`, whose `scale` includes the sign. Its
`series` holds the coefficients of S and of dS / d slope. Those of an NFW profile depend on the
radius, so only their count is used, and their values are interpolated into `scratch`.

The first pass also adds the `Linear` term, keep z + shear conj(z). If the table has no elliptical
profile, the kind of that pass is SHEAR.
"""

import math
from collections import namedtuple

import numpy as np

from pymc_lensing.ops import nfw_table
from pymc_lensing.ops._numba import simd
from pymc_lensing.ops._numba.jit import Floats, Ints, inline, jit_internal, kernel
from pymc_lensing.ops._numba.simd import NARROW, Lanes, accumulate, conj, load, real, store
from pymc_lensing.ops._numba.vector_math import abs_squared, apply_symmetric, exp, log, sum_rows
from pymc_lensing.ops.kernel_op import KernelOp

ABSENT, SHEAR, ISOTHERMAL, POWER_LAW, NFW = range(-1, 4)
_CORED = 4  # the kind of a Profile for an isothermal row with a core
RADIUS, E1, E2, X, Y, SHAPE = range(6)  # the columns of `table`
MIN_AXIS_RATIO = 0.05
_MAX_ELLIPTICITY = (1 - MIN_AXIS_RATIO) / (1 + MIN_AXIS_RATIO) + 1e-12

Profile = namedtuple("Profile", "row kind radius eps c centre shape scale series scratch")
Linear = namedtuple("Linear", "keep shear has_shear")
# The row indices of the adjoint's sums over rays. A complex sum occupies two rows.
_VALUE, _ANGULAR, _GRAD_W, _GRAD_W_Z, _GRAD_SHEAR, _GRAD_SHAPE = range(0, 12, 2)


@jit_internal
def _is_physical(kind: int, row: Floats) -> bool:
    is_finite = math.isfinite(row[RADIUS] + row[E1] + row[E2] + row[X] + row[Y] + row[SHAPE])
    if kind in (ABSENT, SHEAR):
        return is_finite or kind == ABSENT
    if kind == POWER_LAW:
        has_valid_shape = 1 < row[SHAPE] < 3
    else:
        has_valid_shape = row[SHAPE] > 0 if kind == NFW else row[SHAPE] >= 0
    has_valid_ellipticity = math.hypot(row[E1], row[E2]) <= _MAX_ELLIPTICITY
    return is_finite and has_valid_shape and has_valid_ellipticity and row[RADIUS] > 0


@jit_internal
def _build_series(kind: int, e: float, shape: float) -> Floats:
    """Return the coefficients of S and dS / d slope, for ellipticity e and enclosed mass ~ R^p."""
    p = 3 - shape if kind == POWER_LAW else 1.0
    term_count, remainder = 1, e / (1 - e) * (2 - p) / (2 + p)
    while remainder > 2e-9 or term_count < 3:
        term_count += 1
        remainder *= e * (2 * term_count - p) / (2 * term_count + p)
    if kind == NFW:
        term_count = min(int(math.log(1e-6) / math.log(max(e, 1e-6))) + 2, nfw_table.TERM_COUNT)
    series = np.zeros((2, term_count))
    series[0, 0] = 1
    for k in range(1, term_count):
        ratio = (2 * k - p) / (2 * k + p)
        series[0, k] = ratio * series[0, k - 1]
        series[1, k] = ratio * series[1, k - 1] + 4 * k / (2 * k + p) ** 2 * series[0, k - 1]
    return series


@jit_internal
def _build_profiles(
    table: Floats, kinds: Ints, keep: float, sign: float, min_ellipticity: float
) -> tuple[Linear, list[Profile]]:
    """Return the linear term and a profile for each pass, or no profile if a row is unphysical."""
    shear, scratch = 0j, np.empty((3, nfw_table.TERM_COUNT, NARROW))
    profiles = [Profile(-1, SHEAR, 0.0, 0j, 1.0, 0j, 0.0, 0.0, scratch[0], scratch)]
    for j, kind in enumerate(kinds):
        radius, e1, e2, x, y, shape = table[j]
        if not _is_physical(kind, table[j]):
            return Linear(keep, shear, False), profiles[:0]
        if kind == SHEAR:
            shear += sign * complex(e1, e2)
        elif kind != ABSENT:
            eps = complex(e1, e2) if math.hypot(e1, e2) > min_ellipticity else min_ellipticity + 0j
            c, series = math.sqrt(1 - abs(eps) ** 2), _build_series(kind, abs(eps), shape)
            size = 1 / nfw_table.mean_convergence(radius / shape)[0] if kind == NFW else radius
            centre, scale = complex(x, y), sign * c * size
            pass_kind = _CORED if kind == ISOTHERMAL and shape > 0 else kind
            profile = Profile(j, pass_kind, radius, eps, c, centre, shape, scale, series, scratch)
            profiles.append(profile)
    return Linear(keep, shear, SHEAR in kinds), profiles[1:] if len(profiles) > 1 else profiles


@inline
def _sum_series(series: Floats, zeta: Lanes, norm: Lanes) -> Lanes:
    """Apply Goertzel's recurrence, which for real coefficients costs half as much as Horner's."""
    trace = real(zeta) + real(zeta)
    previous = series[-2] + trace * series[-1]
    current = series[-3] - norm * series[-1] + trace * previous
    for k in range(len(series) - 4, -1, -1):
        current, previous = series[np.uint64(k)] - norm * previous + trace * current, current
    return current - previous * conj(zeta)


@inline
def _compute_factors(kind: int, profile: Profile, z: Lanes, derivatives: bool) -> tuple[Lanes, ...]:
    """At offset z, return d, zeta, S and f, and then the intermediate values for the adjoint."""
    w = apply_symmetric(z, 1 / profile.c, profile.eps * (-1 / profile.c))
    core = profile.shape if kind == _CORED else 0.0
    v_squared = abs_squared(w) + (core**2 + (1e-14 * profile.radius) ** 2)
    v, inverse_squared = simd.sqrt(v_squared), 1 / v_squared
    inverse = v * inverse_squared  # with no core, zeta does not depend on the square root
    if kind == _CORED:
        inverse = 1 / (v + core)
        inverse_squared = inverse * inverse
    d, zeta = w * inverse, w * w * -profile.eps.conjugate() * inverse_squared
    f = log_ratio = v  # placeholders of the right type, for the kinds that do not use them
    if kind == NFW:
        store(profile.scratch[2, 0], 0, log(v * (1 / profile.shape)))
        nfw_table.interpolate_moments(profile.series.shape[1], profile.scratch, derivatives)
        s = nfw_table.evaluate_series(profile.series.shape[1], profile.scratch[0], zeta)[0]
        f = v / (1 + v * v * profile.shape**-2)
    elif kind == _CORED:
        s = _sum_series(profile.series[0], zeta, abs_squared(zeta))
    else:
        s = _sum_series(profile.series[0], zeta, 1 - profile.c**2)
    if kind == POWER_LAW:
        log_ratio = log(profile.radius * inverse)
        f = exp((profile.shape - 2) * log_ratio)
    # A ray on a singular centre has zero deflection and zero gradient.
    return d, zeta, s, f, v, simd.minimum(inverse, 1e200 * (abs_squared(w) + core)), log_ratio


@inline
def _add_deflection(
    kind: int, profile: Profile, linear: Linear, is_first: bool, x: Floats, y: Floats, out: Floats
) -> None:
    for start in range(0, len(x), NARROW):
        points = simd.make_complex(load(x, start), load(y, start))
        total = apply_symmetric(points, linear.keep, linear.shear) if is_first else load(out, start)
        if kind != SHEAR:
            d, _, s, f, _, _, _ = _compute_factors(kind, profile, points - profile.centre, False)
            total += profile.scale * (f * d if kind in (POWER_LAW, NFW) else d) * s
        store(out, start, total)


@kernel
def _shoot(x: Floats, y: Floats, table: Floats, kinds: Ints, keep: float, sign: float) -> Floats:
    """Trace rays through a sum of mass profiles.

        out = keep theta + sign sum over rows of alpha(theta),    theta = (x, y).

    So (keep, sign) = (1, -1) is the lens equation, and (0, 1) is the deflection. The docstring of
    `ops.deflection` gives alpha. Differentiable with respect to `x`, `y` and `table`.

    Parameters
    ----------
    x, y : tensor (n,)
        Image-plane coordinates, in arcsec.
    table : tensor (m, 6)
        For each profile: the Einstein radius in arcsec, e1, e2, the centre's x and y in arcsec,
        and a shape parameter. That is the core radius in arcsec (ISOTHERMAL, at least 0), the
        three-dimensional density slope (POWER_LAW, between 1 and 3) or the scale radius in arcsec
        (NFW, positive). SHEAR uses only e1 and e2, as its two components about the origin.
    kinds : integer tensor (m,)
        For each row, SHEAR, ISOTHERMAL, POWER_LAW or NFW from `ops.deflection`, or ABSENT to
        ignore the row.
    keep, sign : scalar
        The dimensionless coefficients of the position and of the deflection.

    Returns
    -------
    tensor (2, n)
        x and y, in arcsec. All NaN if a row is not finite, or has an Einstein radius <= 0, an axis
        ratio below MIN_AXIS_RATIO or a shape parameter out of range.
    """
    out = np.empty((2, len(x)))
    linear, profiles = _build_profiles(table, kinds, keep, sign, 0.0)
    for i, profile in enumerate(profiles):
        if profile.kind == ISOTHERMAL:  # a constant specialises the loop for the commonest kind
            _add_deflection(ISOTHERMAL, profile, linear, i == 0, x, y, out)
        else:
            _add_deflection(profile.kind, profile, linear, i == 0, x, y, out)
    return out if profiles else np.full(out.shape, np.nan)


@inline
def _backpropagate_lanes(
    kind: int, profile: Profile, z: Lanes, cotangent: Lanes, sums: Floats
) -> Lanes:
    """Return the gradient for w, divided by `profile.scale`, and add the row's terms to `sums`."""
    d, zeta, s, f, v, inverse, log_ratio = _compute_factors(kind, profile, z, True)
    shape, term_count, scratch = profile.shape, profile.series.shape[1], profile.scratch
    weight = f * conj(cotangent) if kind in (POWER_LAW, NFW) else conj(cotangent)
    value = weight * d * s
    accumulate(sums, _VALUE, value)
    # grad_d = weight (S + 2 zeta S'). A differential equation gives S' for every kind but NFW.
    if kind == NFW:
        derivative = nfw_table.evaluate_series(term_count, scratch[0], zeta)[1]
        grad_d = weight * (s + 2 * zeta * derivative)
    else:
        grad_d = weight * conj(1 - zeta) / abs_squared(1 - zeta)
    if kind == POWER_LAW:
        grad_d *= 3 - shape + (shape - 2) * (1 + zeta) * s
    angular = grad_d * d
    accumulate(sums, _ANGULAR, angular)
    if kind == NFW:  # here grad_shape is with respect to log(|w| / scale radius)
        derivative = nfw_table.evaluate_series(term_count, scratch[1], zeta)[0]
        grad_shape = real(weight * d * derivative) - 2 * real(value) * f * v * shape**-2
        radial = (grad_shape + real(value - angular)) * inverse
    elif kind == POWER_LAW:
        derivative = _sum_series(profile.series[1], zeta, 1 - profile.c**2)
        grad_shape = real(weight * d * derivative) + real(value) * log_ratio
        radial = ((2 - shape) * real(value) - real(angular)) * inverse
    else:
        grad_shape = radial = real(angular) * (-1 / v if kind == _CORED else -1 * inverse)
    grad_w = inverse * conj(grad_d) + radial * d
    accumulate(sums, _GRAD_W, grad_w)
    accumulate(sums, _GRAD_W_Z, grad_w * z)
    accumulate(sums, _GRAD_SHAPE, grad_shape)
    return grad_w


@inline
def _backpropagate_pass(
    kind: int, profile: Profile, linear: Linear, is_first: bool, x: Floats, y: Floats,
    cotangent: Floats, out: Floats, sums: Floats,
) -> None:  # fmt: skip
    keep, shear, scale, c = linear.keep, linear.shear, profile.scale, profile.c
    for start in range(0, len(x), NARROW):
        points = simd.make_complex(load(x, start), load(y, start))
        grad_w = grad_out = load(cotangent, start)
        if is_first and linear.has_shear:
            accumulate(sums, _GRAD_SHEAR, grad_out * points)
        if kind != SHEAR:
            grad_w = _backpropagate_lanes(kind, profile, points - profile.centre, grad_out, sums)
        if out.size:
            total = apply_symmetric(grad_out, keep, shear) if is_first else load(out, start)
            store(out, start, total + apply_symmetric(grad_w, scale / c, -scale / c * profile.eps))


@jit_internal
def _compute_row_gradient(profile: Profile, sums: Floats) -> tuple[float, ...]:
    """Return the gradient for the profile's row of the table, divided by `profile.scale`."""
    complex_sums = [complex(sums[i], sums[i + 1]) for i in range(0, _GRAD_SHEAR, 2)]
    value, angular, grad_w, grad_w_z = complex_sums
    eps, c, shape, grad_shape = profile.eps, profile.c, profile.shape, sums[_GRAD_SHAPE]
    if profile.kind == NFW:
        grad_log_radius = -value.real * nfw_table.mean_convergence(profile.radius / shape)[1]
        grad_log_size, grad_shape = -grad_shape, -(grad_log_radius + grad_shape) / shape
    elif profile.kind == POWER_LAW:
        grad_log_size = grad_log_radius = value.real * (shape - 1)
    else:
        grad_log_radius, grad_log_size = value.real, value.real + shape * grad_shape
    # A change of c is equivalent to a rescaling of all the profile's lengths.
    grad_eps = (angular - value) / (2 * eps.conjugate()) - grad_w_z / c - grad_log_size * eps / c**2
    grad_centre = (eps * grad_w.conjugate() - grad_w) / c
    grad_radius = grad_log_radius / profile.radius
    return grad_radius, grad_eps.real, grad_eps.imag, grad_centre.real, grad_centre.imag, grad_shape


@jit_internal
def _backpropagate_table(
    x: Floats, y: Floats, table: Floats, kinds: Ints, keep: float, sign: float, cotangent: Floats,
    out: Floats,
) -> Floats:  # fmt: skip
    """Return the gradient for `table`, and write that for (x, y) to `out` unless it is empty.

    The gradient divides by the ellipticity, so a circular profile gets an ellipticity of 1e-8.
    """
    grad_table = np.zeros(table.shape)
    linear, profiles = _build_profiles(table, kinds, keep, sign, 1e-8)
    for i, profile in enumerate(profiles):
        sums = np.zeros((_GRAD_SHAPE + 1, simd.REGISTER))
        if profile.kind == ISOTHERMAL:
            _backpropagate_pass(ISOTHERMAL, profile, linear, i == 0, x, y, cotangent, out, sums)
        else:
            _backpropagate_pass(profile.kind, profile, linear, i == 0, x, y, cotangent, out, sums)
        totals = sum_rows(sums)
        for j, kind in enumerate(kinds):
            if kind == SHEAR:
                grad_table[j, E1] += sign * totals[_GRAD_SHEAR]
                grad_table[j, E2] += sign * totals[_GRAD_SHEAR + 1]
            elif j == profile.row:
                for column, value in enumerate(_compute_row_gradient(profile, totals)):
                    grad_table[j, column] = profile.scale * value
    return grad_table


@kernel
def _shoot_adjoint(
    x: Floats, y: Floats, table: Floats, kinds: Ints, keep: float, sign: float, cotangent: Floats
) -> tuple[Floats, Floats, Floats]:
    out = np.zeros((2, len(x)))
    return out[0], out[1], _backpropagate_table(x, y, table, kinds, keep, sign, cotangent, out)


@kernel
def _shoot_table_adjoint(
    x: Floats, y: Floats, table: Floats, kinds: Ints, keep: float, sign: float, cotangent: Floats
) -> Floats:
    return _backpropagate_table(x, y, table, kinds, keep, sign, cotangent, np.empty((2, 0)))


shoot = KernelOp(_shoot, "(n),(n),(m,6),i(m),(),()->(2,n)", _shoot_adjoint, wrt=3)
assert shoot.adjoint
shoot.adjoint.add_single_output_kernel(2, _shoot_table_adjoint)

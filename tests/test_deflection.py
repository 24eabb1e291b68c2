from collections.abc import Callable

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import pymc_lensing as pl
from pymc_lensing import ops
from pymc_lensing.ops import deflection
from pymc_lensing.tensors import evaluate_fixed

type Convergence = Callable[[float], float]

EINSTEIN_RADIUS = 1.7


def compute_nfw_convergence(x: float) -> float:
    if abs(x - 1) < 1e-5:
        return 1 / 3 - 0.4 * (x - 1)
    angle = np.arccos(1 / x) if x > 1 else np.arccosh(1 / x)
    return (1 - angle / np.sqrt(abs(x * x - 1))) / (x * x - 1)


def build_nfw_convergence(scale: float) -> Convergence:
    mean = (
        2
        * integrate.quad(lambda r: r * compute_nfw_convergence(r / scale), 0, EINSTEIN_RADIUS)[0]
        / EINSTEIN_RADIUS**2
    )
    return lambda r: compute_nfw_convergence(r / scale) / mean


PROFILES = [
    (pl.SIE, {}, lambda r: EINSTEIN_RADIUS / (2 * r), 1e-8),
    (pl.NIE, {"core": 0.3}, lambda r: EINSTEIN_RADIUS / (2 * np.hypot(r, 0.3)), 1e-8),
    (pl.PowerLaw, {"slope": 1.3}, lambda r: 0.85 * (EINSTEIN_RADIUS / r) ** 0.3, 1e-8),
    (pl.PowerLaw, {"slope": 2.0}, lambda r: EINSTEIN_RADIUS / (2 * r), 1e-8),
    (pl.PowerLaw, {"slope": 2.7}, lambda r: 0.15 * (EINSTEIN_RADIUS / r) ** 1.7, 1e-8),
    (pl.NFW, {"scale_radius": 2.0}, build_nfw_convergence(2.0), 1e-5),
    (pl.NFW, {"scale_radius": 45.0}, build_nfw_convergence(45.0), 1e-5),
]


def integrate_deflection(convergence: Convergence, q: float, x: float, y: float) -> complex:
    """Evaluate Keeton's (2001) integrals in the principal frame. u = t^10 resolves the cusp."""

    def integrand(t, n):
        u = t**10
        axis_factor = 1 - (1 - q * q) * u
        radius = np.sqrt(q * u * (x * x + y * y / axis_factor))
        return 10 * t**9 * convergence(radius) / axis_factor ** (n + 0.5)

    j0, j1 = (integrate.quad(integrand, 0, 1, (n,), epsabs=1e-11, epsrel=1e-11)[0] for n in (0, 1))
    return q * x * j0 + 1j * q * y * j1


@pytest.mark.parametrize("q", [0.2, 0.5, 0.9, 1.0])
@pytest.mark.parametrize(("family", "shape", "convergence", "tolerance"), PROFILES)
def test_deflection_equals_the_integral_of_the_convergence(
    family, shape, convergence, tolerance, q
):
    offsets = np.array([2.0, 0.1j, 0.3 + 1.1j, -2.5 - 0.7j, 9 - 6j, 2j * np.sqrt(q)])
    rotation, centre = np.exp(1j * np.radians(115)), 0.2 - 0.1j
    positions = centre + rotation * offsets
    lens = family("lens", EINSTEIN_RADIUS, x=0.2, y=-0.1, axis_ratio=q, angle=115, **shape)
    alpha_x, alpha_y = map(evaluate_fixed, lens.deflection(positions.real, positions.imag))
    expected = rotation * np.array(
        [integrate_deflection(convergence, q, z.real, z.imag) for z in offsets]
    )
    assert np.abs(alpha_x + 1j * alpha_y - expected).max() < tolerance * EINSTEIN_RADIUS


def test_deflections_add_and_have_the_broadcast_shape_of_the_positions():
    x, y = np.linspace(-1, 2, 4), np.linspace(-1, 1, 3)[:, None] + 0.1
    lens = pl.SIE("lens", 1.5, 0, 0, 0, 0) + pl.Shear("shear", 0.05, -0.02)
    alpha_x, alpha_y = (component.eval() for component in lens.deflection(x, y))
    np.testing.assert_allclose(alpha_x, 1.5 * x / np.hypot(x, y) + 0.05 * x - 0.02 * y)
    np.testing.assert_allclose(alpha_y, 1.5 * y / np.hypot(x, y) - 0.02 * x - 0.05 * y)


KINDS_AND_SHAPES = st.sampled_from(
    [(deflection.ISOTHERMAL, 0.0), (deflection.POWER_LAW, 2.3), (deflection.NFW, 4.0)]
)


@given(KINDS_AND_SHAPES, st.floats(0, 0.66), st.floats(0, 6.3), st.floats(-3, 3))
def test_deflection_is_equivariant_under_rotation_and_scaling(row, e, angle, log_scale):
    kind, shape = row
    z = np.array([1 + 0.3j, -0.2 + 2j])

    def compute_deflection(factor):
        eps, size = e * (factor / abs(factor)) ** 2, abs(factor)
        table = [[size, eps.real, eps.imag, 0, 0, shape * (size if kind == deflection.NFW else 1)]]
        points = z * factor
        return [1, 1j] @ ops.shoot.evaluate(points.real, points.imag, table, [kind], 0, 1)

    factor = 10**log_scale * np.exp(1j * angle)
    np.testing.assert_allclose(
        compute_deflection(factor), factor * compute_deflection(1 + 0j), rtol=1e-5
    )


@given(KINDS_AND_SHAPES, st.floats(-0.4, 0.4))
def test_deflection_is_zero_and_gradients_are_bounded_at_the_centre(row, e1):
    inputs = [0.5], [0.25], [[1.0, e1, 0, 0.5, 0.25, row[1]]], [row[0]], 0, 1
    np.testing.assert_array_equal(ops.shoot.evaluate(*inputs), 0)
    for gradient in ops.shoot.adjoint.evaluate(*inputs, np.ones((2, 1))):
        assert np.abs(gradient).max() < 1e3


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"slope": 3.2}, "lens::slope must lie between 1 and 3"),
        ({"einstein_radius": -1}, "lens::einstein_radius must lie"),
        ({"axis_ratio": 0.5, "angle": 0}, "but not both"),
        ({"x": [0, 1]}, "must be a scalar"),
        ({"y": None}, "lens::y has no value"),
    ],
)
def test_errors_name_the_invalid_parameter(parameters, message):
    valid_parameters = {"einstein_radius": 1, "e1": 0, "e2": 0, "x": 0, "y": 0, "slope": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        pl.PowerLaw("lens", **valid_parameters | parameters)

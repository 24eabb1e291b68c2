"""One test battery for every Op, then a comparison of each with an independent calculation."""

import pickle
import pydoc
import subprocess
import sys
from collections.abc import Iterator
from inspect import signature
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.gradient import verify_grad
from scipy import linalg, signal, sparse, stats
from scipy.interpolate import LinearNDInterpolator

import pymc_lensing as pl
from pymc_lensing import ops
from pymc_lensing.data.footprint import Footprint
from pymc_lensing.models.pixels.mesh import Mesh
from pymc_lensing.ops._numba import simd, vector_math
from pymc_lensing.ops._numba.jit import Floats, kernel
from pymc_lensing.ops.deflection import ABSENT, ISOTHERMAL, NFW, POWER_LAW, SHEAR
from pymc_lensing.ops.kernel_op import DensityOp, KernelOp

type Inputs = dict[str, Any]

RNG = np.random.default_rng(0)


def build_asymmetric_psf(height: int, width: int) -> Floats:
    psf = np.random.default_rng(1).uniform(-0.05, 0.4, (height, width))
    psf[height // 2, width // 2] = 1
    return psf


def build_footprint(
    psf_shape: tuple[int, int] = (3, 5), shape: tuple[int, int] = (19, 22), oversample: int = 2
) -> Footprint:
    rng = np.random.default_rng(2)
    image, noise = rng.normal(0.02, 0.03, shape), rng.uniform(0.01, 0.03, shape)
    psf = build_asymmetric_psf(*psf_shape)
    return Footprint(pl.Imaging(image, noise, psf, 0.15, mask=rng.random(shape) < 0.8), oversample)


def build_matrix(smoothness: Any) -> Any:
    lower = sparse.coo_array((smoothness.entries, smoothness.entry_indices))
    return lower + sparse.tril(lower, -1).T


def build_evidence_inputs(
    footprint: Footprint, mesh: Mesh, smoothness: Any, template_count: int = 2
) -> Inputs:
    """Return the inputs of `log_evidence`, in order."""
    rays = ops.shoot.evaluate(*footprint.rays, [[0.9, 0.1, 0.05, 0, 0.1, 0]], [ISOTHERMAL], 1, -1)
    templates = np.random.default_rng(3).uniform(0, 0.02, (template_count, len(footprint.values)))
    return {
        "rays": 3 * rays,
        "data": footprint.values,
        "weight": 700.0,
        "noise_scale": 1.3,
        "entries": smoothness.entries,
        "log_determinant": smoothness.log_determinant,
        "sigma": footprint.sigma,
        "templates": templates,
        "ray_indices": footprint.ray_indices,
        "tiles": footprint.tiles,
        "psf": footprint.data.psf,
        "per_pixel": footprint.per_pixel,
        "affine": mesh.affine,
        "neighbours": mesh.neighbours,
        "corners": mesh.corners,
        "entry_indices": smoothness.entry_indices,
    }


def select_normal_equations_inputs(inputs: Inputs) -> list[Any]:
    names = "rays data sigma templates ray_indices tiles psf per_pixel affine neighbours corners"
    return [inputs[name] for name in names.split()]


def select_prior_inputs(inputs: Inputs) -> list[Any]:
    return [inputs[name] for name in ("weight", "entries", "entry_indices", "log_determinant")]


def build_blur_inputs(footprint: Footprint) -> list[Any]:
    brightness = RNG.normal(size=footprint.rays.shape[1])
    return [
        brightness,
        footprint.ray_indices,
        footprint.pixels,
        footprint.data.psf,
        footprint.per_pixel,
    ]


def convolve_with_scipy(footprint: Footprint, brightness: Floats) -> Floats:
    means = brightness.reshape(-1, footprint.per_pixel).mean(axis=1)
    image = np.append(means, 0)[footprint.ray_indices]
    return signal.convolve2d(image, footprint.data.psf, "valid")[*footprint.pixels]


def build_dense_mapping(mesh: Mesh, rays: Floats) -> Floats:
    """Return the interpolation weight of each node at each ray, by testing every triangle.

    SciPy's interpolator would choose other diagonals where the nodes lie on a lattice.
    """
    homogeneous_rays = np.vstack([rays, np.ones(rays.shape[1])])
    mapping = np.zeros((rays.shape[1], len(mesh.points)))
    for triangle in mesh.triangles:
        vertices = np.vstack([mesh.points[triangle].T, np.ones(3)])
        weights = np.linalg.solve(vertices, homogeneous_rays).T
        is_inside = (weights >= -1e-12).all(axis=1)
        mapping[np.ix_(is_inside, triangle)] = weights[is_inside]
    return mapping[:, : len(mesh)]


def generate_cases() -> Iterator[Any]:
    """Yield each Op, its inputs, and the number of leading inputs that are differentiable."""
    points = RNG.normal(size=(2, 7))
    profiles = {
        "shear": (SHEAR, 0),
        "nie": (ISOTHERMAL, 0.2),
        "power_law": (POWER_LAW, 2.0),
        "nfw": (NFW, 1.5),
    }
    for name, (kind, shape) in profiles.items():
        for label, e1, e2 in [("circular", 0, 0), ("elliptical", -0.4, 0.53)]:
            table = np.array([[1.2, e1, e2, 0.1, -0.2, shape]])
            yield pytest.param(ops.shoot, [*points, table, [kind], 1, -1], 3, id=f"{name}-{label}")
    yield pytest.param(ops.standardise, [points, RNG.dirichlet(np.ones(7))], 1, id="standardise")
    footprint, mesh = build_footprint(shape=(6, 9)), Mesh.build_regular(16, 2.0)
    yield pytest.param(ops.blur, build_blur_inputs(footprint), 1, id="blur")
    blobs = np.array([[0.3, -0.4, 1.4, 0.1, 0.2, 0, 0], [4, -9, 0.15, *points[:, 0], 0.5, -0.4]])
    blobs = np.vstack([blobs, [0.1, 0.2, 6.0, -0.1, 0.3, 0.1, 0.2]])
    yield pytest.param(ops.sersic, [points, blobs, 0.3], 2, id="sersic")
    yield pytest.param(ops.noise_density, [*points, 0.4, 0.7, RNG.random(7)], 4, id="noise_density")
    inputs = build_evidence_inputs(footprint, mesh, mesh.build_smoothness(1))
    yield pytest.param(ops.log_evidence, list(inputs.values()), 6, id="log_evidence")
    arrays = [RNG.normal(size=len(mesh)), points, mesh.affine, mesh.neighbours, mesh.corners]
    yield pytest.param(ops.interpolate, arrays, 0, id="interpolate")
    arrays = select_normal_equations_inputs(inputs)
    yield pytest.param(ops.normal_equations, arrays, 0, id="normal_equations")
    design = RNG.normal(size=(30, len(mesh) + 2))
    arrays = [np.tril(design.T @ design), design[0], *select_prior_inputs(inputs)]
    yield pytest.param(ops.source_posterior, arrays, 0, id="source_posterior")


CASES = list(generate_cases())


def test_the_battery_includes_every_op():
    assert {case.values[0] for case in CASES} == {getattr(ops, name) for name in ops.__all__}


@pytest.mark.filterwarnings("error")  # numba warns when it falls back to object mode
@pytest.mark.parametrize(("op", "inputs", "differentiable_count"), CASES)
def test_op_wrappers_shapes_gradients_and_pickling(op, inputs, differentiable_count):
    """Both modes call one kernel, so their agreement tests only the wrappers around it."""
    variable_count = max(differentiable_count, 1)
    values = [np.array(value, float) for value in inputs[:variable_count]]
    constants = inputs[variable_count:]
    variables = [pt.as_tensor(value).type() for value in values]
    result = op(*variables, *(pytensor.shared(np.asarray(value)) for value in constants))
    outputs = result if isinstance(result, list) else [result]
    shapes = [output.shape for output in outputs]
    cost = (outputs[0] ** 2).sum()
    gradients = pt.grad(cost, variables) if differentiable_count else []
    compiled, interpreted = (
        pytensor.function(variables, [*outputs, *shapes, *gradients], mode=mode)(*values)
        for mode in ("NUMBA", "FAST_COMPILE")
    )
    for actual, expected in zip(compiled, interpreted, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10)
    for index in range(len(outputs)):
        assert tuple(compiled[len(outputs) + index]) == compiled[index].shape
    assert pickle.loads(pickle.dumps(op)) is op
    if differentiable_count:
        verify_grad(
            lambda *arguments: op(*arguments, *constants),
            values,
            rng=RNG,
            eps=1e-7,
            abs_tol=2e-4,
            rel_tol=2e-5,
            mode="FAST_COMPILE",
        )
    else:
        with pytest.raises(NotImplementedError, match="has no gradient"):
            pt.grad(cost, variables)


@pytest.mark.parametrize("name", ops.__all__)
def test_help_documents_every_input_of_the_op(name):
    op = getattr(ops, name)
    text = pydoc.render_doc(op, renderer=pydoc.plaintext)
    assert op.__doc__.splitlines()[0] in text
    assert "differentiable" in text.lower()
    _, sections = text.split("Parameters\n")
    parameters, _ = sections.split("Returns\n")
    for parameter in signature(op.kernel.py_func).parameters:
        assert parameter in parameters


def test_a_repeated_kernel_name_raises():
    def _blur(values: Floats) -> Floats:
        return values

    with pytest.raises(ValueError, match="an Op named 'blur' already exists"):
        KernelOp(kernel(_blur), "(n)->(n)")
    with pytest.raises(ValueError, match="an Op named 'blur' already exists"):
        DensityOp(kernel(_blur), kernel(_blur), "(n)", wrt=1)
    assert pickle.loads(pickle.dumps(ops.blur)) is ops.blur


def test_editing_a_sibling_module_invalidates_a_cached_kernel(tmp_path: Path):
    (tmp_path / "caller.py").write_text(
        "from callee import get_factor\n"
        "from pymc_lensing.ops._numba.jit import kernel\n"
        "@kernel\n"
        "def scale(x):\n"
        "    return get_factor() * x\n"
    )

    def run_kernel(factor: int) -> list[int]:
        """Return the result and the number of cache hits, from a new process."""
        (tmp_path / "callee.py").write_text(
            "from pymc_lensing.ops._numba.jit import jit_internal\n"
            "@jit_internal\n"
            "def get_factor():\n"
            f"    return {factor}\n"
        )
        script = "from caller import scale; print(scale(7), scale.stats.cache_hits.total())"
        command = [sys.executable, "-B", "-c", script]  # -B: bytecode could hide a rapid edit
        return [int(word) for word in subprocess.check_output(command, cwd=tmp_path).split()]

    assert run_kernel(2) == [14, 0]
    assert run_kernel(2) == [14, 1]
    assert run_kernel(3) == [21, 0]


def test_a_graph_without_gradients_does_not_compute_them():
    mesh = Mesh.build_regular(16, 2.0)
    rays, *constants = build_evidence_inputs(
        build_footprint(), mesh, mesh.build_smoothness(1)
    ).values()
    variable = pt.matrix()
    function = pytensor.function([variable], ops.log_evidence(variable, *constants))
    graph_ops = [node.op for node in function.maker.fgraph.apply_nodes]
    assert graph_ops == [ops.log_evidence.single_output_ops[0]]
    assert function(rays) == pytest.approx(ops.log_evidence.evaluate(rays, *constants)[0])


def test_constant_rays_use_the_table_adjoint_and_it_matches_finite_differences():
    points, table = RNG.normal(size=(2, 37)), pt.matrix()
    rows = np.array([[1.2, 0.1, -0.2, 0.1, 0, 0], [0, 0.03, 0.05, 0, 0, 0], [0.2, 0, 0, 1, 1, 2.2]])
    kinds = [ISOTHERMAL, SHEAR, POWER_LAW]
    rays = ops.shoot(*points, table, kinds, 1, -1)
    function = pytensor.function([table], pt.grad((rays * points).sum(), table))
    graph_ops = [node.op for node in function.maker.fgraph.apply_nodes]
    assert ops.shoot.adjoint.single_output_ops[2] in graph_ops

    def compute_cost(rows: Floats) -> float:
        return (ops.shoot.evaluate(*points, rows, kinds, 1, -1) * points).sum()

    steps = 1e-7 * np.eye(18).reshape(18, 3, 6)
    expected = [(compute_cost(rows + step) - compute_cost(rows)) / 1e-7 for step in steps]
    np.testing.assert_allclose(function(rows).ravel(), expected, rtol=1e-4, atol=1e-4)


def test_mismatched_shapes_raise():
    with pytest.raises(ValueError, match="requires shapes"):
        ops.standardise.evaluate(np.zeros((2, 5)), np.ones(4))


@numba.njit
def compute_exp_and_log(values: Floats) -> Floats:
    out = np.empty((2, len(values)))
    for start in range(0, len(values), simd.NARROW):
        exponentials = vector_math.exp(simd.load(values, start))
        simd.store(out, start, simd.make_complex(exponentials, vector_math.log(exponentials)))
    return out


@given(st.lists(st.floats(-190, 690), max_size=70))
def test_exp_and_log_match_numpy(values):
    exponentials, logarithms = compute_exp_and_log(np.array(values, float))
    np.testing.assert_allclose(exponentials, np.exp(values), rtol=1e-11)
    np.testing.assert_allclose(logarithms, values, atol=1e-11)


def test_shoot_matches_the_closed_form_for_an_sie_with_shear():
    """test_deflection.py compares every profile with quadrature."""
    x, y = np.random.default_rng(4).normal(size=(2, 37))
    q, einstein_radius = 0.6, 1.2
    table = [[einstein_radius, (1 - q) / (1 + q), 0, 0, 0, 0], [0, 0.03, 0.05, 0, 0, 0], [9] * 6]
    eccentricity = np.sqrt(1 - q**2)
    scale, radius = einstein_radius * np.sqrt(q) / eccentricity, np.hypot(q * x, y)
    alpha_x = scale * np.arctan(eccentricity * x / radius) + 0.03 * x + 0.05 * y
    alpha_y = scale * np.arctanh(eccentricity * y / radius) + 0.05 * x - 0.03 * y
    actual = ops.shoot.evaluate(x, y, table, [ISOTHERMAL, SHEAR, ABSENT], 1, -1)
    np.testing.assert_allclose(actual, [x - alpha_x, y - alpha_y], atol=1e-8)


def test_standardise_matches_numpy():
    rng = np.random.default_rng(5)
    rays, weights = rng.normal([[3], [-1]], [[2], [0.5]], (2, 37)), rng.dirichlet(np.ones(37))
    mean = np.average(rays, axis=1, weights=weights, keepdims=True)
    scale = np.sqrt(np.trace(np.cov(rays, aweights=weights, ddof=0)))
    actual = ops.standardise.evaluate(rays, weights)
    np.testing.assert_allclose(actual, (rays - mean) / scale, atol=1e-12)


@pytest.mark.parametrize("softening_radius", [0.0, 0.3])
def test_sersic_matches_numpy_in_the_principal_frame(softening_radius):
    x, y = np.random.default_rng(6).normal(size=(2, 101))
    profiles = [(1.3, 0.7, 0.5, 0.1, 0.2, 0.4, 0.6), (0.8, 1.2, 6.0, -0.3, 0.1, 0.7, 2.0)]
    table, expected = [], np.zeros(len(x))
    for peak, width, slope, centre_x, centre_y, q, angle in profiles:
        eps = (1 - q) / (1 + q) * np.exp(2j * angle)
        table.append([np.log(peak), np.log(width), slope, centre_x, centre_y, eps.real, eps.imag])
        offset = (x - centre_x + 1j * (y - centre_y)) * np.exp(-1j * angle)
        radius_squared = q * offset.real**2 + offset.imag**2 / q
        radius = (radius_squared**2 + softening_radius**4) ** 0.25
        if slope > 2:
            slope = 2 + ((slope - 2) ** -2 + (softening_radius / width) ** 2) ** -0.5
        expected += peak * np.exp(-((radius / width) ** slope))
    actual = ops.sersic.evaluate([x, y], table, softening_radius)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_noise_density_matches_scipy():
    rng = np.random.default_rng(7)
    model, data = rng.normal(size=(2, 37))
    sigma = rng.random(37)
    total_sigma = np.sqrt(sigma**2 + 0.4**2 + 0.7**2 * model.clip(0))
    expected = stats.norm.logpdf(data, model, total_sigma).sum()
    actual = ops.noise_density.evaluate(model, data, 0.4, 0.7, sigma)[0]
    assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("oversample", [1, 2, 3])
def test_blur_matches_scipy(oversample):
    footprint = build_footprint(oversample=oversample)
    inputs = build_blur_inputs(footprint)
    expected = convolve_with_scipy(footprint, inputs[0])
    np.testing.assert_allclose(ops.blur.evaluate(*inputs), expected, atol=1e-13)


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("psf_shape", [(1, 1), (3, 7), (9, 5)])
def test_a_point_source_reproduces_an_asymmetric_psf(psf_shape, separable):
    psf = build_asymmetric_psf(*psf_shape)
    if separable:
        psf = np.outer(psf[:, psf_shape[1] // 2], psf[psf_shape[0] // 2])
    height, width = psf_shape
    ray_indices = np.pad([[0]], [(height - 1,), (width - 1,)], constant_values=-1)
    pixels = np.indices(psf_shape).reshape(2, -1)
    actual = ops.blur.evaluate(np.ones(4), ray_indices, pixels, psf, 4)
    np.testing.assert_allclose(actual, psf.ravel(), atol=1e-14)

    footprint = Footprint(pl.Imaging(np.zeros((21, 31)), 1.0, psf, 0.2), 2)
    centred_psf = footprint.data.psf  # Imaging recentres and normalises the PSF
    in_central_pixel = (np.abs(footprint.rays) < 0.1).all(axis=0)
    image = footprint.unflatten(footprint.blur(in_central_pixel.astype(float)))
    padding = [((n - k) // 2,) * 2 for n, k in zip(image.shape, centred_psf.shape, strict=True)]
    np.testing.assert_allclose(image, np.pad(centred_psf, padding), atol=1e-14)


def test_interpolate_matches_scipy_inside_and_outside_the_mesh():
    rng = np.random.default_rng(8)
    mesh = Mesh(
        np.vstack([rng.uniform(-1.8, 1.8, (40, 2)), Mesh.build_regular(25, 2.0).points[25:]]), 40
    )
    values, rays = rng.normal(size=len(mesh)), rng.uniform(-2.5, 2.5, (2, 300))
    padded_values = np.pad(values, (0, len(mesh.points) - len(mesh)))
    expected = LinearNDInterpolator(mesh.points, padded_values, fill_value=0)(rays.T)
    assert 0 < np.count_nonzero(expected) < len(expected)
    actual = ops.interpolate.evaluate(values, rays, mesh.affine, mesh.neighbours, mesh.corners)
    np.testing.assert_allclose(actual, expected, atol=1e-11)


@pytest.fixture(
    scope="module",
    params=[(1, False, (3, 5)), (2, True, (7, 3)), (1, True, (13, 13))],
    ids=["regular", "adaptive-order-2", "adaptive-large-psf"],
)
def dense_problem(request: pytest.FixtureRequest) -> tuple[Inputs, Floats, Floats]:
    """The inputs of `log_evidence`, with an independent design matrix and prior precision."""
    order, adaptive, psf_shape = request.param
    rng = np.random.default_rng(9)
    if adaptive:
        mesh = Mesh.build_quadtree(70, 2.0, rng.normal(0, 0.5, (2, 500)), np.ones(500))
        smoothness = mesh.build_smoothness(order, rng.random(len(mesh)))
    else:
        mesh = Mesh.build_regular(100, 2.0)
        smoothness = mesh.build_smoothness(order)
    footprint = build_footprint(psf_shape)
    inputs = build_evidence_inputs(footprint, mesh, smoothness)
    mapping = build_dense_mapping(mesh, inputs["rays"])
    node_images = [convolve_with_scipy(footprint, column) for column in mapping.T]
    design = np.transpose([*node_images, *inputs["templates"]])
    precision = linalg.block_diag(inputs["weight"] * build_matrix(smoothness).toarray(), np.eye(2))
    return inputs, design, precision


def compute_data_covariance(design: Floats, precision: Floats, sigma: Floats) -> Floats:
    return design @ np.linalg.solve(precision, design.T) + np.diag(sigma**2)


def test_log_evidence_matches_a_dense_multivariate_normal(dense_problem):
    inputs, design, precision = dense_problem
    covariance = compute_data_covariance(design, precision, inputs["noise_scale"] * inputs["sigma"])
    expected = stats.multivariate_normal.logpdf(inputs["data"], cov=covariance)
    assert ops.log_evidence.evaluate(*inputs.values())[0] == pytest.approx(expected, abs=1e-7)


def test_the_prior_gradients_sum_to_the_dense_total_derivative(dense_problem):
    """The total derivative includes the dependence of log_determinant on the entries."""
    inputs, design, precision = dense_problem
    covariance = compute_data_covariance(design, precision, inputs["noise_scale"] * inputs["sigma"])
    weighted_data = np.linalg.solve(covariance, inputs["data"])
    grad_covariance = (np.outer(weighted_data, weighted_data) - np.linalg.inv(covariance)) / 2
    projector = np.linalg.solve(precision, design.T)
    grad_precision = -projector @ grad_covariance @ projector.T
    rows, columns = inputs["entry_indices"]
    jacobian = inputs["weight"] * np.where(rows == columns, 1, 2)

    *_, grad_entries, grad_log_determinant = ops.log_evidence.evaluate(*inputs.values())
    log_determinant_derivative = jacobian * np.linalg.inv(precision)[rows, columns]
    actual = grad_entries + grad_log_determinant * log_determinant_derivative
    np.testing.assert_allclose(actual, jacobian * grad_precision[rows, columns], atol=1e-9)


def test_normal_equations_match_the_dense_design_matrix(dense_problem):
    inputs, design, _ = dense_problem
    whitened_design = design / inputs["sigma"][:, None]
    whitened_data = inputs["data"] / inputs["sigma"]
    curvature, projection = ops.normal_equations.evaluate(*select_normal_equations_inputs(inputs))
    np.testing.assert_allclose(curvature, np.tril(whitened_design.T @ whitened_design), atol=1e-8)
    np.testing.assert_allclose(projection, whitened_design.T @ whitened_data, atol=1e-8)


def test_source_posterior_matches_dense_gaussian_conditioning(dense_problem):
    inputs, design, precision = dense_problem
    data, sigma = inputs["data"], inputs["sigma"]
    curvature = design.T @ (design / sigma[:, None] ** 2)
    log_evidence_ratio, factor, mean = ops.source_posterior.evaluate(
        np.tril(curvature), design.T @ (data / sigma**2), *select_prior_inputs(inputs)
    )
    covariance = compute_data_covariance(design, precision, sigma)
    log_evidence = stats.multivariate_normal.logpdf(data, cov=covariance)
    null_log_evidence = stats.norm.logpdf(data, 0, sigma).sum()
    expected_mean = np.linalg.solve(precision, design.T @ np.linalg.solve(covariance, data))
    assert log_evidence_ratio == pytest.approx(log_evidence - null_log_evidence, abs=1e-7)
    np.testing.assert_allclose(factor, np.linalg.cholesky(curvature + precision), atol=1e-8)
    np.testing.assert_allclose(mean, expected_mean, atol=1e-10)


@pytest.mark.parametrize("weight", [0.0, -1.0, np.inf, np.nan, 1e-300, 1e300])
def test_an_extreme_weight_is_rejected_or_gives_the_limiting_value(weight):
    footprint, mesh = build_footprint(), Mesh.build_regular(400, 2.0)
    inputs = build_evidence_inputs(footprint, mesh, mesh.build_smoothness(1), template_count=0)
    inputs["weight"] = weight
    value, *gradients = ops.log_evidence.evaluate(*inputs.values())
    if weight == 1e300:  # the prior fixes the source at zero
        expected = stats.norm.logpdf(footprint.values, 0, 1.3 * footprint.sigma).sum()
        assert value == pytest.approx(expected)
    else:
        assert value < -1e4
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("factor", [np.nan, -1e6])
def test_invalid_entries_are_rejected_with_zero_gradients(dense_problem, factor):
    inputs, _, _ = dense_problem
    invalid_inputs = inputs | {"entries": factor * inputs["entries"]}
    value, *gradients = ops.log_evidence.evaluate(*invalid_inputs.values())
    assert value == -np.inf
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("order", "integral"), [(1, np.pi), (2, 4 * np.pi)])
def test_smoothness_is_the_integral_of_the_squared_gradient_or_laplacian(order, integral):
    mesh = Mesh.build_regular(3600, 3.0)
    values = np.exp(-(mesh.nodes**2).sum(axis=1))
    assert values @ build_matrix(mesh.build_smoothness(order)) @ values == pytest.approx(
        integral, rel=0.1
    )


def test_the_quadtree_is_finest_where_the_ray_density_is_highest():
    rays = RNG.normal(0.7, 0.2, (2, 4000))
    mesh = Mesh.build_quadtree(200, 4.0, rays, np.ones(4000))
    assert 190 <= len(mesh) <= 200
    assert np.mean(np.hypot(*(mesh.nodes.T - 0.7)) < 0.6) > 0.6

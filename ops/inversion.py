"""The evidence of a pixelised source (Dye et al. 2008, equation 5) and its gradient.

The docstring of `log_evidence` defines A, d, F, c, P and s. C is (F + P)^-1, and r is d - A s.
"""

import math

import numpy as np

from pymc_lensing.ops import design_matrix
from pymc_lensing.ops._numba import lapack
from pymc_lensing.ops._numba.jit import Floats, Ints, jit_internal, jit_no_alloc, kernel
from pymc_lensing.ops._numba.simd import NARROW, REGISTER, accumulate, load
from pymc_lensing.ops._numba.vector_math import log, sum_rows
from pymc_lensing.ops.design_matrix import TILE_AREA, Block, DesignMatrix
from pymc_lensing.ops.kernel_op import DensityOp, KernelOp

type Prior = tuple[float, Floats, Ints, float]  # weight, entries, entry_indices, log_determinant


@jit_no_alloc
def _transfer_submatrix(submatrix: Floats, columns: Ints, matrix: Floats, extract: bool) -> None:
    """Add the lower triangle of `submatrix` to `matrix` at `columns`, or else `extract` it."""
    for i in range(len(submatrix)):
        submatrix_row, matrix_row = submatrix[i], matrix[columns[i]]
        for j in range(i + 1):
            if extract:
                submatrix_row[j] = matrix_row[np.uint64(columns[j])]
            else:
                matrix_row[np.uint64(columns[j])] += submatrix_row[j]


@jit_no_alloc
def _project_data(block: Block, row_count: int, data: Floats, sums: Floats) -> None:
    for row in range(row_count):
        for start in range(0, TILE_AREA, NARROW):
            accumulate(sums, block.columns[row], load(block.rows[row], start) * load(data, start))


@jit_internal
def _build_normal_equations(design: DesignMatrix, whitened_data: Floats) -> tuple[Floats, Floats]:
    """Return F, in its lower triangle, and c."""
    block, tile_data = design_matrix.allocate_block(design), np.empty(TILE_AREA)
    size = len(block.rows)
    curvature, scratch = np.zeros((size, size)), np.empty(size * size)
    projection = np.zeros((size, REGISTER))
    for tile in range(len(design.tiles)):
        row_count = design_matrix.build_block(design, tile, block)
        design_matrix.gather_tile(whitened_data, design.tiles[tile], tile_data)
        _project_data(block, row_count, tile_data, projection)
        if row_count == size:
            lapack.compute_gram(block.rows, curvature, True)
        elif row_count:
            submatrix = scratch[: row_count * row_count].reshape(row_count, row_count)
            lapack.compute_gram(block.rows[:row_count], submatrix, False)
            _transfer_submatrix(submatrix, block.columns, curvature, False)
    return curvature, sum_rows(projection)


@jit_internal
def _solve_source(matrix: Floats, projection: Floats, prior: Prior) -> tuple[float, Floats]:
    """Overwrite F in `matrix` with the Cholesky factor of F + P. Return ln(Z / Z_0) and s."""
    weight, entries, entry_indices, log_determinant = prior
    node_count = entry_indices.max() + 1
    for i in range(len(entries)):
        matrix[entry_indices[0, i], entry_indices[1, i]] += weight * entries[i]
    for i in range(node_count, len(matrix)):
        matrix[i, i] += 1
    if not lapack.factorise_cholesky(matrix):
        return -np.inf, np.zeros(len(matrix))
    source = lapack.solve_cholesky(matrix, projection)
    twice_log_ratio = log_determinant + node_count * math.log(weight)
    for i in range(len(source)):
        twice_log_ratio += projection[i] * source[i] - 2 * math.log(matrix[i, i])
    return (twice_log_ratio / 2 if math.isfinite(twice_log_ratio) else -np.inf), source


@jit_internal
def _compute_log_evidence(
    design: DesignMatrix, whitened_data: Floats, prior: Prior
) -> tuple[float, Floats, Floats]:
    """Return ln Z, the Cholesky factor of F + P, and s."""
    matrix, projection = _build_normal_equations(design, whitened_data)
    log_evidence_ratio, source = _solve_source(matrix, projection, prior)
    half_chi2 = log_normaliser = 0.0
    for i in range(len(whitened_data)):
        half_chi2 += whitened_data[i] ** 2 / 2
        log_normaliser += log(design.inverse_sigma[i]) - math.log(2 * math.pi) / 2
    if log_evidence_ratio <= half_chi2 + 1e-6:  # only rounding error can exceed an exact fit's
        return log_normaliser + log_evidence_ratio - half_chi2, matrix, source
    return -np.inf, matrix, source


@jit_internal
def _is_valid(rays: Floats, weight: float, noise_scale: float) -> bool:
    total = weight + noise_scale
    for coordinate in rays.reshape(-1):
        total += coordinate
    return math.isfinite(total) and weight > 0 and noise_scale > 0


@jit_no_alloc
def _backpropagate_tile(
    design: DesignMatrix, tile: int, block: Block, product: Floats, source: Floats,
    residual: Floats, sums: Floats,
) -> None:  # fmt: skip
    """Overwrite d in `residual` with r, and C A' in `product` with -d ln Z / dA, for one tile."""
    rows, columns, row_indices, inverse_sigma = block
    for row in range(len(product)):
        design_matrix.add_scaled(residual, rows[row], -source[columns[row]])
    for row in range(len(product)):
        design_matrix.add_scaled(product[row], residual, -source[columns[row]])
    design_matrix.whiten_rows(product, inverse_sigma)
    grad_block = Block(product, columns, row_indices, inverse_sigma)
    design_matrix.blur_tile(design, tile, grad_block, sums, True)


@jit_internal
def _backpropagate_tiles(
    design: DesignMatrix, whitened_data: Floats, covariance: Floats, source: Floats
) -> tuple[Floats, Floats]:
    """Return -d ln Z / d mapping.weights, from d ln Z / dA = r s' - A C, and the residuals r."""
    block, size = design_matrix.allocate_block(design), len(source)
    scratch, product = np.empty(size * size), np.empty((size, TILE_AREA))
    sums = np.zeros((design.mapping.starts[-1], REGISTER))
    residual, residuals = np.empty(TILE_AREA), np.empty(len(whitened_data))
    for tile in range(len(design.tiles)):
        row_count, submatrix = design_matrix.build_block(design, tile, block), covariance
        if row_count < size:
            submatrix = scratch[: row_count * row_count].reshape(row_count, row_count)
            _transfer_submatrix(submatrix, block.columns, covariance, True)
        if row_count:
            lapack.multiply_symmetric(submatrix, block.rows[:row_count], product)
        design_matrix.gather_tile(whitened_data, design.tiles[tile], residual)
        _backpropagate_tile(design, tile, block, product[:row_count], source, residual, sums)
        for i in range(TILE_AREA):
            if design.tiles[tile, i] >= 0:
                residuals[design.tiles[tile, i]] = residual[i]
    return sum_rows(sums), residuals


@kernel
def _normal_equations(
    rays: Floats, data: Floats, sigma: Floats, templates: Floats, ray_indices: Ints, tiles: Ints,
    psf: Floats, per_pixel: int, affine: Floats, neighbours: Ints, corners: Ints,
) -> tuple[Floats, Floats]:  # fmt: skip
    """Compute the normal equations of a pixelised source, F = A'A and c = A'd.

    A and d are those of `log_evidence`, with a noise scale of 1. Not differentiable.

    Parameters
    ----------
    rays : tensor (2, n)
        Source-plane x and y, in the mesh's units.
    data, sigma : tensor (p,)
        Values and standard deviations of the fitted pixels, in image units.
    templates, ray_indices, tiles, psf, per_pixel, affine, neighbours, corners
        As for `log_evidence`.

    Returns
    -------
    curvature : tensor (s, s)
        F, in the lower triangle; the rest is zero. The s amplitudes are the nodes, in image
        units, and then the templates, which are dimensionless. F has their inverse squared units.
    projection : tensor (s,)
        c, in the amplitudes' inverse units.
    """
    constants = sigma, templates, ray_indices, tiles, psf, per_pixel, affine, neighbours, corners
    return _build_normal_equations(*design_matrix.build_system(rays, data, 1.0, constants))


@kernel
def _source_posterior(
    curvature: Floats, projection: Floats, weight: float,
    entries: Floats, entry_indices: Ints, log_determinant: float,
) -> tuple[float, Floats, Floats]:  # fmt: skip
    """Solve the normal equations for the Gaussian posterior of the amplitudes.

        L L' = F + P,    s = (F + P)^-1 c,    2 ln(Z / Z_0) = c's - ln det(F + P) + ln det P,

    where P is the prior precision of `log_evidence`, and Z_0 is the evidence with all amplitudes
    fixed at zero. Not differentiable.

    Parameters
    ----------
    curvature : tensor (s, s)
        F from `normal_equations`. Only the lower triangle is read.
    projection : tensor (s,)
        c from `normal_equations`.
    weight, entries, entry_indices, log_determinant
        The prior, as for `log_evidence`.

    Returns
    -------
    log_evidence_ratio : scalar
        ln(Z / Z_0), or -inf if F + P is not positive definite.
    factor : tensor (s, s)
        L, in the lower triangle. The rest is copied from `curvature`.
    mean : tensor (s,)
        s: the node values, in image units, and then the dimensionless template amplitudes.
    """
    factor = curvature.copy()
    prior = weight, entries, entry_indices, log_determinant
    log_evidence_ratio, source = _solve_source(factor, projection, prior)
    return log_evidence_ratio, factor, source


@kernel
def _log_evidence(
    rays: Floats, data: Floats, weight: float, noise_scale: float, entries: Floats,
    log_determinant: float, sigma: Floats, templates: Floats, ray_indices: Ints, tiles: Ints,
    psf: Floats, per_pixel: int, affine: Floats, neighbours: Ints, corners: Ints,
    entry_indices: Ints,
) -> float:  # fmt: skip
    """Compute the log evidence of a pixelised source, with its linear amplitudes marginalised.

    Divided by ``noise_scale * sigma``, the data are d = A s + standard normal noise. The columns
    of A are the blurred images of the mesh's nodes, and then the `templates`. The prior precision
    P is ``weight * H`` for the nodes and the identity for the templates. With F = A'A, c = A'd and
    s = (F + P)^-1 c (Dye et al. 2008, equation 5),

        2 ln Z = c's - d'd - ln det(F + P) + ln det P - sum(ln(2 pi (noise_scale sigma)^2)),
        ln det P = log_determinant + node_count ln(weight).

    Differentiable with respect to the first six inputs, `rays` to `log_determinant`.

    Parameters
    ----------
    rays : tensor (2, n)
        Source-plane x and y, in the mesh's units (see `standardise`).
    data : tensor (p,)
        Values of the fitted pixels, in image units.
    weight : scalar
        Positive regularisation weight. ``weight * H`` is in inverse squared image units.
    noise_scale : scalar
        Positive, dimensionless factor on `sigma`.
    entries : tensor (z,)
        The stored elements of the lower triangle of the regularisation matrix H. An off-diagonal
        entry stands for two elements of H, and its gradient includes both.
    log_determinant : scalar
        ln det H. It is an independent input: the gradient with respect to `entries` holds it
        constant, so compute it in the graph if H varies.
    sigma : tensor (p,)
        Standard deviation of each fitted pixel, in image units.
    templates : tensor (e, p)
        Fixed images, in image units, whose amplitudes have standard normal priors.
    ray_indices : integer tensor (h, w)
        As for `blur`, over a whole number of tiles and the PSF's margin.
    tiles : integer tensor (k, 34)
        For each 4 x 8 tile, the indices of its 32 pixels in `data` (-1 if not fitted), and then
        its top row and left column in `ray_indices`.
    psf, per_pixel
        As for `blur`.
    affine, neighbours, corners
        The mesh, as for `interpolate`.
    entry_indices : integer tensor (2, z)
        The row and column of each of `entries`, with row >= column.

    Returns
    -------
    scalar
        ln Z. It is -inf, with zero gradients, if a ray is not finite, `weight` or `noise_scale`
        is out of range, or F + P is not numerically positive definite. `evaluate` returns a tuple
        of ln Z and its 6 gradients.
    """
    if not _is_valid(rays, weight, noise_scale):
        return -np.inf
    constants = sigma, templates, ray_indices, tiles, psf, per_pixel, affine, neighbours, corners
    design, whitened_data = design_matrix.build_system(rays, data, noise_scale, constants)
    prior = weight, entries, entry_indices, log_determinant
    return _compute_log_evidence(design, whitened_data, prior)[0]


@kernel
def _log_evidence_and_gradient(
    rays: Floats, data: Floats, weight: float, noise_scale: float, entries: Floats,
    log_determinant: float, sigma: Floats, templates: Floats, ray_indices: Ints, tiles: Ints,
    psf: Floats, per_pixel: int, affine: Floats, neighbours: Ints, corners: Ints,
    entry_indices: Ints,
) -> tuple[float, Floats, Floats, float, float, Floats, float]:  # fmt: skip
    """Return ln Z and its gradients. At constant ln det P, d ln Z / dP = -(C + s s') / 2."""
    grad_rays, grad_data = np.zeros(rays.shape), np.zeros(len(data))
    grad_entries = np.zeros(len(entries))
    if not _is_valid(rays, weight, noise_scale):
        return -np.inf, grad_rays, grad_data, 0.0, 0.0, grad_entries, 0.0
    constants = sigma, templates, ray_indices, tiles, psf, per_pixel, affine, neighbours, corners
    design, whitened_data = design_matrix.build_system(rays, data, noise_scale, constants)
    prior = weight, entries, entry_indices, log_determinant
    value, factor, source = _compute_log_evidence(design, whitened_data, prior)
    if value == -np.inf:
        return value, grad_rays, grad_data, 0.0, 0.0, grad_entries, 0.0
    covariance = lapack.invert_cholesky(factor)
    grad_mapping, residuals = _backpropagate_tiles(design, whitened_data, covariance, source)
    design_matrix.backpropagate_rays(design, grad_mapping, per_pixel, affine, corners, grad_rays)
    chi2 = trace = penalty = 0.0
    for i in range(len(data)):
        grad_data[i] = -residuals[i] * design.inverse_sigma[i]
        chi2 += residuals[i] ** 2
    for i in range(len(entries)):
        row, column = entry_indices[0, i], entry_indices[1, i]
        entry = weight * entries[i] * (1 if row == column else 2)
        trace += entry * covariance[row, column]
        penalty += entry * source[row] * source[column]
    effective_parameter_count = len(source) - trace
    for i in range(design.node_count, len(source)):
        effective_parameter_count -= covariance[i, i]
    grad_weight = 0.5 * (design.node_count - trace - penalty) / weight
    grad_noise_scale = (chi2 + effective_parameter_count - len(data)) / noise_scale
    for i in range(len(entries)):
        row, column = entry_indices[0, i], entry_indices[1, i]
        second_moment = covariance[row, column] + source[row] * source[column]
        grad_entries[i] = -0.5 * weight * second_moment * (1 if row == column else 2)
    return value, grad_rays, grad_data, grad_weight, grad_noise_scale, grad_entries, 0.5


_CONSTANTS = f"(p),(e,p),i(h,w),i(k,{TILE_AREA + 2}),(a,b),i(),(t,3,3),i(t,3),i(t,3)"
_EVIDENCE_INPUTS = f"(2,n),(p),(),(),(z),(),{_CONSTANTS},i(2,z)"

normal_equations = KernelOp(_normal_equations, f"(2,n),(p),{_CONSTANTS}->(s,s),(s)")
source_posterior = KernelOp(_source_posterior, "(s,s),(s),(),(z),i(2,z),()->(),(s,s),(s)")
log_evidence = DensityOp(_log_evidence_and_gradient, _log_evidence, _EVIDENCE_INPUTS, wrt=6)

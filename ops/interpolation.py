"""The source's coordinate frame, and linear interpolation on a triangular mesh in that frame."""

import math

import numpy as np

from pymc_lensing.ops._numba.jit import Floats, Ints, inline, jit_internal, kernel
from pymc_lensing.ops.kernel_op import KernelOp


@kernel
def measure_frame(rays: Floats, weights: Floats) -> tuple[float, float, float]:
    """Return the centroid (x, y) and the rms radius of `rays`, whose `weights` sum to 1."""
    x, y = rays[0], rays[1]
    mean_x = mean_y = variance = 0.0
    for i in range(len(x)):
        mean_x += weights[i] * x[i]
        mean_y += weights[i] * y[i]
    for i in range(len(x)):
        variance += weights[i] * ((x[i] - mean_x) ** 2 + (y[i] - mean_y) ** 2)
    return mean_x, mean_y, math.sqrt(variance)


@kernel
def _standardise(rays: Floats, weights: Floats) -> Floats:
    """Transform rays to the frame of their weighted centroid and rms radius.

        out = (rays - mean) / scale,
        mean = sum(weights rays),    scale^2 = sum(weights |rays - mean|^2).

    Differentiable with respect to `rays`.

    Parameters
    ----------
    rays : tensor (2, n)
        Source-plane x and y, in arcsec.
    weights : tensor (n,)
        Non-negative, dimensionless weights that sum to 1.

    Returns
    -------
    tensor (2, n)
        x and y in units of the rms radius. Not finite if that radius is zero.
    """
    mean_x, mean_y, scale = measure_frame(rays, weights)
    out = np.empty(rays.shape)
    for axis in range(2):
        source, target = rays[axis], out[axis]
        mean = mean_y if axis else mean_x
        for i in range(len(source)):
            target[i] = (source[i] - mean) / scale
    return out


@kernel
def _standardise_adjoint(rays: Floats, weights: Floats, cotangent: Floats) -> Floats:
    mean_x, mean_y, scale = measure_frame(rays, weights)
    out = np.zeros(rays.shape)
    if not scale > 0:
        return out
    shift_x = shift_y = dilation = 0.0
    x, y, grad_x, grad_y = rays[0], rays[1], cotangent[0], cotangent[1]
    for i in range(len(x)):
        shift_x, shift_y = shift_x + grad_x[i], shift_y + grad_y[i]
        dilation += (grad_x[i] * (x[i] - mean_x) + grad_y[i] * (y[i] - mean_y)) / scale**2
    for i in range(len(x)):
        out[0, i] = (grad_x[i] - weights[i] * (shift_x + dilation * (x[i] - mean_x))) / scale
        out[1, i] = (grad_y[i] - weights[i] * (shift_y + dilation * (y[i] - mean_y))) / scale
    return out


@inline
def compute_barycentric(affine: Floats, triangle: int, corner: int, x: float, y: float) -> float:
    t = np.uint64(triangle)
    return float(affine[t, corner, 0] * x + affine[t, corner, 1] * y + affine[t, corner, 2])


@jit_internal
def locate_rays(rays: Floats, affine: Floats, neighbours: Ints) -> Ints:
    """Return the triangle that contains each ray, or -1, searching from the previous ray's."""
    triangles, triangle = np.empty(rays.shape[1], np.int64), 0
    for i in range(len(triangles)):
        x, y = rays[0, i], rays[1, i]
        triangles[i] = -1
        for _ in range(len(affine)):
            a = compute_barycentric(affine, triangle, 0, x, y)
            b = compute_barycentric(affine, triangle, 1, x, y)
            min_weight = min(a, b, 1 - a - b)
            if min_weight >= -1e-12:
                triangles[i] = triangle
                break
            min_corner = 0 if min_weight == a else 1 if min_weight == b else 2
            neighbour = neighbours[np.uint64(triangle), min_corner]
            if neighbour < 0:
                break
            triangle = neighbour
    return triangles


@kernel
def _interpolate(
    values: Floats, rays: Floats, affine: Floats, neighbours: Ints, corners: Ints
) -> Floats:
    """Interpolate node values linearly on a convex triangular mesh.

        out = sum over j of (affine[t, j] . (x, y, 1)) values[corners[t, j]],

    where triangle t contains the ray (x, y). Not differentiable.

    Parameters
    ----------
    values : tensor (k,)
        The value at each free node, in any unit.
    rays : tensor (2, n)
        x and y, in the mesh's units (see `standardise`).
    affine : tensor (t, 3, 3)
        For each triangle, the matrix that maps (x, y, 1) to its three barycentric weights.
    neighbours : integer tensor (t, 3)
        The index of the triangle opposite each corner, or -1 at the mesh's boundary.
    corners : integer tensor (t, 3)
        The node index of each corner, or -1 for a boundary node, whose value is zero.

    Returns
    -------
    tensor (n,)
        The value at each ray, in the unit of `values`. Zero outside the mesh.
    """
    triangles, out = locate_rays(rays, affine, neighbours), np.zeros(rays.shape[1])
    for i, triangle in enumerate(triangles):
        for corner in range(3):
            if triangle >= 0 and corners[triangle, corner] >= 0:
                weight = compute_barycentric(affine, triangle, corner, rays[0, i], rays[1, i])
                out[i] += weight * values[corners[triangle, corner]]
    return out


standardise = KernelOp(_standardise, "(2,n),(n)->(2,n)", _standardise_adjoint, wrt=1)
interpolate = KernelOp(_interpolate, "(k),(2,n),(t,3,3),i(t,3),i(t,3)->(n)")

"""One band's pixelised source: its evidence in a graph, and its reconstruction in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.tensor as pt
from scipy import linalg, optimize

from pymc_lensing import ops
from pymc_lensing.data.validation import Floats
from pymc_lensing.models.band import Band, BandArrays, InputGroup
from pymc_lensing.models.pixels.mesh import Mesh, Smoothness
from pymc_lensing.ops.interpolation import measure_frame
from pymc_lensing.tensors import InputArrays, Tensor, draw_standard_normals

_INSTRUMENT_KEYS = ("sigma", "templates", "ray_indices", "tiles", "psf", "per_pixel")
_MESH_KEYS = ("affine", "neighbours", "corners")
_PRIOR_KEYS = ("entries", "entry_indices", "log_determinant")


class SourceFrame(NamedTuple):
    """The centroid and rms radius of the traced arcs, in arcsec. A mesh moves and scales with them."""

    x: float
    y: float
    radius: float

    @classmethod
    def measure(cls, rays: Floats, ray_weights: Floats) -> Self:
        return cls(*measure_frame(rays, ray_weights))

    def convert_from_arcsec(self, positions: Floats) -> Floats:
        return np.asarray((positions - [[self.x], [self.y]]) / self.radius)

    def convert_to_arcsec(self, positions: Floats) -> Floats:
        return np.asarray(positions * self.radius + [[self.x], [self.y]])


def _list_inputs(smoothness: Smoothness) -> dict[str, Any]:
    mesh_arrays = {key: getattr(smoothness.mesh, key) for key in _MESH_KEYS}
    return mesh_arrays | {key: getattr(smoothness, key) for key in _PRIOR_KEYS}


class MeshInputs(InputGroup):
    """A mesh and its smoothness prior in a graph."""

    def __init__(self, name: str, smoothness: Smoothness) -> None:
        super().__init__(name, _list_inputs(smoothness))

    def build_inputs(self, smoothness: Smoothness) -> InputArrays:
        return self.name_inputs(_list_inputs(smoothness))


class MeshTerm(NamedTuple):
    """A pixelised source that rays reach. `weight` is in units of the band's brightness."""

    rays: Tensor
    weight: Tensor
    inputs: MeshInputs

    def build_log_evidence(self, band: Band, data: Tensor, noise_scale: Tensor) -> Tensor:
        ray_weights, brightness, wing_light = band.get_tensors(
            "ray_weights", "brightness", "psf_wing_light"
        )
        entries, entry_indices, log_determinant = self.inputs.get_tensors(*_PRIOR_KEYS)
        return ops.log_evidence(
            ops.standardise(self.rays, ray_weights), data - wing_light, self.weight / brightness**2,
            noise_scale, entries, log_determinant, *band.get_tensors(*_INSTRUMENT_KEYS),
            *self.inputs.get_tensors(*_MESH_KEYS), entry_indices,
        )  # fmt: skip

    def draw_prior_brightness(self, band: Band) -> Callable[[Tensor], Tensor]:
        """Return a source from the prior, in the frame of the rays, as a function of position."""
        ray_weights, brightness = band.get_tensors("ray_weights", "brightness")
        entries, indices = self.inputs.get_tensors("entries", "entry_indices")
        size = indices.max() + 1
        lower = pt.zeros((size, size))[indices[0], indices[1]].set(entries)
        factor = pt.linalg.cholesky(lower[indices[1], indices[0]].set(entries))
        node_values = pt.linalg.solve_triangular(factor.T, draw_standard_normals(size), lower=False)

        def build_brightness(points: Tensor) -> Tensor:
            # The points join the rays with no weight, so as not to move the frame.
            count = points.shape[1]
            weights = pt.join(0, pt.zeros(count), ray_weights)
            framed = ops.standardise(pt.join(1, points, self.rays), weights)[:, :count]
            values = ops.interpolate(node_values, framed, *self.inputs.get_tensors(*_MESH_KEYS))
            return values * brightness / pt.sqrt(self.weight)

        return build_brightness


class Solution(NamedTuple):
    weight: float
    log_evidence_ratio: float  # against an image with no light
    node_values: Floats


class Inversion:
    """The linear problem for one band, mesh and lens (Dye et al., equations 2 to 4).

    `values` are the fitted pixels, by default less the first fit of the lens light.
    """

    def __init__(
        self,
        arrays: BandArrays,
        mesh: Mesh,
        rays: Floats,
        values: Floats | None = None,
        noise_scale: float = 1.0,
    ) -> None:
        self.arrays, self.mesh, self._arguments = arrays, mesh, (rays, values, noise_scale)
        self._uniform_fits: dict[int, Floats] = {}
        self.framed_rays = ops.standardise.evaluate(rays, arrays.ray_weights)
        footprint, values = arrays.footprint, arrays.lensed_values if values is None else values
        curvature, projection = ops.normal_equations.evaluate(
            self.framed_rays, values - arrays.psf_wing_light, footprint.sigma, arrays.templates,
            footprint.ray_indices, footprint.tiles, arrays.data.psf, footprint.per_pixel,
            mesh.affine, mesh.neighbours, mesh.corners,
        )  # fmt: skip
        self._system = curvature / noise_scale**2, projection / noise_scale**2

    def replace_mesh(self, mesh: Mesh) -> Inversion:
        return Inversion(self.arrays, mesh, *self._arguments)

    def _solve(self, smoothness: Smoothness, weight: float) -> tuple[float, Floats, Floats]:
        prior = smoothness.entries, smoothness.entry_indices, smoothness.log_determinant
        ratio, factor, mean = ops.source_posterior.evaluate(
            *self._system, weight / self.arrays.brightness**2, *prior
        )
        return float(ratio), factor, mean

    def compute_log_evidence_ratios(self, smoothness: Smoothness, weights: Floats) -> Floats:
        return np.array([self._solve(smoothness, weight)[0] for weight in weights])

    def maximise_evidence(self, smoothness: Smoothness) -> Solution:
        result = optimize.minimize_scalar(
            lambda log_weight: -max(self._solve(smoothness, np.exp(log_weight))[0], -1e30),
            bounds=(-9, 9),
            options={"xatol": 0.15},
        )
        ratio, _, mean = self._solve(smoothness, weight := float(np.exp(result.x)))
        return Solution(weight, ratio, mean[: len(self.mesh)])

    def fit_uniform_source(self, order: int = 1) -> Floats:
        """Return the nodes' most probable values under uniform regularisation."""
        if order not in self._uniform_fits:
            smoothness = self.mesh.build_smoothness(order)
            self._uniform_fits[order] = self.maximise_evidence(smoothness).node_values
        return self._uniform_fits[order]

    def draw_amplitudes(
        self, smoothness: Smoothness, weight: float, rng: np.random.Generator
    ) -> list[Floats]:
        """Return a posterior draw of the nodes' values, and of the templates' amplitudes."""
        _, factor, mean = self._solve(smoothness, weight)
        offsets = linalg.solve_triangular(factor, rng.normal(size=len(mean)), lower=True, trans="T")
        return np.split(mean + offsets, [len(self.mesh)])

    def render_image(self, node_values: Floats) -> Floats:
        return self.arrays.footprint.blur(self.mesh.interpolate(node_values, self.framed_rays))

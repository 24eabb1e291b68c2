"""A cheap model of a lens system, which the search evaluates at any resolution."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.search import thresholds
from pymc_lensing.inference.search.thresholds import SEARCH_LEVELS
from pymc_lensing.models.band import Band, BandArrays
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.models.pixels.inversion import Inversion, MeshInputs, MeshTerm, SourceFrame
from pymc_lensing.models.pixels.mesh import Mesh, Smoothness
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode, maximise_density
from pymc_lensing.sampling.parameter_vector import (
    ParameterVector,
    build_total_logp,
    find_free_ancestors,
)
from pymc_lensing.sampling.thread_pool import ThreadPool
from pymc_lensing.tensors import SIMPLIFIED, Tensor, create_input


@cache
def build_regular_smoothness(node_count: int) -> Smoothness:
    return Mesh.build_regular(node_count, 3.0).build_smoothness(1)


def invert_on_regular_mesh(arrays: BandArrays, rays: Floats) -> Inversion:
    return Inversion(arrays, build_regular_smoothness(SEARCH_LEVELS[-1].node_count).mesh, rays)


class SurrogateModel:
    """A lens in front of one band and a pixelised source. The vector ends with the source's weight."""

    def __init__(
        self, model: pm.Model, lens: Mass, band: Band, pool: ThreadPool, draw_count: int = 1000
    ) -> None:
        self.lens, self.band, self.pool = lens, band, pool
        self.light_shape = band.foreground.primary_shape if band.foreground else None
        self.get_arrays = cache(band.arrays.build_coarse)
        self.coarse_arrays = self.get_arrays(*SEARCH_LEVELS[0][:2])
        self.medium_arrays = self.get_arrays(*SEARCH_LEVELS[-1][:2])
        footprint = self.coarse_arrays.footprint
        self._mask_weights = footprint.share_among_rays(np.ones(len(footprint.values)))
        self._mask_weights /= self._mask_weights.sum()

        self._band_inputs = Band("search", self.coarse_arrays)
        self._mesh_inputs = MeshInputs(
            "search::source", build_regular_smoothness(SEARCH_LEVELS[0].node_count)
        )
        self._prior_weight = create_input("search::prior_weight", 1.0)
        points, values = self._band_inputs.get_tensors("points", "lensed_values")
        rays, log_weight = lens.trace_rays(points), pt.tensor(shape=(1,))
        term = MeshTerm(rays, pt.exp(3 * log_weight[0]), self._mesh_inputs)
        [log_evidence] = model.replace_rvs_by_values(
            [term.build_log_evidence(self._band_inputs, values, 1.0)]
        )

        counts = [count for part in lens.parts for count in part.max_blob_counts]
        self.vector = ParameterVector(
            model, find_free_ancestors(model, [rays]), [*counts, log_weight], draw_count
        )
        clump_rows = [
            table.rows
            for part in lens.parts
            if part.max_blob_counts and (table := part.build_table())
        ]
        clump_variables = find_free_ancestors(model, clump_rows)
        smooth_variables = [
            variable for variable in self.vector.variables if variable not in clump_variables
        ]
        self.smooth_indices = self.vector.get_variable_indices(smooth_variables)
        self.log_prior = build_total_logp(model, smooth_variables)
        for variable in clump_variables:
            self.log_prior += self._build_normal_log_prior(variable)
        logp = self._prior_weight * self.log_prior + log_evidence - log_weight[0] ** 2 / 2
        self._density = Density(self.vector, logp, pool)
        any_points = points.type()
        self._trace = self.vector.build_evaluator(
            [lens.trace_rays(any_points)], SIMPLIFIED, [any_points]
        )

    def _build_normal_log_prior(self, variable: Tensor) -> Tensor:
        """Clumps get independent normals as wide as their prior, whose funnels would trap BFGS."""
        indices = self.vector.get_variable_indices([variable])
        median = create_input(f"search::{variable.name}::median", self.vector.prior_median[indices])
        width = create_input(f"search::{variable.name}::width", self.vector.prior_width[indices])
        return (
            -(((self.vector.model.rvs_to_values[variable].ravel() - median) / width) ** 2).sum() / 2
        )

    def build_density(
        self, arrays: BandArrays, smoothness: Smoothness, prior_weight: float = 1.0
    ) -> Density:
        inputs = {
            **self._band_inputs.build_inputs(arrays),
            **self._mesh_inputs.build_inputs(smoothness),
        }
        return self._density.bind_inputs(inputs | {self._prior_weight.name: np.array(prior_weight)})

    def refine_mode(self, mode: Mode, arrays: BandArrays, smoothness: Smoothness) -> Mode:
        step_count = max(40, 2 * len(self.smooth_indices))
        return maximise_density(
            self.build_density(arrays, smoothness), [mode], step_count, thresholds.TOLERANCE
        )[0]

    def trace_rays(self, point: Floats, arrays: BandArrays) -> Floats:
        return self._trace(point, arrays.footprint.rays)[0]

    def invert_image(self, point: Floats, arrays: BandArrays, mesh: Mesh) -> Inversion:
        return Inversion(arrays, mesh, self.trace_rays(point, arrays))

    def compute_log_evidence_ratio(self, mode: Mode) -> float:
        """Return by how much the lens and a source on a regular mesh beat an empty image."""
        smoothness = build_regular_smoothness(SEARCH_LEVELS[-1].node_count)
        inversion = self.invert_image(mode.point, self.medium_arrays, smoothness.mesh)
        return inversion.maximise_evidence(smoothness).log_evidence_ratio

    def convert_rays_to_offsets(self, rays: Floats, ray_weights: Floats | None = None) -> Floats:
        """Return where the coarse arcs land about their centroid, in units of the traced mask's size."""
        weights = self.coarse_arrays.ray_weights if ray_weights is None else ray_weights
        radius, indices = (
            SourceFrame.measure(rays, self._mask_weights).radius,
            np.flatnonzero(weights > 0),
        )
        rays, weights = rays.take(indices, axis=1), weights[indices]
        return np.asarray((rays - rays @ weights[:, None]) * (np.sqrt(weights) / radius))

    def compute_source_plane_offsets(
        self, point: Floats, ray_weights: Floats | None = None
    ) -> Floats:
        return self.convert_rays_to_offsets(self.trace_rays(point, self.coarse_arrays), ray_weights)

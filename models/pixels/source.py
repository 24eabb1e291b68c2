"""The pixelised source of Dye et al. (2008), integrated out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm

from pymc_lensing.data.validation import Floats, validate_choice, validate_integer
from pymc_lensing.models.band import Band, BandArrays, InputGroup
from pymc_lensing.models.component import Parameter
from pymc_lensing.models.light.base import BandState, Emission, Rendering, Source
from pymc_lensing.models.pixels.grid import MeshOptions, SourceGrid, get_smoothness
from pymc_lensing.models.pixels.inversion import Inversion, MeshInputs, MeshTerm, SourceFrame
from pymc_lensing.models.pixels.mesh import Mesh
from pymc_lensing.tensors import InputArrays, Tensor

MAX_NODES = 4096


def _describe_grid(grid: SourceGrid) -> dict[str, Any]:
    """Return the arrays from which a grid can be built again."""
    return {
        "mesh_points": grid.mesh.points,
        "brightness_prior": grid.brightness_prior,
        "frame_weights": grid.frame_weights,
    }


class PixelSource(Source):
    """A source interpolated on a mesh, under a Gaussian smoothness prior.

    The values s at the nodes have the prior N(0, (weight H)^-1), and are integrated out.

    Parameters
    ----------
    name : str
    mesh : {"adaptive", "regular"}
        A quadtree, or a square grid.
    nodes : int, optional
        The size of the mesh. By default the evidence chooses.
    order : {1, 2}
        Whether H penalises the gradient or the curvature.
    weighting : {"brightness", "uniform"}
        Whether the penalty is relaxed where a pilot fit is bright.
    weight : float or tensor (bands,), optional
        The strength of the penalty, in inverse squares of the arcs' brightness. By default log-normal.
    """

    def __init__(
        self,
        name: str,
        mesh: str = "adaptive",
        nodes: int | None = None,
        order: int = 1,
        weighting: str = "brightness",
        weight: Parameter = None,
    ) -> None:
        super().__init__(name)
        self.options = MeshOptions(
            validate_choice("mesh", mesh, "adaptive", "regular"),
            None if nodes is None else validate_integer("nodes", nodes, 16, MAX_NODES),
            validate_choice("order", order, 1, 2),
            validate_choice("weighting", weighting, "brightness", "uniform"),
        )
        self._given_weight = weight

    def __repr__(self) -> str:
        choices = (f"{key}={value!r}" for key, value in vars(self.options).items())
        return f"PixelSource({self.name!r}, {', '.join(choices)})"

    def attach(self, bands: Sequence[Band]) -> None:
        """Also register a placeholder grid as the model's data, which copies and results then hold."""
        self.weights = self.declare_per_band(
            "weight",
            self._given_weight,
            len(bands),
            lambda name, shape: pm.LogNormal(name, 0, 3, shape=shape),
        )
        mesh = Mesh.build_regular(self.options.nodes or 400, 3.5)
        smoothness = mesh.build_smoothness(self.options.order)
        self._mesh_inputs, self._grid_inputs, self.grid_variables = [], [], []
        for band in bands:
            name, arrays = f"{band.name}::{self.name}", band.arrays
            grid = SourceGrid(
                mesh, arrays.frame_weights, np.zeros(len(mesh)), arrays.psf_wing_light
            )
            self._mesh_inputs.append(MeshInputs(name, smoothness))
            self._grid_inputs.append(InputGroup(name, _describe_grid(grid)))
            self.grid_variables.append(band.tensors["ray_weights"])
            for group in (self._mesh_inputs[-1], self._grid_inputs[-1]):
                self.grid_variables += group.tensors.values()
        for variable in self.grid_variables:
            pm.modelcontext(None).register_data_var(variable)

    def build_inputs(
        self,
        band: Band,
        grid: SourceGrid,
        weighting: str | None = None,
        uses_psf_core: bool = False,
    ) -> InputArrays:
        """Return the values of the graph's inputs under which a band has this grid."""
        smoothness = self.options.build_smoothness(grid.mesh, grid.brightness_prior, weighting)
        return {
            **band.build_inputs(grid.build_arrays(band, uses_psf_core)),
            **self._mesh_inputs[band.index].build_inputs(smoothness),
            **self._grid_inputs[band.index].name_inputs(_describe_grid(grid)),
        }

    def restore_grid(self, band: Band, stored: Mapping[str, Any] | None = None) -> SourceGrid:
        """Return the grid in a result's `constant_data`, or else the one that the model holds."""
        tensors = self._grid_inputs[band.index].tensors.values()
        points, brightness_prior, frame_weights = (
            tensor.get_value() if stored is None else np.asarray(stored[tensor.name])
            for tensor in tensors
        )
        mesh = Mesh(points, len(brightness_prior))
        return SourceGrid(mesh, frame_weights, brightness_prior, band.arrays.psf_wing_light)

    def estimate_cost(self, arrays: BandArrays, grid: SourceGrid | None) -> float:
        assert grid
        cost_per_pixel = 0.4 + (len(arrays.data.psf) + 8) ** 2 / 700
        factorisation_cost = (len(grid.mesh) + len(arrays.templates)) ** 3 / 1e5
        return factorisation_cost + len(arrays.footprint.values) * cost_per_pixel

    def build_emission(self, band: Band, rays: Tensor) -> Emission:
        return Emission(
            mesh_terms=(MeshTerm(rays, self.weights[band.index], self._mesh_inputs[band.index]),)
        )

    def draw_prior_brightness(self, band: Band, rays: Tensor) -> Callable[[Tensor], Tensor]:
        return self.build_emission(band, rays).mesh_terms[0].draw_prior_brightness(band)

    def get_render_parameters(self, band: Band) -> Tensor:
        return self.weights[band.index]

    def render(
        self,
        arrays: BandArrays,
        grid: SourceGrid | None,
        state: BandState,
        rng: np.random.Generator,
    ) -> Rendering:
        assert grid
        mesh, frame = grid.mesh, SourceFrame.measure(state.rays, arrays.ray_weights)
        inversion = Inversion(arrays, mesh, state.rays, state.lensed_values, state.noise_scale)
        smoothness = get_smoothness(grid, self.options)
        node_values, amplitudes = inversion.draw_amplitudes(
            smoothness, float(state.source_parameters), rng
        )

        def compute_brightness(positions: Floats) -> Floats:
            return mesh.interpolate(node_values, frame.convert_from_arcsec(positions))

        image = inversion.render_image(node_values)
        return Rendering(compute_brightness, image, amplitudes, node_values[mesh.rim_indices])

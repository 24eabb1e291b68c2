"""What sources made of Sersic profiles share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_lensing import ops
from pymc_lensing.data.validation import Floats
from pymc_lensing.models.band import Band, BandArrays
from pymc_lensing.models.light.base import BandState, Emission, Rendering, Source
from pymc_lensing.models.pixels.grid import SourceGrid
from pymc_lensing.tensors import Tensor

ROW_FIELDS = ("log_peak", "log_width", "slope", "x", "y", "e1", "e2")  # of a table for `ops.sersic`


def compute_brightness(table: Floats, positions: Floats, softening_radius: float) -> Floats:
    return np.asarray(ops.sersic.evaluate(positions, table, softening_radius))


class ParametricSource(Source):
    tables: list[Tensor]  # for each band, a row for each profile
    active_rows = slice(None)
    typical_row_count: int

    def estimate_cost(self, arrays: BandArrays, grid: SourceGrid | None) -> float:
        ray_count = arrays.footprint.rays.shape[1]
        return float(20 / len(self.tables) + 0.0015 * ray_count * (1 + self.typical_row_count))

    def build_image(self, band: Band, rays: Tensor, rows: slice) -> Tensor:
        return band.blur(
            ops.sersic(rays, self.tables[band.index][rows], band.tensors["softening_radius"])
        )

    def build_emission(self, band: Band, rays: Tensor) -> Emission:
        return Emission(self.build_image(band, rays, self.active_rows))

    def draw_prior_brightness(self, band: Band, rays: Tensor) -> Callable[[Tensor], Tensor]:
        table = self.get_render_parameters(band)
        return lambda points: ops.sersic(points, table, band.tensors["softening_radius"])

    def get_render_parameters(self, band: Band) -> Tensor:
        return self.tables[band.index][self.active_rows]

    def render(
        self,
        arrays: BandArrays,
        grid: SourceGrid | None,
        state: BandState,
        rng: np.random.Generator,
    ) -> Rendering:
        table = state.source_parameters
        brightness = partial(compute_brightness, softening_radius=arrays.softening_radius)
        image = arrays.footprint.blur(brightness(table, state.rays))
        mean, variance = arrays.solve_templates(state.lensed_values - image, state.noise_scale)
        parts = [partial(brightness, row[None]) for row in table]
        return Rendering(
            partial(brightness, table), image, rng.normal(mean, np.sqrt(variance)), parts=parts
        )

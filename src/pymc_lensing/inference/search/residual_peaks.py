"""Round exponential blobs that would best explain what a parametric source leaves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy import ndimage

from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.models.band import find_clearest_band
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.light.parametric import ROW_FIELDS, ParametricSource, compute_brightness
from pymc_lensing.sampling.optimisation import match_targets
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.tensors import Tensor

_INITIAL_SLOPE, _INITIAL_ELLIPTICITY = 1.3, 0.05 / 3
_TRIAL_WIDTHS = np.array([1.5, 3, 6, 12, 24])  # softening radii
_PEAK_COUNT, _PROPOSAL_COUNT = 10, 3


class ParameterTarget(NamedTuple):
    tensor: Tensor
    value: float
    tolerance: float = 1.0


class BlobEstimate(NamedTuple):
    log_likelihood_ratio: float
    log_peak: float
    width: float
    x: float
    y: float


def move_to_targets(
    vector: ParameterVector, point: Floats, targets: Sequence[ParameterTarget], free_indices: Ints
) -> Floats:
    """Change `free_indices` to bring tensors to their values, whatever priors made them."""
    evaluate = vector.build_evaluator([pt.stack([target.tensor for target in targets])])
    values, tolerances = np.array([target[1:] for target in targets]).T
    return match_targets(
        lambda trial: (evaluate(trial)[0] - values) / tolerances,
        point,
        free_indices,
        vector.prior_width,
        0.03,
        max_nfev=20,
    )


class ResidualPeakFinder:
    def __init__(self, vector: ParameterVector, system: LensSystem) -> None:
        assert isinstance(system.source, ParametricSource)
        self._vector, self.band = vector, find_clearest_band(system.bands)
        self.table = system.source.tables[self.band.index]
        tensors = [system.rays[self.band.index], self.table, system.select_lensed_values(self.band)]
        self._evaluate = vector.build_evaluator(tensors)

    def _render_whitened(self, rays: Floats, table: Floats) -> Floats:
        arrays = self.band.arrays
        image = arrays.footprint.blur(compute_brightness(table, rays, arrays.softening_radius))
        return np.asarray(arrays.subtract_templates(image) / arrays.footprint.sigma)

    def _fit_blob(self, rays: Floats, residual: Floats, x: float, y: float) -> BlobEstimate:
        trials = []
        for width in self.band.arrays.softening_radius * _TRIAL_WIDTHS:
            image = self._render_whitened(
                rays, np.array([[0, np.log(width), _INITIAL_SLOPE, x, y, 0, 0]])
            )
            power = image @ image + 1e-300
            peak = float(max(image @ residual / power, 0.1 / power**0.5))
            trials.append(
                BlobEstimate(
                    float(peak * (image @ residual - peak * power / 2)), np.log(peak), width, x, y
                )
            )
        return max(trials)

    def _find_blobs(self, point: Floats, row_count: int) -> list[BlobEstimate]:
        """Return separate blobs, best first, for what the first `row_count` rows leave."""
        (rays, table, values), arrays, footprint = (
            self._evaluate(point),
            self.band.arrays,
            self.band.footprint,
        )
        residual = arrays.subtract_templates(values) / footprint.sigma - self._render_whitened(
            rays, table[:row_count]
        )
        smooth = ndimage.gaussian_filter(footprint.unflatten(residual, 0.0), 1.2)
        heights = np.where(smooth == ndimage.maximum_filter(smooth, 3), smooth, -np.inf)[
            self.band.data.mask
        ]
        pixels = np.argsort(-heights)[:_PEAK_COUNT]
        positions = [
            rays @ footprint.share_among_rays(np.arange(len(values)) == pixel) for pixel in pixels
        ]
        positions += [
            rays @ arrays.ray_weights,
            *table[:row_count, [ROW_FIELDS.index(axis) for axis in "xy"]],
        ]
        blobs: list[BlobEstimate] = []
        for blob in sorted(
            (self._fit_blob(rays, residual, *position) for position in positions), reverse=True
        ):
            if all(
                np.hypot(blob.x - other.x, blob.y - other.y) > min(blob.width, other.width)
                for other in blobs
            ):
                blobs.append(blob)
        return blobs[:_PROPOSAL_COUNT]

    def propose_points(self, point: Floats, row: int, free_indices: Ints) -> list[Floats]:
        """Return copies of `point` in which that row of the table is each of the best blobs."""
        fields, points = {key: self.table[row, column] for column, key in enumerate(ROW_FIELDS)}, []
        for blob in self._find_blobs(point, row):
            targets = [
                ParameterTarget(fields["log_peak"], blob.log_peak),
                ParameterTarget(fields["log_width"], np.log(blob.width)),
                ParameterTarget(fields["slope"], _INITIAL_SLOPE),
                *(
                    ParameterTarget(fields[key], _INITIAL_ELLIPTICITY, tolerance=1 / 3)
                    for key in ("e1", "e2")
                ),
                ParameterTarget(fields["x"], blob.x, tolerance=blob.width),
                ParameterTarget(fields["y"], blob.y, tolerance=blob.width),
            ]
            points.append(move_to_targets(self._vector, point, targets, free_indices))
        return points

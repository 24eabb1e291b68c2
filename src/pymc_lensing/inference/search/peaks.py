"""Lenses that bring peaks of one colour to one spot: starts for a group, whose arcs form no ring."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from scipy import ndimage

from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.search.grids import compute_adapted_evidence_ratio
from pymc_lensing.inference.search.modes import rerank_modes_on_adapted_meshes
from pymc_lensing.inference.search.surrogate import SurrogateModel
from pymc_lensing.models.band import Band
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode, create_initial_modes, maximise_density
from pymc_lensing.tensors import create_input

_MAX_PEAK_COUNT, _START_COUNT, _MAX_MATCH_COUNT = 36, 160, 24
_TOLERANCES = np.array([0.12, 0.06, 0.03, 0.018])  # radii of the region


def _find_peaks(bands: Sequence[Imaging]) -> tuple[Floats, Floats]:
    """The positions of the clearest peaks, and their significance in each band."""
    grid = bands[0].coordinates
    planes = np.array([band.sampled(band.significance(), grid, 0.0) for band in bands]).clip(0)
    total = np.linalg.norm(planes, axis=0)
    peaks = np.argwhere((total == ndimage.maximum_filter(total, 3)) & (total > 7))
    peaks = peaks[np.argsort(-total[*peaks.T])][:_MAX_PEAK_COUNT]

    def sum_locally(values: Floats) -> Floats:
        return np.asarray(ndimage.uniform_filter(values * total**4, 3)[*peaks.T])

    return np.array([*map(sum_locally, grid)]) / sum_locally(np.ones(total.shape)), planes[
        :, *peaks.T
    ].T


def _compute_similarity(light: Floats) -> Floats:
    """How well each pair of peaks could be one source, as lensing keeps colour and brightness."""
    strength = np.linalg.norm(light, axis=1)
    colour, variance = light / strength[:, None], strength**-2 + 0.05**2
    chi2 = ((colour - colour[:, None]) ** 2).sum(axis=2) / (variance + variance[:, None])
    return np.asarray(np.exp(-chi2 / 4 - np.log(strength / strength[:, None]) ** 2 / 2))


def match_peaks(surrogate: SurrogateModel, bands: Sequence[Imaging]) -> Floats:
    """Return points of the surrogate's vector. The tolerance for a match shrinks as they improve."""
    (positions, light), vector, radius = _find_peaks(bands), surrogate.vector, bands[0].radius
    if len(light) < 2:
        return np.zeros((0, vector.size))
    separations = ((positions[:, None] - positions[:, :, None]) ** 2).sum(axis=0)  # squared
    tolerance, pair_weights = (
        create_input("peaks::tolerance", 1.0),
        create_input("peaks::weights", separations),
    )
    [rays] = vector.model.replace_rvs_by_values(
        [surrogate.lens.trace_rays(create_input("peaks", positions))]
    )
    distances = ((rays[:, None] - rays[:, :, None]) ** 2).sum(axis=0) / tolerance**2
    matches = pt.log(0.02 + (pair_weights / (1 + distances / 2) ** 2).sum(axis=1)).sum()
    density = Density(vector, surrogate.log_prior + 4 * matches, surrogate.pool)
    starts = vector.prior_median + 0.8 * (vector.prior_draws[:_START_COUNT] - vector.prior_median)
    modes = create_initial_modes(starts, 0.1 * vector.prior_width)
    for size in radius * _TOLERANCES:
        # Neighbours along one arc meet under any lens, so they prove nothing.
        weights = _compute_similarity(light) * -np.expm1(
            -separations / (3 * size + 0.1 * radius) ** 2
        )
        modes = maximise_density(
            density.bind_inputs({tolerance.name: size, pair_weights.name: weights}), modes, 50, 0.02
        )
    traced = [surrogate.trace_rays(mode.point, surrogate.medium_arrays)[:, ::37] for mode in modes]
    retained: list[int] = []
    for index, beta in enumerate(traced):
        if len(retained) < _MAX_MATCH_COUNT and all(
            (beta - traced[other]).std(axis=1).max() > size for other in retained
        ):
            retained.append(index)
    return np.array([modes[index].point for index in retained])


def add_peak_matches(
    surrogate: SurrogateModel, modes: list[Mode], bands: Sequence[Band]
) -> list[Mode]:
    """Return the best of the modes and of the lenses that match peaks, each on a mesh of its own."""
    points, arrays = match_peaks(surrogate, [band.data for band in bands]), surrogate.medium_arrays
    ratios = surrogate.pool.map_tasks(
        lambda point: compute_adapted_evidence_ratio(arrays, surrogate.trace_rays(point, arrays)),
        points,
    )
    best_points = points[np.argsort(ratios)[::-1][:6]]
    rivals = modes[:2] + create_initial_modes(best_points, 0.02 * surrogate.vector.prior_width)
    for retained_count in (4, 2, 2):
        rivals = rerank_modes_on_adapted_meshes(surrogate, rivals, arrays)[:retained_count]
    return rivals

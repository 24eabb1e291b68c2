"""Where the search starts. A target is a set of source-plane offsets that a lens should imitate."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from pymc_lensing import ops
from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.search.grids import compute_adapted_evidence_ratio
from pymc_lensing.inference.search.surrogate import SurrogateModel
from pymc_lensing.models.band import BandArrays
from pymc_lensing.ops.deflection import ISOTHERMAL
from pymc_lensing.sampling.optimisation import match_targets


def find_light_targets(surrogate: SurrogateModel) -> list[Floats]:
    """Return the targets of the two best isothermal lenses that are shaped like the galaxy, if any.

    Every radius gets its own mesh, because only a fine one shows where a source's peaks meet.
    """
    if surrogate.light_shape is None:
        return []
    x, y, e1, e2 = surrogate.light_shape
    radii, medium = (
        surrogate.band.data.radius * np.geomspace(0.22, 0.92, 42),
        surrogate.medium_arrays,
    )

    def trace_rays(radius: float, arrays: BandArrays) -> Floats:
        rows = [[radius, e1, e2, x, y, 0]]
        return np.asarray(ops.shoot.evaluate(*arrays.footprint.rays, rows, [ISOTHERMAL], 1, -1))

    ratios = np.array(
        surrogate.pool.map_tasks(
            lambda radius: compute_adapted_evidence_ratio(medium, trace_rays(radius, medium)), radii
        )
    )
    peaks = np.flatnonzero(ratios == ndimage.maximum_filter1d(ratios, 5))
    best_radii = radii[peaks[np.argsort(-ratios[peaks])[:2]]]
    return [
        surrogate.convert_rays_to_offsets(trace_rays(radius, surrogate.coarse_arrays))
        for radius in best_radii
    ]


def _match_offsets(
    surrogate: SurrogateModel,
    start: Floats,
    target: Floats | float,
    tightness: float,
    ray_weights: Floats | None = None,
) -> Floats:
    vector, free_indices = surrogate.vector, surrogate.smooth_indices
    return match_targets(
        lambda point: tightness * (surrogate.compute_source_plane_offsets(point, ray_weights) - target),
        vector.prior_median, free_indices, vector.prior_width, 1.0, start,
        max_nfev=20 if len(free_indices) < 20 else 8, ftol=1e-3,
    )  # fmt: skip


def _match_marked_positions(surrogate: SurrogateModel, starts: Floats) -> list[Floats]:
    """Return lenses that bring the images that the user marked to one spot."""
    if not len(positions := surrogate.band.data.positions):
        return []
    points = surrogate.coarse_arrays.footprint.rays.T[:, None]
    nearest = np.argmin(((points - positions) ** 2).sum(axis=2), axis=0)
    ray_weights = np.bincount(nearest, minlength=len(points)) / len(nearest)
    return [_match_offsets(surrogate, start, 0.0, 100, ray_weights) for start in starts]


def build_initial_points(
    surrogate: SurrogateModel, count: int, targets: Sequence[Floats]
) -> Floats:
    """Return lenses that imitate the targets, that focus the arcs, and `count` draws that nearly do."""
    draws, median = surrogate.vector.prior_draws, surrogate.vector.prior_median
    offsets = np.array([surrogate.compute_source_plane_offsets(draw) for draw in draws])

    def rank_draws(target: Floats | float) -> Floats:
        return np.take(draws, np.argsort(((offsets - target) ** 2).sum(axis=(1, 2))), axis=0)

    ranked = rank_draws(0.0)
    imitations = [
        _match_offsets(surrogate, rank_draws(target)[0], target, 300) for target in targets
    ]
    focused = [_match_offsets(surrogate, ranked[rank], 0.0, 10 * 2**rank) for rank in range(6)]
    typical = median + 0.35 * (draws[: count // 3] - median)
    return np.vstack(
        [
            *imitations,
            *focused,
            *_match_marked_positions(surrogate, ranked[:8]),
            typical,
            ranked[:count],
        ]
    )

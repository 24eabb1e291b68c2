"""Finding a BlobLens's clumps, one at a time, behind the search's pixelised source."""

import numpy as np

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.joint_density import BlobLayout
from pymc_lensing.inference.search import thresholds
from pymc_lensing.inference.search.modes import refine_on_adapted_mesh
from pymc_lensing.inference.search.surrogate import SurrogateModel
from pymc_lensing.sampling.optimisation import Mode, create_initial_modes, maximise_density

_MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT = 60, 400


def _draw_candidates(surrogate: SurrogateModel, layout: BlobLayout) -> Floats:
    """Return clumps from prior draws that lie among the fitted pixels, and are compact and not huge."""
    draws, data = surrogate.vector.prior_draws, surrogate.band.data
    evaluate_table = surrogate.vector.build_evaluator(layout.part.tables)
    radius, e1, e2, x, y, core = np.vstack([evaluate_table(draw)[0] for draw in draws]).T
    violations = [
        np.hypot(x - data.centre[0], y - data.centre[1]) > data.radius,
        abs(np.log(radius / (0.04 * data.radius))) > 1.6,
        core > 0.06 * data.radius,
        np.hypot(e1, e2) > 0.5,
    ]
    violation_counts = np.sum(violations, axis=0)
    count = np.clip((violation_counts == 0).sum(), _MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT)
    clumps = draws[:, layout.indices].reshape(-1, layout.indices.shape[1])
    return np.asarray(clumps[np.argsort(violation_counts, kind="stable")[:count]])


def add_clumps(surrogate: SurrogateModel, layout: BlobLayout, mode: Mode) -> Mode:
    """Return the best lens with as many clumps as each improve the fit."""
    candidates, rng, arrays = (
        _draw_candidates(surrogate, layout),
        np.random.default_rng(0),
        surrogate.medium_arrays,
    )
    best, smoothness = refine_on_adapted_mesh(surrogate, mode, arrays)
    for count, indices in enumerate(layout.indices, 1):
        density, points = (
            surrogate.build_density(arrays, smoothness),
            np.tile(best.point, (len(candidates), 1)),
        )
        points[:, indices], points[:, layout.count_index] = candidates, count
        # A light clump improves the fit at once. A heavy one does only when the rest has adjusted.
        chosen = np.union1d(
            np.argsort(-density.compute_logp(points))[:12], rng.permutation(len(points))[:28]
        )
        rivals = maximise_density(
            density, create_initial_modes(points[chosen], 0.03 * density.prior_width), 15, 0.3
        )
        rivals = maximise_density(density, rivals[:6], 60, thresholds.TOLERANCE)
        if rivals[0].logp < best.logp + thresholds.MIN_CLUMP_GAIN_NATS:
            break
        best, smoothness = refine_on_adapted_mesh(surrogate, rivals[0], arrays)
    return best

"""Optimising a surrogate's modes on ever finer data, with a log of each cut."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.search import thresholds
from pymc_lensing.inference.search.grids import adapt_inversion
from pymc_lensing.inference.search.initial_points import build_initial_points
from pymc_lensing.inference.search.surrogate import (
    SurrogateModel,
    build_regular_smoothness,
    invert_on_regular_mesh,
)
from pymc_lensing.models.band import BandArrays
from pymc_lensing.models.pixels.mesh import Smoothness
from pymc_lensing.sampling.optimisation import (
    Mode,
    create_initial_modes,
    deduplicate_modes,
    maximise_density,
    select_modes,
)


@dataclass(frozen=True)
class SearchStep(Record):
    label: str
    scores: list[float]  # of every rival, in nats
    retained_scores: list[float]


type SearchLog = list[SearchStep]


def describe_cut(label: str, modes: Sequence[Mode], retained: Sequence[Mode]) -> SearchStep:
    return SearchStep(
        label, [float(mode.logp) for mode in modes], [float(mode.logp) for mode in retained]
    )


def optimise_and_prune_modes(
    surrogate: SurrogateModel, points: Floats, prior_weight: float
) -> tuple[list[Mode], SearchLog]:
    width, log = surrogate.vector.prior_width, []
    modes = create_initial_modes(points, 0.1 * width)
    for level in thresholds.SEARCH_LEVELS:
        arrays = surrogate.get_arrays(level.max_pixel_count, level.peak_snr)
        density = surrogate.build_density(
            arrays, build_regular_smoothness(level.node_count), prior_weight
        )
        optimised = maximise_density(density, modes, level.max_step_count, level.tolerance)
        if level.retained_mode_count:
            modes = select_modes(deduplicate_modes(optimised), level.retained_mode_count, width)
        else:
            modes = deduplicate_modes(optimised, thresholds.MAX_LEVEL_DEFICIT)
        if not modes:
            names = ", ".join(variable.name for variable in surrogate.vector.variables)
            raise ValueError(
                f"the log density is not finite at any of {len(points)} initial points: check the priors of {names}"
            )
        label = f"{level.max_pixel_count} pixels, {level.node_count} nodes, prior weight {prior_weight:g}"
        log.append(describe_cut(label, optimised, modes))
    return modes, log


def refine_on_adapted_mesh(
    surrogate: SurrogateModel,
    mode: Mode,
    arrays: BandArrays,
    node_count: int = thresholds.ADAPTED_NODE_COUNT,
) -> tuple[Mode, Smoothness]:
    coarse = invert_on_regular_mesh(arrays, surrogate.trace_rays(mode.point, arrays))
    smoothness = adapt_inversion(coarse, node_count)[1]
    return surrogate.refine_mode(mode, arrays, smoothness), smoothness


def rerank_modes_on_adapted_meshes(
    surrogate: SurrogateModel,
    modes: list[Mode],
    arrays: BandArrays,
    node_count: int = thresholds.ADAPTED_NODE_COUNT,
) -> list[Mode]:
    refined = surrogate.pool.map_tasks(
        lambda mode: refine_on_adapted_mesh(surrogate, mode, arrays, node_count)[0], modes
    )
    return sorted(refined, key=lambda mode: -mode.logp)


def find_modes(
    surrogate: SurrogateModel,
    start_count: int,
    targets: Sequence[Floats],
    max_deficit: float = thresholds.MAX_FINAL_DEFICIT,
) -> tuple[list[Mode], SearchLog]:
    """Return the best lenses from prior draws and from the `targets`, best first."""
    points = build_initial_points(surrogate, start_count, targets)
    modes, log = optimise_and_prune_modes(surrogate, points, 1.0)
    arrays, node_count = surrogate.medium_arrays, thresholds.PLAIN_RANKING_NODE_COUNT
    if surrogate.light_shape is not None:
        # On a coarse mesh, a galaxy's residuals or a clumpy source draw the lens to absurd shapes.
        stiff_modes, stiff_log = optimise_and_prune_modes(
            surrogate, points, thresholds.STIFF_PRIOR_WEIGHT
        )
        imitations = create_initial_modes(
            points[: min(len(targets), 2)], 0.01 * surrogate.vector.prior_width
        )
        modes = modes[:2] + stiff_modes[:2] + imitations
        ratios = np.array([surrogate.compute_log_evidence_ratio(mode) for mode in modes])
        limit = max(
            thresholds.MAX_REGULAR_DEFICIT, thresholds.MAX_REGULAR_DEFICIT_FRACTION * ratios.max()
        )
        retained = np.flatnonzero(ratios >= ratios.max() - limit)
        log += [*stiff_log, SearchStep("regular mesh", ratios.tolist(), ratios[retained].tolist())]
        modes = [modes[index] for index in retained]
        arrays, node_count = (
            surrogate.get_arrays(thresholds.FINE_PIXEL_COUNT),
            thresholds.GALAXY_RANKING_NODE_COUNT,
        )
    # A source with negative pixels can favour a wrong lens. An imitation has no score until it is refined.
    if len(modes) > 1 or not np.isfinite(modes[0].logp):
        modes = rerank_modes_on_adapted_meshes(surrogate, modes, arrays, node_count)
    retained_modes = deduplicate_modes(modes, max_deficit)
    return retained_modes, [*log, describe_cut("adapted meshes", modes, retained_modes)]

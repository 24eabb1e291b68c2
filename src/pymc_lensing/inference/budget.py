"""How much a fit may spend. `budget_scale` multiplies each limit.

Times are microseconds by the model's own estimate of its cost, so results do not depend on the machine.
"""

import numpy as np

from pymc_lensing.sampling.smc.moves import SamplingBudget

# A family that fits badly has a rough posterior, and could otherwise take any amount of time.
SMC_MICROSECONDS_PER_DRAW = 1.2e5
BLOB_CHAIN_MICROSECONDS = 5e8
NESTED_MICROSECONDS = 8e8

GENERIC_EVALUATION_COUNT = 5000  # for each particle, in a model with no lens
SECOND_PRIOR_DRAW_COUNT = 48

# Effective fractions of the reference's draws.
_MIN_SINGLE_STAGE_EFFICIENCY = 0.3  # one importance resampling reaches beta = 1
_MIN_INDEPENDENT_EFFICIENCY = 0.12  # independent Metropolis-Hastings proposals suffice


def get_evaluations_per_particle(efficiency: float, is_thorough: bool) -> int:
    if efficiency > _MIN_SINGLE_STAGE_EFFICIENCY:
        return 3
    if efficiency > _MIN_INDEPENDENT_EFFICIENCY:
        return 10
    return 60 if is_thorough else 25


def plan_budget(
    evaluation_count: float, efficiency: float, draw_count: int, is_thorough: bool
) -> SamplingBudget:
    """Share a run's evaluations. A poor reference gets fewer particles, so that they can still move."""
    required = get_evaluations_per_particle(efficiency, is_thorough)
    particle_count = int(
        np.clip(evaluation_count / required, 24 if is_thorough else 16, draw_count)
    )
    per_particle = float(np.clip(evaluation_count / particle_count, max(required, 20), 400))
    oversampling_factor = (
        min(1 / efficiency, 4) if efficiency > _MIN_INDEPENDENT_EFFICIENCY else 1.0
    )
    return SamplingBudget(particle_count, per_particle, oversampling_factor=oversampling_factor)

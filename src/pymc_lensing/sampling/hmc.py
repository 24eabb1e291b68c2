"""One Hamiltonian trajectory from each of many points."""

from collections.abc import Callable

import numpy as np

from pymc_lensing.data.validation import Floats


def integrate_trajectories(
    target: Callable[[Floats], tuple[Floats, Floats]],
    points: Floats,
    covariance_factor: Floats,
    step_sizes: Floats,
    leapfrog_step_count: int,
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return the end points and their log odds of acceptance.

    `covariance_factor` is one for all points or for each.
    """
    step_sizes, momentum = step_sizes[:, None], rng.normal(size=points.shape)
    with np.errstate(all="ignore"):  # a diverging trajectory is simply rejected
        logp, gradient = target(points)
        energy = (momentum**2).sum(axis=1) / 2 - logp
        for _ in range(leapfrog_step_count):
            momentum = momentum + step_sizes / 2 * np.vecmat(gradient, covariance_factor)
            points = points + step_sizes * np.matvec(covariance_factor, momentum)
            logp, gradient = target(points)
            momentum = momentum + step_sizes / 2 * np.vecmat(gradient, covariance_factor)
        return points, energy + logp - (momentum**2).sum(axis=1) / 2

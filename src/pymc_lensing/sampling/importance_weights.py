"""Effective sample sizes, tempering and resampling of weighted points."""

import numpy as np
from scipy import special

from pymc_lensing.data.validation import Floats, Ints


def compute_effective_size(log_weights: Floats) -> float:
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(1 / (special.softmax(log_weights) ** 2).sum())


def temper_weights(
    log_weights: Floats, min_effective_size: float, base: Floats | float = 0.0
) -> Floats:
    """Return `base` plus as much of the log weights as leaves that effective size."""
    power = 1.0
    while compute_effective_size(power * log_weights + base) < min_effective_size and power > 1e-20:
        power *= 0.8
    return power * log_weights + base


def resample_systematically(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return `count` indices, in order."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals / totals[-1], (np.arange(count) + rng.random()) / count)

"""A reference mixed with the model's own prior, for posteriors that no Student-t covers."""

import threading

import numpy as np
from scipy import special

from pymc_lensing.data.validation import Floats
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.smc.reference import Reference

_SHARES = np.array([0.8, 0.2])  # of the fitted reference, and of the prior


class DefensiveReference:
    """Bounds each weight by a multiple of the likelihood, even in a funnel's neck (Hesterberg 1995)."""

    def __init__(self, reference: Reference, prior: Density) -> None:
        self._reference, self._prior = reference, prior
        self.largest_component = reference.largest_component
        self._draw_lock = threading.Lock()  # the compiled prior sampler holds one generator

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        prior_count = rng.binomial(count, _SHARES[1])
        with self._draw_lock:
            from_prior = self._prior.vector.draw_prior(prior_count, int(rng.integers(2**31)))
        from_reference = self._reference.draw_points(count - len(from_prior), rng)
        return rng.permutation(np.vstack([from_reference, from_prior]))

    def compute_logp(self, points: Floats) -> Floats:
        terms = [self._reference.compute_logp(points), self._prior.compute_logp(points)]
        return np.asarray(special.logsumexp(terms, axis=0, b=_SHARES[:, None]))

    def compute_gradient(self, points: Floats) -> Floats:
        prior_logp, prior_gradient = self._prior.compute_logp_and_gradient(points)
        prior_share = _SHARES[1] * np.exp(prior_logp - self.compute_logp(points))[:, None]
        reference_gradient = self._reference.compute_gradient(points)
        return np.asarray((1 - prior_share) * reference_gradient + prior_share * prior_gradient)


type AnyReference = Reference | DefensiveReference

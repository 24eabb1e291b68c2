"""The samples of a nested run, their prior masses, and the posteriors that they can stand for."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.sampling.importance_weights import resample_systematically
from pymc_lensing.sampling.smc.tempering import Run

_PRIOR_VISIT_COUNT = (
    30.0  # visits' worth of belief that a level holds 1 / e of the mass of the one below
)


def compute_level_masses(visits: Floats, exceeds: Floats) -> Floats:
    """ln X of each level, from how often a visit to the one below rose above its threshold."""
    ratios = (exceeds + _PRIOR_VISIT_COUNT / np.e) / (visits + _PRIOR_VISIT_COUNT)
    return np.append(0.0, np.cumsum(np.log(ratios[:-1])))


def compute_shell_masses(log_masses: Floats) -> Floats:
    """ln of the prior mass between each level and the next."""
    return np.asarray(log_masses + np.log1p(-np.exp(np.diff(log_masses, append=-np.inf))))


@dataclass(frozen=True)
class NestedSamples:
    thresholds: Floats
    visits: Floats  # by walker and level
    exceeds: Floats
    round_trips: Ints  # of each walker, between the prior and the posterior
    points: Floats
    log_prior: Floats
    log_likelihood: Floats
    walker: Ints

    @property
    def shell(self) -> Ints:
        return np.searchsorted(self.thresholds, self.log_likelihood) - 1

    def compute_log_masses(self, omitted_walker: int = -1) -> Floats:
        """The prior mass that each sample stands for, perhaps with one walker left out."""
        is_kept, shell = np.arange(len(self.visits)) != omitted_walker, self.shell
        shells = compute_shell_masses(
            compute_level_masses(self.visits[is_kept].sum(0), self.exceeds[is_kept].sum(0))
        )
        sharing = np.bincount(shell, is_kept[self.walker]).clip(1)
        return np.where(is_kept[self.walker], shells[shell] - np.log(sharing[shell]), -np.inf)

    def compute_weights(self, log_likelihood: Floats) -> Floats:
        return np.asarray(special.softmax(self.compute_log_masses() + log_likelihood))

    def estimate_log_evidence(self, log_likelihood: Floats) -> tuple[float, Floats]:
        """ln Z, and each walker's part in its error, by the jackknife."""
        total, *rest = (
            special.logsumexp(self.compute_log_masses(omitted_walker) + log_likelihood)
            for omitted_walker in range(-1, len(self.visits))
        )
        return float(total), (len(rest) - 1) * (np.mean(rest) - np.array(rest))

    def draw_runs(
        self, log_likelihood: Floats, draw_count: int, rng: np.random.Generator
    ) -> list[Run]:
        """Equal draws under any likelihood of the samples. Their order keeps walkers apart."""
        count, order = len(self.visits), np.argsort(self.walker, kind="stable")
        rows = resample_systematically(
            self.compute_weights(log_likelihood)[order], count * draw_count, rng
        )
        chosen = order[rows].reshape(count, draw_count)
        value, parts = self.estimate_log_evidence(log_likelihood)
        values = value + parts - special.logsumexp(parts) + np.log(count)
        logp, is_unconverged = self.log_prior + log_likelihood, bool(self.round_trips.sum() < count)
        return [
            Run(
                self.points[rows],
                logp[rows],
                log_evidence,
                0.0,
                len(self.thresholds),
                is_unconverged,
            )
            for rows, log_evidence in zip(chosen, values, strict=True)
        ]

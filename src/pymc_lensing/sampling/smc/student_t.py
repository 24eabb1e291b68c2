"""A transformed Student-t, and its fit to gradients or to weighted points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats
from pymc_lensing.sampling.density import Target
from pymc_lensing.sampling.importance_weights import compute_effective_size, temper_weights
from pymc_lensing.sampling.smc.transform_fitting import GradientFit, select_transforms
from pymc_lensing.sampling.smc.transforms import Transform, apply_inverses, invert_sequence

_DEGREES_OF_FREEDOM = 10.0
_MAX_TRANSFORMED_SIZE = 30  # parameters. With more, choosing transforms costs more than it saves


@dataclass(frozen=True)
class TransformedStudentT(Record):
    """A density that is a Student-t once its transforms are inverted."""

    mean: Floats
    covariance_factor: Floats  # lower Cholesky factor of the scale matrix
    transforms: Sequence[Transform] = ()

    @classmethod
    def from_covariance(cls, mean: Floats, covariance: Floats) -> TransformedStudentT:
        return cls(mean, np.linalg.cholesky(covariance))

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        stretch = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        points = (
            self.mean
            + stretch * rng.normal(size=(count, len(self.mean))) @ self.covariance_factor.T
        )
        return apply_inverses(invert_sequence(self.transforms), points)[0]

    def _whiten(self, points: Floats) -> tuple[Floats, Callable[[Floats], Floats], Floats]:
        """The log density, the transforms' `pull_back_gradient`, and the whitened points."""
        size, (points, logp, pull_back_gradient) = (
            len(self.mean),
            apply_inverses(self.transforms, points),
        )
        logp += special.gammaln((_DEGREES_OF_FREEDOM + size) / 2) - special.gammaln(
            _DEGREES_OF_FREEDOM / 2
        )
        logp -= (
            size / 2 * np.log(_DEGREES_OF_FREEDOM * np.pi)
            + np.log(np.diag(self.covariance_factor)).sum()
        )
        offsets = (points - self.mean).T
        white = linalg.solve_triangular(
            self.covariance_factor, offsets, lower=True, check_finite=False
        )
        logp = logp - (_DEGREES_OF_FREEDOM + size) / 2 * np.log1p(
            (white**2).sum(axis=0) / _DEGREES_OF_FREEDOM
        )
        return logp, pull_back_gradient, white

    def compute_logp(self, points: Floats) -> Floats:
        return self._whiten(points)[0]

    def compute_logp_and_gradient(self, points: Floats) -> tuple[Floats, Floats]:
        logp, pull_back_gradient, white = self._whiten(points)
        solved = linalg.solve_triangular(
            self.covariance_factor, white, lower=True, trans="T", check_finite=False
        )
        return logp, pull_back_gradient(
            (
                -(_DEGREES_OF_FREEDOM + len(white))
                * solved
                / (_DEGREES_OF_FREEDOM + (white**2).sum(axis=0))
            ).T
        )

    def refit_to_points(self, points: Floats, weights: Floats) -> TransformedStudentT:
        """Move towards the moments of weighted points, as far as the change exceeds their noise."""
        white, size = self._whiten(points)[2], len(self.mean)
        shift = white @ weights
        covariance = (white.T - shift).T * weights @ (white.T - shift)
        change = shift @ shift + ((covariance - np.eye(size)) ** 2).sum() / 2
        noise = size * (size + 3) / 2 * (weights**2).sum()
        step = np.clip(1 - noise / change, 0.1, 1 / (1 + size * (weights**2).sum()))
        covariance_factor = self.covariance_factor @ np.linalg.cholesky(
            step * covariance + (1 - step) * np.eye(size)
        )
        return replace(
            self,
            mean=self.mean + step * self.covariance_factor @ shift,
            covariance_factor=covariance_factor,
        )

    def fit_to_gradients(self, density: Target, rng: np.random.Generator) -> TransformedStudentT:
        """Follow the density's gradient at a few rounds of draws. Its values judge each fit."""
        best, size = self, len(self.mean)
        pooled: list[Floats] = [np.zeros((0, size)), np.zeros(0), np.zeros((0, size)), np.zeros(0)]
        for draws_per_parameter in (4, 4, 6, 8) if size <= _MAX_TRANSFORMED_SIZE else ():
            new = best.draw_points(draws_per_parameter * size + 8, rng)
            logp, gradient = density.compute_logp_and_gradient(new)
            is_finite, ratio = np.isfinite(logp), logp - best.compute_logp(new)
            if is_finite.mean() < 0.7:  # a wall, which no gradient shows
                break
            latest = zip(pooled, (new, logp, gradient, ratio), strict=True)
            points, logp, gradients, ratios = pooled = [
                np.concatenate([a, b[is_finite]]) for a, b in latest
            ]
            weights = special.softmax(temper_weights(ratios, len(points) / 2))
            transforms, fit = select_transforms(GradientFit(points, gradients, weights))
            fitted = replace(
                self.from_covariance(fit.mean, fit.covariance_factor @ fit.covariance_factor.T),
                transforms=transforms,
            )
            old_variance, new_variance = (
                np.cov(logp - q.compute_logp(points), aweights=weights) for q in (best, fitted)
            )
            best = fitted if new_variance < old_variance else best
            if compute_effective_size(ratio) > 0.6 * len(new) and len(points) > len(new):
                break
        return best

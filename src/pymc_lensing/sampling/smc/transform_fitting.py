"""Choosing the transforms after which a posterior's gradient is linear, as a normal's is.

A gradient says far more than a draw: a hundred fix a shape that would take thousands of those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pymc_lensing.data.validation import Floats
from pymc_lensing.sampling.smc.transforms import (
    MAX_POLYNOMIAL_SIGMAS,
    PolynomialShear,
    Skew,
    Transform,
    invert_transform,
)

_MAX_TRANSFORM_COUNT = 20
_MISFIT_FLOOR = 0.1  # a misfit that does not matter, as the variance of a whitened gradient


class GradientFit:
    """Weighted points and gradients, and the normal whose gradient fits them best.

    A direction that fits badly, as one against a wall does, has little weight in the others.
    Leading axes of the points and gradients hold candidate versions of them, which are fitted at once.
    """

    def __init__(self, points: Floats, gradients: Floats, weights: Floats) -> None:
        self.points, self.gradients, self.weights = points, gradients, weights
        centre, mean_gradient = weights[None] @ points, weights[None] @ gradients
        sqrt_weights, identity = np.sqrt(weights)[:, None], np.eye(points.shape[-1])
        offsets = sqrt_weights * (points - centre)
        covariance_factor = np.linalg.cholesky(offsets.mT @ offsets)
        offsets, whitened_gradients = (
            offsets @ np.linalg.inv(covariance_factor).mT,
            sqrt_weights * (gradients - mean_gradient) @ covariance_factor,
        )
        slopes = offsets.mT @ whitened_gradients
        residuals = whitened_gradients - offsets @ slopes
        noise, axes = np.linalg.eigh(residuals.mT @ residuals + _MISFIT_FLOOR * identity)
        # A curvature shows in two gradients, and the less noisy one counts for more.
        shares = axes.mT @ slopes @ axes / (1 + noise[..., None, :] / noise[..., None])
        curvature, axes = np.linalg.eigh(-axes @ (shares + shares.mT) @ axes.mT)
        rescale = axes / np.sqrt(np.maximum(abs(curvature), 0.1))[..., None, :] @ axes.mT
        self.covariance_factor, self.residuals = covariance_factor @ rescale, residuals @ rescale
        self.mean = (centre + mean_gradient @ self.covariance_factor @ self.covariance_factor.mT)[
            ..., 0, :
        ]

    @cached_property
    def _noise(self) -> Floats:
        return self.residuals.mT @ self.residuals + _MISFIT_FLOOR * np.eye(self.points.shape[-1])

    @property
    def misfit(self) -> Floats:
        return np.asarray(np.linalg.slogdet(self._noise)[1])

    def _apply_inverse(self, transform: Transform) -> tuple[Floats, Floats]:
        points = transform.apply_inverse(self.points)[0]
        return points, invert_transform(transform).pull_back_gradient(points, self.gradients)

    def refit_after(self, transform: Transform) -> GradientFit:
        return GradientFit(*self._apply_inverse(transform), self.weights)

    def refit_after_each(self, transforms: Sequence[Transform]) -> GradientFit:
        points, gradients = zip(*map(self._apply_inverse, transforms), strict=True)
        return GradientFit(np.array(points), np.array(gradients), self.weights)

    def _fit_shear(self, shear: PolynomialShear) -> PolynomialShear:
        """One step of Gauss and Newton, of at most three widths of the coordinates that it moves."""
        free = np.delete(np.eye(len(self.mean)), shear.axes, axis=0)
        precision = free @ np.linalg.inv(self.covariance_factor @ self.covariance_factor.T) @ free.T
        directions = 3 * np.linalg.inv(np.linalg.cholesky(precision)) @ free
        whiten = np.linalg.inv(np.linalg.cholesky(self._noise)).T
        moved = self.refit_after(replace(shear, amount=1e-3 * directions[:, None])).residuals
        jacobian = ((moved - self.residuals) @ whiten).reshape(len(moved), -1) / 1e-3
        projection = jacobian @ (self.residuals @ whiten).ravel()
        step = np.linalg.lstsq(jacobian @ jacobian.T, -projection)[0]
        return replace(shear, amount=step / max(abs(step).max(), 1) @ directions)

    def propose_skews(self) -> Iterator[Skew]:
        """Of the coordinates whose gradients fit worst."""
        inverse_factor, scale = (
            np.linalg.inv(self.covariance_factor),
            np.linalg.norm(self.covariance_factor, axis=1),
        )
        misfits = ((self.residuals @ inverse_factor) ** 2).sum(axis=0) / (inverse_factor**2).sum(
            axis=0
        )
        for axis in np.argsort(misfits)[-3:]:
            for skew in (-0.9, -0.3, 0.3, 0.9):
                yield Skew(int(axis), self.mean[axis], scale[axis], np.array([skew]))

    def propose_shears(self) -> Iterator[PolynomialShear]:
        """Those along which the misfit falls fastest."""
        # Until it is straight, a curved ridge's gradients make it seem narrower than its draws do.
        scale, size = np.sqrt(self.weights @ (self.points - self.mean) ** 2), len(self.mean)
        units = ((self.points - self.mean) / scale).clip(
            -MAX_POLYNOMIAL_SIGMAS, MAX_POLYNOMIAL_SIGMAS
        )
        weighted_residuals = (
            np.linalg.solve(self._noise, self.residuals.T).T * np.sqrt(self.weights)[:, None]
        )
        directions = self.covariance_factor / scale[:, None]
        along, whitened_gradients = (
            weighted_residuals @ directions.T,
            self.gradients @ self.covariance_factor,
        )
        i, j = (pairs := np.transpose(np.triu_indices(size))).T
        terms, term_gradients = (
            units[:, i] * units[:, j],
            units[:, i] * along[:, j] + units[:, j] * along[:, i],
        )
        slopes = term_gradients.T @ whitened_gradients - terms.T @ weighted_residuals
        # A shear cannot move its own axes.
        slopes -= np.matvec(
            np.linalg.pinv(directions[pairs], 1e-9), np.matvec(directions[pairs], slopes)
        )
        best = pairs[np.argsort(-(slopes**2).sum(axis=1) / (self.weights @ terms**2))[:3]]
        for axes in [*best, *(np.full(3, a) for a, b in best if a == b)]:
            if len(set(axes)) < size:
                yield self._fit_shear(
                    PolynomialShear(axes, self.mean[axes], scale[axes], np.zeros(size))
                )


def select_transforms(fit: GradientFit) -> tuple[list[Transform], GradientFit]:
    """Add transforms while each explains more than chance would."""
    transforms: list[Transform] = []
    chance_misfit = len(fit.mean) * (fit.weights**2).sum()
    while len(transforms) < _MAX_TRANSFORM_COUNT:
        candidates: list[Transform] = [*fit.propose_shears(), *fit.propose_skews()]
        penalties = [
            chance_misfit * (1.5 if isinstance(transform, PolynomialShear) else 1)
            for transform in candidates
        ]
        misfits = fit.refit_after_each(candidates).misfit + penalties
        if not misfits[best := int(misfits.argmin())] < fit.misfit:
            break
        transforms, fit = [*transforms, candidates[best]], fit.refit_after(candidates[best])
    return transforms, fit

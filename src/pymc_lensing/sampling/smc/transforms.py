"""Invertible maps that bring a posterior nearer to a normal. Points are rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats, Ints

MAX_POLYNOMIAL_SIGMAS = 5.0  # standard deviations; further out a polynomial would diverge


@dataclass(frozen=True)
class Skew(Record):
    """A sinh-arcsinh map of one coordinate, such as one whose posterior leans on a bound."""

    axis: int
    centre: float
    scale: float
    amount: Floats  # the skew

    def _compute_angle(self, points: Floats) -> Floats:
        return np.arcsinh((points[:, self.axis] - self.centre) / self.scale)

    def apply_inverse(self, points: Floats) -> tuple[Floats, Floats | float]:
        """Also return the log Jacobian."""
        angle, mapped = self._compute_angle(points), points.copy()
        mapped[:, self.axis] = self.centre + self.scale * np.sinh(angle - self.amount)
        return mapped, np.log(np.cosh(angle - self.amount) / np.cosh(angle))

    def pull_back_gradient(self, points: Floats, gradient: Floats) -> Floats:
        """Carry the gradient of a log density from `apply_inverse(points)` back to the points."""
        angle, result = self._compute_angle(points), gradient.copy()
        grad_angle = gradient[:, self.axis] * self.scale * np.cosh(angle - self.amount)
        grad_angle += np.tanh(angle - self.amount) - np.tanh(angle)
        result[:, self.axis] = grad_angle / (self.scale * np.cosh(angle))
        return result


@dataclass(frozen=True)
class PolynomialShear(Record):
    """The other coordinates are displaced by the product of those in `axes`, which keeps volumes.

    It follows degeneracies such as that of shear with ellipticity times slope.
    """

    axes: Ints
    centre: Floats
    scale: Floats
    amount: Floats  # the displacement, which is zero at the axes

    def _compute_factors(self, points: Floats) -> Floats:
        along = (points[..., self.axes] - self.centre) / self.scale
        return np.asarray(along.clip(-MAX_POLYNOMIAL_SIGMAS, MAX_POLYNOMIAL_SIGMAS))

    def apply_inverse(self, points: Floats) -> tuple[Floats, Floats | float]:
        return points - self._compute_factors(points).prod(
            axis=-1, keepdims=True
        ) * self.amount, 0.0

    def pull_back_gradient(self, points: Floats, gradient: Floats) -> Floats:
        factors, grad_product = self._compute_factors(points), np.vecdot(gradient, self.amount)
        result = gradient + np.zeros_like(points)
        for i, axis in enumerate(self.axes):
            others = factors[..., :i].prod(axis=-1) * factors[..., i + 1 :].prod(axis=-1)
            result[..., axis] -= (
                grad_product
                * others
                * (abs(factors[..., i]) < MAX_POLYNOMIAL_SIGMAS)
                / self.scale[i]
            )
        return result


type Transform = Skew | PolynomialShear


def invert_transform(transform: Transform) -> Transform:
    return replace(transform, amount=-transform.amount)


def invert_sequence(transforms: Sequence[Transform]) -> list[Transform]:
    """Return the sequence whose inverses apply `transforms`."""
    return [invert_transform(transform) for transform in transforms[::-1]]


def apply_inverses(
    transforms: Sequence[Transform], points: Floats
) -> tuple[Floats, Floats | float, Callable[[Floats], Floats]]:
    """Return the points after each inverse in turn, the log Jacobian, and a gradient's pullback."""
    total: Floats | float = 0.0
    inputs = []
    for transform in transforms:
        inputs.append(points)
        points, log_jacobian = transform.apply_inverse(points)
        total = total + log_jacobian

    def pull_back_gradient(gradient: Floats) -> Floats:
        for transform, transform_input in zip(transforms[::-1], inputs[::-1], strict=True):
            gradient = transform.pull_back_gradient(transform_input, gradient)
        return gradient

    return points, total, pull_back_gradient

"""Maximising a density from many points at once, and measuring the widths of its modes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.sampling.density import Target

_CONVERGED_STEP_COUNT = 3  # in a row, whose predicted increase is below the tolerance
_MAX_STEP = 0.5  # prior widths
_MAX_RIVAL_DEFICIT_NATS, _MIN_RIVAL_DISTANCE = 20.0, 2.0  # the latter in prior widths


@dataclass(frozen=True)
class Mode(Record):
    point: Floats
    covariance: Floats
    logp: float = -np.inf

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the density's integral around the mode."""
        return float(self.logp + np.linalg.slogdet(2 * np.pi * self.covariance)[1] / 2)

    def compute_distance(self, point: Floats) -> float:
        """In standard deviations."""
        offset = point - self.point
        return float(np.sqrt(abs(offset @ np.linalg.solve(self.covariance, offset))))


def create_initial_modes(points: Floats, sd: Floats) -> list[Mode]:
    """Return starts for `maximise_density`, whose first steps are scaled by `sd`."""
    return [Mode(point, np.diag(sd**2)) for point in points]


def maximise_density(
    density: Target, starts: Sequence[Mode], max_step_count: int, tolerance: float
) -> list[Mode]:
    """Run BFGS from every start in lockstep, and return the best first. A step is one batch.

    SciPy's line searches spend many evaluations on a mesh's small kinks, and stop at -inf.
    """
    points = np.array([start.point for start in starts])
    covariances = np.array([start.covariance for start in starts])
    logp, gradients = density.compute_logp_and_gradient(points)
    fractions, converged_step_counts = np.ones(len(points)), np.zeros(len(points))
    for _ in range(max_step_count):
        newton = np.einsum("nij,nj->ni", covariances, gradients)
        is_active = np.isfinite(logp) & (converged_step_counts < _CONVERGED_STEP_COUNT)
        if not (active := np.flatnonzero(is_active & newton.any(axis=1))).size:
            break
        lengths = np.abs(newton[active] / density.prior_width).max(axis=1) / _MAX_STEP
        steps = newton[active] * (fractions[active] / np.maximum(lengths, 1))[:, None]
        trials = density.compute_logp_and_gradient(points[active] + steps)
        for i, step, new_logp, new_gradient in zip(active, steps, *trials, strict=True):
            change, predicted_increase = gradients[i] - new_gradient, step @ gradients[i]
            if np.isfinite(new_logp) and (curvature := step @ change) > 1e-3 * predicted_increase:
                left = np.eye(len(step)) - np.outer(step, change) / curvature
                covariances[i] = left @ covariances[i] @ left.T + np.outer(step, step) / curvature
            elif new_logp > logp[i]:  # the slope is still rising
                covariances[i] += 2 * np.outer(step, step) / predicted_increase
            converged_step_counts[i] = (
                converged_step_counts[i] + 1 if predicted_increase < tolerance else 0
            )
            if new_logp > logp[i]:
                points[i], logp[i], gradients[i] = points[i] + step, new_logp, new_gradient
                fractions[i] = min(1, 3 * fractions[i])
            else:
                fractions[i] *= 0.4
    return [Mode(points[i], covariances[i], logp[i]) for i in np.argsort(-logp, kind="stable")]


def deduplicate_modes(
    modes: Sequence[Mode], max_deficit: float = np.inf, min_distance: float = 4.0
) -> list[Mode]:
    """Of modes in order, keep those within `max_deficit` nats of the best and not near a better one."""
    retained: list[Mode] = []
    for mode in modes:
        is_duplicate = any(
            better.compute_distance(mode.point) < min_distance for better in retained
        )
        if np.isfinite(mode.logp) and mode.logp >= modes[0].logp - max_deficit and not is_duplicate:
            retained.append(mode)
    return retained


def select_modes(modes: Sequence[Mode], count: int, prior_width: Floats) -> list[Mode]:
    """Keep the first `count` of modes in order, and a fifth more that lie far from those.

    Stalled optimisations along one ridge pass for distinct, and could displace a real rival.
    """
    retained = list(modes[:count])
    for mode in modes[count:]:
        distance = min(
            np.linalg.norm((mode.point - other.point) / prior_width) for other in retained
        )
        is_rival = (
            distance > _MIN_RIVAL_DISTANCE and mode.logp > modes[0].logp - _MAX_RIVAL_DEFICIT_NATS
        )
        if is_rival and len(retained) < count + count // 5:
            retained.append(mode)
    return retained


def estimate_covariance(density: Target, mode: Mode) -> Mode:
    """Measure the curvature from gradients one standard deviation out, which ignores small kinks."""
    size, width = len(mode.point), density.prior_width
    variances, axes = np.linalg.eigh(mode.covariance / np.outer(width, width))
    factor = width[:, None] * axes * np.sqrt(np.clip(variances, 1e-20, 1))
    for _ in range(5):
        logp, gradients = density.compute_logp_and_gradient(
            mode.point + np.vstack([factor.T, -factor.T])
        )
        is_outside = ~np.isfinite(logp.reshape(2, size)).all(axis=0)
        if is_outside.any():
            factor = factor * np.where(is_outside, 0.3, 1)
            continue
        forward, backward = (gradients @ factor).reshape(2, size, size)
        curvature, axes = np.linalg.eigh((backward - forward + (backward - forward).T) / 4)
        curvature = np.maximum(np.abs(curvature), 0.1)
        factor = factor @ axes / np.sqrt(curvature)
        if np.abs(np.log(curvature)).max() < 1.4:
            break
    return Mode(mode.point, factor @ factor.T, mode.logp)


def match_targets(
    compute_residuals: Callable[[Floats], Floats],
    anchor: Floats,
    free_indices: Ints,
    prior_width: Floats,
    anchor_weight: float,
    start: Floats | None = None,
    **solver_options: float,
) -> Floats:
    """Return the point that minimises the squared residuals, plus a penalty on leaving `anchor`.

    Only `free_indices` change. The penalty's residuals are `anchor_weight` for each prior width.
    """
    width, start = prior_width[free_indices], anchor if start is None else start
    if not len(free_indices):
        return start

    def build_point(steps: Floats) -> Floats:
        point = anchor.copy()
        point[free_indices] += width * steps
        return point

    def compute_all_residuals(steps: Floats) -> Floats:
        residuals = np.nan_to_num(compute_residuals(build_point(steps)), nan=1e3).clip(-1e3, 1e3)
        return np.append(residuals, anchor_weight * steps)

    initial_steps = (start - anchor)[free_indices] / width
    return build_point(
        optimize.least_squares(compute_all_residuals, initial_steps, **solver_options).x
    )

"""The normalised density that SMC starts from: a transformed Student-t at each mode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats
from pymc_lensing.sampling.density import Target
from pymc_lensing.sampling.importance_weights import compute_effective_size, temper_weights
from pymc_lensing.sampling.optimisation import Mode
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.smc.student_t import TransformedStudentT


@dataclass(frozen=True)
class Reference(Record):
    components: Sequence[TransformedStudentT]
    shares: Floats

    @classmethod
    def from_masses(
        cls, components: Sequence[TransformedStudentT], log_masses: Floats
    ) -> Reference:
        shares = 0.9 * special.softmax(log_masses) + 0.1 / len(components)  # no mode goes unvisited
        return cls(components, shares)

    @classmethod
    def from_modes(cls, modes: Sequence[Mode]) -> Reference:
        masses = [mode.log_mass for mode in modes]
        return cls.from_masses(
            [TransformedStudentT.from_covariance(m.point, m.covariance) for m in modes],
            np.array(masses),
        )

    @property
    def largest_component(self) -> TransformedStudentT:
        return self.components[int(np.argmax(self.shares))]

    def fit_to_gradients(self, density: Target, rng: np.random.Generator) -> Reference:
        """With transforms fitted to the two largest components."""
        components = list(self.components)
        for i in np.argsort(-self.shares)[:2]:
            components[i] = components[i].fit_to_gradients(density, rng)
        return replace(self, components=components)

    def add_prior_component(self, vector: ParameterVector) -> Reference:
        """Give half of the draws to a component as wide as the prior."""
        median, width = vector.prior_median, vector.prior_width
        wide = TransformedStudentT.from_covariance(median, np.diag(width**2))
        return Reference([*self.components, wide], np.append(self.shares, 1) / 2)

    def draw_points(self, count: int, rng: np.random.Generator) -> Floats:
        counts = rng.multinomial(count, self.shares)
        draws = [
            component.draw_points(n, rng)
            for component, n in zip(self.components, counts, strict=True)
        ]
        return rng.permutation(np.vstack(draws))

    def _compute_log_terms(self, points: Floats) -> Floats:
        return np.array(
            [
                p.compute_logp(points) + np.log(s)
                for p, s in zip(self.components, self.shares, strict=True)
            ]
        )

    def compute_logp(self, points: Floats) -> Floats:
        return np.asarray(np.logaddexp.reduce(self._compute_log_terms(points)))

    def compute_gradient(self, points: Floats) -> Floats:
        logps, gradients = zip(
            *(p.compute_logp_and_gradient(points) for p in self.components), strict=True
        )
        shares = special.softmax(logps + np.log(self.shares)[:, None], axis=0)
        return np.asarray(np.einsum("kn,knd->nd", shares, gradients))

    def split_largest(self) -> Reference:
        """Cut the largest component in two, along its strongest degeneracy."""
        largest = int(np.argmax(self.shares))
        component = self.components[largest]
        scales = np.linalg.norm(component.covariance_factor, axis=1)
        shift = (
            0.7
            * component.covariance_factor
            @ np.linalg.svd(component.covariance_factor / scales[:, None])[2][0]
        )
        components = [*self.components, replace(component, mean=component.mean + shift)]
        components[largest] = replace(component, mean=component.mean - shift)
        shares = np.append(self.shares, self.shares[largest])
        shares[[largest, -1]] /= 2
        return Reference(components, shares)

    def refit_to_points(self, points: Floats, log_weights: Floats) -> Reference:
        """One step of expectation-maximisation. Each mode's weights are tempered until usable."""
        log_responsibilities = special.log_softmax(self._compute_log_terms(points), axis=0)
        components = []
        for component, log_responsibility in zip(
            self.components, log_responsibilities, strict=True
        ):
            min_effective_size = min(
                5 * points.shape[1] + 25, compute_effective_size(log_responsibility) / 2
            )
            components.append(
                component.refit_to_points(
                    points,
                    special.softmax(
                        temper_weights(log_weights, min_effective_size, log_responsibility)
                    ),
                )
            )
        return Reference.from_masses(
            components, special.logsumexp(log_weights + log_responsibilities, axis=1)
        )


def _improve_reference(reference: Reference, points: Floats, log_weights: Floats) -> Reference:
    """Refit the reference, and split its largest component if the points justify that."""
    best = reference.refit_to_points(points, log_weights)
    count, parameter_count = (
        compute_effective_size(log_weights),
        points.shape[1] * (points.shape[1] + 3) / 2,
    )
    if count < 0.75 * parameter_count * (len(best.components) + 1):
        return best
    split = best.split_largest()
    for _ in range(5):
        split = split.refit_to_points(points, log_weights)
    improvement = special.softmax(log_weights) @ (
        split.compute_logp(points) - best.compute_logp(points)
    )
    return split if improvement * count > parameter_count else best


def match_reference(reference: Reference, draws: Floats) -> Reference:
    """A reference fitted to draws from the posterior."""
    points, copies = np.unique(draws, axis=0, return_counts=True)
    for _ in range(3):
        reference = _improve_reference(reference, points, np.log(copies))
    return reference


def fit_reference(
    density: Target,
    reference: Reference,
    batch_size: int,
    target_efficiency: float,
    rng: np.random.Generator,
) -> tuple[Reference, float]:
    """Improve a reference by importance sampling, until its efficiency is `target_efficiency`. Also return that.

    Its draws are thrown away, so the runs that follow are independent and their ln Z unbiased.
    """
    proposals, counts = [], []
    points, logp = np.zeros((0, len(density.prior_width))), np.zeros(0)
    for growth in (1, 1, 2, 2, 3, 3):
        new = reference.draw_points(growth * batch_size, rng)
        new_logp = density.compute_logp(new)
        is_finite = np.isfinite(new_logp)
        points, logp = np.vstack([points, new[is_finite]]), np.append(logp, new_logp[is_finite])
        efficiency = compute_effective_size(new_logp - reference.compute_logp(new)) / len(new)
        if efficiency > target_efficiency or len(logp) < 2:
            break
        proposals.append(reference)
        counts.append(np.log(growth))
        pooled = special.logsumexp(
            np.array([q.compute_logp(points) for q in proposals]).T + counts, axis=1
        )
        reference = _improve_reference(reference, points, logp - pooled)
        if efficiency > 2 / 3 * target_efficiency and len(proposals) > 1:
            break
    return reference, efficiency

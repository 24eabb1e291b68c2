"""Moves that leave the tempered density q^(1 - beta) p^beta invariant."""

from dataclasses import dataclass

import numpy as np

from pymc_lensing.data.validation import Flags, Floats, Ints
from pymc_lensing.sampling.density import Target
from pymc_lensing.sampling.hmc import integrate_trajectories
from pymc_lensing.sampling.smc.defensive import AnyReference
from pymc_lensing.sampling.smc.transforms import apply_inverses, invert_sequence

GRADIENT_COST = 3  # evaluations
_MIN_INDEPENDENT_ACCEPTANCE, _TARGET_HMC_ACCEPTANCE = 0.1, 0.7
# The diversity at which moves stop, and the most rounds of independent proposals. Particles chosen
# from a surplus of draws owe little to one another, even where they are copies.
_PLAIN_LIMITS, _OVERSAMPLED_LIMITS = (0.65, 6), (0.5, 3)


@dataclass(frozen=True)
class SamplingBudget:
    particle_count: int
    max_evaluation_count: float  # for each particle
    hmc_only: bool = False  # with short stages, for tails that the reference misses
    oversampling_factor: float = 1.0  # draws from the reference for each particle, to choose from

    @property
    def ess_thresholds(self) -> tuple[float, float]:
        """The effective fraction of the particles that a stage must keep, and that the last must."""
        return (0.85, 0.85) if self.hmc_only else (0.5, 0.35)


@dataclass
class Particles:
    points: Floats
    log_reference: Floats
    log_ratio: Floats  # of the unnormalised posterior to the reference

    def select(self, indices: Ints) -> Particles:
        return Particles(*(values[indices] for values in vars(self).values()))

    def compute_tempered_logp(self, beta: float) -> Floats:
        return self.log_reference + beta * self.log_ratio

    def compute_diversity(self) -> float:
        """Return the effective fraction of the particles, counting copies of one as a single draw."""
        copy_counts = np.unique(self.points, axis=0, return_counts=True)[1]
        return float(len(self.points) / (copy_counts**2).sum())

    def accept(self, proposals: Particles, log_odds: Floats, rng: np.random.Generator) -> Flags:
        """Apply Metropolis's rule, and return which proposals were accepted."""
        is_accepted = np.log(rng.random(len(log_odds))) < log_odds
        for name, values in vars(self).items():
            values[is_accepted] = getattr(proposals, name)[is_accepted]
        return np.asarray(is_accepted)


class ParticleMover:
    """Proposes fresh draws from the reference while they are accepted, and otherwise uses HMC."""

    def __init__(self, density: Target, reference: AnyReference, budget: SamplingBudget) -> None:
        self._density, self._reference, self._budget = density, reference, budget
        self._evaluation_count, self._uses_reference, self._step_size = (
            0.0,
            not budget.hmc_only,
            0.5,
        )

    @property
    def is_exhausted(self) -> bool:
        return self._evaluation_count >= self._budget.max_evaluation_count

    def _build_particles(self, points: Floats, logp: Floats) -> Particles:
        log_reference = self._reference.compute_logp(points)
        return Particles(points, log_reference, logp - log_reference)

    def draw_particles(self, count: int, rng: np.random.Generator) -> Particles:
        self._evaluation_count += count / self._budget.particle_count
        points = self._reference.draw_points(count, rng)
        return self._build_particles(points, self._density.compute_logp(points))

    def _run_hmc(self, particles: Particles, beta: float, rng: np.random.Generator) -> Flags:
        """Take one trajectory, in the coordinates in which the largest component is a Student-t."""
        proposals, component = particles, self._reference.largest_component

        def compute_tempered(untransformed: Floats) -> tuple[Floats, Floats]:
            nonlocal proposals
            self._evaluation_count += GRADIENT_COST
            points, log_jacobian, pull_back = apply_inverses(
                invert_sequence(component.transforms), untransformed
            )
            logp, gradient = self._density.compute_logp_and_gradient(points)
            proposals = self._build_particles(points, logp)
            gradient = beta * gradient + (1 - beta) * self._reference.compute_gradient(points)
            return proposals.compute_tempered_logp(beta) + log_jacobian, pull_back(gradient)

        starts = apply_inverses(component.transforms, particles.points)[0]
        step_sizes = self._step_size * rng.uniform(0.5, 1.3, len(starts))
        leapfrog_step_count = int(np.clip(1.2 / self._step_size, 2, 10))
        _, log_odds = integrate_trajectories(
            compute_tempered,
            starts,
            component.covariance_factor,
            step_sizes,
            leapfrog_step_count,
            rng,
        )
        is_accepted = particles.accept(proposals, log_odds, rng)
        self._step_size *= np.exp(1.5 * (is_accepted.mean() - _TARGET_HMC_ACCEPTANCE))
        return is_accepted

    def move_particles(self, particles: Particles, beta: float, rng: np.random.Generator) -> None:
        is_oversampled, (count, size) = self._budget.oversampling_factor > 1, particles.points.shape
        min_diversity, max_round_count = _OVERSAMPLED_LIMITS if is_oversampled else _PLAIN_LIMITS
        if (
            is_oversampled
            and self._uses_reference
            and particles.compute_diversity() > min_diversity
        ):
            return
        for _ in range(max_round_count):
            if not self._uses_reference:
                break
            proposals = self.draw_particles(count, rng)
            is_accepted = particles.accept(
                proposals, beta * (proposals.log_ratio - particles.log_ratio), rng
            )
            self._uses_reference = bool(is_accepted.mean() > _MIN_INDEPENDENT_ACCEPTANCE)
            if self._uses_reference and particles.compute_diversity() > min_diversity:
                return
        # Once the reference fails, only HMC carries particles to the posterior, so it must mix.
        min_move_count = (
            1 if self._uses_reference else 3 if size >= 30 or self._budget.hmc_only else 2
        )
        move_counts = np.zeros(count)
        while not self.is_exhausted and (
            particles.compute_diversity() < min_diversity or np.median(move_counts) < min_move_count
        ):
            move_counts += self._run_hmc(particles, beta, rng)

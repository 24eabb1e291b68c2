"""SMC for a model with no unknown count: measure its modes, fit a reference, and temper."""

from dataclasses import dataclass

import numpy as np

from pymc_lensing.inference import budget
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import (
    Mode,
    create_initial_modes,
    deduplicate_modes,
    estimate_covariance,
    maximise_density,
)
from pymc_lensing.sampling.parameter_vector import build_total_logp
from pymc_lensing.sampling.smc.defensive import DefensiveReference
from pymc_lensing.sampling.smc.moves import SamplingBudget
from pymc_lensing.sampling.smc.reference import Reference, fit_reference, match_reference
from pymc_lensing.sampling.smc.tempering import Run, run_independent_smcs
from pymc_lensing.sampling.stages import Stages

_MAX_PEAK_DEFICIT_NATS = 32.0  # of a mode whose width is measured
_MAX_MODE_DEFICIT_NATS = 12.0  # in mass, of a mode that is sampled
_MAX_MODE_COUNT = 12
_LENS_TARGET_EFFICIENCY, _GENERIC_TARGET_EFFICIENCY = 0.45, 0.7
_MAX_SCATTER = 5.0  # of the runs' ln Z, in inverse square roots of the particle count
_REFERENCE_LABEL = "Fitting the reference density"


def _measure_modes(density: Density, modes: list[Mode]) -> list[Mode]:
    if not (modes := deduplicate_modes(modes, _MAX_PEAK_DEFICIT_NATS)[:_MAX_MODE_COUNT]):
        raise ValueError("the model's log probability is not finite at any initial point")
    modes = deduplicate_modes(
        [estimate_covariance(density, mode) for mode in modes], min_distance=3.0
    )
    max_log_mass = max(mode.log_mass for mode in modes)
    return [mode for mode in modes if mode.log_mass > max_log_mass - _MAX_MODE_DEFICIT_NATS]


def _maximise_from_prior(density: Density, rng: np.random.Generator) -> list[Mode]:
    """Start from the best prior draws, and from random ones."""
    draws = density.vector.draw_prior(1000, int(rng.integers(2**31)))
    logp = density.compute_logp(draws)
    draws, logp = draws[np.isfinite(logp)], logp[np.isfinite(logp)]
    if not len(draws):
        raise ValueError("the model's log probability is not finite at any of 1000 prior draws")
    chosen = np.union1d(np.argsort(-logp)[:32], np.arange(min(96, len(draws))))
    return maximise_density(
        density, create_initial_modes(draws[chosen], 0.1 * density.prior_width), 300, 1e-4
    )


@dataclass(frozen=True)
class FixedSizeSampler:
    stages: Stages
    run_count: int
    draw_count: int
    budget_scale: float

    def _sample(
        self,
        label: str,
        density: Density,
        reference: Reference,
        limits: SamplingBudget,
        may_repeat: bool,
        prior: Density | None = None,
    ) -> list[Run]:
        """If the runs disagree, their draws make a better reference. `prior` is mixed into it."""

        def run_smcs(label: str, reference: Reference) -> list[Run]:
            mixture = DefensiveReference(reference, prior) if prior else reference
            return run_independent_smcs(
                self.stages, label, density, mixture, limits, self.run_count
            )

        runs = run_smcs(label, reference)
        runs_agree = (
            np.std([run.log_evidence for run in runs], ddof=1)
            < _MAX_SCATTER / limits.particle_count**0.5
        )
        if not may_repeat or runs_agree or any(run.is_unconverged for run in runs):
            return runs
        reference = match_reference(reference, np.vstack([run.points for run in runs]))
        return run_smcs(f"{label} with a refitted reference", reference)

    def sample_generic_model(self, density: Density) -> list[Run]:
        """For a model with no lens. Evaluations are cheap, and a funnel's mode is misleading."""

        def build_reference(rng: np.random.Generator) -> Reference:
            modes = _measure_modes(density, _maximise_from_prior(density, rng))
            reference = Reference.from_modes(modes).fit_to_gradients(density, rng)
            reference = reference.add_prior_component(density.vector)
            for _ in range(3):
                reference = fit_reference(
                    density, reference, 2000, _GENERIC_TARGET_EFFICIENCY, rng
                )[0]
            return reference

        reference = self.stages.run_stage(_REFERENCE_LABEL, build_reference)
        limits = SamplingBudget(
            self.draw_count, self.budget_scale * budget.GENERIC_EVALUATION_COUNT
        )
        vector, prior = density.vector, None
        if vector.has_full_support:
            prior = Density(vector, build_total_logp(vector.model, vector.variables), density.pool)
        return self._sample("Sampling", density, reference, limits, may_repeat=True, prior=prior)

    def sample_lens_model(
        self, label: str, density: Density, cost: float, starts: list[Mode], is_thorough: bool
    ) -> tuple[list[Mode], list[Run]]:
        """Return the modes near `starts`, and the runs. `cost` is the density's, in microseconds."""
        evaluation_count = (
            self.budget_scale * budget.SMC_MICROSECONDS_PER_DRAW * self.draw_count / cost
        )
        step_count = max(80, 3 * density.vector.size)
        modes = self.stages.run_stage(
            "Optimising modes",
            lambda _: _measure_modes(density, maximise_density(density, starts, step_count, 0.01)),
        )

        def build_reference(rng: np.random.Generator) -> tuple[Reference, float]:
            reference = Reference.from_modes(modes).fit_to_gradients(density, rng)
            batch_size = int(np.clip(evaluation_count / 6, 50, min(2 * self.draw_count, 200)))
            return fit_reference(density, reference, batch_size, _LENS_TARGET_EFFICIENCY, rng)

        reference, efficiency = self.stages.run_stage(_REFERENCE_LABEL, build_reference)
        limits = budget.plan_budget(evaluation_count, efficiency, self.draw_count, is_thorough)
        pass_cost = budget.get_evaluations_per_particle(efficiency, is_thorough) * self.draw_count
        runs = self._sample(
            label, density, reference, limits, is_thorough and 2 * pass_cost < evaluation_count
        )
        return modes, [run.repeat_draws(self.draw_count) for run in runs]

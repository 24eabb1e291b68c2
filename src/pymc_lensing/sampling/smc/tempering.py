"""Sequential Monte Carlo from a reference q to the posterior p, along q^(1 - beta) p^beta."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats
from pymc_lensing.sampling.density import Target
from pymc_lensing.sampling.importance_weights import compute_effective_size, resample_systematically
from pymc_lensing.sampling.smc.defensive import AnyReference
from pymc_lensing.sampling.smc.moves import ParticleMover, SamplingBudget
from pymc_lensing.sampling.stages import Stages

_MIN_BETA_STEP = 1e-6
_RUNS_PER_CHECKPOINT = 4
# A spent budget matters only if it forced a last leap, or left the particles as a few copies.
_MIN_LAST_EFFECTIVE_FRACTION, _MIN_DIVERSITY = 0.15, 0.25


@dataclass(frozen=True)
class Run(Record):
    points: Floats
    logp: Floats
    log_evidence: float
    variance: float  # of log_evidence, as the weights alone suggest
    stage_count: int
    is_unconverged: bool

    def repeat_draws(self, draw_count: int) -> Run:
        rows = np.arange(draw_count) % len(self.points)
        return replace(self, points=self.points[rows], logp=self.logp[rows])

    def shift_evidence(self, shift: float, variance: float) -> Run:
        return replace(
            self, log_evidence=self.log_evidence + shift, variance=self.variance + variance
        )


def _find_beta_step(log_ratio: Floats, max_step: float, min_effective_size: float) -> float:
    low, high = 0.0, max_step
    while high - low > _MIN_BETA_STEP:
        middle = (low + high) / 2
        if compute_effective_size(middle * log_ratio) < min_effective_size:
            high = middle
        else:
            low = middle
    return high


def run_smc(
    target: Target,
    reference: AnyReference,
    budget: SamplingBudget,
    rng: np.random.Generator,
    report_step: Callable[[float], object] = float,
) -> Run:
    """Make one independent run. `report_step` is told by how much each stage raised beta."""
    mover, count = ParticleMover(target, reference, budget), budget.particle_count
    stage_size, last_size = count * np.array(budget.ess_thresholds)
    particles = mover.draw_particles(round(budget.oversampling_factor * count), rng)
    if not np.isfinite(particles.log_ratio).any():
        raise ValueError("the model's log probability is not finite anywhere near its mode")
    beta, log_evidence, variance, stage_count = 0.0, 0.0, 0.0, 0
    while beta < 1:
        step = 1 - beta
        if (
            compute_effective_size(step * particles.log_ratio) < last_size
            and not mover.is_exhausted
        ):
            step = _find_beta_step(particles.log_ratio, step, stage_size)
        log_weights = step * particles.log_ratio
        effective_size = compute_effective_size(log_weights)
        beta, stage_count = 1.0 if step == 1 - beta else beta + step, stage_count + 1
        log_evidence += special.logsumexp(log_weights) - np.log(len(log_weights))
        variance += 1 / effective_size - 1 / len(log_weights)
        particles = particles.select(
            resample_systematically(special.softmax(log_weights), count, rng)
        )
        mover.move_particles(particles, beta, rng)
        report_step(step)
    particles = particles.select(rng.permutation(count))  # ArviZ reads the order of draws as time
    is_degenerate = (
        effective_size < _MIN_LAST_EFFECTIVE_FRACTION * count
        or particles.compute_diversity() < _MIN_DIVERSITY
    )
    logp = particles.compute_tempered_logp(1.0)
    return Run(
        particles.points,
        logp,
        log_evidence,
        variance,
        stage_count,
        mover.is_exhausted and is_degenerate,
    )


def run_independent_smcs(
    stages: Stages,
    label: str,
    target: Target,
    reference: AnyReference,
    budget: SamplingBudget,
    run_count: int,
) -> list[Run]:
    """Make runs side by side. They are checkpointed a few at a time, so that a stop loses little."""
    steps: list[float] = []

    def report_step(step: float) -> None:
        steps.append(step)
        stages.progress.report_fraction(sum(steps) / run_count)

    def run_batch(size: int, rng: np.random.Generator) -> list[Run]:
        run = partial(run_smc, target, reference, budget, report_step=report_step)
        return stages.pool.map_tasks(run, rng.spawn(size))

    runs = []
    for start in range(0, run_count, _RUNS_PER_CHECKPOINT):
        runs += stages.run_stage(
            label, partial(run_batch, min(_RUNS_PER_CHECKPOINT, run_count - start))
        )
    return runs
